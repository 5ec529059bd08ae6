"""One searched value, and its place in the unit cube that the model sees.

A trial stores a code for each dimension: a number itself, or the index of a category.
"""

import math
import numbers
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

_LARGEST_INTEGER = 2**52  # floats count exactly this far


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high` inclusive; with `step`, only its multiples."""

    low: float
    high: float
    log: bool = False
    integer: bool = False
    step: float = 0

    width = 1

    def __post_init__(self) -> None:
        ends = f"{self.low!r:.30} and {self.high!r:.30}"
        limit = _LARGEST_INTEGER if self.integer else 1e300
        if not all(is_number(x) and abs(x) <= limit for x in (self.low, self.high, self.step)):
            raise ValueError(f"the ends of a range must be numbers within {limit:.0e}, not {ends}")
        if self.low > self.high:
            raise ValueError(f"a range goes from low to high, but its ends are {ends}")
        if self.log and self.low <= 0:
            raise ValueError(f"the ends of a log range must be above 0, not {ends}")
        if self.integer and (self.low % 1 or self.high % 1):
            raise ValueError(f"the ends of an integer range must be whole, not {ends}")
        for name in ("low", "high", "step"):
            object.__setattr__(self, name, float(getattr(self, name)))

    @property
    def size(self) -> float:
        """How many values there are."""
        if self.step:
            return round((self.high - self.low) / self.step) + 1
        return 1 if self.low == self.high else math.inf

    def codes(self) -> np.ndarray:
        return self._rounded(np.linspace(self.low, self.high, int(self.size)))

    def encode(self, codes: np.ndarray) -> np.ndarray:
        low, high = self._edges()
        return ((self._scaled(codes) - low) / (high - low or 1))[:, None]

    def decode(self, columns: np.ndarray) -> np.ndarray:
        (low, high), unit = self._edges(), columns[:, 0]
        scaled = low + unit * (high - low)
        codes = np.exp(scaled) if self.log else scaled
        return self._rounded(np.select([unit <= 0, unit >= 1], [self.low, self.high], codes))

    def value(self, code: float) -> float:
        return int(code) if self.integer else float(code)

    def code(self, value: object) -> float:
        if not (is_number(value) and self.low <= value <= self.high):
            raise ValueError(f"{reprlib.repr(value)} is not from {self.low:g} to {self.high:g}")
        if self.step and abs(value / self.step - round(value / self.step)) > 1e-6:
            raise ValueError(f"{value} is not a multiple of {self.step:g}")
        return float(value)

    def _edges(self) -> tuple[float, float]:
        # Half a step beyond each end, so that the ends are drawn as often as their neighbours.
        low, high = self._scaled(np.array([self.low - self.step / 2, self.high + self.step / 2]))
        return low, high

    def _scaled(self, codes: np.ndarray) -> np.ndarray:
        return np.log(codes) if self.log else codes

    def _rounded(self, codes: np.ndarray) -> np.ndarray:
        codes = np.round(codes / self.step) * self.step if self.step else codes
        return np.clip(codes, self.low, self.high)


@dataclass(frozen=True, eq=False)
class Choice:
    """Unordered options, a column each. A constant is a choice of one, and has no column."""

    options: Sequence[object]

    def __post_init__(self) -> None:
        if not 1 <= len(self.options) <= 1000:
            raise ValueError(f"there must be 1 to 1,000 categories, not {len(self.options)}")
        # Ray users weight an option by repeating it, which here would only make duplicates.
        distinct = [x for i, x in enumerate(self.options) if self.code(x) == i]
        object.__setattr__(self, "options", distinct)

    @property
    def size(self) -> int:
        return len(self.options)

    @property
    def width(self) -> int:
        return self.size if self.size > 1 else 0

    def codes(self) -> np.ndarray:
        return np.arange(self.size)

    def encode(self, codes: np.ndarray) -> np.ndarray:
        return (codes[:, None] == np.arange(self.width)).astype(float)

    def decode(self, columns: np.ndarray) -> np.ndarray:
        return columns.argmax(1) if self.width else np.zeros(len(columns))

    def value(self, code: float) -> object:
        return self.options[int(code)]

    def code(self, value: object) -> float:
        for index, option in enumerate(self.options):
            if _same(option, value):
                return index
        raise ValueError(f"{reprlib.repr(value)} is not one of {reprlib.repr(self.options)}")


Dimension = Range | Choice


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, bool) != isinstance(second, bool):
        return False
    return first is second or bool(np.array_equal(first, second))
