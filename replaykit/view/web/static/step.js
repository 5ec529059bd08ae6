// One step: its leaves, pictures first, and the rest beside them.

import { link } from "./address.js";
import { lineChart } from "./charts.js";
import { $, el, signClass } from "./page.js";
import { keyed, patch, patchList } from "./patch.js";
import { ramp, strips } from "./pictures.js";

export function showParts(step, timeline) {
  const sections = (wanted) => step.parts.filter(wanted).map((part) => section(part, step, timeline));
  const isPicture = (part) => part.kind === "picture";
  const pictures = sections(isPicture);
  const gallery = el("div", pictures.length > 1 ? "gallery several" : "gallery", ...pictures);
  patch($("parts"), links(step.links, step), gallery, ...sections((part) => !isPicture(part)));
}

export function revealSpot() {
  const spot = [".spot.bad", "tr.spot", ".row.spot", ".part.spot"].map((kind) => $("parts").querySelector(kind)).find(Boolean);
  spot?.scrollIntoView({ block: "nearest" });
}

function section(part, step, timeline) {
  const more = links(part.links, step);
  const content = {
    picture: () => [strips(part, step), ramp(part), rows(part), more],
    vector: () => [more, values(part, step, timeline)],
    text: () => [more, rows(part)],
  };
  const element = el("section", "part", heading(part), ...content[part.kind]());
  element.classList.toggle("spot", part.leaf === step.spot.leaf);
  return keyed(part.leaf, element);
}

function heading(part) {
  const title = el("h3", "", part.name, el("span", "faint", part.notes.join(" · ")));
  if (part.overlaps === true) title.append(el("span", "tag good", "stack shifts by one frame"));
  if (part.overlaps === false) title.append(el("span", "tag bad", "stacks do not overlap"));
  return title;
}

const links = (spots, { id }) => el("nav", "more", ...spots.map(({ text, ...spot }) => link({ id, ...spot }, text)));

// An action or an extra has one value a step. An observation also has the next, and the difference.
function values(part, step, timeline) {
  const sides = Object.entries(part.sides);
  const [lines, gaps] = [timeline?.series[part.name], timeline?.series_gaps[part.name]];
  const span = { from: 0, to: timeline?.length, cursor: step.time };
  const body = part.components.map((component, i) => {
    const chart = lines?.[i] ? lineChart(timeline.series_times, lines[i], { ...span, gaps: gaps[i] }) : el("div", "scaled");
    const isSpot = part.leaf === step.spot.leaf && component === step.spot.component;
    const numbers = sides.map(([, texts]) => number(texts[i]));
    return el("tr", isSpot ? "spot" : "", el("td", "faint", part.indices[i]), el("td", "", chart), ...numbers);
  });
  const titles = ["", "over the episode", ...Object.keys(part.sides)].map((text) => el("th", "", text));
  const table = el("table", sides.length > 1 ? "values" : "values lone", el("thead", "", el("tr", "", ...titles)), el("tbody", "", ...body));
  table.style.setProperty("--count", body.length);
  table.style.setProperty("--digits", part.width);
  return table;
}

function number(text) {
  const cell = el("td", /nan|inf/.test(text) ? "bad" : "", text);
  cell.classList.toggle("unsigned", text[0] !== "-");
  return cell;
}

// Text, the pieces of a graph or a sequence, or the values of one pixel.
function rows(part) {
  const row = ({ label, text, finite, spot }) =>
    el("div", `row ${spot ? "spot" : ""} ${finite ? "" : "bad"}`, el("span", "faint", label), el("span", "text", text));
  return el("div", "rows", ...part.rows.map(row));
}

export function showDetails(step) {
  const flags = [
    [step.starts, "accent", "episode start"],
    [step.unflagged, "warn", "unflagged reset"],
    [step.terminated, "bad", "terminated"],
    [step.truncated, "warn", "truncated"],
  ].flatMap(([set, colour, name]) => (set ? [el("span", `tag ${colour}`, name)] : []));
  const field = (id, colour, ...content) => Object.assign(el("span", colour, ...content), { id });
  // What is too long for this place leads to where all of it shows.
  const value = ({ text, leaf }) => (leaf === null ? text : link({ id: step.id, leaf }, text));
  patchList($("details"), [
    ["Reward", field("reward", signClass(Number(step.reward)), step.reward)],
    ["Flags", flags.length ? field("flags", "", ...flags) : field("flags", "faint", "none")],
    ...(step.priority === null ? [] : [["Priority", field("priority", "priority", step.priority)]]),
    ...step.others.map((other) => (other.name === "action" ? ["Action", field("action", "", value(other))] : [other.name, value(other)])),
  ]);
}
