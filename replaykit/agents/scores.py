"""Running totals over the episodes of a vector environment."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from replaykit.wrappers.autoreset import VectorStep


class OpenEpisodes:
    """Sums each environment's rewards until its episode ends."""

    def __init__(self, num_envs: int) -> None:
        self.totals = np.zeros(num_envs)

    def advance(self, step: VectorStep) -> list[float]:
        """The returns of the episodes that `step` ends."""
        np.add(self.totals, step.reward, out=self.totals, where=step.real)
        ended = step.terminated | step.truncated
        if not np.count_nonzero(ended):
            return []
        returns = self.totals[ended & step.real].tolist()
        self.totals[ended] = 0
        return returns


class Scores:
    """How many episodes have ended, and the returns of the last ten."""

    def __init__(self, episodes: int = 0, recent: Iterable[float] = ()) -> None:
        self.episodes = int(episodes)
        self.recent = deque(map(float, recent), maxlen=10)

    def extend(self, returns: list[float]) -> None:
        self.episodes += len(returns)
        self.recent.extend(returns)

    @property
    def mean(self) -> float | None:
        return sum(self.recent) / len(self.recent) if self.recent else None

    def state(self) -> dict[str, Any]:
        return {"episodes": self.episodes, "recent": list(self.recent)}


def first_real(step: VectorStep, limit: int) -> VectorStep:
    """`step` with at most `limit` real rows, so that a budget is met exactly."""
    if limit >= len(step.real):
        return step
    return step._replace(real=step.real & (step.real.cumsum() <= limit))
