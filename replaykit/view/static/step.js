// One step: its observations leaf by leaf, and the rest beside them.

import { lineChart } from "./charts.js";
import { $, count, el, fillList, signClass } from "./page.js";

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
    const section = el("section", "part", heading(part), bodies[part.kind](part, step, timeline));
    section.style.setProperty("--count", part.kind === "image" ? Math.min(part.obs.length, 8) : part.obs.length);
    return section;
  });
  $("parts").replaceChildren(...sections);
}

function heading(part) {
  const notes = [part.layout];
  if (part.kind === "vector" && part.overlaps !== null) notes.push("the newest of a stack");
  if (part.total > part.obs.length) notes.push(`${part.obs.length} of ${count(part.total)} shown`);
  if (part.levels && part.levels.join() !== "0,255") notes.push(`black ${part.levels[0]}, white ${part.levels[1]}`);
  const title = el("h3", "", part.name, el("span", "faint", notes.join(" · ")));
  if (part.overlaps === true) title.append(el("span", "tag good", "stack shifts by one frame"));
  if (part.overlaps === false) title.append(el("span", "tag bad", "stacks do not overlap"));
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

function values(part, step, timeline) {
  const lines = timeline?.series[part.name];
  const span = { from: 0, to: step.episode.length - 1, cursor: step.time };
  const rows = part.obs.map((_, i) => {
    const chart = lines?.[i] ? lineChart(timeline.series_times, lines[i], span) : el("div", "scaled");
    const numbers = SIDES.map((side) => el("td", /nan|inf/.test(part[side][i]) ? "bad" : "", part[side][i]));
    return el("tr", "", el("td", "faint", i), el("td", "", chart), ...numbers);
  });
  const titles = ["", "over the episode", ...SIDES].map((text) => el("th", "", text));
  return el("table", "values", el("thead", "", el("tr", "", ...titles)), el("tbody", "", ...rows));
}

function texts(part) {
  const cells = ["obs", "next_obs"].flatMap((side) => [el("span", "faint", side), el("span", "text", part[side])]);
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
  fillList($("details"), [
    ["Action", field("action", "", step.action)],
    ["Reward", field("reward", signClass(Number(step.reward)), step.reward)],
    ["Flags", flags.length ? field("flags", "", ...flags) : field("flags", "faint", "none")],
    ...(step.priority === null ? [] : [["Priority", field("priority", "priority", step.priority)]]),
    ...step.extras,
  ]);
}
