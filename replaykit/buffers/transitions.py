"""Replay buffers of transitions."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from replaykit._files import StrPath
from replaykit.buffers.base import Buffer, Prioritized
from replaykit.buffers.folder import writer
from replaykit.buffers.inside import transfer
from replaykit.buffers.inside.columns import Edit
from replaykit.buffers.inside.inputs import BatchCheck
from replaykit.buffers.inside.members import Members
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import MAX_CAPACITY, MAX_STREAMS, Codec, Frames, Spec
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.buffers.replay import Replay, buffers_in, has_axis, shape_of
from replaykit.buffers.summaries import Episodes, RewardCounts, format_bytes
from replaykit.sampling import PrioritizedSampler, UniformSampler
from replaykit.schema import as_ids, extra_defaults, integer, number
from replaykit.schema.batch import Batch, map_batch
from replaykit.schema.fields import storable
from replaykit.schema.tree import Tree, in_shape
from replaykit.storage.episodes import links
from replaykit.storage.ring import Ring


class ReplayBuffer(Buffer[TransitionCore], Replay, kind="transitions"):
    """Keeps the newest `capacity` steps, compressed, and gives them back exactly.

    Fill it with `replaykit.record` or `add`, and draw batches with `sample`. Each step gets an id,
    a number that is never used again. A full buffer evicts its oldest step for each new one.

    Args:
        capacity: How many steps it holds, from all environments together.
        observation_space, action_space: The spaces of one environment. If you leave them out, they
            are taken from the recorded environment, or else from the first step.
        n_step, gamma: `sample` and `get` sum rewards over up to `n_step` steps of an episode.
        extras: Further values to store with each step, as a dict from each one's name to its
            default. The default also fixes its dtype and shape.
        frames: How observations stack frames: "auto", `(axis, depth)`, or None for no stack.
            It affects only size and speed, never what comes back.
        codec: How pictures are compressed. "fast" suits a camera that stands still. "dense" is
            several times smaller where the camera moves, and slower. Both are lossless.
        seed: Makes the sampling repeatable.
        path: A folder to keep the steps in, so that they may outgrow memory, outlive a crash and
            be read by other processes. If it already holds a buffer, this one continues it.
    """

    core_class = TransitionCore
    _members: Members | None = None

    def __init__(
        self,
        capacity: int,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        extras: Mapping[str, Tree] | None = None,
        frames: Frames = "auto",
        codec: Codec = "fast",
        seed: int | None = None,
        path: StrPath | None = None,
    ) -> None:
        ring = Ring(integer("capacity", capacity, 1, MAX_CAPACITY))
        spec = Spec(
            (storable(observation_space), storable(action_space)), extras=extra_defaults(extras),
            frames=frames, n_step=n_step, gamma=gamma, codec=codec,
        )  # fmt: skip
        core = TransitionCore(ring, spec, self._new_sampler(ring.capacity, seed))
        core.bind()
        self._core = (
            core if path is None else writer.open_to_write(core, path, seed, extras is not None)
        )

    def _new_sampler(self, capacity: int, seed: int | None) -> UniformSampler:
        return UniformSampler(seed)

    def members(self) -> Members:
        members = self._members
        if members is None or members.spec is None:  # it may have got its spaces since
            with self._core.held():
                if members is None or self._core.store:
                    members = self._members = Members.of(self._core)
        return members

    # What the buffer is

    @property
    def _spec(self) -> Spec:
        return self._core.spec

    @property
    def observation_space(self) -> Space:
        """The space of one observation, or None until a first step has fixed it."""
        return self._spec.spaces[0]  # type: ignore[return-value]

    @property
    def action_space(self) -> Space:
        """The space of one action, or None until a first step has fixed it."""
        return self._spec.spaces[1]  # type: ignore[return-value]

    @property
    def extras(self) -> dict[str, Tree]:
        """The declared extras, with their defaults."""
        return dict(self._core.spec.extras)

    @property
    def n_step(self) -> int:
        """How many steps' rewards a sample sums. This and `gamma` may be changed at any time."""
        return self._core.spec.n_step

    @n_step.setter
    def n_step(self, value: int) -> None:
        self._core.change(n_step=integer("n_step", value, 1, MAX_CAPACITY))

    @property
    def gamma(self) -> float:
        """The discount of rewards."""
        return self._core.spec.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._core.change(gamma=number("gamma", value, 0, 1))

    @property
    def metadata(self) -> dict[str, Tree]:
        """Notes of your own, which are saved with the buffer as JSON."""
        return self._spec.metadata

    @metadata.setter
    def metadata(self, value: dict[str, Tree]) -> None:
        self._core.change(metadata=value)

    @property
    def action_scale(self) -> str:
        """How Box actions are stored: "env" as played, or "unit" rescaled to [-1, 1] as by SB3."""
        return self._spec.action_scale

    @property
    def codec(self) -> Codec:
        """How pictures are compressed: "fast" or "dense"."""
        return self._core.spec.codec

    @property
    def path(self) -> Path | None:
        """The folder that holds the steps, or None if they are in memory."""
        return self._core.backing.path

    @property
    def nbytes(self) -> int:
        """The bytes held in memory or in the folder, including memory kept for later batches."""
        core = self._core
        with core.held():
            return sum(part.nbytes for part in (core.sampler, core.store, core.index) if part)

    @property
    def compression(self) -> float:
        """How many times more memory plain arrays of the same transitions would take.

        Text, graphs and sequences count with their own bytes, in a large buffer from a sample.
        """
        with self._core.held():
            if not (store := self._core.store) or not len(self):
                return 0.0
            plain = sum(leaf.nbytes for leaf in store.plan.arrays.values()) + 6.0
            if store.blobs:
                places = np.random.default_rng(0).choice(len(self), min(len(self), 2048), False)
                ids = self._core.ring.first + np.sort(places)
                sample = (store.blobs.read(number, ids) for number in store.plan.blobs)
                plain += sum(len(blob or b"") for blobs in sample for blob in blobs) / len(ids)
            return len(self) * plain / self.nbytes

    def __repr__(self) -> str:
        parts = [f"{len(self):,} of {self.capacity:,} transitions", format_bytes(self.nbytes)]
        if self.compression >= 2:
            parts[-1] += f" ({self.compression:.0f}x smaller)"
        if self._core.store:
            parts += [f"obs={self.observation_space}", f"action={self.action_space}"]
        if self.n_step > 1:
            parts.append(f"n_step={self.n_step}")
        if self.codec != "fast":
            parts.append(f"codec={self.codec!r}")
        if self.extras:
            parts.append(f"extras={list(self.extras)}")
        return f"{type(self).__name__}({', '.join(' '.join(part.split()) for part in parts)})"

    # Writing

    def add(
        self,
        obs: Tree,
        action: Tree,
        reward: ArrayLike,
        next_obs: Tree,
        terminated: ArrayLike,
        truncated: ArrayLike = False,
        *,
        stream: int = 0,
        extras: Mapping[str, Tree] | None = None,
        priority: ArrayLike | None = None,
    ) -> int:
        """Store a copy of one step, and return its id. After an error, nothing has changed.

        Args:
            terminated, truncated: Whether the episode really ended, or was cut off by a limit.
            stream: Which environment the step is from. Give each environment its own number.
            extras: Values for the declared extras. Those that are left out get their defaults.
            priority: For a prioritized buffer. By default it is the largest seen so far.
        """
        core = self._core
        with core.lock:
            store = core.store
            if (
                store
                and priority is None
                and not (core.sampler.promised or core.backing.wants_notice or core.watchers)
            ):
                return store.add(
                    obs, action, reward, next_obs, terminated, truncated, extras, stream
                )
            core.before_add(None if priority is None else core.sampler.check(priority, 1))
            with core.bound_by(obs, action, batched=False) as store:
                return store.add(
                    obs, action, reward, next_obs, terminated, truncated, extras, stream
                )

    def add_batch(
        self,
        obs: Tree,
        action: Tree,
        reward: ArrayLike,
        next_obs: Tree,
        terminated: ArrayLike,
        truncated: ArrayLike = False,
        *,
        streams: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        extras: Mapping[str, Tree] | None = None,
        priority: ArrayLike | None = None,
    ) -> np.ndarray:
        """Store one step from each of N environments. Each argument of `add` has a row for each.

        `streams` numbers the environments, and by default row i is stream i. Rows where `mask` is
        false are left out, and may hold anything. Returns the ids of the stored rows.
        """
        core = self._core
        with core.lock:
            if (store := core.store) and priority is None:
                if core.sampler.promised or core.backing.wants_notice or core.watchers:
                    core.before_add(None)
                    store = core.require_store()
                ids = store.add_few(
                    obs, action, reward, next_obs, terminated, truncated, extras, streams, mask
                )
                if ids is not None:
                    return ids
            rows = BatchCheck(reward, mask)
            step = obs, action, reward, next_obs, terminated, truncated
            return core.add_rows(rows, step, {"stream": rows.streams(streams)}, extras, priority)

    def extend(
        self,
        obs: Tree,
        action: Tree,
        reward: ArrayLike,
        next_obs: Tree,
        terminated: ArrayLike,
        truncated: ArrayLike = False,
        *,
        stream: int = 0,
        extras: Mapping[str, Tree] | None = None,
        priority: ArrayLike | None = None,
    ) -> np.ndarray:
        """Store consecutive steps of one environment, given as rows, and return their ids."""
        rows = BatchCheck(reward)
        streams = np.full(rows.total, integer("stream", stream, 0, MAX_STREAMS - 1))
        step = obs, action, reward, next_obs, terminated, truncated
        with self._core.lock:
            return self._core.add_rows(rows, step, {"stream": streams}, extras, priority)

    def end_episode(self, stream: int | None = None) -> None:
        """End the current episode of one stream, or by default of all, without setting a flag."""
        if stream is not None:
            stream = integer("stream", stream, 0, MAX_STREAMS - 1)
        with self._core.lock:
            if store := self._core.store:
                store.streams.end_episode(stream)

    def clear(self) -> None:
        """Remove every step. Ids, the random generator and beta go on from where they were."""
        with self._core.lock:
            self._core.clear()

    def update(
        self,
        ids: ArrayLike,
        *,
        reward: ArrayLike | None = None,
        extras: Mapping[str, Tree] | None = None,
    ) -> None:
        core = self._core
        with core.lock:
            edit = Edit.of(shape_of(ids), reward, extras, core.spec.extras)
            core.update(as_ids(ids, core.ring.end), edit)

    def merge(self, other: Replay) -> None:
        """Append the steps of `other` in order. They get new ids, and keep their priorities.

        This buffer's unfinished episodes are ended, and `other` stays as it is. If the spaces or
        the extras do not fit, it raises `ValueError` and changes nothing.
        """
        transfer.merge(sources_to_merge(other, self), self)

    def flush(self) -> None:
        """Wait until all that was added to a folder is on the disk, safe from a power cut."""
        self._core.backing.flush(self._core)

    def close(self) -> None:
        """Flush, and let another writer have the folder. The buffer can still be read."""
        self._core.backing.close(self._core)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The calls of `Replay` that a single buffer serves more quickly

    def sample(self, batch_size: int, *, replace: bool = True) -> Batch:
        core = self._core
        with core.backing.hold(core.lock):
            store, window, sampler, spec = core.store, core.window(), core.sampler, core.spec
            if not (replace and window[1] and type(batch_size) is int and 0 < batch_size < 65536):
                batch_size = core.check_sample(batch_size, replace)
            assert store
            block, values = store.reader.allocate(batch_size, True)
            sampler.draw(window, values[0], values[1], values[2], replace)
            sampler.batches += 1
            return store.reader.fill(store, block, values, spec.n_step, spec.gamma, True)

    def get(self, ids: ArrayLike) -> Batch:
        with self._core.held():
            batch = self._core.get(ids, self._core.spec.n_step)
        return batch if has_axis(ids) else map_batch(_first, batch)

    def column(
        self, name: str, ids: ArrayLike | None = None, *, key: str | int | None = None
    ) -> Tree:
        core, path = self._core, () if key is None else (key,)
        with core.held():
            values = core.column(name, None if ids is None else core.live(ids), path)
        return values if ids is None else in_shape(values, shape_of(ids))

    # Looking

    def __getitem__(self, index: int | slice) -> Batch:
        """Single steps, whatever `n_step` is, with 0 the oldest. An integer gives no batch axis."""
        with self._core.held():
            batch = self._core.get(self._core.ids_at(index), 1)
        return batch if isinstance(index, slice) else map_batch(_first, batch)

    def __iter__(self) -> Iterator[Batch]:
        first, count, _ = (reader := Reader(self)).window()
        return (map_batch(_first, reader.read([step])) for step in range(first, first + count))

    def episodes(self) -> Sequence[Batch]:
        """The stored episodes in the order that they began, each as a batch of single steps.

        The oldest may lack its start, and the newest of each stream may be unfinished.
        """
        reader = Reader(self)
        return Episodes(reader.read, *reader.episodes())

    def returns_to_go(self, gamma: float | None = None) -> np.ndarray:
        """For each stored step, oldest first, the discounted sum of the rewards from it onwards.

        The sum runs to the last stored step of its episode. `gamma` is the buffer's by default.
        """
        gamma = self.gamma if gamma is None else number("gamma", gamma, 0, 1)
        with self._core.held():
            store = self._core.store
            return links.returns(store, gamma) if store else np.zeros(0, np.float32)

    def subset(self, ids: ArrayLike) -> "ReplayBuffer":
        """A new buffer of the same kind, in memory, with these steps in stored order.

        The steps get new ids and keep their priorities. An episode ends where a step is left out.
        """
        return transfer.subset(self, ids)

    def reward_counts(self) -> RewardCounts:
        """How many stored rewards are positive, neutral (zero) and negative."""
        return RewardCounts.of(self.column("reward"))


class PrioritizedReplayBuffer(
    Prioritized[TransitionCore], ReplayBuffer, kind="prioritized transitions"
):
    """A `ReplayBuffer` that draws step i in proportion to (priority + eps) ** alpha.

    After each update, pass the batch's errors to `update_priorities`, and multiply each step's loss
    by `batch.weight`. A new step gets the largest priority seen, unless you pass `priority=`.

    It takes the arguments of `ReplayBuffer`, and these:

    Args:
        alpha: How much priorities count. With 0, all steps are equally likely.
        beta: How far the weights undo the bias of drawing by priority. A weight is
            probability ** -beta, divided by the largest in its batch.
        beta_steps: Beta rises to 1 over this many batches, unless you set `buffer.beta`.
        eps: Added to each priority, so that a step without error can still be drawn.
    """

    def __init__(
        self,
        capacity: int,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        extras: Mapping[str, Tree] | None = None,
        frames: Frames = "auto",
        codec: Codec = "fast",
        seed: int | None = None,
        path: StrPath | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_steps: int = 100_000,
        eps: float = 1e-6,
    ) -> None:
        self._ranking = alpha, beta, beta_steps, eps
        super().__init__(
            capacity, observation_space, action_space,
            n_step=n_step, gamma=gamma, extras=extras, frames=frames, codec=codec, seed=seed,
            path=path,
        )  # fmt: skip

    def _new_sampler(self, capacity: int, seed: int | None) -> UniformSampler:
        return PrioritizedSampler(seed, capacity, *self._ranking)


def sources_to_merge(other: Replay, target: ReplayBuffer | None = None) -> list[ReplayBuffer]:
    """The buffers under `other`, with a copy in place of `target` itself."""
    if not isinstance(other, Replay):
        raise ValueError(f"cannot merge a {type(other).__name__} into a transition buffer")
    return [copy.copy(x) if x is target else x for x in buffers_in(other).values()]


def _first(values: Tree) -> Tree:
    return values[0]
