// Moving through steps. One request runs at a time, and wishes made meanwhile wait their turn.

import { hashOf, showAddress } from "./address.js";
import { axis, timelineChart } from "./charts.js";
import { selectEpisode } from "./episodes.js";
import { $, count, el, notify } from "./page.js";
import { patch } from "./patch.js";
import { ask, isBehind } from "./server.js";
import { revealSpot, showDetails, showParts } from "./step.js";

const FRAME_MS = 1000 / 15;
const wishes = []; // each has a function from the current step to a request, or to nothing
let busy = false;
let live = false;
let step;
let gone = false; // whether it has been evicted
let timeline = {};
let playTimer;

// A step's `spot` is the leaf and component that a link pointed to. It stays as the steps go by.
const placeOf = (now) => ({ id: now.id, ...now.spot });
const near = (change, options) => step && wish((now) => ({ ...placeOf(now), ...change(now) }), options);

export const hasStep = () => Boolean(step);
export const isBusy = () => busy;
export const seek = (time) => near((now) => ({ move: time(now) - now.time }), { replaces: true });

export function move(places) {
  pause();
  near(() => ({ move: places }));
}

// During play it starts from the step on screen, and not from the one that is on its way.
export function jump(kind) {
  const from = playTimer && placeOf(step);
  pause();
  near(() => ({ ...from, jump: kind }));
}

// `start` and `open` go to a place that the address already names. `follow` adds one to the history.
export const start = (place) => wishes.length || visit(place, {});
export const open = (place) => visit(place, { reveal: true });
export const follow = (place) => visit({ ...step?.spot, ...place }, { reveal: true, remember: true }, place);

function visit(place, options, { leaf } = place) {
  pause();
  return wish(() => place, { replaces: true, isSpot: leaf !== undefined, ...options });
}

export function previousEpisode() {
  seek(() => -1);
  near(() => ({ jump: "start" }));
}

// In a live buffer a step's reward, extras and priority can change, and it can be evicted.
export function refresh() {
  if (!isBehind(step)) loadTimeline(step); // in case it failed
  else wish((now) => !gone && isBehind(now) && placeOf(now));
}

export function reset(isLive) {
  [live, step, timeline, wishes.length] = [isLive, undefined, {}, 0];
  $("player").hidden = true;
  for (const id of ["parts", "details"]) patch($(id));
  pause();
}

async function wish(request, options = {}) {
  if (options.replaces) wishes.length = 0;
  wishes.push({ request, ...options });
  if (busy) return;
  busy = true;
  while (wishes.length) await fulfil(wishes.shift());
  busy = false;
}

async function fulfil({ request, remember, reveal, isSpot }) {
  const asked = request(step);
  if (!asked) return;
  // Without an id, the server picks a recent step.
  if (gone && asked.id === step?.id) delete asked.id;
  try {
    show(await ask("step", asked), remember);
    if (reveal) $("player").scrollIntoView({ block: "nearest" });
    if (isSpot) revealSpot();
  } catch (error) {
    if (!error.outdated) fail(asked, error);
  }
}

function fail(asked, error) {
  const evicted = error.evicted && asked.id === step?.id;
  if (evicted && playTimer) return wishes.unshift({ request: () => ({ ...step.spot }) }); // play on from a recent step
  notify(error);
  pause();
  if (evicted) markGone(true);
  if (step) showPlace();
  else if (error.refused && (asked.id ?? asked.leaf) !== undefined) wishes.push({ request: () => ({}) }); // a bad link
}

function show(next, remember) {
  step = next;
  const { episode, time } = step;
  $("player").hidden = false;
  $("player").dataset.step = step.id;
  const where = el("span", "faint", ` · step ${count(time + 1)} of ${count(episode.length)}`);
  patch($("position"), el("b", "", `Episode ${count(episode.number)}`), where);
  $("scrubber").max = episode.length - 1;
  if (!wishes.length) $("scrubber").value = time;
  if (step.is_last && !live) pause();
  markGone(false);
  showPlace(remember);
  loadTimeline(step);
  showParts(step, timeline.data);
  showDetails(step);
  selectEpisode(episode).catch(notify);
}

function markGone(value) {
  gone = value;
  $("gone").hidden = !gone;
  $("player").classList.toggle("gone", gone);
}

export function showPlace(remember = false) {
  if (!step) return;
  if (document.activeElement !== $("step-id")) $("step-id").value = step.id;
  $("link").href = hashOf(placeOf(step));
  showAddress(placeOf(step), remember);
}

async function loadTimeline({ episode: { first, last }, spot, version }) {
  const view = hashOf(spot);
  const same = [timeline.first === first, timeline.last === last].filter((end) => end && timeline.view === view);
  if (same.length === 2 && timeline.version === version) return;
  const mine = (timeline = { first, last, view, version, data: same.length ? timeline.data : undefined });
  if (!mine.data) showTimeline(); // another episode's plots must not stand in for these
  const data = await ask("timeline", { id: last, ...spot }).catch((error) => {
    if (error.evicted) return;
    mine.version = undefined;
    notify(error);
  });
  if (mine !== timeline || !data) return;
  timeline.data = data;
  showTimeline(timelineChart(data));
  if (data.series_times.length) showParts(step, data);
}

function showTimeline({ layers = [], scales = {} } = {}) {
  patch($("timeline"), ...layers);
  for (const name of ["reward", "priority"]) patch($(`${name}-scale`), axis(...(scales[name] ?? [])));
}

function pause() {
  clearInterval(playTimer);
  playTimer = undefined;
  $("play").textContent = "Play";
}

export function togglePlay() {
  if (playTimer || !step) return pause();
  playTimer = setInterval(() => busy || near(() => ({ move: 1 })), FRAME_MS);
  $("play").textContent = "Pause";
}
