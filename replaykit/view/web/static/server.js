// Asking the server. All that is on screen belongs to one `epoch`, which is one buffer until it is
// cleared, and is brought up to one `version`, which is one moment of that buffer.

import { query } from "./page.js";

const PATIENCE_MS = 60_000; // a connection can hang without failing, as a tunnel does when a laptop sleeps
let shown = {}; // the overview on screen
let listener;

// `callback` gets each new overview and the one before it. Any answer may bring one along.
export const onOverview = (callback) => (listener = callback);
export const isBehind = (answer) => answer?.version !== shown.version;

const failure = (message, details) => Object.assign(new Error(message), details);

// Its error says whether the server was `unreachable`, or has `refused` for good, whether the step
// is `evicted`, and whether the question is `outdated` because another buffer shows by now.
export async function ask(question, parameters = {}, { slow = false } = {}) {
  const { epoch, version } = shown;
  const buffer = new URLSearchParams(location.search).get("buffer");
  const signal = slow ? undefined : AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`api/${question}?${query({ ...parameters, buffer, epoch, version })}`, { signal }).catch(() => {
    throw failure("the viewer does not answer", { unreachable: true });
  });
  const data = await response.json().catch(() => ({ error: "the viewer could not answer" }));
  if (data.overview && epoch === shown.epoch) take(data.overview);
  if (epoch !== shown.epoch) throw failure("another buffer shows now", { outdated: true });
  if (data.error) throw failure(data.error, { refused: response.status < 500, evicted: data.evicted });
  return data;
}

function take(overview) {
  const before = shown;
  if (overview.epoch === before.epoch && overview.version < before.version) return; // it was overtaken
  shown = overview;
  listener(overview, before);
}
