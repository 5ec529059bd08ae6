"""Hindsight replay (Andrychowicz et al., 2017): learning from goals that were reached by chance."""

import contextlib
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from replaykit.buffers.inside.reader import Access
from replaykit.buffers.mixing import split_ids
from replaykit.buffers.sources.mixture import Mixture
from replaykit.buffers.transitions import ReplayBuffer
from replaykit.schema import ArrayLeaf, Field, as_array, integer, number
from replaykit.schema.batch import Batch
from replaykit.schema.tree import put_rows, take_rows

GoalFunction = Callable[[Any, Any, Any], Any]

STRATEGIES = "future", "final", "episode"
_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"
_REWARDS = ArrayLeaf("the result of compute_reward", np.float32, (), finite=True)
_ENDINGS = ArrayLeaf("the result of compute_terminated", bool, ())


class Hindsight:
    """Samples from `buffer`, and gives most steps a goal that their episode really reached.

    Observations must be Dicts with the keys `achieved_goal` and `desired_goal`. The buffer is
    only read, so go on adding steps to it. Its priorities, `n_step` and `gamma` apply.

    Args:
        buffer: A replay buffer of transitions, or a `Mixture` of them.
        compute_reward: Called as `compute_reward(achieved_goal, desired_goal, info)` on a batch
            of steps, it returns a reward for each. `info` is a dict of the steps' extras.
        compute_terminated: Called in the same way, it says which steps end their episode under
            the new goal. Without it, the stored flags stay.
        strategy: Where a new goal comes from. "future" takes the outcome of this step or of a
            later one, "final" that of the episode's last stored step, and "episode" that of any.
        share: The fraction of each batch that gets a new goal.
    """

    # A subclass may set this. Each one-step reward then goes through it before n-step sums.
    transform_reward: Callable[[np.ndarray], np.ndarray] | None = None

    def __init__(
        self,
        buffer: ReplayBuffer | Mixture,
        compute_reward: GoalFunction,
        *,
        compute_terminated: GoalFunction | None = None,
        strategy: str = "future",
        share: float = 0.8,
        seed: int | None = None,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer | Mixture):
            raise ValueError(f"buffer must hold transitions, got {type(buffer).__name__}")
        if not callable(compute_reward):
            raise ValueError(f"compute_reward must be a function: {reprlib.repr(compute_reward)}")
        if not (compute_terminated is None or callable(compute_terminated)):
            got = reprlib.repr(compute_terminated)
            raise ValueError(f"compute_terminated must be a function or None: {got}")
        self.buffer: Any = buffer
        self.compute_reward, self.compute_terminated = compute_reward, compute_terminated
        self.strategy, self.share = strategy, share
        self._rng = _generator(seed)
        self._checked = False
        self._check_space()

    @property
    def strategy(self) -> str:
        return self._strategy

    @strategy.setter
    def strategy(self, value: str) -> None:
        if not isinstance(value, str) or value not in STRATEGIES:
            raise ValueError(f"strategy must be one of {STRATEGIES}, got {reprlib.repr(value)}")
        self._strategy = value

    @property
    def share(self) -> float:
        return self._share

    @share.setter
    def share(self, value: float) -> None:
        self._share = number("share", value, 0, 1)

    def __len__(self) -> int:
        return len(self.buffer)

    def __repr__(self) -> str:
        return f"Hindsight({self.buffer!r}, strategy={self.strategy!r}, share={self.share})"

    def sample(self, batch_size: int) -> Batch:
        """Draw a batch as the buffer does, then relabel `share` of its rows.

        In those rows `desired_goal` is new, and the reward of each step of the n-step window is
        computed again. The window stops early where the new goal ends the episode.
        """
        if isinstance(self.buffer, Mixture):
            return self._sample_mixture(self.buffer, batch_size)
        access = Access(self.buffer)
        with access.lock:
            self._check_space()
            batch = self.buffer.sample(batch_size)
            self._rewrite(access, batch, batch.id, self._choose_rows(len(batch)), slice(None))
        return batch

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of the stored steps, whichever goals they were sampled with."""
        if not hasattr(self.buffer, "update_priorities"):
            raise ValueError("update_priorities needs a prioritized buffer")
        self.buffer.update_priorities(ids, priorities)

    def reseed(self, seed: int | None) -> None:
        """Restart this generator and the buffer's, as each worker with a copy must."""
        self._rng = _generator(seed)
        self.buffer.reseed(int(self._rng.integers(2**63)))

    def info(self, buffer: ReplayBuffer, ids: np.ndarray) -> Any:
        """The third argument of the two functions, for these steps. A subclass may replace it."""
        return buffer.column("extras", ids) if buffer.extras else {}

    def _check_space(self) -> None:
        """A buffer may get its spaces only with its first step."""
        if not self._checked and self.buffer.observation_space is not None:
            _check_goals(self.buffer.observation_space)
            self._checked = True

    def _choose_rows(self, count: int) -> np.ndarray:
        """Evenly spread, so that any part of the batch has the same share."""
        if not self._share:
            return np.zeros(0, np.int64)
        rows = np.arange(self._rng.random() / self._share, count, 1 / self._share).astype(np.int64)
        return rows[:-1] if len(rows) and rows[-1] == count else rows  # after rounding up

    def _sample_mixture(self, mixture: Mixture, batch_size: int) -> Batch:
        while True:
            with contextlib.ExitStack() as held:
                for buffer in sorted(buffers := mixture.buffers, key=id):  # a merge's order too
                    held.enter_context(_locked(buffer))
                self._check_space()
                batch = mixture.sample(batch_size)
                sources, ids = split_ids(batch.id)
                if sources.max() >= len(buffers):
                    continue  # a buffer has just joined, and its lock is not held
                chosen = self._choose_rows(len(batch))
                for source in np.unique(sources).tolist():
                    own = sources == source
                    self._rewrite(Access(buffers[source]), batch, ids, chosen[own[chosen]], own)
                return batch

    def _rewrite(
        self, access: Access, batch: Batch, ids: np.ndarray, chosen: np.ndarray, own: Any
    ) -> None:
        """Relabel the `chosen` rows. They are among the rows `own`, which this buffer gave."""
        if self.transform_reward:
            windows = _Windows(access, ids[own])
            rewards = self.transform_reward(access.buffer.column("reward", windows.steps))
            batch.reward[own] = windows.sum(rewards)
        if len(chosen):
            self._relabel(access, batch, chosen, ids[chosen])

    def _relabel(self, access: Access, batch: Batch, rows: np.ndarray, ids: np.ndarray) -> None:
        buffer, windows = access.buffer, _Windows(access, ids)
        goals = _outcomes(access, self._goal_steps(windows))
        if windows.single:
            achieved = take_rows(batch.next_obs[_ACHIEVED], rows)
        else:
            achieved = _outcomes(access, windows.steps)
        put_rows(batch.obs[_DESIRED], rows, goals)
        desired = take_rows(batch.obs[_DESIRED], windows.repeat(rows))  # in its own dtype
        arguments = achieved, desired, self.info(buffer, windows.steps)
        count = len(windows.steps)
        rewards = _rewards(self.compute_reward, arguments, count)
        if self.transform_reward:
            rewards = self.transform_reward(rewards)
        if self.compute_terminated:
            _end_windows(batch, rows, windows, _endings(self.compute_terminated, arguments, count))
        batch.reward[rows] = windows.sum(rewards)
        put_rows(batch.next_obs[_DESIRED], rows, goals)

    def _goal_steps(self, windows: "_Windows") -> np.ndarray:
        """For each window, the step whose outcome becomes its goal."""
        distances = windows.after
        if self._strategy != "final":
            before = windows.before if self._strategy == "episode" else 0
            choices = before + 1 + windows.after
            distances = (self._rng.random(len(choices)) * choices).astype(np.int64) - before
        return windows.index.moved(windows.ids, distances)


class _Windows:
    """The n-step windows that start at `ids`. `steps` lists their steps, window after window."""

    def __init__(self, access: Access, ids: np.ndarray) -> None:
        self.buffer, self.index, self.ids = access.buffer, access.stream_index(), ids
        self.before, self.after = self.index.reach(ids)
        self.single = self.buffer.n_step == 1  # the usual case, which needs no sums
        self.steps = ids
        if not self.single:
            self.lengths = np.minimum(self.after + 1, self.buffer.n_step)
            self.starts = np.cumsum(self.lengths) - self.lengths
            self.owners = np.repeat(np.arange(len(ids)), self.lengths)
            self.times = np.arange(len(self.owners)) - self.starts[self.owners]
            self.steps = self.index.moved(ids[self.owners], self.times)

    def repeat(self, values: np.ndarray) -> np.ndarray:
        """From a value for each window to a value for each step."""
        return values if self.single else values[self.owners]

    def sum(self, rewards: np.ndarray) -> np.ndarray:
        """The discounted sum of each window's rewards."""
        if self.single:
            return rewards
        kept = self.times < self.lengths[self.owners]
        return np.bincount(self.owners, kept * self.buffer.gamma**self.times * rewards)


@contextlib.contextmanager
def _locked(buffer: ReplayBuffer) -> Iterator[None]:
    with Access(buffer).lock:  # a follower's lock works only in a `with` statement
        yield


def _outcomes(access: Access, ids: np.ndarray) -> Any:
    return access.buffer.column("next_obs", ids, key=_ACHIEVED)


def _end_windows(batch: Batch, rows: np.ndarray, windows: _Windows, endings: np.ndarray) -> None:
    """Stop each window at the first of its steps that ends the episode."""
    buffer = windows.buffer
    if windows.single:
        batch.terminated[rows], batch.discount[rows] = endings, ~endings * buffer.gamma
        return
    whole = windows.lengths.copy()
    np.minimum.at(windows.lengths, windows.owners[endings], windows.times[endings] + 1)
    last = windows.starts + windows.lengths - 1
    batch.terminated[rows] = endings[last]
    batch.discount[rows] = ~endings[last] * buffer.gamma**windows.lengths
    if len(cut := np.flatnonzero(windows.lengths < whole)):
        rows, ids = rows[cut], windows.steps[last[cut]]
        put_rows(batch.next_obs, rows, buffer.column("next_obs", ids))
        put_rows(batch.next_extras, rows, buffer.column("extras", ids))
        batch.truncated[rows] = False


def _rewards(function: GoalFunction, arguments: tuple[Any, Any, Any], count: int) -> np.ndarray:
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


def _endings(function: GoalFunction, arguments: tuple[Any, Any, Any], count: int) -> np.ndarray:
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


def _check_goals(space: Any) -> None:
    keys = list(space.keys()) if isinstance(space, spaces.Dict) else []
    if missing := [key for key in (_ACHIEVED, _DESIRED) if key not in keys]:
        raise ValueError(
            f"hindsight needs Dict observations with the key {' and the key '.join(missing)}, "
            f"but the buffer's have {f'the keys {keys}' if keys else f'the space {space}'}"
        )
    achieved, desired = (
        {leaf.name: getattr(leaf, "shape", None) for leaf in Field("goal", space[key]).leaves}
        for key in (_ACHIEVED, _DESIRED)
    )
    if achieved != desired:
        raise ValueError(
            f"{_ACHIEVED} and {_DESIRED} must have one shape, but their spaces are "
            f"{space[_ACHIEVED]} and {space[_DESIRED]}"
        )


def _generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else integer("seed", seed, 0))
