"""Replay buffers of transitions."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium import Space

from replaykit._files import StrPath
from replaykit.buffers import epochs, sequences
from replaykit.buffers.base import Buffer, Prioritized
from replaykit.buffers.folder.writer import FolderWriter
from replaykit.buffers.inside import columns, transfer
from replaykit.buffers.inside.inputs import BatchCheck
from replaykit.buffers.inside.reader import Access
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.store_state import pack_store, unpack_store
from replaykit.buffers.limits import MAX_CAPACITY, MAX_STREAMS
from replaykit.buffers.summaries import Episodes, RewardCounts, format_bytes
from replaykit.sampling.stream_index import StreamIndex
from replaykit.schema import Field, Schema, as_ids, extra_defaults, integer, number
from replaykit.schema.batch import Batch, SequenceBatch, map_batch
from replaykit.schema.steps import infer_space
from replaykit.schema.tree import in_shape
from replaykit.storage.codecs import Codec, check_codec
from replaykit.storage.episodes import links
from replaykit.storage.plan import Frames, Plan, check_frames, choose_stackings
from replaykit.storage.ring import Ring
from replaykit.storage.store import Store

if TYPE_CHECKING:
    from replaykit.buffers.sources.device import DeviceReplay


class ReplayBuffer(Buffer, kind="transitions"):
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

    _folder: Any = None  # the folder's writer, or what stands for it in a reader

    def __init__(
        self,
        capacity: int,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        extras: Mapping[str, Any] | None = None,
        frames: Frames = "auto",
        codec: Codec = "fast",
        seed: int | None = None,
        path: StrPath | None = None,
    ) -> None:
        super().__init__(capacity, seed)
        self.n_step, self.gamma = n_step, gamma
        self.metadata: dict[str, Any] = {}  # saved with the buffer, as JSON
        self._action_scale = "env"
        self._extras = extra_defaults(extras)
        self._frames, self._codec = check_frames(frames), check_codec(codec)
        self._spaces: tuple[Any, ...] = observation_space, action_space
        self._inferred: tuple[bool, ...] = False, False
        self._store: Store | None = None
        self._quick: Store | None = None  # the store, while a plain `add` needs no `_announce`
        self._stream_index: StreamIndex | None = None  # made when a reader first needs it
        self._claimed: set[int] = set()
        self._released: set[int] = set()
        if observation_space is not None and action_space is not None:
            self._store = self._new_store(observation_space, action_space)
        for name, space in zip(("obs", "action"), self._spaces, strict=True):
            if space is not None:
                Field(name, space)
        if path is not None:
            self._folder = FolderWriter(self, path, seed, extras is not None)

    # What the buffer is

    @property
    def observation_space(self) -> Any:
        return self._spaces[0]

    @property
    def action_space(self) -> Any:
        return self._spaces[1]

    @property
    def extras(self) -> dict[str, Any]:
        """The declared extras, with their defaults."""
        return dict(self._extras)

    @property
    def n_step(self) -> int:
        """How many steps' rewards a sample sums. This and `gamma` may be changed at any time."""
        return self._n_step

    @n_step.setter
    def n_step(self, value: int) -> None:
        self._n_step = integer("n_step", value, 1, MAX_CAPACITY)

    @property
    def gamma(self) -> float:
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma = number("gamma", value, 0, 1)

    @property
    def action_scale(self) -> str:
        """How Box actions are stored: "env" as played, or "unit" rescaled to [-1, 1] as by SB3."""
        return self._action_scale

    @property
    def codec(self) -> Codec:
        """How pictures are compressed: "fast" or "dense"."""
        return self._codec

    @property
    def path(self) -> Path | None:
        """The folder that holds the steps, or None if they are in memory."""
        return self._folder and self._folder.path

    @property
    def nbytes(self) -> int:
        """The bytes held in memory or in the folder, including memory kept for later batches."""
        with self._lock:
            parts = self._sampler, self._store, self._stream_index
            return sum(part.nbytes for part in parts if part)

    @property
    def compression(self) -> float:
        """How many times more memory plain arrays of the same transitions would take."""
        with self._lock:
            if not self._store:
                return 0.0
            plain = sum(leaf.nbytes for leaf in self._store.plan.arrays.values()) + 6
            return len(self) * plain / self.nbytes

    def __repr__(self) -> str:
        parts = [f"{len(self):,} of {self.capacity:,} transitions", format_bytes(self.nbytes)]
        if self.compression >= 2:
            parts[-1] += f" ({self.compression:.0f}x smaller)"
        if self._store:
            parts += [f"obs={self.observation_space}", f"action={self.action_space}"]
        if self.n_step > 1:
            parts.append(f"n_step={self.n_step}")
        if self._codec != "fast":
            parts.append(f"codec={self._codec!r}")
        if self._extras:
            parts.append(f"extras={list(self._extras)}")
        return f"{type(self).__name__}({', '.join(' '.join(part.split()) for part in parts)})"

    # Writing

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        stream: int = 0,
        extras: Mapping[str, Any] | None = None,
        priority: Any = None,
    ) -> int:
        """Store a copy of one step, and return its id. After an error, nothing has changed.

        Args:
            terminated, truncated: Whether the episode really ended, or was cut off by a limit.
            stream: Which environment the step is from. Give each environment its own number.
            extras: Values for the declared extras. Those that are left out get their defaults.
            priority: For a prioritized buffer. By default it is the largest seen so far.
        """
        with self._lock:
            if self._quick and priority is None:
                return self._quick.add(
                    obs, action, reward, next_obs, terminated, truncated, extras, stream
                )
            self._announce(None if priority is None else self._check_priority(priority, 1))
            with self._bound_by(obs, action, batched=False) as store:
                return store.add(
                    obs, action, reward, next_obs, terminated, truncated, extras, stream
                )

    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        streams: Any = None,
        mask: Any = None,
        extras: Mapping[str, Any] | None = None,
        priority: Any = None,
    ) -> np.ndarray:
        """Store one step from each of N environments. Each argument of `add` has a row for each.

        `streams` numbers the environments, and by default row i is stream i. Rows where `mask` is
        false are left out, and may hold anything. Returns the ids of the stored rows.
        """
        with self._lock:
            if self._quick and priority is None:
                ids = self._quick.add_few(
                    obs, action, reward, next_obs, terminated, truncated, extras, streams, mask
                )
                if ids is not None:
                    return ids
            rows = BatchCheck(reward, mask)
            step = obs, action, reward, next_obs, terminated, truncated
            return self._add_rows(rows, step, {"stream": rows.streams(streams)}, extras, priority)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        stream: int = 0,
        extras: Mapping[str, Any] | None = None,
        priority: Any = None,
    ) -> np.ndarray:
        """Store consecutive steps of one environment, given as rows, and return their ids."""
        rows = BatchCheck(reward)
        streams = np.full(rows.total, integer("stream", stream, 0, MAX_STREAMS - 1))
        step = obs, action, reward, next_obs, terminated, truncated
        return self._add_rows(rows, step, {"stream": streams}, extras, priority)

    def end_episode(self, stream: int | None = None) -> None:
        """End the current episode of one stream, or by default of all, without setting a flag."""
        if stream is not None:
            stream = integer("stream", stream, 0, MAX_STREAMS - 1)
        with self._lock:
            if self._store:
                self._store.streams.end_episode(stream)

    def clear(self) -> None:
        """Remove every step. Ids, the random generator and beta go on from where they were."""
        with self._lock:
            self._quick = self._stream_index = None
            self._sampler.promise_clear(self._ring.window())
            if self._store:
                self._writable_store().clear()
            self._sampler.promise(self._ring.window(), None)

    def update(
        self, ids: Any, *, reward: Any = None, extras: Mapping[str, Any] | None = None
    ) -> None:
        """Rewrite the reward, or some extras, of stored steps. After an error, nothing has changed.

        `ids` may have any shape, and the shape of each value must start with it. An evicted id is
        skipped, and so is the -1 that pads a sequence. If an id is repeated, its last value counts.
        """
        with self._lock:
            columns.update(
                self._writable_store(), as_ids(ids), tuple(np.shape(ids)), reward, extras
            )

    def merge(self, other: "ReplayBuffer") -> None:
        """Append the steps of `other` in order. They get new ids, and keep their priorities.

        This buffer's unfinished episodes are ended, and `other` stays as it is. If the spaces or
        the extras do not fit, it raises `ValueError` and changes nothing.
        """
        if not isinstance(other, ReplayBuffer):
            raise ValueError(f"cannot merge a {type(other).__name__} into a transition buffer")
        transfer.merge(other.__copy__() if other is self else other, self)

    def flush(self) -> None:
        """Wait until all that was added to a folder is on the disk, safe from a power cut."""
        if self._folder:
            self._folder.flush(self)

    def close(self) -> None:
        """Flush, and let another writer have the folder. The buffer can still be read."""
        if self._folder:
            self._folder.close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __del__(self) -> None:
        if self._folder:
            self.close()

    # Reading

    def sample(self, batch_size: int, *, replace: bool = True) -> Batch:
        """Draw a random batch. With `replace=False`, no step is drawn twice."""
        with self._lock:
            store, window = self._store, self._ring.window()
            if not (replace and window[1] and type(batch_size) is int and 0 < batch_size < 65536):
                batch_size = self._check_sample(batch_size, replace)
            assert store
            block, values = store.reader.allocate(batch_size, True)
            self._sampler.draw(window, values[0], values[1], values[2], replace)
            self._sampler.advance()
            return store.reader.fill(store, block, values, self._n_step, self._gamma, True)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        partial: bool = True,
        across_episodes: bool = False,
    ) -> SequenceBatch:
        """Draw sequences of `burn_in + length` consecutive steps, with the axes (batch, time).

        The step that is drawn, and whose priority counts, is at time `burn_in`. A sequence stays
        inside that step's episode, and `mask` is false where the episode does not fill it. With
        `partial=False` only full sequences are drawn. With `across_episodes=True` a sequence runs
        on through its environment's resets, which `is_first` marks, and is always full.
        """
        return sequences.sample(Access(self), batch_size, length, burn_in, partial, across_episodes)

    def epoch(self, batch_size: int) -> Iterator[Batch]:
        """Shuffled batches that hold every stored step once. The last one may be smaller.

        Priorities play no part. Steps that are added or evicted meanwhile are left out.
        """
        return epochs.epoch(Access(self), batch_size)

    def get(self, ids: Any) -> Batch:
        """The batch that `sample` would give for `ids`. An evicted id raises `KeyError`."""
        batch = self._read(ids, self._n_step)
        return batch if isinstance(ids, list | tuple) or np.ndim(ids) else map_batch(_first, batch)

    def on(self, device: Any, *, resident: bool | None = None) -> "DeviceReplay":
        """An object that samples this buffer's batches as torch tensors on `device`.

        With `resident=True` it keeps the compressed steps on the GPU and samples them there, or
        says why it cannot. With False it samples on the CPU and copies each batch. By default
        it does the first where it can, and otherwise the second.
        """
        from replaykit.buffers.sources.device import DeviceReplay
        from replaykit.device.host import Host

        checks = self._live, self._check_sample
        host = Host(self, self._lock, self._sampler, lambda: self._store, *checks)
        return DeviceReplay(self, host, device, resident)

    def __getitem__(self, index: Any) -> Batch:
        """Single steps, whatever `n_step` is, with 0 the oldest. An integer gives no batch axis."""
        with self._lock:
            batch = self._read(self._ids_at(index))
        return batch if isinstance(index, slice) else map_batch(_first, batch)

    def __iter__(self) -> Iterator[Batch]:
        return (
            map_batch(_first, self._read([step]))
            for step in range(self._ring.first, self._ring.end)
        )

    def episodes(self) -> Sequence[Batch]:
        """The stored episodes in the order that they began, each as a batch of single steps.

        The oldest may lack its start, and the newest of each stream may be unfinished.
        """
        return Episodes(self._read, *Access(self).episodes())

    def column(self, name: str, ids: Any = None, *, key: Any = None) -> Any:
        """One field of every step, oldest first, or of the steps `ids`, in the shape of `ids`.

        Nothing else is decoded, so the rewards of a million Atari steps take milliseconds.

        Args:
            name: "id", "obs", "action", "reward", "next_obs", "terminated", "truncated",
                "extras", "stream", or "episode", a number that one episode's steps share.
            key: One part of a Dict or Tuple space, or one of the extras.
        """
        with self._lock:
            flat = None if ids is None else self._live(ids)
            values = columns.read_column(self._store, name, flat, key)
        return values if ids is None else in_shape(values, tuple(np.shape(ids)))

    def returns_to_go(self, gamma: float | None = None) -> np.ndarray:
        """For each stored step, oldest first, the discounted sum of the rewards from it onwards.

        The sum runs to the last stored step of its episode. `gamma` is the buffer's by default.
        """
        gamma = self._gamma if gamma is None else number("gamma", gamma, 0, 1)
        with self._lock:
            return links.returns(self._store, gamma) if self._store else np.zeros(0, np.float32)

    def subset(self, ids: Any) -> Self:
        """A new buffer of the same kind, in memory, with these steps in stored order.

        The steps get new ids and keep their priorities. An episode ends where a step is left out.
        """
        return transfer.subset(self, ids)

    def reward_counts(self) -> RewardCounts:
        """How many stored rewards are positive, neutral (zero) and negative."""
        rewards = self.column("reward")
        return RewardCounts(*(int(x.sum()) for x in (rewards > 0, rewards == 0, rewards < 0)))

    # What `Access` and the methods above share

    def _require_store(self) -> Store:
        if not self._store:
            raise ValueError("the buffer is empty and has no spaces yet")
        return self._store

    def _writable_store(self) -> Store:
        if self._folder:
            self._folder.before_write(self)
        return self._require_store()

    def _read(self, ids: Any, n_step: int = 1) -> Batch:
        with self._lock:
            ids = self._live(ids)
            batch = self._require_store().read(ids, n_step, self._gamma)
            self._sampler.weigh(self._ring.window(), ids, batch.probability, batch.weight)
            return batch

    def _announce(self, priorities: np.ndarray | None) -> None:
        self._quick = None
        if self._folder:
            self._folder.before_write(self)
        super()._announce(priorities)
        self._quick = self._store if priorities is None else None

    def _forked(self) -> None:
        super()._forked()
        self._quick = None
        if isinstance(self._folder, FolderWriter):
            self._folder.forked()

    def _add_rows(
        self, rows: BatchCheck, step: tuple[Any, ...], order: Any, extras: Any, priority: Any
    ) -> np.ndarray:
        """`order` holds each row's stream, and perhaps where episodes restart."""
        with self._lock:
            if priority is not None:
                priority = self._check_priority(rows.priorities(priority), rows.count)
            first = self._ring.end
            if rows.count:
                self._announce(priority)
                with self._bound_by(step[0], step[1], batched=True) as store:
                    leaves, fields = rows.steps(store.plan.schema, step, extras)
                    store.add_many(leaves, fields | order)
            return np.arange(first, first + rows.count)

    # Spaces

    def _new_plan(self, observation_space: Any, action_space: Any) -> Plan:
        schema = Schema(observation_space, action_space, self._extras)
        return Plan(schema, choose_stackings(schema, self._frames), self._codec)

    def _new_store(self, observation_space: Any, action_space: Any) -> Store:
        plan = self._new_plan(observation_space, action_space)
        return (self._folder.new_store if self._folder else Store)(plan, self._ring)

    def _bind(self, spaces: Any, inferred: Any) -> Store:
        """Take `spaces` for those that are missing."""
        if not self._store:
            unset = [space is None for space in self._spaces]
            chosen = tuple(spaces[i] if unset[i] else self._spaces[i] for i in (0, 1))
            guessed = tuple(inferred[i] if unset[i] else self._inferred[i] for i in (0, 1))
            self._store, self._spaces, self._inferred = self._new_store(*chosen), chosen, guessed
        return self._store

    @contextlib.contextmanager
    def _bound_by(self, obs: Any, action: Any, batched: bool) -> Iterator[Store]:
        """The store; if this step has to fix the spaces, they stay fixed only if it is stored."""
        if self._store:
            yield self._store
            return
        before, end = (self._spaces, self._inferred), self._ring.end
        spaces = [
            infer_space(name, value, batched) if space is None else space
            for name, value, space in zip(
                ("obs", "action"), (obs, action), self._spaces, strict=True
            )
        ]
        try:
            yield self._bind(spaces, (True, True))
        finally:
            if self._ring.end == end:
                self._store, self._quick, (self._spaces, self._inferred) = None, None, before

    # Twins and saving

    def _spec(self) -> Spec:
        spaces: Any = tuple(self._spaces)
        inferred: Any = tuple(self._inferred)
        return Spec(
            spaces, inferred, self.extras, self._frames, self._action_scale,
            self.metadata, self._n_step, self._gamma, self._codec,
        )  # fmt: skip

    @classmethod
    def _from_spec(cls, spec: Spec, capacity: int, like: Any, options: dict[str, Any]) -> Self:
        names = "n_step", "gamma", "extras", "frames", "codec"
        settings = {name: getattr(spec, name) for name in names}
        buffer = cls(capacity, *spec.spaces, **settings | options)
        buffer._inferred, buffer._action_scale = spec.inferred, spec.action_scale
        buffer.metadata = copy.deepcopy(spec.metadata)
        if like is not None:
            with like._lock:
                buffer._sample_like(like)
        return buffer

    def _version(self) -> int:
        return 1 if self._codec == "fast" else 2

    def _state(self, detached: bool) -> dict[str, Any]:
        store = pack_store(self._store, detached) if self._store else None
        return super()._state(detached) | self._spec().pack() | {"store": store}

    @classmethod
    def _on_ring(cls, spec: Spec, ring: Ring) -> Self:
        """A buffer without a store. That comes from a file, with the layouts that it had."""
        unbound = dataclasses.replace(spec, spaces=(None, None))
        buffer = cls._from_spec(unbound, ring.capacity, None, {})
        buffer._ring, buffer._spaces = ring, spec.spaces
        return buffer

    @classmethod
    def _from_state(cls, state: Any, stored: Ring, ring: Ring, allow: Any) -> Self:
        buffer = cls._on_ring(spec := Spec.unpack(state), ring)
        if state["store"] is not None or len(stored):
            schema = Schema(*spec.spaces, buffer._extras)
            buffer._store = unpack_store(state["store"], schema, stored, ring, spec.codec)
        return buffer


class PrioritizedReplayBuffer(Prioritized, ReplayBuffer, kind="prioritized transitions"):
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
        extras: Mapping[str, Any] | None = None,
        frames: Frames = "auto",
        codec: Codec = "fast",
        seed: int | None = None,
        path: StrPath | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_steps: int = 100_000,
        eps: float = 1e-6,
    ) -> None:
        ReplayBuffer.__init__(
            self, capacity, observation_space, action_space,
            n_step=n_step, gamma=gamma, extras=extras, frames=frames, codec=codec, seed=seed,
        )  # fmt: skip
        self._prioritize(alpha, beta, beta_steps, eps)
        if path is not None:
            self._folder = FolderWriter(self, path, seed, extras is not None)


def _first(values: Any) -> Any:
    return values[0]
