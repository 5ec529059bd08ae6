// The episode list. The server sorts it and sends a page at a time.

import { link } from "./address.js";
import { $, count, el, notify, short, signClass } from "./page.js";
import { keyed, patch } from "./patch.js";
import { ask, isBehind } from "./server.js";

const view = { sort: "number", descending: 0, page: 0 };
const headings = document.querySelectorAll("th[data-sort]");
let list; // the answer on screen
let episodes = []; // its rows
let current; // the episode in the player
let tracking = false; // whether the page is the one with `current`; turning or sorting ends that
let latest = 0;
let keys = 0;

export function resetEpisodes() {
  [list, episodes, current, tracking, view.page] = [undefined, [], undefined, false, 0];
  showRows();
}

export async function refreshEpisodes() {
  if (isBehind(list)) await load();
}

async function load() {
  const request = ++latest;
  const data = await ask("episodes", { ...view, around: tracking ? current.last : undefined });
  if (request !== latest) return;
  const wasListed = isListed();
  [list, view.page] = [data, data.page];
  episodes = data.rows.map((row) => ({ ...row, key: episodes.find((old) => isSame(old, row))?.key ?? keys++ }));
  $("partial-note").hidden = episodes.every((episode) => episode.whole);
  $("pager").hidden = data.pages === 1;
  $("page").textContent = `Page ${count(data.page + 1)} of ${count(data.pages)}`;
  // A button that is really disabled would lose the keyboard's focus.
  $("page-back").ariaDisabled = data.page === 0;
  $("page-on").ariaDisabled = data.page === data.pages - 1;
  for (const heading of headings) {
    heading.ariaSort = heading.dataset.sort !== view.sort ? null : view.descending ? "descending" : "ascending";
  }
  showRows();
  if (tracking && !wasListed) scrollToCurrent();
}

export async function selectEpisode(episode) {
  const changed = !current || !isSame(current, episode);
  current = episode;
  if (!changed) return;
  tracking = true;
  if (!isListed()) return load();
  showRows();
  scrollToCurrent();
}

function scrollToCurrent() {
  const [row, box] = [$("episodes").querySelector('[aria-current="true"]'), $("episodes").closest(".scroll")];
  if (row && (row.offsetTop < box.scrollTop + 30 || row.offsetTop > box.scrollTop + box.clientHeight - 30)) {
    box.scrollTop = row.offsetTop - box.clientHeight / 2;
  }
}

// In a live buffer an episode's number, start and end all move.
const isSame = (a, b) => a.stream === b.stream && a.first <= b.last && b.first <= a.last;
const isListed = () => Boolean(current) && episodes.some((other) => isSame(other, current));

const showRows = () => patch($("episodes"), ...episodes.map(makeRow));

function makeRow(episode) {
  const length = el("td", "", `${episode.has_start ? "" : "…"}${count(episode.length)}`);
  if (!episode.has_start) length.title = "Its start has been evicted";
  // Its first steps may have been evicted by the time of a click.
  const start = { id: episode.last, jump: "start" };
  const sum = el("td", episode.whole ? signClass(episode.return) : "partial", short(episode.return), episode.whole ? "" : "*");
  sum.title = episode.return;
  const row = el(
    "tr",
    "",
    el("td", "", link(start, count(episode.number))),
    el("td", "faint", episode.stream),
    length,
    sum,
    el("td", episode.ending === "unflagged reset" ? "warn" : "faint", episode.ending),
  );
  row.ariaCurrent = Boolean(current) && isSame(episode, current);
  return keyed(episode.key, row);
}

function change(settings) {
  Object.assign(view, settings);
  tracking = false;
  $("episodes").closest(".scroll").scrollTop = 0;
  load().catch(notify);
}

for (const heading of headings) {
  const sort = heading.dataset.sort;
  heading.onclick = () => change({ sort, descending: sort === view.sort ? 1 - view.descending : 1, page: 0 });
}
$("episodes").onclick = ({ target }) => target.closest("a") || target.closest("tr")?.querySelector("a").click();
$("page-back").onclick = () => change({ page: view.page - 1 });
$("page-on").onclick = () => change({ page: view.page + 1 });
