// Building elements and asking the server. Strings only ever become text nodes, never markup.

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
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e7)) return value.toExponential(digits - 2);
  return size >= 1000 ? count(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

export function query(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
}

// A connection can hang without failing, as a tunnel does when a laptop sleeps.
const PATIENCE_MS = 60_000;

// Its error has `refused` set if asking again would not help, and `evicted` if the step is gone.
export async function ask(question, parameters = {}, { slow = false } = {}) {
  const buffer = new URLSearchParams(location.search).get("buffer");
  const signal = slow ? undefined : AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`api/${question}?${query({ ...parameters, buffer })}`, { signal }).catch(() => {
    throw new Error("the viewer does not answer");
  });
  const data = await response.json().catch(() => ({ error: "the viewer could not answer" }));
  if (data.error) throw Object.assign(new Error(data.error), { refused: response.status < 500, evicted: data.evicted });
  return data;
}

let noticeTimer;

export function notify(message) {
  $("notice").textContent = message.message ?? message;
  $("notice").hidden = false;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ($("notice").hidden = true), 4000);
}
