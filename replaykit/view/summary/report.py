"""A buffer's figures and warnings, for a terminal, a program or a notebook."""

import dataclasses
import html
import sys
from typing import Any

from replaykit.buffers import ObjectBuffer, ReplayBuffer
from replaykit.buffers.estimate import dense_gain
from replaykit.buffers.inside.reader import Reader
from replaykit.view.catalog import Catalog
from replaykit.view.labels import printable
from replaykit.view.parts import kind_of
from replaykit.view.pictures import drawing
from replaykit.view.pictures.files import data_url
from replaykit.view.summary import checks
from replaykit.view.summary.overview import facts, overview


class Summary:
    """Prints as a table, and renders in a notebook. `data` holds the figures as JSON data."""

    def __init__(self, data: dict[str, Any], buffer: Any) -> None:
        self.data, self._buffer = data, buffer

    def __repr__(self) -> str:
        lines = [f"{name:14}{text}" for name, text in facts(self.data)]
        return "\n".join(map(printable, [*lines, "", *self._verdict()]))

    def _repr_html_(self) -> str:
        cell = 'style="text-align:left;padding:2px 12px 2px 0"'
        rows = "".join(
            f"<tr><th {cell}>{name}</th><td {cell}>{_escape(text)}</td></tr>"
            for name, text in facts(self.data)
        )
        colour = "#c2410c" if self.data["warnings"] else "inherit"
        verdict = "<br>".join(map(_escape, self._verdict()))
        # These classes keep MathJax from reading dollar signs as formulas.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<table>{rows}</table><p style="color:{colour}">{verdict}</p>{self._picture()}</div>'
        )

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
        if not isinstance(self._buffer, ReplayBuffer) or not len(self._buffer):
            return ""
        try:
            source = data_url(drawing.step_image(self._buffer, -1))
        except ImportError:  # the figures do not need OpenCV
            return ""
        return f'<img alt="The newest step" style="max-width:100%" src="{source}">'


def summary(buffer: ReplayBuffer | ObjectBuffer, *, thorough: bool = False) -> Summary:
    """What `buffer` holds and what looks wrong in it, as `replaykit info` reports.

    Vectors, actions, extras, rewards, flags and priorities are checked on every step. In a large
    buffer, pictures and graphs are checked on a sample, and the summary says so. With `thorough`,
    those that could hold a NaN are read in full too, and the dense codec is tried on a few steps.
    """
    if isinstance(buffer, ReplayBuffer):
        data = overview(buffer, Catalog(buffer)) | checks.check(buffer, thorough=thorough)
        return Summary(data | {"dense_gain": dense_gain(buffer) if thorough else None}, buffer)
    if not isinstance(buffer, ObjectBuffer):
        raise ValueError(f"this needs a replay or object buffer, got {kind_of(buffer)}")
    access = Reader(buffer)
    with access.held():
        found = checks.check_priorities(access.ids(), access.priorities())
    warnings = [*map(dataclasses.asdict, found)]
    return Summary(overview(buffer, None) | {"warnings": warnings}, buffer)


def show_in_notebooks() -> None:
    """Make the summary a buffer's own display, if IPython is running."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        formatter = shell.display_formatter.formatters["text/html"]
        for kind in (ReplayBuffer, ObjectBuffer):
            formatter.for_type(kind, lambda buffer: summary(buffer)._repr_html_())


def _escape(text: str) -> str:
    return html.escape(printable(text))
