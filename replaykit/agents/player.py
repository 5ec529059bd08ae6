"""Playing a vector environment: its true transitions, and the scores of its episodes."""

from collections import deque
from collections.abc import Iterable, Mapping

import numpy as np
from gymnasium.vector import VectorEnv

from replaykit.buffers import ReplayBuffer
from replaykit.schema.tree import Tree
from replaykit.wrappers.autoreset import AutoresetTracker, VectorStep

_FRAME = "episode_frame_number"  # ALE's count of frames since the game began


class Player:
    """Steps a vector environment in any autoreset mode, and keeps its scores.

    Args:
        env: The environments. Call `reset` before the first step.
        terminal_on_life_loss: Report a step at which `info["lives"]` falls as terminated. The game
            goes on, and is scored whole.

    Attributes:
        ended: The row and the true return of each episode that the last step ended.
    """

    def __init__(self, env: VectorEnv, *, terminal_on_life_loss: bool = False) -> None:
        self.tracker, self.ends_at_life_loss = AutoresetTracker(env), terminal_on_life_loss
        self.ended: list[tuple[int, float]] = []

    @property
    def obs(self) -> Tree:
        """The observations to act on next."""
        return self.tracker.obs

    @property
    def returns(self) -> list[float]:
        """The true returns of the episodes that the last step ended."""
        return [total for _, total in self.ended]

    def reset(self, seed: int) -> None:
        """Begin a new episode in every environment."""
        self.tracker.reset(seed=seed)
        self.episodes, self._lives = OpenEpisodes(self.tracker), Lives(self.tracker)

    def step(self, actions: Tree) -> VectorStep:
        """Take an action in each environment. Only the rows that are `real` are transitions."""
        step = self.tracker.step(actions)
        self.tracker.reset_ended()
        self.ended = self.episodes.finished(step)
        if self.ends_at_life_loss:
            return step._replace(terminated=step.terminated | self._lives.lost(step))
        return step

    def store(
        self, buffer: ReplayBuffer, step: VectorStep, actions: Tree, *, clip_rewards: bool = False
    ) -> None:
        """Add the real rows of `step`. The buffer's extras come from the environments' infos."""
        reward = np.clip(step.reward, -1, 1) if clip_rewards else step.reward
        extras = None
        if declared := buffer.extras:
            infos = self.tracker.infos(step, declared)
            extras = {name: [info.get(name, x) for info in infos] for name, x in declared.items()}
        columns = step.obs, actions, reward, step.next_obs, step.terminated, step.truncated
        buffer.add_batch(*columns, mask=step.real, extras=extras)


class OpenEpisodes:
    """Sums each environment's rewards until its episode ends.

    It sees through wrappers that are meant for learning. The total of a monitor beneath them
    replaces the sum, and an Atari game goes on after a lost life.

    Attributes:
        monitored: Whether a monitor has given a total.
    """

    def __init__(self, tracker: AutoresetTracker) -> None:
        self.tracker, self.monitored = tracker, False
        self._summed, self._reported = np.zeros((2, tracker.env.num_envs))
        self._paused: dict[int, int] = {}  # rows that ended with lives left, and at which frame

    def finished(self, step: VectorStep) -> list[tuple[int, float]]:
        """The row and the return of each episode that `step` ends."""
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

    def _infos(self, step: VectorStep) -> list[dict[str, Tree]]:
        return self.tracker.infos(step, ("episode", "lives", _FRAME))


class Lives:
    """Finds the steps at which a life is lost."""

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

    def state(self) -> dict[str, int | list[float]]:
        return {"episodes": self.episodes, "recent": list(self.recent)}


def first_real(step: VectorStep, limit: int) -> VectorStep:
    """`step` with at most `limit` real rows, so that a budget is met exactly."""
    if limit >= len(step.real):
        return step
    return step._replace(real=step.real & (step.real.cumsum() <= limit))
