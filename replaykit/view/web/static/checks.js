// The verdict, the warnings, and what was only sampled.

import { link } from "./address.js";
import { $, el, plural } from "./page.js";
import { keyed, patch } from "./patch.js";

export function showChecks({ warnings, steps_checked: checked, sample }) {
  const clean = !checked ? "nothing to check" : sample ? "nothing looks wrong in a sample" : "nothing looks wrong";
  $("verdict").textContent = warnings.length ? plural(warnings.length, "warning") : clean;
  $("verdict").className = `tag ${warnings.length ? "warn" : "good"}`;
  $("warnings").hidden = !warnings.length;
  patch($("warnings"), ...warnings.map(row));
  $("sample").hidden = !sample;
  patch($("sample-note"), sample?.message ?? "");
  $("check-all").hidden = !sample?.may_hide_nan;
}

export function showFailure(error) {
  Object.assign($("verdict"), { textContent: "not checked", className: "tag warn" });
  patch($("sample-note"), `The checks could not finish: ${error.message}`);
  [$("sample").hidden, $("check-all").hidden] = [false, true];
}

function row({ kind, message, count, first_id: id, leaf, component }) {
  const steps = el("span", "faint", ` · ${plural(count, "step")}, first at `);
  return keyed(`${kind} ${leaf}`, el("li", "", message, steps, link({ id, leaf, component }, `id ${id}`)));
}
