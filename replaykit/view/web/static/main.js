// Opening the page, and keeping up with a live buffer.

import { placeOf } from "./address.js";
import { showChecks, showFailure } from "./checks.js";
import "./controls.js";
import { loadEpisodes } from "./episodes.js";
import { showOverview } from "./overview.js";
import { $, ask, notify } from "./page.js";
import * as player from "./player.js";

const POLL_MS = 3000;
const REST = 5; // a task that took a second is not repeated for five, so that training keeps its time
let live = false;
let epoch; // it changes when the buffer is cleared, or another is served in its place
let thorough = false;
let checking;

async function update() {
  const data = await ask("overview");
  live = data.live;
  showOverview(data);
  $("empty").hidden = data.size > 0;
  if (!data.size || data.epoch !== epoch) player.reset(live);
  epoch = data.epoch;
  if (player.hasStep()) player.refresh();
  else if (data.size) await player.open(placeOf(location.href));
  await loadEpisodes();
  checking ??= repeat(check, showFailure);
  return live || (data.size > 0 && !player.hasStep());
}

async function check() {
  showChecks(await ask("checks", { thorough: Number(thorough) }, { slow: true }));
  return live;
}

// Runs `task` until it returns false. A task that fails is tried again, and a hidden page waits.
async function repeat(task, onError) {
  for (;;) {
    const start = performance.now();
    let rest = POLL_MS;
    try {
      if (!(await task())) return;
      rest = Math.max(POLL_MS, REST * (performance.now() - start));
    } catch (error) {
      onError(error);
    }
    do await new Promise((resume) => setTimeout(resume, rest));
    while (document.hidden);
  }
}

$("check-all").onclick = () => {
  thorough = true;
  $("check-all").textContent = "Reading…";
  check()
    .catch(notify)
    .finally(() => ($("check-all").textContent = "Read every step"));
};

repeat(update, (error) => {
  Object.assign($("live"), { hidden: false, textContent: "reconnecting…", className: "tag warn" });
  notify(error);
});
