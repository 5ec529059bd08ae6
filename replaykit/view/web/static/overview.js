// The header and the cards.

import { axis, histogram, lineChart, meter, meters } from "./charts.js";
import { $, count, el, ends, plural, query, short, showTag } from "./page.js";
import { keyed, patch, patchList } from "./patch.js";

export function showOverview(data) {
  showHeader(data);
  showChoice(data);
  patch($("problem"), data.problem ?? "");
  $("problem").hidden = !data.problem;
  $("overview").hidden = $("main").hidden = Boolean(data.problem);
  if (data.problem) return;
  $("empty").hidden = data.size > 0;
  $("episode-count").textContent = `${count(data.episodes)} in ${plural(data.streams, "stream")}`;
  showStorage(data);
  showReturns(data);
  const colours = { positive: "good", neutral: "faint", negative: "bad" };
  const signs = Object.entries(colours).map(([name, colour]) => ({ name, colour, count: data.reward_counts[name] }));
  patch($("rewards"), meters(signs));
  $("reward-range").textContent = data.rewards ? [...new Set(ends(data.rewards.min, data.rewards.max))].join(" to ") : "";
  showActions(data.actions);
  showPriorities(data.priorities);
}

export const showLost = () => showTag("live", "reconnecting…", "warn");

function showHeader(data) {
  const isOnly = data.buffers.length === 1 && data.buffer !== ".";
  const names = [data.env_id, data.title, isOnly && data.buffer].filter(Boolean);
  $("name").textContent = names.join(" · ") || data.kind || "";
  document.title = [...names, "replaykit"].join(" · ");
  const spaces = data.observation_space && `obs ${data.observation_space} · action ${data.action_space}`;
  $("spaces").textContent = $("spaces").title = spaces ?? "";
  if (!data.idle_since) return showTag("live", data.live && "live", "good");
  const since = new Date(1000 * data.idle_since).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  showTag("live", `no writer since ${since}`, "warn");
}

// A folder may hold many buffers. Each has an address of its own. One that is gone stays chosen.
function showChoice({ buffers, buffer }) {
  const names = [...new Set([...buffers, buffer])].filter(Boolean);
  $("buffers").hidden = names.length < 2;
  patch($("buffers"), ...names.map((name) => keyed(name, Object.assign(el("option", "", name), { value: name }))));
  if ($("buffers").value !== buffer) $("buffers").value = buffer;
}

$("buffers").onchange = ({ target }) => location.assign(`?${query({ buffer: target.value })}`);

function showStorage(data) {
  $("size").textContent = count(data.size);
  $("capacity").textContent = `of ${count(data.capacity)}`;
  patch($("fill"), meter(data.size / data.capacity, "accent"));
  patchList($("storage"), [
    ["Memory", data.memory],
    ["Per transition", data.size ? `${short(data.nbytes / data.size, 3)} B` : "–"],
    ["Compression", data.size ? `${short(data.compression, 3)}×, ${data.codec}` : "–"],
  ]);
}

function showReturns({ returns, whole_episodes: whole, return_curve: curve }) {
  $("mean-return").textContent = returns ? short(returns.mean) : "–";
  $("return-note").textContent = returns ? `mean of ${plural(whole, "whole episode")}` : "no whole episode";
  patch($("returns"), returns ? lineChart(curve.numbers, curve.returns, { band: curve }) : "");
}

function showActions({ counts, values }) {
  if (!values) return patch($("actions"), meters(counts));
  patch($("actions"), histogram(counts, "accent"), axis(...ends(values.min, values.max)));
}

function showPriorities(priorities) {
  const values = priorities?.values;
  for (const id of ["priority-card", "priority-legend", "priority-scale", "jump-priority"]) $(id).hidden = !values;
  if (!values) return;
  $("top-priority").textContent = short(values.max);
  $("priority-note").textContent = `highest, median ${short(values.median, 3)}`;
  const chart = histogram(priorities.counts, "priority", Math.log1p);
  patch($("priorities"), chart, axis(...ends(values.min, values.max)));
}
