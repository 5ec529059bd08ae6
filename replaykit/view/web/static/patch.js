// Showing new content in the elements that are already there. Replacing them would drop the
// keyboard's focus, a scroll position and a click under way, each time that news arrives.

import { el } from "./page.js";

// An element with a key follows its item when a list shifts. The others are matched by position.
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

export function patch(parent, ...content) {
  const focused = document.activeElement;
  const place = parent.contains(focused) ? [...parent.querySelectorAll("a")].indexOf(focused) : -1;
  patchChildren(parent, [...el("div", "", ...content).childNodes]);
  if (place < 0 || document.activeElement === focused) return;
  const links = parent.querySelectorAll("a");
  (focused.isConnected ? focused : links[Math.min(place, links.length - 1)])?.focus({ preventScroll: true });
}

export function patchList(list, pairs) {
  patch(list, ...pairs.map(([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value))));
}

const identity = (node, position) => `${node.nodeName} ${node.dataset?.key ?? position}`;

function patchChildren(parent, wanted) {
  const old = new Map([...parent.childNodes].map((node, i) => [identity(node, i), node]));
  const nodes = wanted.map((node, i) => patchNode(old.get(identity(node, i)), node));
  for (const node of old.values()) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, i) => parent.childNodes[i] === node || parent.insertBefore(node, parent.childNodes[i] ?? null));
}

function patchNode(old, wanted) {
  if (!old || old.nodeName === "CANVAS") return wanted; // a canvas's pixels are not attributes
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // the page's security policy refuses the attribute
    else old.setAttribute(name, value);
  }
  patchChildren(old, [...wanted.childNodes]);
  return old;
}
