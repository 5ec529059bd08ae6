// Small charts. Plots are drawn in a 100 x 100 box and stretched to their place.

import { count, el, ends } from "./page.js";

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function plot(colour, ...shapes) {
  const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
  return el("div", `plot ${colour}`, shape("svg", box, ...shapes));
}

// Halved, so that the distance between two huge numbers is still finite.
const scale = (low, high) => (value) => (high > low ? 100 * ((value / 2 - low / 2) / (high / 2 - low / 2)) : 50);

const round = (value) => Math.round(100 * value) / 100;

// The line breaks at a null in `ys`, and on both sides of the points whose indices are in `gaps`.
function trace(xs, ys, toX, toY, gaps = []) {
  const apart = new Set(gaps);
  const pieces = ys.map((y, i) => {
    if (y === null) return "";
    const point = `${round(toX(xs[i]))},${round(100 - toY(y))}`;
    const joined = i && ys[i - 1] !== null && !apart.has(i) && !apart.has(i - 1);
    return joined ? `L${point}` : `M${point}h0`;
  });
  return pieces.join("");
}

const traces = new WeakMap(); // by `ys`: from step to step only the cursor moves

const rules = (name, xs) => shape("path", { class: name, d: xs.map((x) => `M${x},0V100`).join("") });

export const axis = (...labels) => el("div", "axis", ...labels.map((text) => el("span", "", text)));

// A `band` has the lows and highs that the points of an averaged line stand for.
export function lineChart(xs, ys, { from = xs[0], to = xs.at(-1), cursor, gaps = [], band } = {}) {
  const known = (band ? [...band.lows, ...band.highs] : ys).filter((y) => y !== null);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  const [toX, toY] = [scale(from, to), scale(low, high)];
  if (!traces.has(ys)) traces.set(ys, trace(xs, ys, toX, toY, gaps));
  const shapes = [shape("path", { class: "line", d: traces.get(ys) })];
  if (band) {
    const outline = trace([...xs, ...xs.toReversed()], [...band.highs, ...band.lows.toReversed()], toX, toY);
    shapes.unshift(shape("path", { class: "band", d: outline }));
  }
  if (gaps.length) shapes.push(rules("gap", gaps.map((i) => toX(xs[i]))));
  if (cursor !== undefined) shapes.push(rules("cursor", [toX(cursor)]));
  const labels = known.length ? ends(low, high).reverse() : [];
  return el("div", "scaled", axis(...labels), plot("accent", ...shapes));
}

// Rewards as ticks from zero, or from the end of their scale that is nearest to it, over the priorities.
export function timelineChart({ length, times, highs, lows, priorities }) {
  let [low, high] = [Math.min(...lows), Math.max(...highs)];
  if (low === high) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  const [toX, toY] = [scale(0, length - 1), scale(low, high)];
  const base = toY(Math.max(low, Math.min(0, high)));
  const ticks = (values, sign) => {
    const height = (value) => sign * Math.max(4, Math.abs(toY(value) - base));
    const d = values.map((value, i) => (value * sign > 0 ? `M${round(toX(times[i]))},${round(100 - base)}v${round(-height(value))}` : ""));
    return shape("path", { class: "line", d: d.join("") });
  };
  const layers = [plot("good", ticks(highs, 1)), plot("bad", ticks(lows, -1))];
  const scales = { reward: high > low ? ends(low, high).reverse() : ["", "0", ""], priority: [] };
  if (!priorities) return { layers, scales };
  const top = Math.max(...priorities) || 1;
  const d = trace(times, priorities, toX, scale(0, top));
  const area = shape("path", { class: "area", d: `${d}V100H${toX(0)}Z` });
  layers.unshift(plot("priority", area, shape("path", { class: "line", d })));
  return { layers, scales: { ...scales, priority: ends(0, top).reverse() } };
}

export function histogram(bins, colour, height = (value) => value) {
  const tallest = Math.max(...bins.map((bin) => height(bin.count)));
  const width = 100 / Math.max(bins.length, 8);
  const margin = (100 - width * bins.length) / 2;
  const columns = bins.map((bin, i) => {
    const size = bin.count && Math.max(2, (100 * height(bin.count)) / tallest);
    const box = { x: margin + (i + 0.1) * width, y: 100 - size, width: 0.8 * width, height: size };
    return shape("rect", { class: "column", ...box }, shape("title", {}, `${bin.name}: ${count(bin.count)}`));
  });
  return plot(colour, ...columns);
}

export function meter(fraction, colour) {
  const filled = el("div");
  filled.style.width = fraction ? `max(3px, ${100 * fraction}%)` : "0";
  return el("div", `meter ${colour}`, filled);
}

export function meters(rows) {
  const largest = Math.max(1, ...rows.map((row) => row.count));
  const cells = rows.flatMap((row) => [
    el("span", "faint clip", row.name),
    meter(row.count / largest, row.colour ?? "accent"),
    el("span", "", count(row.count)),
  ]);
  return el("div", "meters", ...cells);
}
