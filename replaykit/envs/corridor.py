"""A corridor whose values are known, as a vector or as a picture."""

import gymnasium as gym
import numpy as np

_SIDE = 40


class Corridor(gym.Env):
    """Start at the left of `length` cells; 0 steps left, 1 right; leaving at the right pays 1.

    The best value of cell i is gamma^(length - 1 - i). The observation is the cell, one-hot,
    or with `pixels` a (1, 40, 40) picture of it.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self, length: int = 4, *, pixels: bool = False, render_mode: str | None = None
    ) -> None:
        if not 1 <= length <= _SIDE:
            raise ValueError(f"length must be from 1 to {_SIDE}, not {length}")
        self.length, self.pixels, self.render_mode = length, pixels, render_mode
        self.action_space = gym.spaces.Discrete(2)
        self.observation_space = (
            gym.spaces.Box(0, 255, (1, _SIDE, _SIDE), np.uint8)
            if pixels
            else gym.spaces.Box(0, 1, (length,), np.float32)
        )
        self._cell = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        self._cell = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        self._cell = max(0, self._cell + (1 if action else -1))
        left = self._cell >= self.length
        return self._observe(), float(left), left, False, {}

    def render(self) -> np.ndarray | None:
        return np.repeat(self._picture()[..., None], 3, axis=2) if self.render_mode else None

    def _observe(self) -> np.ndarray:
        if self.pixels:
            return self._picture()[None]
        return (np.arange(self.length) == self._cell).astype(np.float32)

    def _picture(self) -> np.ndarray:
        lit = np.arange(_SIDE) * self.length // _SIDE == self._cell
        return np.tile(np.where(lit, 255, 40).astype(np.uint8), (_SIDE, 1))
