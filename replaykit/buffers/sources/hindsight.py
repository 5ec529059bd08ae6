"""Hindsight replay (Andrychowicz et al., 2017): learning from goals that were reached by chance."""

import dataclasses
import reprlib
import weakref
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from replaykit.buffers.inside.members import Members, Over, Part, Relabeller
from replaykit.buffers.replay import Replay
from replaykit.buffers.sources.mixture import check_replay, reseed_all
from replaykit.sampling.generator import Seeded
from replaykit.schema import ArrayLeaf, Field, as_array, number
from replaykit.schema.batch import Batch
from replaykit.schema.tree import Tree, put_rows, take_rows

GoalFunction = Callable[[Tree, Tree, Tree], Tree]

STRATEGIES = "future", "final", "episode"
_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"
_REWARDS = ArrayLeaf("the result of compute_reward", np.float32, (), finite=True)
_ENDINGS = ArrayLeaf("the result of compute_terminated", bool, ())


class Hindsight(Replay):
    """Samples from `buffer`, and gives most steps a goal that their episode really reached.

    Observations must be Dicts with the keys `achieved_goal` and `desired_goal`. The buffer is
    only read, so go on adding steps to it. Its priorities, `n_step` and `gamma` apply.

    In a relabelled row `desired_goal` is new, and the reward of each step of the n-step window is
    computed again. The window stops early where the new goal ends the episode. `sample`, `get`,
    `epoch` and `batches` relabel, and `column` gives what is stored.

    Args:
        buffer: Any replay but one with `Windows`.
        compute_reward: Called as `compute_reward(achieved_goal, desired_goal, info)` on a batch
            of steps, it returns a reward for each. `info` is a dict of the steps' extras.
        compute_terminated: Called in the same way, it says which steps end their episode under
            the new goal. Without it, the stored flags stay.
        strategy: Where a new goal comes from. "future" takes the outcome of this step or of a
            later one, "final" that of the episode's last stored step, and "episode" that of any.
        share: The fraction of each batch that gets a new goal.
        seed: Makes the choice of rows and goals repeatable.
    """

    # A subclass may set this. Each one-step reward then goes through it before n-step sums.
    transform_reward: Callable[[np.ndarray], np.ndarray] | None = None

    def __init__(
        self,
        buffer: Replay,
        compute_reward: GoalFunction,
        *,
        compute_terminated: GoalFunction | None = None,
        strategy: str = "future",
        share: float = 0.8,
        seed: int | None = None,
    ) -> None:
        self.compute_reward, self.compute_terminated = compute_reward, compute_terminated
        self.strategy, self.share = strategy, share
        self._random = Seeded(seed)
        self.buffer = buffer

    @property
    def buffer(self) -> Replay:
        """The replay whose steps are relabelled."""
        return self._wrapped[0]

    @buffer.setter
    def buffer(self, replay: Replay) -> None:
        check_replay("buffer", replay)
        self._combine([replay.members()])  # refuses observations without goals
        self._wrapped = (replay,)

    @property
    def compute_reward(self) -> GoalFunction:
        """The function that gives the rewards under a new goal."""
        return self._compute_reward

    @compute_reward.setter
    def compute_reward(self, function: GoalFunction) -> None:
        if not callable(function):
            raise ValueError(f"compute_reward must be a function: {reprlib.repr(function)}")
        self._compute_reward = function

    @property
    def compute_terminated(self) -> GoalFunction | None:
        """The function that says which steps end their episode under a new goal."""
        return self._compute_terminated

    @compute_terminated.setter
    def compute_terminated(self, function: GoalFunction | None) -> None:
        if not (function is None or callable(function)):
            got = reprlib.repr(function)
            raise ValueError(f"compute_terminated must be a function or None: {got}")
        self._compute_terminated = function

    @property
    def strategy(self) -> str:
        """Where a new goal comes from: "future", "final" or "episode"."""
        return self._strategy

    @strategy.setter
    def strategy(self, value: str) -> None:
        if not isinstance(value, str) or value not in STRATEGIES:
            raise ValueError(f"strategy must be one of {STRATEGIES}, got {reprlib.repr(value)}")
        self._strategy = value

    @property
    def share(self) -> float:
        """The fraction of each batch that gets a new goal."""
        return self._share

    @share.setter
    def share(self, value: float) -> None:
        self._share = number("share", value, 0, 1)

    def __repr__(self) -> str:
        return f"Hindsight({self.buffer!r}, strategy={self.strategy!r}, share={self.share})"

    def reseed(self, seed: int | None) -> None:
        reseed_all(self._random, seed, self._wrapped)

    def _combine(self, inner: list[Members]) -> Members:
        (members,) = inner
        if members.spec:  # a buffer may get its spaces only with its first step
            _check_goals(members.spec.spaces[0])
        # Weakly, so that dropping this wrapper lets go of its buffers at once.
        own: Over[Relabeller] = Over(
            _Relabeller(weakref.proxy(self), self._random), range(len(members.parts))
        )
        return dataclasses.replace(members, relabellers=[*members.relabellers, own])

    def info(self, extras: dict[str, Tree], ids: np.ndarray) -> Tree:
        """The third argument of the two functions, for some steps. A subclass may replace it."""
        return extras


class _Relabeller:
    """Does the work of a `Hindsight`, on the rows of one source at a time."""

    def __init__(self, settings: Hindsight, random: Seeded) -> None:
        self._settings, self._random = settings, random

    def choose(self, count: int) -> np.ndarray:
        """Rows that are evenly spread, so that any part of the batch has the same share."""
        mask = np.zeros(count + 1, bool)  # the last is for a row that was rounded up
        if share := self._settings.share:
            mask[
                np.arange(self._random.random(1)[0] / share, count, 1 / share).astype(np.int64)
            ] = True
        return mask[:count]

    def rewrite(
        self, part: Part, batch: Batch, rows: np.ndarray, ids: np.ndarray, chosen: np.ndarray
    ) -> None:
        if (transform := self._settings.transform_reward) and len(ids):
            windows = _Windows(part, ids)
            batch.reward[rows] = windows.sum(transform(part.source.column("reward", windows.steps)))
        if len(chosen := chosen.nonzero()[0]):
            self._relabel(part, batch, rows[chosen], ids[chosen])

    def _relabel(self, part: Part, batch: Batch, rows: np.ndarray, ids: np.ndarray) -> None:
        settings, source, windows = self._settings, part.source, _Windows(part, ids)
        goals = source.column("next_obs", self._goal_steps(windows), (_ACHIEVED,))
        if windows.single:
            achieved = take_rows(batch.next_obs[_ACHIEVED], rows)
        else:
            achieved = source.column("next_obs", windows.steps, (_ACHIEVED,))
        put_rows(batch.obs[_DESIRED], rows, goals)
        desired = take_rows(batch.obs[_DESIRED], windows.repeat(rows))  # in its own dtype
        extras = source.column("extras", windows.steps) if part.core.spec.extras else {}
        arguments = achieved, desired, settings.info(extras, windows.steps)
        count = len(windows.steps)
        rewards = _rewards(settings.compute_reward, arguments, count)
        if settings.transform_reward:
            rewards = settings.transform_reward(rewards)
        if settings.compute_terminated:
            _end_windows(
                batch, rows, windows, _endings(settings.compute_terminated, arguments, count)
            )
        batch.reward[rows] = windows.sum(rewards)
        put_rows(batch.next_obs[_DESIRED], rows, goals)

    def _goal_steps(self, windows: "_Windows") -> np.ndarray:
        """For each window, the step whose outcome becomes its goal."""
        distances, strategy = windows.after, self._settings.strategy
        if strategy != "final":
            before = windows.before if strategy == "episode" else 0
            choices = before + 1 + windows.after
            distances = (self._random.random(len(choices)) * choices).astype(np.int64) - before
        return windows.source.moved(windows.ids, distances)


class _Windows:
    """The n-step windows that start at `ids`. `steps` lists their steps, window after window."""

    def __init__(self, part: Part, ids: np.ndarray) -> None:
        self.source, self.spec, self.ids = part.source, part.core.spec, ids
        self.before, self.after = self.source.reach(ids)
        self.single = self.spec.n_step == 1  # the usual case, which needs no sums
        self.steps = ids
        if not self.single:
            self.lengths = np.minimum(self.after + 1, self.spec.n_step)
            self.starts = np.cumsum(self.lengths) - self.lengths
            self.owners = np.repeat(np.arange(len(ids)), self.lengths)
            self.times = np.arange(len(self.owners)) - self.starts[self.owners]
            self.steps = self.source.moved(ids[self.owners], self.times)

    def repeat(self, values: np.ndarray) -> np.ndarray:
        """From a value for each window to a value for each step."""
        return values if self.single else values[self.owners]

    def sum(self, rewards: np.ndarray) -> np.ndarray:
        """The discounted sum of each window's rewards."""
        if self.single:
            return rewards
        kept = self.times < self.lengths[self.owners]
        return np.bincount(self.owners, kept * self.spec.gamma**self.times * rewards)


def _end_windows(batch: Batch, rows: np.ndarray, windows: _Windows, endings: np.ndarray) -> None:
    """Stop each window at the first of its steps that ends the episode."""
    source, gamma = windows.source, windows.spec.gamma
    if windows.single:
        batch.terminated[rows], batch.discount[rows] = endings, ~endings * gamma
        return
    whole = windows.lengths.copy()
    np.minimum.at(windows.lengths, windows.owners[endings], windows.times[endings] + 1)
    last = windows.starts + windows.lengths - 1
    batch.terminated[rows] = endings[last]
    batch.discount[rows] = ~endings[last] * gamma**windows.lengths
    if len(cut := np.flatnonzero(windows.lengths < whole)):
        rows, ids = rows[cut], windows.steps[last[cut]]
        put_rows(batch.next_obs, rows, source.column("next_obs", ids))
        put_rows(batch.next_extras, rows, source.column("extras", ids))
        batch.truncated[rows] = False


def _rewards(function: GoalFunction, arguments: tuple[Tree, Tree, Tree], count: int) -> np.ndarray:
    try:
        result = function(*arguments)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"compute_reward must take batches, but failed on one of {count} goals: {error}"
        ) from error
    rewards = as_array(_REWARDS.name, result)
    if rewards.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"compute_reward must take batches and return a reward for each goal, but for {count} "
            f"goals it returned shape {rewards.shape}"
        )
    return _REWARDS.check(rewards.reshape(count), count)


def _endings(function: GoalFunction, arguments: tuple[Tree, Tree, Tree], count: int) -> np.ndarray:
    try:
        endings = as_array(_ENDINGS.name, function(*arguments))
        if not endings.ndim:
            # Gymnasium-Robotics' own functions give one answer for all that they are handed.
            each = [function(*take_rows(arguments, row)) for row in range(count)]
            endings = as_array(_ENDINGS.name, each)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"compute_terminated must take batches, but failed on one of {count} goals: {error}"
        ) from error
    return _ENDINGS.check(endings[:, 0] if endings.shape == (count, 1) else endings, count)


def _check_goals(space: spaces.Space | None) -> None:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    keys = list(parts)
    if missing := [key for key in (_ACHIEVED, _DESIRED) if key not in keys]:
        raise ValueError(
            f"hindsight needs Dict observations with the key {' and the key '.join(missing)}, "
            f"but the buffer's have {f'the keys {keys}' if keys else f'the space {space}'}"
        )
    achieved, desired = (
        {leaf.name: getattr(leaf, "shape", None) for leaf in Field("goal", parts[key]).leaves}
        for key in (_ACHIEVED, _DESIRED)
    )
    if achieved != desired:
        raise ValueError(
            f"{_ACHIEVED} and {_DESIRED} must have one shape, but their spaces are "
            f"{parts[_ACHIEVED]} and {parts[_DESIRED]}"
        )
