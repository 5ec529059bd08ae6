"""Flags from a dataclass, with a mistake reported as one line."""

import contextlib
import decimal
import io
from collections.abc import Sequence
from typing import TypeVar

import tyro
from rich.text import Text
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

T = TypeVar("T")

_MAX_DIGITS = 40  # 1e999999999 would take minutes to write out
_BOX_DRAWING = dict.fromkeys(range(0x2500, 0x2580), " ")
_REGISTRY = ConstructorRegistry()


def parse(options: type[T], argv: Sequence[str], command: str, default: T | None = None) -> T:
    """Fill the dataclass `options` from `argv`, and the rest from `default` if it is given."""
    report = io.StringIO()
    try:
        with contextlib.redirect_stderr(report):
            name = f"replaykit {command}"
            given = tyro.MISSING_NONPROP if default is None else default
            return tyro.cli(options, args=list(argv), prog=name, registry=_REGISTRY, default=given)
    except SystemExit as stop:
        if not stop.code:
            raise
    # tyro's own words, without their colours and the frame, whose top holds only a title.
    words = Text.from_ansi(report.getvalue()).plain.partition("\n")[2]
    raise ValueError(words.translate(_BOX_DRAWING))


def whole_number(text: str) -> int:
    """The integer that `text` spells exactly, such as 1000000, 1_000_000, 1e6 or 2.5e5."""
    with contextlib.suppress(decimal.InvalidOperation):
        value = decimal.Decimal(text)
        if value.is_finite() and value.adjusted() >= _MAX_DIGITS:
            raise ValueError(f"{text[:50]!r} is too large")
        if value.is_finite() and value == value.to_integral_value():
            return int(value)
    raise ValueError(f"{text[:50]!r} is not a whole number such as 1000000, 1_000_000 or 1e6")


@_REGISTRY.primitive_rule
def _whole_numbers(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[int] | None:
    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: whole_number(words[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )
