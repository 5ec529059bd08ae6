"""Replay buffers of transitions."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import Space

from replaykit.buffers import actions
from replaykit.buffers.base import MAX_BATCH, Buffer, Prioritized
from replaykit.buffers.batch import Batch, SequenceBatch
from replaykit.buffers.inputs import Rows
from replaykit.buffers.merging import merge_into
from replaykit.buffers.sequences import draw_windows
from replaykit.buffers.store_state import pack_store, unpack_store
from replaykit.buffers.summaries import Episodes, RewardCounts, format_bytes
from replaykit.schema import Field, Schema, extra_defaults, integer, number
from replaykit.schema.steps import infer_space
from replaykit.snapshot.plain import Unpacker, expect, pack_array, pack_metadata, pack_space
from replaykit.storage import episodes
from replaykit.storage import rows as r
from replaykit.storage.plan import Frames, Plan, check_frames, choose_stackings
from replaykit.storage.ring import MAX_CAPACITY, Ring
from replaykit.storage.store import Store


class ReplayBuffer(Buffer, kind="transitions"):
    """Exactly the newest `capacity` transitions of all streams, compressed and bit-exact.

    Args:
        observation_space, action_space: One environment's spaces. Without them, `record` or
            else the first step fixes shapes and dtypes.
        n_step, gamma: `sample` and `get` sum rewards over up to `n_step` steps of an episode.
        extras: Names of further per-step values, with defaults that fix dtype and shape.
        frames: How observations stack frames: "auto", `(axis, depth)`, or None for no stack.
            It affects only size and speed, never what comes back.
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
        seed: int | None = None,
    ) -> None:
        super().__init__(capacity, seed)
        self.n_step, self.gamma = n_step, gamma
        self.metadata: dict[str, Any] = {}  # saved with the buffer, as JSON
        self._action_scale = "env"
        self._extras = extra_defaults(extras)
        self._frames = check_frames(frames)
        self._spaces = [observation_space, action_space]
        self._inferred = [False, False]
        self._store: Store | None = None
        self._claimed: set[int] = set()
        self._released: set[int] = set()
        if observation_space is not None and action_space is not None:
            self._store = self._new_store(observation_space, action_space)
        for name, space in zip(("obs", "action"), self._spaces, strict=True):
            if space is not None:
                Field(name, space)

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
        """Windows are summed when read, so this and `gamma` may change at any time."""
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
    def nbytes(self) -> int:
        """The memory held, including what is kept for the next batches."""
        with self._lock:
            return self._sampler.nbytes + (self._store.nbytes if self._store else 0)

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
        """Copy in one step of one stream (one environment), and return its id. All or nothing."""
        with self._lock:
            if self._store and priority is None:
                return self._store.add(
                    obs, action, reward, next_obs, terminated, truncated, extras, stream
                )
            checked = None if priority is None else self._check_priority(priority, 1)
            with self._bound_by(obs, action, batched=False) as store:
                step = store.add(
                    obs, action, reward, next_obs, terminated, truncated, extras, stream
                )
            self._admit(checked)
            return step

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
        """Copy in one step of each of N streams, by default row i for stream i.

        Rows where `mask` is false are never read. Returns the ids of the others.
        """
        rows = Rows(reward, mask)
        step = obs, action, reward, next_obs, terminated, truncated
        return self._add_rows(rows, step, rows.check_streams(streams), extras, priority)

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
        """Copy in T consecutive steps of one stream, and return their ids."""
        rows = Rows(reward)
        streams = np.full(rows.total, integer("stream", stream, 0, r.MAX_STREAMS - 1))
        step = obs, action, reward, next_obs, terminated, truncated
        return self._add_rows(rows, step, streams, extras, priority)

    def end_episode(self, stream: int | None = None) -> None:
        """Close the open episode of one stream, or of all, without setting a flag."""
        if stream is not None:
            stream = integer("stream", stream, 0, r.MAX_STREAMS - 1)
        with self._lock:
            if self._store:
                self._store.end_episode(stream)

    def clear(self) -> None:
        """Drop every transition. Ids, the generator and beta go on from where they were."""
        with self._lock:
            self._sampler.clear()
            self.end_episode()
            self._ring.clear()
            if self._store:
                self._store = Store(self._store.plan, self._ring)

    def merge(self, other: "ReplayBuffer") -> None:
        """Append the transitions of `other` in order, with fresh ids and their raw priorities.

        Open episodes are closed. `other` is untouched, and a mismatch changes nothing.
        """
        if not isinstance(other, ReplayBuffer):
            raise ValueError(f"cannot merge a {type(other).__name__} into a transition buffer")
        if other is self:
            other = other.__copy__()
        first, second = sorted((self, other), key=id)  # one order, so two merges cannot deadlock
        with first._lock, second._lock:
            merge_into(self, other)

    # Reading

    def sample(self, batch_size: int, *, replace: bool = True) -> Batch:
        """Draw a batch of n-step transitions."""
        with self._lock:
            store, window = self._store, self._ring.window()
            if not (replace and window[1] and type(batch_size) is int and 0 < batch_size < 65536):
                batch_size = self._check_sample(batch_size, replace)
            assert store
            reader = store.reader
            block, values = reader.allocate(batch_size, True)
            self._sampler.draw(window, values[0], values[1], values[2], replace)
            self._sampler.advance()
            reader.fill(store, block, values, self._n_step, self._gamma, True)
        return _batch(store, values)

    def sample_sequences(
        self, batch_size: int, length: int, *, burn_in: int = 0, partial: bool = True
    ) -> SequenceBatch:
        """Draw windows of `burn_in + length` one-step transitions, each inside one episode.

        The step that is drawn, and whose priority counts, is at time `burn_in`. Where the episode
        does not fill the window `mask` is false; with `partial=False` only full windows are drawn.
        """
        length, burn_in = integer("length", length, 1), integer("burn_in", burn_in, 0)
        with self._lock:
            count = self._check_sample(batch_size, True)
            integer("batch_size * (burn_in + length)", count * (burn_in + length), 1, MAX_BATCH)
            store = self._require_store()
            ids = draw_windows(store, self._sampler, count, burn_in, length - 1, partial)
            probability, weight = np.empty(count), np.empty(count, np.float32)
            self._sampler.weigh(self._ring.window(), ids[:, burn_in], probability, weight)
            self._sampler.advance()
            values = store.reader.read(store, ids.ravel(), 1, self._gamma, reuse=True)
        time = burn_in + length
        values = [
            [flat[start : start + time] for start in range(0, ids.size, time)]
            if isinstance(flat, list)
            else flat.reshape(count, time, *flat.shape[1:])
            for flat in values
        ]
        values[1:3] = probability, weight
        return _batch(store, values, SequenceBatch, ids >= 0)

    def get(self, ids: Any) -> Batch:
        """The batch that `sample` would give for `ids`. `KeyError` for an evicted one."""
        batch = self._read(ids, self._n_step)
        return batch if np.ndim(ids) else batch._map(_first)

    def __getitem__(self, index: Any) -> Batch:
        """Stored one-step transitions, oldest first. An integer index gives no batch axis."""
        with self._lock:
            batch = self._read(self._ids_at(index))
        return batch if isinstance(index, slice) else batch._map(_first)

    def __iter__(self) -> Iterator[Batch]:
        return (self._read([step])._map(_first) for step in range(self._ring.first, self._ring.end))

    def episodes(self) -> Sequence[Batch]:
        """The stored episodes by first step, each a batch of one-step transitions.

        The oldest may lack its start, and the newest of each stream may be unfinished.
        """
        with self._lock:
            nothing = (np.zeros(0, np.int64),) * 3
            return Episodes(self._read, *(episodes.index(self._store) if self._store else nothing))

    def reward_counts(self) -> RewardCounts:
        """How many stored one-step rewards are positive, neutral and negative."""
        with self._lock:
            rewards = self._store.table()["reward"] if self._store else np.zeros(0)
            return RewardCounts(*(int(x.sum()) for x in (rewards > 0, rewards == 0, rewards < 0)))

    # For recorders and adapters

    def _bind_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Take these spaces if there are none yet; else they must be stored alike."""
        with self._lock:
            self._check_spaces([observation_space, action_space], strict=[False, False])
            self._bind([observation_space, action_space], [False, False])

    def _claim_streams(self, count: int) -> list[int]:
        """Streams that no recorder holds and that no caller has named."""
        with self._lock:
            named = {*self._store.lane_of, *self._store.dormant} if self._store else set()
            taken = (named - self._released) | self._claimed
            candidates = range(min(len(taken) + count, r.MAX_STREAMS))
            streams = [stream for stream in candidates if stream not in taken][:count]
            if len(streams) < count:
                raise ValueError(f"a buffer has at most {r.MAX_STREAMS:,} streams")
            self._claimed.update(streams)
            return streams

    def _release_streams(self, streams: Iterable[int]) -> None:
        with self._lock:
            for stream in streams:
                self.end_episode(stream)
                self._released.add(stream)
                self._claimed.discard(stream)

    def _require_store(self) -> Store:
        if not self._store:
            raise ValueError("the buffer is empty and has no spaces yet")
        return self._store

    def _read(self, ids: Any, n_step: int = 1) -> Batch:
        with self._lock:
            ids, store = self._live(ids), self._require_store()
            values = store.reader.read(store, ids, n_step, self._gamma)
            self._sampler.weigh(self._ring.window(), ids, values[1], values[2])
        return _batch(store, values)

    def _chunks(self, count: int) -> Iterator[slice]:
        return self._require_store().plan.chunks(count)

    # Spaces

    def _new_store(self, observation_space: Any, action_space: Any) -> Store:
        schema = Schema(observation_space, action_space, self._extras)
        return Store(Plan(schema, choose_stackings(schema, self._frames)), self._ring)

    def _bind(self, spaces: list[Any], inferred: list[bool]) -> Store:
        if not self._store:
            unset = [space is None for space in self._spaces]
            chosen = [spaces[i] if unset[i] else self._spaces[i] for i in (0, 1)]
            store = self._new_store(*chosen)
            self._spaces, self._inferred = chosen, [unset[i] and inferred[i] for i in (0, 1)]
            self._store = store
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
            yield self._bind(spaces, [True, True])
        finally:
            if self._ring.end == end:
                self._store, (self._spaces, self._inferred) = None, before

    def _check_spaces(self, spaces: list[Any], strict: list[bool]) -> None:
        names = "observation", "action"
        for name, own, given, exact in zip(names, self._spaces, spaces, strict, strict=True):
            if own is not None and (
                Field(name, own).signature() != Field(name, given).signature()
                or (exact and own != given)
            ):
                raise ValueError(
                    f"the buffer's {name} space is {own}, which does not match {given}"
                )

    def _add_rows(
        self, rows: Rows, step: tuple[Any, ...], streams: np.ndarray, extras: Any, priority: Any
    ) -> np.ndarray:
        with self._lock:
            if priority is not None:
                priority = self._check_priority(rows.priorities(priority), rows.count)
            first = self._ring.end
            if rows.count:
                with self._bound_by(step[0], step[1], batched=True) as store:
                    leaves, fields = rows.check_steps(store.plan.schema, step, extras)
                    store.add_many(leaves, fields | {"stream": streams})
                self._admit(priority)
            return np.arange(first, first + rows.count)

    # Saving

    def _state(self, detached: bool) -> dict[str, Any]:
        return super()._state(detached) | {
            "spaces": [None if space is None else pack_space(space) for space in self._spaces],
            "inferred": list(self._inferred),
            "extras": [
                [name, json.dumps(value) if isinstance(value, str) else pack_array(value)]
                for name, value in self._extras.items()
            ],
            "frames": list(self._frames) if isinstance(self._frames, tuple) else self._frames,
            "n_step": self._n_step,
            "gamma": self._gamma,
            "action_scale": self._action_scale,
            "metadata": pack_metadata(self.metadata),
            "store": pack_store(self._store, detached) if self._store else None,
        }

    @classmethod
    def _from_state(cls, state: Any, stored: Ring, ring: Ring, allow: Any) -> Self:
        unpack = Unpacker()
        extras = {
            expect("a name", name, str): expect("a default", json.loads(value), str)
            if isinstance(value, str)
            else unpack.array(value)
            for name, value in state["extras"]
        }
        options = {name: state[name] for name in ("n_step", "gamma", "frames")}
        buffer = cls(ring.capacity, extras=extras, **options)
        buffer._ring = ring
        buffer._spaces = [None if x is None else unpack.space(x) for x in state["spaces"]]
        buffer._inferred = [bool(flag) for flag in state["inferred"]]
        buffer._action_scale = actions.SCALES[actions.SCALES.index(state["action_scale"])]
        buffer.metadata = expect("the metadata", json.loads(state["metadata"]), dict)
        if len(buffer._spaces) != 2 or len(buffer._inferred) != 2:
            raise ValueError("it does not describe two spaces")
        if state["store"] is not None or len(stored):
            schema = Schema(buffer.observation_space, buffer.action_space, buffer._extras)
            buffer._store = unpack_store(state["store"], schema, stored, ring)
        return buffer


class PrioritizedReplayBuffer(Prioritized, ReplayBuffer, kind="prioritized transitions"):
    """A `ReplayBuffer` that draws step i in proportion to (priority + eps) ** alpha.

    A new step gets the largest priority seen, or `priority=`. Weights are P(i) ** -beta over the
    batch's largest; beta rises to 1 over `beta_steps` batches, unless `.beta` is set.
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
        seed: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_steps: int = 100_000,
        eps: float = 1e-6,
    ) -> None:
        ReplayBuffer.__init__(
            self, capacity, observation_space, action_space,
            n_step=n_step, gamma=gamma, extras=extras, frames=frames, seed=seed,
        )  # fmt: skip
        self._prioritize(alpha, beta, beta_steps, eps)


def _batch(store: Store, values: list[Any], kind: Any = Batch, *more: Any) -> Any:
    return kind(*store.reader.batch_fields(values), store.reader.extras(values), *more)


def _first(values: Any) -> Any:
    return values[0]
