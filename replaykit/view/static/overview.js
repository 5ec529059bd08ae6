// The header, the cards and the warnings.

import { axis, histogram, lineChart, meter, meters } from "./charts.js";
import { $, count, el, fillList, link, plural, short } from "./page.js";

export function showOverview(data) {
  const names = [data.env_id, data.title].filter(Boolean);
  $("name").textContent = names.join(" · ") || data.kind;
  document.title = [...names, "replaykit"].join(" · ");
  $("live").hidden = !data.live;
  const spaces = data.observation_space && `obs ${data.observation_space} · action ${data.action_space}`;
  $("spaces").textContent = $("spaces").title = spaces ?? "";
  $("episode-count").textContent = `${count(data.episodes)} in ${plural(data.streams, "stream")}`;
  showStorage(data);
  showReturns(data);
  const colours = { positive: "good", neutral: "faint", negative: "bad" };
  const signs = Object.entries(colours).map(([name, colour]) => ({ name, colour, count: data.reward_counts[name] }));
  $("rewards").replaceChildren(meters(signs));
  showActions(data.actions);
  showPriorities(data.priorities);
}

function showStorage(data) {
  $("size").textContent = count(data.size);
  $("capacity").textContent = `of ${count(data.capacity)}`;
  $("fill").replaceChildren(meter(data.size / data.capacity, "accent"));
  fillList($("storage"), [
    ["Memory", data.memory],
    ["Per transition", data.size ? `${short(data.nbytes / data.size, 3)} B` : "–"],
    ["Compression", data.size ? `${short(data.compression, 3)}×` : "–"],
  ]);
}

function showReturns({ returns, whole_episodes: whole, return_curve: curve }) {
  $("mean-return").textContent = returns ? short(returns.mean) : "–";
  $("return-note").textContent = returns ? `mean of ${plural(whole, "whole episode")}` : "no whole episode";
  $("returns").replaceChildren(returns ? lineChart(curve.numbers, curve.returns) : "");
}

function showActions({ counts, values }) {
  if (!values) return $("actions").replaceChildren(meters(counts));
  $("actions").replaceChildren(histogram(counts, "accent"), axis(short(values.min), short(values.max)));
}

function showPriorities(priorities) {
  const values = priorities?.values;
  for (const id of ["priority-card", "priority-legend", "jump-priority"]) $(id).hidden = !values;
  if (!values) return;
  $("top-priority").textContent = short(values.max);
  $("priority-note").textContent = `highest, median ${short(values.median, 3)}`;
  const chart = histogram(priorities.counts, "priority", Math.log1p);
  $("priorities").replaceChildren(chart, axis(short(values.min, 3), short(values.max, 3)));
}

export function showChecks({ warnings, steps_checked: checked }) {
  $("verdict").textContent = warnings.length ? plural(warnings.length, "warning") : "nothing looks wrong";
  $("verdict").className = `tag ${warnings.length ? "warn" : "good"}`;
  $("verdict").title = `Observations were checked on ${plural(checked, "step")}`;
  $("warnings").hidden = !warnings.length;
  const rows = warnings.map(({ message, count: steps, first_id: id }) =>
    el("li", "", message, el("span", "faint", ` · ${plural(steps, "step")}, first at `), link(id, `id ${id}`)),
  );
  $("warnings").replaceChildren(...rows);
}
