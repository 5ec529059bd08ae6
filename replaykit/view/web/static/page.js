// Building elements and writing numbers. Strings only ever become text nodes, never markup.

export const $ = (id) => document.getElementById(id);

export function el(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export const count = (value) => value.toLocaleString("en-US");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const signClass = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");

export function short(value, digits = 4) {
  const [size, rounded] = [Math.abs(value), Number(value.toPrecision(digits))];
  if (size && (size < 1e-4 || size >= 10 ** Math.max(7, digits))) return rounded.toExponential();
  return size >= 10 ** (digits - 1) ? count(Math.round(value)) : String(rounded);
}

// The two ends of a scale, with as many digits as it takes to tell them well apart.
export function ends(low, high) {
  const shared = high > low ? Math.floor(Math.log10(Math.max(-low, high) / (high - low))) : 4;
  return [low, high].map((value) => short(value, Math.min(3 + Math.max(0, shared), 17)));
}

export function query(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
}

// A tag without text is hidden.
export function showTag(id, text, colour = "") {
  Object.assign($(id), { hidden: !text, textContent: text || "", className: `tag ${colour}` });
}

let noticeTimer;

export function notify(message) {
  if (message.outdated) return;
  $("notice").textContent = message.message ?? message;
  $("notice").hidden = false;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ($("notice").hidden = true), 4000);
}
