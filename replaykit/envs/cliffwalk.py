"""Blind Cliffwalk (Schaul et al., arXiv 1511.05952): one reward hidden among many failures."""

import gymnasium as gym
import numpy as np


class BlindCliffwalk(gym.Env):
    """A chain of `states`. One action advances; the other ends the episode with nothing.

    The right action alternates along the chain, and only finishing it pays 1.
    """

    def __init__(self, states: int = 10) -> None:
        if states < 2:
            raise ValueError(f"states must be at least 2, not {states}")
        self.states = states
        self.observation_space = gym.spaces.Discrete(states)
        self.action_space = gym.spaces.Discrete(2)
        self._state = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[int, dict[str, object]]:
        super().reset(seed=seed)
        self._state = 0
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, object]]:
        right = bool(action == self._state % 2)
        if right and self._state < self.states - 1:
            self._state += 1
            return self._state, 0.0, False, False, {}
        return self._state, float(right), True, False, {}

    def optimal_q(self, gamma: float) -> np.ndarray:
        """The true action values, of shape (states, 2)."""
        state = np.arange(self.states)
        q = np.zeros((self.states, 2))
        q[state, state % 2] = gamma ** state[::-1]
        return q
