// What the keys, buttons and links do to the player.

import { listen } from "./address.js";
import { $, notify } from "./page.js";
import { follow, isBusy, jump, move, open, previousEpisode, seek, showPlace, togglePlay } from "./player.js";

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
  h: () => jump("highest"),
  l: () => jump("lowest"),
  p: () => jump("priority"),
};

document.onkeydown = (event) => {
  const action = KEYS[event.key.toLowerCase()];
  // Many keyboards need Alt or AltGr for the brackets.
  const shortcut = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(event.key);
  const taken = event.target.matches?.("#step-id, select") || (event.key === " " && event.target instanceof HTMLButtonElement);
  if (!action || shortcut || taken) return;
  event.preventDefault();
  if (!(event.repeat && isBusy())) action(event); // a held key must not run ahead of the picture
};

listen(open, follow);
$("back").onclick = () => move(-1);
$("on").onclick = () => move(1);
$("play").onclick = togglePlay;
$("recent").onclick = () => follow({});
for (const button of $("jumps").children) button.onclick = () => jump(button.id.replace("jump-", ""));
$("scrubber").oninput = ({ target: { valueAsNumber } }) => seek(() => valueAsNumber);
$("step-id").onblur = () => showPlace();
$("go").onsubmit = (event) => {
  event.preventDefault();
  const id = $("step-id").value.replaceAll(",", "").trim();
  $("step-id").blur();
  follow({ id });
};
$("link").onclick = (event) => {
  event.preventDefault();
  navigator.clipboard.writeText($("link").href).then(() => notify("link copied"), notify);
};
