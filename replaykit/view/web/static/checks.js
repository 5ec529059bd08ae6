// The verdict, the warnings, and what was only sampled.

import { link } from "./address.js";
import { $, el, plural, showTag } from "./page.js";
import { keyed, patch } from "./patch.js";
import { ask } from "./server.js";

let hasBuffer = false;
let thorough = false;

export function resetChecks(isThere) {
  [hasBuffer, thorough] = [isThere, false];
  showTag("verdict", hasBuffer && "checking…");
  $("warnings").hidden = $("sample").hidden = true;
  patch($("warnings"));
}

// Says whether it got an answer. The server checks each version of the buffer only once.
export async function check() {
  try {
    if (hasBuffer) showChecks(await ask("checks", { thorough: Number(thorough) }, { slow: true }));
    return true;
  } catch (error) {
    if (!error.outdated && !error.unreachable) showFailure(error);
    return false;
  }
}

function showChecks({ warnings, steps_checked: checked, sample, live }) {
  const clean = !checked ? "nothing to check" : sample ? "nothing looks wrong in a sample" : "nothing looks wrong";
  if (warnings.length) showTag("verdict", plural(warnings.length, "warning"), "warn");
  else showTag("verdict", clean, "good");
  $("warnings").hidden = !warnings.length;
  patch($("warnings"), ...warnings.map((warning) => row(warning, live)));
  $("sample").hidden = !sample;
  patch($("sample-note"), sample?.message ?? "");
  $("check-all").hidden = !sample?.may_hide_nan;
}

function showFailure(error) {
  showTag("verdict", "not checked", "warn");
  patch($("sample-note"), `The checks could not finish: ${error.message}`);
  [$("sample").hidden, $("check-all").hidden] = [false, true];
}

// A live buffer evicts the first step soon. If the newest is gone too, the server finds another.
function row({ kind, message, count, first_id: first, last_id: last, leaf, component }, live) {
  const place = live ? { id: last, leaf, fault: kind } : { id: first, leaf, component };
  const steps = el("span", "faint", ` · ${plural(count, "step")}, ${live ? "newest" : "first"} at `);
  return keyed(`${kind} ${leaf}`, el("li", "", message, steps, link(place, `id ${place.id}`)));
}

$("check-all").onclick = async () => {
  thorough = true;
  $("check-all").textContent = "Reading…";
  await check();
  $("check-all").textContent = "Read every step";
};
