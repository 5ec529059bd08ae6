// The address names a place: a step's `id`, and perhaps one `component` of one `leaf` of it.
// A link may add a `jump` from there, or the `fault` that its step is to show.

import { el, query } from "./page.js";

const SPACING_MS = 110; // browsers ignore a page that changes its address much more often
let wanted;
let timer;

export const hashOf = ({ id, leaf, component, jump, fault }) => `#${query({ step: id, leaf, component, jump, fault })}`;
export const link = (place, text) => Object.assign(el("a", "", text), { href: hashOf(place) });

export function placeOf(url) {
  const { step, leaf, component, jump, fault } = Object.fromEntries(new URLSearchParams(new URL(url).hash.slice(1)));
  return { id: step, jump, fault, ...(leaf !== undefined && { leaf, component }) };
}

// Back leads to the place before only if this one is remembered.
export function showAddress(place, remember = false) {
  if (remember && hashOf(place) !== location.hash) history.pushState(null, "", hashOf(place));
  wanted = hashOf(place);
  if (!timer) write();
}

export function forgetAddress() {
  wanted = undefined;
  history.replaceState(null, "", location.pathname + location.search);
}

function write() {
  timer = undefined;
  if (wanted === undefined || wanted === location.hash) return;
  history.replaceState(null, "", wanted);
  timer = setTimeout(write, SPACING_MS);
}

// `visit` hears of a pasted address, Back and Forward. `follow` hears of a click on a link.
export function listen(visit, follow) {
  window.onpopstate = () => {
    wanted = undefined;
    visit(placeOf(location.href));
  };
  document.addEventListener("click", (event) => {
    const target = event.target.closest('a[href^="#"]');
    if (!target || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    follow(placeOf(target.href));
  });
}
