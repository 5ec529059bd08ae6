"""The words of a conversion's notes and errors."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np


def count_rounded(values: np.ndarray, dtype: np.dtype | type = np.float32) -> int:
    """How many values change on the way to a float `dtype`, by default that of rewards."""
    if values.dtype == dtype:
        return 0
    with np.errstate(over="ignore"):
        return int(np.count_nonzero((values.astype(dtype) != values) & ~np.isnan(values)))


@contextlib.contextmanager
def named(place: str) -> Iterator[None]:
    """Put `place`, such as a file or an episode, in front of an error about it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[object]) -> str:
    shown = [str(name)[:60] for name in names]
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8:,} more" if len(shown) > 8 else "")
