"""Running totals over the episodes of a vector environment."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replaykit.wrappers.autoreset import AutoresetTracker, VectorStep

_FRAME = "episode_frame_number"  # ALE's count of frames since the game began


class OpenEpisodes:
    """Sums each environment's rewards until its episode ends.

    With the `tracker`, it sees through wrappers that are meant for learning. The total of a
    monitor beneath them replaces the sum, and an Atari game goes on after a lost life.

    Attributes:
        monitored: Whether a monitor has given a total.
    """

    def __init__(self, num_envs: int, tracker: AutoresetTracker | None = None) -> None:
        self.tracker, self.monitored = tracker, False
        self._summed, self._reported = np.zeros(num_envs), np.zeros(num_envs)
        self._paused: dict[int, int] = {}  # rows that ended with lives left, and at which frame

    def advance(self, step: VectorStep) -> list[float]:
        """The returns of the episodes that `step` ends."""
        return [total for _, total in self.finished(step)]

    def finished(self, step: VectorStep) -> list[tuple[int, float]]:
        """As `advance`, with the row of each episode."""
        done = self._restarted(step) if self._paused else []
        np.add(self._summed, step.reward, out=self._summed, where=step.real)
        ended = step.terminated | step.truncated
        if not np.count_nonzero(ended):
            return done
        infos = self._infos(step)
        for row in np.flatnonzero(ended).tolist():
            info = infos[row]
            if isinstance(report := info.get("episode"), Mapping) and "r" in report:
                self._reported[row] += np.sum(report["r"])
                self._summed[row], self.monitored = 0, True
            if not step.real[row]:
                self._close(row)
            elif step.terminated[row] and _FRAME in info and info.get("lives", 0) > 0:
                self._paused[row] = info[_FRAME]  # only the next step shows if the game is over
            else:
                done.append(self._close(row))
        return done

    def total(self, row: int) -> float:
        return float(self._summed[row] + self._reported[row])

    def _restarted(self, step: VectorStep) -> list[tuple[int, float]]:
        infos = self._infos(step)
        frames = {row: self._paused.pop(row) for row in list(self._paused) if step.real[row]}
        return [self._close(row) for row, at in frames.items() if infos[row].get(_FRAME, 0) <= at]

    def _close(self, row: int) -> tuple[int, float]:
        total, self._summed[row], self._reported[row] = self.total(row), 0, 0
        return row, total

    def _infos(self, step: VectorStep) -> list[dict[str, Any]]:
        if self.tracker is None:
            return [{}] * len(step.real)
        return self.tracker.infos(step, ("episode", "lives", _FRAME))


class Lives:
    """Makes a lost life look like the end of an episode, while the game itself goes on."""

    def __init__(self, tracker: AutoresetTracker) -> None:
        self.tracker, self.before = tracker, np.zeros(tracker.env.num_envs, dtype=np.int64)

    def lost(self, step: VectorStep) -> np.ndarray:
        """The rows that lost a life and play on. Call it for every step."""
        playing = ~(step.terminated | step.truncated)
        found = [info.get("lives", -1) for info in self.tracker.infos(step, ("lives",))]
        lives = np.where(playing, found, 0)
        if (lives < 0)[step.real].any():
            raise ValueError("terminal_on_life_loss needs an environment that gives info['lives']")
        lost, self.before = playing & step.real & (lives < self.before), lives
        return lost

    def as_ends(self, step: VectorStep) -> VectorStep:
        return step._replace(terminated=step.terminated | self.lost(step))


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
