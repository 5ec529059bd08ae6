"""A buffer's figures and warnings, for a terminal, a program or a notebook."""

import dataclasses
import html
import sys

from replaykit.buffers import ObjectBuffer, ReplayBuffer
from replaykit.buffers.estimate import dense_gain
from replaykit.buffers.replay import Replay
from replaykit.view.folders import idle_since
from replaykit.view.labels import Json, printable
from replaykit.view.parts import find_parts
from replaykit.view.pictures import drawing
from replaykit.view.pictures.files import data_url
from replaykit.view.sources import buffers_of
from replaykit.view.summary import checks
from replaykit.view.summary.overview import facts, object_figures, survey


class Summary:
    """Figures and warnings, which print as a table and render in a notebook.

    Attributes:
        data: The same as JSON data. For several buffers it has each one's under `"buffers"`, by
            name, and under `"warnings"` those of them all.
    """

    def __init__(self, data: Json, buffers: dict[str, ReplayBuffer]) -> None:
        self.data, self._buffers = data, buffers

    def __repr__(self) -> str:
        if "buffers" in self.data:
            sections = [f"== {printable(name)}\n{one}" for name, one in self._each().items()]
            return "\n\n".join(sections) or "There is no buffer yet."
        lines = [f"{name:14}{text}" for name, text in facts(self.data)]
        return "\n".join(map(printable, [*lines, "", *self._verdict()]))

    def _repr_html_(self) -> str:
        if "buffers" in self.data:
            each = self._each().items()
            body = "".join(f"<h4>{_escape(name)}</h4>{one._repr_html_()}" for name, one in each)
        else:
            body = self._table() + self._picture()
        # These classes keep MathJax from reading dollar signs as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def _each(self) -> dict[str, "Summary"]:
        found = self.data["buffers"].items()
        return {name: Summary(data, {name: self._buffers[name]}) for name, data in found}

    def _table(self) -> str:
        cell = 'style="text-align:left;padding:2px 12px 2px 0"'
        rows = "".join(
            f"<tr><th {cell}>{name}</th><td {cell}>{_escape(text)}</td></tr>"
            for name, text in facts(self.data)
        )
        colour = "#c2410c" if self.data["warnings"] else "inherit"
        verdict = "<br>".join(map(_escape, self._verdict()))
        return f'<table>{rows}</table><p style="color:{colour}">{verdict}</p>'

    def _verdict(self) -> list[str]:
        lines = [
            "warning: {message} (steps: {count:,}, first id: {first_id})".format_map(warning)
            for warning in self.data["warnings"]
        ] or ["Nothing looks wrong."]
        if sample := self.data.get("sample"):
            lines.append(sample["message"])
            if sample["may_hide_nan"]:
                lines.append("To look for NaN in every step, use summary(buffer, thorough=True).")
        return lines

    def _picture(self) -> str:
        buffer = next(iter(self._buffers.values()), None)
        if buffer is None or not len(buffer):
            return ""
        try:
            source = data_url(drawing.step_image(buffer, -1))
        except ImportError:  # the figures do not need OpenCV
            return ""
        return f'<img alt="The newest step" style="max-width:100%" src="{source}">'


def summary(buffer: Replay | ObjectBuffer, *, thorough: bool = False) -> Summary:
    """What `buffer` holds and what looks wrong in it, as `replaykit info` reports.

    Vectors, actions, extras, rewards, flags and priorities are checked on every step. In a large
    buffer, pictures and graphs are checked on a sample, and the summary says so.

    Args:
        buffer: Any `Replay` whose steps are on this machine, or an object buffer. Each buffer
            under a mixture or a followed folder is summed up by itself.
        thorough: Whether to read every step of a leaf that could hold a NaN, and to try the dense
            codec on a few steps.
    """
    if isinstance(buffer, ObjectBuffer):
        return Summary(_of_objects(buffer), {})
    buffers = buffers_of(buffer)
    return Summary(joined({name: _of_steps(b, thorough) for name, b in buffers.items()}), buffers)


def joined(each: dict[str, Json]) -> Json:
    """The `data` of a summary, from that of each of its buffers."""
    if len(each) == 1:
        return next(iter(each.values()))
    warnings = [
        w | {"buffer": name} for name, data in each.items() for w in data.get("warnings", ())
    ]
    return {"buffers": each, "warnings": warnings}


def show_in_notebooks() -> None:
    """Make the summary a buffer's own display, if IPython is running."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        formatter = shell.display_formatter.formatters["text/html"]
        for kind in (ReplayBuffer, ObjectBuffer):
            formatter.for_type(kind, lambda buffer: summary(buffer)._repr_html_())


def _of_steps(buffer: ReplayBuffer, thorough: bool) -> Json:
    catalog, figures = survey(buffer)
    found = checks.check(buffer, catalog, find_parts(buffer), thorough=thorough)
    gain = dense_gain(buffer) if thorough else None
    return figures | found | {"dense_gain": gain, "idle_since": idle_since(buffer)}


def _of_objects(buffer: ObjectBuffer) -> Json:
    with buffer.core.held():
        ids = buffer.core.ring.ids()
        priorities = buffer.core.priorities(ids) if buffer.prioritized else None
        found = checks.check_priorities(ids, priorities)
        return object_figures(buffer, priorities) | {"warnings": [*map(dataclasses.asdict, found)]}


def _escape(text: str) -> str:
    return html.escape(printable(text))
