// Opening the page, and keeping up with a live buffer.

import { loadEpisodes } from "./episodes.js";
import { showChecks, showOverview } from "./overview.js";
import { $, ask, notify } from "./page.js";
import * as player from "./player.js";

const POLL_MS = 3000;
const CHECK_EVERY = 10; // polls

const linkedStep = () => new URLSearchParams(location.hash.slice(1)).get("step") ?? undefined;

async function update(round) {
  const data = await ask("overview");
  showOverview(data);
  await loadEpisodes();
  $("empty").hidden = data.size > 0;
  if (!data.size) $("player").hidden = true;
  else if (player.hasStep()) player.refresh();
  else await player.open(linkedStep());
  if (round % CHECK_EVERY === 0) showChecks(await ask("checks"));
  return data.live;
}

// Each poll takes a little time from training, so a hidden page makes none.
async function follow() {
  for (let round = 0; await update(round); round++) {
    do await new Promise((resume) => setTimeout(resume, POLL_MS));
    while (document.hidden);
  }
}

window.onhashchange = () => player.open(linkedStep());
follow().catch((error) => {
  notify(error);
  Object.assign($("live"), { textContent: "stopped", className: "tag faint" });
});
