// Moving through steps. One request runs at a time, and wishes made meanwhile wait their turn.

import { timelineChart } from "./charts.js";
import { selectEpisode } from "./episodes.js";
import { $, ask, count, el, notify } from "./page.js";
import { showDetails, showParts } from "./step.js";

const FRAME_MS = 1000 / 15;
const wishes = []; // functions from the current step to a request
let busy = false;
let step;
let gone = false; // whether it has been evicted
let timeline = {};
let playTimer;
let addressTimer;

export const hasStep = () => Boolean(step);
export const open = (id) => wish(() => ({ id }), true);

const move = (places) => step && wish((now) => ({ id: now.id, move: places }));
const jump = (kind) => step && wish((now) => ({ id: now.id, jump: kind }));
const seek = (time) => step && wish((now) => ({ id: now.id, move: time(now) - now.time }), true);

// In a live buffer, priorities change and the step itself may be evicted.
export function refresh() {
  timeline.stale = true;
  if (!busy && !gone) move(0);
}

async function wish(request, replaces = false) {
  if (replaces) wishes.length = 0;
  wishes.push(request);
  if (busy) return;
  busy = true;
  while (wishes.length) {
    const request = wishes.shift()(step);
    await fetchStep(gone && request.id === step.id ? { ...request, id: undefined } : request);
  }
  busy = false;
}

async function fetchStep(request) {
  try {
    show(await ask("step", request));
  } catch (error) {
    notify(error);
    pause();
    wishes.length = 0;
    if (!step && request.id !== undefined) wishes.push(() => ({}));
    gone ||= request.id === step?.id && error.message.includes("evicted");
  }
}

function show(next) {
  const moved = next.id !== step?.id;
  [step, gone] = [next, false];
  const { episode, time } = step;
  $("player").hidden = false;
  $("player").dataset.step = step.id;
  $("position").replaceChildren(
    el("b", "", `Episode ${count(episode.number)}`),
    el("span", "faint", ` · step ${count(time + 1)} of ${count(episode.length)}`),
  );
  $("scrubber").max = episode.length - 1;
  if (!wishes.length) $("scrubber").value = time;
  if (moved) showAddress();
  if (step.is_last) pause();
  loadTimeline(episode);
  showParts(step, timeline.data);
  showDetails(step);
  selectEpisode(episode).catch(notify);
}

function showAddress() {
  $("step-id").value = step.id;
  $("link").href = `#step=${step.id}`;
  // Browsers limit how often the address may change.
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => history.replaceState(null, "", $("link").href), 150);
}

async function loadTimeline({ first, last }) {
  const sameEpisode = timeline.first === first || timeline.last === last;
  if (timeline.first === first && timeline.last === last && !timeline.stale) return;
  const mine = (timeline = { first, last, data: sameEpisode ? timeline.data : undefined });
  const data = await ask("timeline", { id: last }).catch(notify);
  if (mine !== timeline || !data) return;
  timeline.data = data;
  $("timeline").replaceChildren(...timelineChart(data));
  if (data.series_times.length) showParts(step, data);
}

function pause() {
  clearInterval(playTimer);
  playTimer = undefined;
  $("play").textContent = "Play";
}

function togglePlay() {
  if (playTimer) return pause();
  playTimer = setInterval(() => busy || move(1), FRAME_MS);
  $("play").textContent = "Pause";
}

function previousEpisode() {
  if (!step) return;
  seek(() => -1);
  wish((now) => ({ id: now.id, move: -now.time }));
}

const KEYS = {
  arrowleft: (event) => move(event.shiftKey ? -10 : -1),
  arrowright: (event) => move(event.shiftKey ? 10 : 1),
  home: () => seek(() => 0),
  end: () => seek((now) => now.episode.length - 1),
  "[": previousEpisode,
  "]": () => seek((now) => now.episode.length),
  " ": togglePlay,
  r: () => jump("reward"),
  e: () => jump("end"),
  p: () => jump("priority"),
};

document.onkeydown = (event) => {
  const action = KEYS[event.key.toLowerCase()];
  const shortcut = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(event.key);
  if (!action || shortcut || event.target === $("step-id")) return;
  event.preventDefault();
  if (!(event.repeat && busy)) action(event); // a held key must not run ahead of the picture
};

$("back").onclick = () => move(-1);
$("on").onclick = () => move(1);
$("play").onclick = togglePlay;
for (const kind of ["reward", "end", "priority"]) $(`jump-${kind}`).onclick = () => jump(kind);
$("scrubber").oninput = ({ target: { valueAsNumber } }) => seek(() => valueAsNumber);
$("go").onsubmit = (event) => {
  event.preventDefault();
  $("step-id").blur();
  open($("step-id").value.replaceAll(",", "").trim());
};
$("link").onclick = (event) => {
  event.preventDefault();
  navigator.clipboard.writeText($("link").href).then(() => notify("link copied"), notify);
};
