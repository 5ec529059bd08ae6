// The episode list. The server sorts it and sends a page at a time.

import { $, ask, count, el, link, notify, short, signClass } from "./page.js";

const view = { sort: "number", descending: 0, page: 0 };
const headings = document.querySelectorAll("th[data-sort]");
let rows = [];
let current; // the episode in the player
let latest = 0;

export async function loadEpisodes(around) {
  const request = ++latest;
  const data = await ask("episodes", { ...view, around });
  if (request !== latest) return;
  view.page = data.page;
  rows = data.rows.map((episode) => ({ episode, element: makeRow(episode) }));
  $("episodes").replaceChildren(...rows.map((row) => row.element));
  $("pager").hidden = data.pages === 1;
  $("page").textContent = `Page ${count(data.page + 1)} of ${count(data.pages)}`;
  $("page-back").disabled = data.page === 0;
  $("page-on").disabled = data.page === data.pages - 1;
  for (const heading of headings) {
    heading.ariaSort = heading.dataset.sort !== view.sort ? null : view.descending ? "descending" : "ascending";
  }
  mark();
}

export async function selectEpisode(episode) {
  const changed = !current || !isSame(current, episode);
  current = episode;
  if (!changed) return;
  if (!mark()) await loadEpisodes(episode.last);
  const [row, box] = [mark(), $("episodes").closest(".scroll")];
  if (row && (row.offsetTop < box.scrollTop + 30 || row.offsetTop > box.scrollTop + box.clientHeight - 30)) {
    box.scrollTop = row.offsetTop - box.clientHeight / 2;
  }
}

// In a live buffer an episode's number, start and end all move.
const isSame = (a, b) => a.stream === b.stream && a.first <= b.last && b.first <= a.last;

function mark() {
  for (const { episode, element } of rows) element.ariaCurrent = Boolean(current) && isSame(episode, current);
  return rows.find((row) => row.element.ariaCurrent === "true")?.element;
}

function makeRow(episode) {
  const length = el("td", "", `${episode.has_start ? "" : "…"}${count(episode.length)}`);
  if (!episode.has_start) length.title = "Its start has been evicted";
  const opener = link(episode.first, count(episode.number));
  const row = el(
    "tr",
    "",
    el("td", "", opener),
    el("td", "faint", episode.stream),
    length,
    el("td", signClass(episode.return), short(episode.return)),
    el("td", episode.ending === "unflagged reset" ? "warn" : "faint", episode.ending),
  );
  row.onclick = (event) => event.target === opener || opener.click();
  return row;
}

function change(settings) {
  Object.assign(view, settings);
  $("episodes").closest(".scroll").scrollTop = 0;
  loadEpisodes().catch(notify);
}

for (const heading of headings) {
  const sort = heading.dataset.sort;
  heading.onclick = () => change({ sort, descending: sort === view.sort ? 1 - view.descending : 1, page: 0 });
}
$("page-back").onclick = () => change({ page: view.page - 1 });
$("page-on").onclick = () => change({ page: view.page + 1 });
