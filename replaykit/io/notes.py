"""The words of a conversion's notes."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def count_rounded(values: Any, dtype: Any = np.float32) -> int:
    """How many values change on the way to a float `dtype`, by default that of rewards."""
    values = np.asarray(values)
    if values.dtype == dtype:
        return 0
    with np.errstate(over="ignore"):
        return int(np.count_nonzero((values.astype(dtype) != values) & ~np.isnan(values)))


def rounding_notes(count: int) -> list[str]:
    return [f"{counted(count, 'reward')} rounded to float32"] if count else []


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[Any]) -> str:
    shown = [str(name)[:60] for name in names]
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8:,} more" if len(shown) > 8 else "")
