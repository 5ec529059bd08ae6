"""What a reader hands back, and what readers share."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space

from replaykit.buffers import ReplayBuffer
from replaykit.schema.steps import MAX_STEP_BYTES, infer_space

MAX_EXPANSION = 1100  # deflate shrinks nothing by more than 1,032 times


@dataclasses.dataclass
class Source:
    kind: str
    buffer: ReplayBuffer
    notes: list[str] = dataclasses.field(default_factory=list)
    name: str = ""


def widest_space(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> Space:
    """The space of values that came without one."""
    if dtype.kind == "U" and not shape:
        return infer_space(name, "")
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {dtype} values, not numbers")
    if (size := dtype.itemsize * math.prod(shape)) > MAX_STEP_BYTES:
        raise ValueError(f"one of {name} takes {size:,} bytes; the limit is {MAX_STEP_BYTES:,}")
    return infer_space(name, np.zeros(shape, dtype))


def inferred_buffer(capacity: int, spaces: list[Space], extras: Any = None) -> ReplayBuffer:
    buffer = ReplayBuffer(capacity, *spaces, extras=extras)
    buffer._inferred = [True, True]
    return buffer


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
