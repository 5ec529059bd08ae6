"""Flags from a dataclass, with a mistake reported as one line."""

import contextlib
import io
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import tyro

T = TypeVar("T")


def parse(options: type[T], argv: Sequence[str], command: str, **kwargs: Any) -> T:
    """Fill the dataclass `options` from `argv`; `kwargs` go to `tyro.cli`."""
    report = io.StringIO()
    try:
        with contextlib.redirect_stderr(report):
            return tyro.cli(options, args=list(argv), prog=f"replaykit {command}", **kwargs)
    except SystemExit as stop:
        if not stop.code:
            raise
    # tyro draws a titled box that ends with a pointer to the help text.
    lines = re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]", "", report.getvalue()).splitlines()
    cause = " ".join(lines[1:]).split("For full helptext")[0].strip()
    raise ValueError(f"{cause} (see replaykit {command} --help)")
