// A leaf that is a picture: its frames, and which values their greys stand for.

import { hashOf } from "./address.js";
import { axis } from "./charts.js";
import { el } from "./page.js";

const DIFFERENCE = "Orange where next_obs is brighter, blue where it is darker";

// Canvases are kept from step to step: making them costs more than filling them.
const canvases = new Map();

function frame(key, encoded, [height, width]) {
  if (!canvases.has(key)) canvases.set(key, Object.assign(el("canvas"), { width, height }));
  const [bytes, image] = [atob(encoded), new ImageData(width, height)];
  const [channels, rgba] = [bytes.length / (width * height), image.data.fill(255)];
  for (let pixel = 0; pixel < width * height; pixel++) {
    for (let c = 0; c < 3; c++) rgba[4 * pixel + c] = bytes.charCodeAt(channels * pixel + (c % channels));
  }
  canvases.get(key).getContext("2d", { willReadFrequently: true }).putImageData(image, 0, 0);
  return canvases.get(key);
}

// The component of the leaf that lies under a click on its frame `i`.
function componentAt({ clientX, clientY, target }, i, { origins, strides, stored_size: size }) {
  const box = target.getBoundingClientRect();
  const shares = [(clientY - box.top) / box.height, (clientX - box.left) / box.width];
  const [y, x] = shares.map((share, k) => Math.max(0, Math.min(Math.floor(share * size[k]), size[k] - 1)));
  return origins[i] + y * strides[0] + x * strides[1];
}

export function strips(part, { id }) {
  const sides = Object.entries(part.sides).map(([side, frames]) => {
    const drawn = frames.map((pixels, i) => {
      const canvas = frame([part.name, part.size, side, i].join(), pixels, part.size);
      canvas.onclick = (event) => location.assign(hashOf({ id, leaf: part.leaf, component: componentAt(event, i, part) }));
      return canvas;
    });
    const strip = el("div", `strip ${side}`, ...drawn);
    strip.title = side === "difference" ? DIFFERENCE : `${side}, oldest frame at the left. Click for a pixel's values`;
    return el("div", "side", el("span", "faint", side), strip);
  });
  const grid = el("div", part.origins.length === 1 ? "strips single" : "strips", ...sides);
  grid.style.setProperty("--count", Math.min(part.origins.length, 8));
  grid.style.setProperty("--shape", part.size[1] / part.size[0]);
  return grid;
}

export function ramp({ levels }) {
  if (!levels) return "";
  const element = el("div", "ramp", axis(...levels));
  element.title = "The values that are drawn black, mid-grey and white";
  return element;
}
