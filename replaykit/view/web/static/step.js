// One step: its observations leaf by leaf, and the rest beside them.

import { link } from "./address.js";
import { lineChart } from "./charts.js";
import { $, count, el, signClass } from "./page.js";
import { keyed, patch, patchList } from "./patch.js";

const SIDES = ["obs", "next_obs", "difference"];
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

export function showParts(step, timeline) {
  const bodies = { image: strips, vector: values, text: texts };
  const sections = step.parts.map((part) => {
    const section = el("section", "part", heading(part, step), bodies[part.kind](part, step, timeline));
    section.style.setProperty("--count", part.kind === "image" ? Math.min(part.obs.length, 8) : part.obs.length);
    section.classList.toggle("spot", part.leaf === step.spot.leaf);
    return keyed(part.leaf, section);
  });
  const rest = step.hidden_parts ? [el("p", "faint", `and ${count(step.hidden_parts)} more, which are not shown`)] : [];
  patch($("parts"), ...sections, ...rest);
}

export function revealSpot() {
  const spot = document.querySelector("tr.spot") ?? document.querySelector(".part.spot");
  spot?.scrollIntoView({ block: "center" });
}

function heading(part, step) {
  const notes = [part.layout];
  if (part.newest) notes.push("the newest of a stack");
  if (part.total > part.obs.length) notes.push(`${part.obs.length} of ${count(part.total)} shown`);
  if (part.stride > 1) notes.push(`one pixel in ${part.stride} each way`);
  if (part.levels && part.levels.join() !== "0,255") notes.push(`black ${part.levels[0]}, white ${part.levels[1]}`);
  const title = el("h3", "", part.name, el("span", "faint", notes.join(" · ")));
  if (part.overlaps === true) title.append(el("span", "tag good", "stack shifts by one frame"));
  if (part.overlaps === false) title.append(el("span", "tag bad", "stacks do not overlap"));
  for (const [side, text] of [["earlier", "‹ earlier values"], ["later", "later values ›"]]) {
    if (part[side] != null) title.append(link({ id: step.id, leaf: part.leaf, component: part[side] }, text));
  }
  return title;
}

function strips(part) {
  const cells = SIDES.flatMap((side) => {
    const frames = part[side].map((pixels, i) => frame([part.name, part.size, side, i].join(), pixels, part.size));
    const strip = el("div", `strip ${side}`, ...frames);
    strip.title = side === "difference" ? DIFFERENCE : `${side}, oldest frame at the left`;
    return [el("span", "faint", side), strip];
  });
  const grid = el("div", part.obs.length === 1 ? "strips single" : "strips", ...cells);
  grid.style.setProperty("--shape", part.size[1] / part.size[0]);
  return grid;
}

// An action or an extra has one value a step. An observation also has the next, and the difference.
function values(part, step, timeline) {
  const sides = SIDES.filter((side) => part[side]);
  const [lines, gaps] = [timeline?.series[part.name], timeline?.series_gaps[part.name]];
  const span = { from: 0, to: timeline?.length, cursor: step.time };
  const rows = part.components.map((component, i) => {
    const chart = lines?.[i] ? lineChart(timeline.series_times, lines[i], { ...span, gaps: gaps[i] }) : el("div", "scaled");
    const numbers = sides.map((side) => el("td", /nan|inf/.test(part[side][i]) ? "bad" : "", part[side][i]));
    const isSpot = part.leaf === step.spot.leaf && component === step.spot.component;
    return el("tr", isSpot ? "spot" : "", el("td", "faint", part.indices[i]), el("td", "", chart), ...numbers);
  });
  const titles = ["", "over the episode", ...(part.next_obs ? sides : ["value"])].map((text) => el("th", "", text));
  const table = el("table", "values", el("thead", "", el("tr", "", ...titles)), el("tbody", "", ...rows));
  table.style.setProperty("--sides", sides.length);
  return table;
}

function texts(part) {
  const sides = part.next_obs === undefined ? { value: part.obs } : { obs: part.obs, next_obs: part.next_obs };
  const cells = Object.entries(sides).flatMap(([side, text]) => [el("span", "faint", side), el("span", "text", text)]);
  return el("div", "strips", ...cells);
}

export function showDetails(step) {
  const flags = [
    [step.starts, "accent", "episode start"],
    [step.unflagged, "warn", "unflagged reset"],
    [step.terminated, "bad", "terminated"],
    [step.truncated, "warn", "truncated"],
  ].flatMap(([set, colour, name]) => (set ? [el("span", `tag ${colour}`, name)] : []));
  const field = (id, colour, ...content) => Object.assign(el("span", colour, ...content), { id });
  patchList($("details"), [
    ["Action", field("action", "", step.action)],
    ["Reward", field("reward", signClass(Number(step.reward)), step.reward)],
    ["Flags", flags.length ? field("flags", "", ...flags) : field("flags", "faint", "none")],
    ...(step.priority === null ? [] : [["Priority", field("priority", "priority", step.priority)]]),
    ...step.extras,
  ]);
}
