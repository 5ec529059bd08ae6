"""The eight symmetries of a board, applied to a position and its policy together."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from replaykit.selfplay.experience import Experience

if TYPE_CHECKING:
    import torch

    Array: TypeAlias = np.ndarray | torch.Tensor

_MIRROR = 4


def apply_symmetry(state: Any, policy: Any, k: int) -> tuple[Any, Any]:
    """Return new copies of `state` and `policy` under symmetry `k`.

    The board is mirrored left to right if `k >= 4`, then given `k % 4` quarter turns
    anticlockwise. Arrays stay arrays and tensors stay tensors, with their dtype and device.

    Args:
        state: A board of shape (C, H, W) or (H, W). Quarter turns need H == W.
        policy: One entry per cell, as (H * W,) or (H, W); or (H * W + 1,) with a trailing pass
            move, which stays put; or one per column, (W,), which allows only k = 0 and 4.
        k: 0 to 7, where 0 changes nothing.
    """
    if not isinstance(k, int | np.integer) or not 0 <= k < 8:
        raise ValueError(f"k must be an integer from 0 to 7, not {k!r}")
    state, policy = _indexable(state), _indexable(policy)
    allowed = _symmetries(state, policy)
    if k not in allowed:
        raise ValueError(
            f"symmetry {k} does not fit a board of shape {tuple(state.shape)} with a policy of "
            f"shape {tuple(policy.shape)}: only {allowed} do"
        )
    height, width = state.shape[-2:]
    cells = _sources(height, width, int(k))
    flat = policy.reshape(-1)
    moves = _sources(1, width, int(k)) if len(flat) < len(cells) else cells
    if len(flat) > len(cells):
        moves = np.append(cells, len(cells))
    return _take(state, cells), flat[moves].reshape(policy.shape)


def random_symmetry(experience: Experience, rng: np.random.Generator) -> Experience:
    """Turn and mirror a position at random, as its shapes allow. Use it as a `transform`."""
    allowed = _symmetries(*_position(experience))
    return _moved(experience, allowed[rng.integers(len(allowed))])


def random_mirror(experience: Experience, rng: np.random.Generator) -> Experience:
    """Mirror a position half of the time: a `transform` for games with an up and a down."""
    return _moved(experience, _MIRROR * int(rng.integers(2)))


def _moved(experience: Experience, k: int) -> Experience:
    state, policy = apply_symmetry(*_position(experience), k)
    if hasattr(experience, "_replace"):
        return experience._replace(state=state, policy=policy)
    return dataclasses.replace(experience, state=state, policy=policy)


def _position(experience: Experience) -> tuple["Array", "Array"]:
    if not (hasattr(experience, "state") and hasattr(experience, "policy")):
        raise TypeError(f"expected an Experience, not a {type(experience).__name__}")
    return _indexable(experience.state), _indexable(experience.policy)


def _indexable(value: Any) -> Any:
    return value if hasattr(value, "detach") else np.asarray(value)


def _symmetries(state: "Array", policy: "Array") -> tuple[int, ...]:
    """The values of k that keep both shapes."""
    if state.ndim not in (2, 3):
        raise ValueError(f"a board has shape (C, H, W) or (H, W), not {tuple(state.shape)}")
    height, width = state.shape[-2:]
    shape = tuple(policy.shape)
    if shape in ((height * width,), (height * width + 1,), (height, width)):
        return tuple(range(0, 8, 1 if height == width else 2))
    if shape == (width,):
        return (0, _MIRROR)
    raise ValueError(
        f"a policy of shape {shape} does not fit a {height}x{width} board (channels come first): "
        f"expected {height * width} cells, {height * width + 1} with a pass, or {width} columns"
    )


@functools.lru_cache(maxsize=256)
def _sources(height: int, width: int, k: int) -> np.ndarray:
    """For each cell of the new board, its flat index on the old one."""
    grid = np.arange(height * width).reshape(height, width)
    return np.rot90(np.fliplr(grid) if k >= _MIRROR else grid, k % 4).flatten()


def _take(state: "Array", cells: np.ndarray) -> "Array":
    moved = state.reshape(-1, len(cells))[:, cells].reshape(state.shape)
    return np.ascontiguousarray(moved) if isinstance(moved, np.ndarray) else moved.contiguous()
