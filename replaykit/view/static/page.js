// Building elements and asking the server. Strings only ever become text nodes, never markup.

export const $ = (id) => document.getElementById(id);

export function el(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export function link(id, text) {
  return Object.assign(el("a", "", text), { href: `#step=${id}` });
}

export function fillList(list, pairs) {
  list.replaceChildren(...pairs.flatMap(([name, value]) => [el("dt", "", name), el("dd", "", value)]));
}

export const count = (value) => value.toLocaleString("en-US");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const signClass = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");

export function short(value, digits = 4) {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e7)) return value.toExponential(digits - 2);
  return size >= 1000 ? count(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

export async function ask(question, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value !== undefined);
  const response = await fetch(`api/${question}?${new URLSearchParams(given)}`).catch(() => {
    throw new Error("the viewer has stopped");
  });
  const data = await response.json().catch(() => ({ error: "the viewer could not answer" }));
  if (!response.ok) throw new Error(data.error);
  return data;
}

let noticeTimer;

export function notify(message) {
  $("notice").textContent = message.message ?? message;
  $("notice").hidden = false;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ($("notice").hidden = true), 4000);
}
