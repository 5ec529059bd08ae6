// Small charts. Plots are drawn in a 100 x 100 box and stretched to their place.

import { count, el, short } from "./page.js";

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

const scale = (low, high) => (value) => (high > low ? (100 * (value - low)) / (high - low) : 50);

// A null in ys leaves a gap.
function trace(xs, ys, toX, toY) {
  const pieces = ys.map((y, i) => {
    if (y === null) return "";
    const point = `${toX(xs[i])},${100 - toY(y)}`;
    return i && ys[i - 1] !== null ? `L${point}` : `M${point}h0`;
  });
  return pieces.join("");
}

export const axis = (...labels) => el("div", "axis", ...labels.map((text) => el("span", "", text)));

export function lineChart(xs, ys, { from = xs[0], to = xs.at(-1), cursor } = {}) {
  const known = ys.filter((y) => y !== null);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  const toX = scale(from, to);
  const shapes = [shape("path", { class: "line", d: trace(xs, ys, toX, scale(low, high)) })];
  if (cursor !== undefined) shapes.push(shape("path", { class: "cursor", d: `M${toX(cursor)},0V100` }));
  const labels = known.length ? [short(high, 3), short(low, 3)] : [];
  return el("div", "scaled", axis(...labels), plot("accent", ...shapes));
}

// Rewards as ticks above and below the middle, over the priorities.
export function timelineChart({ length, times, highs, lows, priorities }) {
  const toX = scale(0, length - 1);
  const largest = Math.max(...highs, ...lows.map((value) => -value));
  const ticks = (values, sign) => {
    const height = (value) => sign * Math.max(6, (50 * Math.abs(value)) / largest);
    const d = values.map((value, i) => (value * sign > 0 ? `M${toX(times[i])},50v${-height(value)}` : ""));
    return shape("path", { class: "line", d: d.join("") });
  };
  const layers = [plot("good", ticks(highs, 1)), plot("bad", ticks(lows, -1))];
  if (!priorities) return layers;
  const d = trace(times, priorities, toX, scale(0, Math.max(...priorities) || 1));
  const area = shape("path", { class: "area", d: `${d}V100H${toX(0)}Z` });
  return [plot("priority", area, shape("path", { class: "line", d })), ...layers];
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
