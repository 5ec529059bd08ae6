// Opening the page, and keeping it up with the buffer that the server has now.

import { forgetAddress, placeOf } from "./address.js";
import { check, resetChecks } from "./checks.js";
import "./controls.js";
import { refreshEpisodes, resetEpisodes } from "./episodes.js";
import { showLost, showOverview } from "./overview.js";
import { notify } from "./page.js";
import * as player from "./player.js";
import { ask, onOverview } from "./server.js";

const POLL_MS = 3000;
const REST = 5; // a task that took a second is not repeated for five, so that training keeps its time
let checking;

onOverview(async (data, before) => {
  const isNew = data.epoch !== before.epoch;
  showOverview(data);
  if (isNew) changeOver(data, before);
  if (player.hasStep()) player.refresh();
  else if (data.size) await player.start(placeOf(location.href));
  if (!data.problem) refreshEpisodes().catch(notify);
  // The checks come last, so that they never delay the first step.
  if (!checking) checking = repeat(check);
  else if (isNew) check();
});

function changeOver(data, before) {
  player.reset(data.live);
  resetEpisodes();
  resetChecks(!data.problem);
  if (!before.epoch) return;
  forgetAddress(); // it names a step of the buffer before
  if (!data.problem) notify("the buffer was cleared or replaced");
}

// Runs `task` for good, but not while the page is hidden.
async function repeat(task) {
  for (;;) {
    const start = performance.now();
    const succeeded = await task();
    const rest = Math.max(POLL_MS, succeeded ? REST * (performance.now() - start) : 0);
    do await new Promise((resume) => setTimeout(resume, rest));
    while (document.hidden);
  }
}

repeat(() => ask("overview").catch((error) => error.outdated || showLost()));
