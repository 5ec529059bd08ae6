// Moving through steps. One request runs at a time, and wishes made meanwhile wait their turn.

import { hashOf, showAddress } from "./address.js";
import { timelineChart } from "./charts.js";
import { selectEpisode } from "./episodes.js";
import { $, ask, count, el, notify } from "./page.js";
import { patch } from "./patch.js";
import { revealSpot, showDetails, showParts } from "./step.js";

const FRAME_MS = 1000 / 15;
const wishes = []; // each has a function from the current step to a request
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
export const move = (places) => near(() => ({ move: places }));
export const jump = (kind) => near(() => ({ jump: kind }));
export const seek = (time) => near((now) => ({ move: time(now) - now.time }), { replaces: true });

// `open` goes to a place that the address already names. `follow` adds one to the history.
export const open = (place) => visit(place, { reveal: "leaf" in place });
export const follow = (place) => visit({ ...step?.spot, ...place }, { reveal: "leaf" in place, remember: true });

function visit(place, options) {
  pause();
  return wish(() => place, { replaces: true, ...options });
}

export function previousEpisode() {
  seek(() => -1);
  near((now) => ({ move: -now.time }));
}

// In a live buffer a step's reward, extras and priority can change, and it can be evicted.
export function refresh() {
  timeline.stale = true;
  if (!busy && !gone) move(0);
}

export function reset(isLive) {
  [live, step, timeline, wishes.length] = [isLive, undefined, {}, 0];
  $("player").hidden = true;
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

async function fulfil({ request, remember, reveal }) {
  const asked = request(step);
  if (gone && asked.id === step?.id) delete asked.id; // without an id, the server picks a recent step
  try {
    show(await ask("step", asked), remember);
    if (reveal) revealSpot();
  } catch (error) {
    fail(asked, error);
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

async function loadTimeline({ episode: { first, last }, spot }) {
  const view = hashOf(spot);
  const same = [timeline.first === first, timeline.last === last].filter((end) => end && timeline.view === view);
  if (same.length === 2 && !timeline.stale) return;
  const mine = (timeline = { first, last, view, data: same.length ? timeline.data : undefined });
  if (!mine.data) patch($("timeline")); // another episode's plots must not stand in for these
  const data = await ask("timeline", { id: last, ...spot }).catch((error) => {
    mine.stale = true;
    if (!error.evicted) notify(error);
  });
  if (mine !== timeline || !data) return;
  timeline.data = data;
  patch($("timeline"), ...timelineChart(data));
  if (data.series_times.length) showParts(step, data);
}

function pause() {
  clearInterval(playTimer);
  playTimer = undefined;
  $("play").textContent = "Play";
}

export function togglePlay() {
  if (playTimer || !step) return pause();
  playTimer = setInterval(() => busy || move(1), FRAME_MS);
  $("play").textContent = "Pause";
}
