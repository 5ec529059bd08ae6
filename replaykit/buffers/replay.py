"""The one interface of anything that can be sampled."""

import copy
import difflib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self, TypeVar, cast, overload

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from replaykit.buffers.base import Buffer
from replaykit.buffers.inside import gathering, locks
from replaykit.buffers.inside.backing import Unsupported
from replaykit.buffers.inside.columns import Edit
from replaykit.buffers.inside.core import no_priorities
from replaykit.buffers.inside.members import (
    ID_BITS,
    Members,
    Part,
    has_room,
    no_relabelled_sequences,
    numbered,
    with_room,
)
from replaykit.buffers.inside.offsets import Reading, SequenceReading
from replaykit.buffers.inside.prefetch import Prefetched
from replaykit.buffers.inside.source import SourceLost
from replaykit.buffers.inside.spec import MAX_BATCH, MAX_CAPACITY
from replaykit.sampling.stream_index import Span
from replaykit.schema import integer, number
from replaykit.schema.batch import Batch, Device, SequenceBatch, join_rows, to_device
from replaykit.schema.tree import Tree, in_shape, take_rows

if TYPE_CHECKING:
    from replaykit.buffers.sources.device import DeviceReplay
    from replaykit.buffers.transitions import ReplayBuffer

T = TypeVar("T")

# By a replay's `id`: what is called when its settings, or priorities through it, are changed.
WATCHERS: dict[int, list[Callable[[], None]]] = {}

_MAX_PREFETCH = 1024
_PROBES = 64  # steps that `is_ready` tries before it lists all whole windows
_sequence_reading = functools.lru_cache(4)(SequenceReading)


class Replay:
    """Anything that batches of transitions can be drawn from.

    A buffer, what `follow` returns, a `Mixture`, `Hindsight`, `Windows`, `replay.on(device)` and a
    sharded buffer are each a replay. Whatever takes one takes any, so they nest. The few calls that
    a replay cannot serve raise `Unsupported`, a `TypeError` that names what to use instead.
    """

    # A wrapper sets `_wrapped` and defines `_combine`. Anything else overrides `members`.
    _wrapped: tuple["Replay", ...] = ()
    _combined: tuple[list[Members], Members] | None = None

    @property
    def wrapped(self) -> tuple["Replay", ...]:
        """The replays directly inside this one. A buffer has none."""
        return self._wrapped

    def rewrapped(self, replays: Sequence["Replay"]) -> Self:
        """For replaykit's own use: a wrapper with the same settings, around other replays."""
        twin = copy.copy(self)
        vars(twin)["_wrapped"] = tuple(replays)
        return twin

    def members(self) -> Members:
        """For replaykit's own use: the sources under this replay, and how they are combined."""
        inner, combined = [], self._combined
        for replay in self._wrapped:  # a comprehension would cost a call more in every batch
            inner.append(replay.members())
        if combined is None or combined[0] != inner:
            combined = self._combined = inner, self._combine(inner)
        return combined[1]

    def _combine(self, inner: list[Members]) -> Members:
        raise Unsupported(
            "Replay is only the interface: subclass a buffer, or a wrapper such as Mixture"
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_combined": None}

    def __setattr__(self, name: str, value: object) -> None:
        kind = type(self)
        # A user's subclass may keep attributes of its own.
        if name[0] != "_" and not hasattr(kind, name) and kind.__module__.startswith("replaykit."):
            settings = [x for x in dir(kind) if getattr(getattr(kind, x), "fset", None)]
            nearest = difflib.get_close_matches(name, settings, 1) or settings
            raise AttributeError(
                f"{kind.__name__} has no setting {name!r}: use {', '.join(nearest)}"
            )
        super().__setattr__(name, value)
        if name[0] != "_" and name != "metadata" and hasattr(kind, name):
            self._tell_watchers()

    def _tell_watchers(self) -> None:
        for watcher in WATCHERS.get(id(self), ()):
            watcher()

    # About it

    @property
    def observation_space(self) -> Space | None:
        """The space of one observation, or None until a first step has fixed it."""
        return spec.spaces[0] if (spec := self.members().spec) else None

    @property
    def action_space(self) -> Space | None:
        """The space of one action, or None until a first step has fixed it."""
        return spec.spaces[1] if (spec := self.members().spec) else None

    @property
    def extras(self) -> dict[str, Tree]:
        """The declared extras, with their defaults."""
        members = self.members()
        spec = members.spec or next((part.core.spec for part in members.parts), None)
        return dict(spec.extras) if spec else {}

    @property
    def prioritized(self) -> bool:
        """Whether any of its steps are drawn by priority."""
        return any(replay.prioritized for replay in self.wrapped)

    def __len__(self) -> int:
        return sum(self.members().sizes())

    def on(self, device: Device, *, resident: bool | None = None) -> "DeviceReplay":
        """The same replay, with batches of torch tensors on `device`.

        With `resident=True` it keeps the compressed steps on the GPU and samples them there, or
        says why it cannot. With False it samples on the CPU and copies each batch. By default
        it does the first where it can, and otherwise the second.
        """
        from replaykit.buffers.sources.device import DeviceReplay  # imports torch

        return DeviceReplay(self, device, resident)

    # Settings

    @property
    def n_step(self) -> int | None:
        """How many steps' rewards a row sums, or None if the buffers inside differ in that."""
        return cast(int | None, self._setting("n_step"))

    @n_step.setter
    def n_step(self, value: int) -> None:
        self._configure("n_step", integer("n_step", value, 1, MAX_CAPACITY))

    @property
    def gamma(self) -> float | None:
        """The discount of rewards, or None if the buffers inside differ in that."""
        return self._setting("gamma")

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._configure("gamma", number("gamma", value, 0, 1))

    @property
    def beta(self) -> float | None:
        """The exponent of the next batch's weights, or None without priorities.

        It is that of the first prioritized buffer inside. Once you set it, it stops rising.
        """
        return self._setting("beta")

    @beta.setter
    def beta(self, value: float) -> None:
        if not self.prioritized:
            raise no_priorities("beta")
        self._configure("beta", number("beta", value, 0, 1))

    def _setting(self, name: str) -> float | None:
        if name == "beta":
            return next((replay.beta for replay in self.wrapped if replay.prioritized), None)
        values = {getattr(replay, name) for replay in self.wrapped}
        return values.pop() if len(values) == 1 else None

    def _configure(self, name: str, value: float) -> None:
        """Take a checked setting."""
        for replay in self.wrapped:
            if name != "beta" or replay.prioritized:
                setattr(replay, name, value)

    def reseed(self, seed: int | None) -> None:
        """Restart the random generators. A forked child has new ones without this."""
        for replay in self.wrapped:
            replay.reseed(seed)

    # Drawing

    def is_ready(self, n: int) -> bool:
        """Whether at least `n` steps are stored, and all that has a share has some to draw."""
        members = self.members()
        sizes = members.sizes()
        if sum(sizes) < n:
            return False
        if members.has_spans:
            sizes = [size and _has_whole(x) for size, x in zip(sizes, members.parts, strict=True)]
        return (any(sizes) or n <= 0) and not members.law.unfilled(sizes)

    def sample(self, batch_size: int, *, replace: bool = True) -> Batch:
        """Draw a random batch. With `replace=False`, no step is drawn twice."""
        if not (type(batch_size) is int and 0 < batch_size <= MAX_BATCH):
            batch_size = integer("batch_size", batch_size, 1, MAX_BATCH)
        return self._draw(batch_size, replace, None, ())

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
        count = integer("batch_size", batch_size, 1, MAX_BATCH)
        reading = self._sequences(count, length, burn_in, across_episodes)
        spans = () if partial and not across_episodes else (reading.span,)
        return cast(SequenceBatch, self._draw(count, True, reading, spans))

    def epoch(self, batch_size: int) -> Iterator[Batch]:
        """Shuffled batches that hold every stored step once. The last one may be smaller.

        Priorities and shares play no part. Steps that are added or evicted meanwhile are left out.
        """
        size, members = integer("batch_size", batch_size, 1, MAX_BATCH), self.members()
        order = members.drawable()
        members.random.rng().shuffle(order)
        return self._in_order(order, size)

    @overload
    def batches(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        transform: None = None,
    ) -> Iterator[Batch]: ...

    @overload
    def batches(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        transform: Callable[[Batch], T],
    ) -> Iterator[T]: ...

    def batches(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        transform: Callable[[Batch], object] | None = None,
    ) -> Iterator[object]:
        """An endless iterator of `sample`s, which a thread draws while you learn.

        An error in the thread is raised here, and leaving the loop ends the thread.

        Args:
            batch_size: The rows of each batch.
            device: Where to copy each batch, as torch tensors.
            prefetch: How many batches to keep ready. They were drawn with the steps and priorities
                of that moment. With 0 there is no thread, and a seed fixes the result.
            transform: Changes each batch in the thread, before it goes to `device`. It returns a
                batch, or arrays and batches in dicts, lists and tuples.
        """
        size = integer("batch_size", batch_size, 1, MAX_BATCH)
        ahead = integer("prefetch", prefetch, 0, _MAX_PREFETCH)
        if not (transform is None or callable(transform)):
            raise ValueError(f"transform must be a function, got {type(transform).__name__}")
        if device is not None:  # checked now, and pinned to this thread's choice of GPU
            device = self.on(device, resident=False).device

        def draw() -> object:
            batch = self.sample(size)
            result = batch if transform is None else transform(batch)
            return result if device is None else _placed(result, device)

        return Prefetched(draw, ahead)

    def _draw(
        self, count: int, replace: bool, reading: Reading | None, spans: tuple[Span, ...]
    ) -> Batch:
        while True:
            members = self.members()
            if members.paces:
                for pace, _ in members.paces:
                    pace.wait()
                members = self.members()
            try:
                batch = gathering.sample(members, count, replace, reading, spans)
            except SourceLost:
                continue
            if batch is not None:
                return members.target.send(batch) if members.target else batch

    def _in_order(self, order: np.ndarray, size: int) -> Iterator[Batch]:
        for start in range(0, len(order), size):
            if (batch := self._still_stored(order[start : start + size], len(order))) is not None:
                yield batch

    def _still_stored(self, ids: np.ndarray, total: int) -> Batch | None:
        while True:
            members = self.members()
            try:
                with locks.holding([part.source for part in members.parts]):
                    if not len(ids := members.stored(ids)):
                        return None
                    batch = gathering.get(members, ids)
            except SourceLost:
                continue
            batch.probability[:], batch.weight[:] = 1 / total, 1
            return members.target.send(batch) if members.target else batch

    def _sequences(self, count: int, length: int, burn_in: int, across: bool) -> SequenceReading:
        if self.members().relabellers:
            raise no_relabelled_sequences()
        length, burn_in = integer("length", length, 1), integer("burn_in", burn_in, 0)
        integer("batch_size * (burn_in + length)", max(count, 1) * (burn_in + length), 1, MAX_BATCH)
        return _sequence_reading(length, burn_in, bool(across))

    # Reading

    def get(self, ids: ArrayLike) -> Batch:
        """The batch that `sample` would give for `ids`. An evicted id raises `KeyError`."""
        return self._get(ids, None)

    def get_sequences(
        self, ids: ArrayLike, length: int, *, burn_in: int = 0, across_episodes: bool = False
    ) -> SequenceBatch:
        """The sequences that `sample_sequences` would give if it drew `ids`.

        Where the episode, or with `across_episodes` the stream, does not fill one, `mask` is false.
        """
        count = len(self.members().flat(ids))
        reading = self._sequences(count, length, burn_in, across_episodes)
        return cast(SequenceBatch, self._get(ids, reading))

    def _get(self, ids: ArrayLike, reading: Reading | None) -> Batch:
        members = self.members()
        batch = gathering.get(members, members.flat(ids), reading)
        batch = batch if has_axis(ids) else batch[0]
        return members.target.send(batch) if members.target else batch

    def column(
        self, name: str, ids: ArrayLike | None = None, *, key: str | int | None = None
    ) -> Tree:
        """One stored field of every step, or of the steps `ids` in their shape, as NumPy arrays.

        Nothing else is decoded, so the rewards of a million Atari steps take milliseconds. Every
        step comes oldest first, and buffer after buffer.

        Args:
            name: "id", "obs", "action", "reward", "next_obs", "terminated", "truncated", "extras",
                "is_first", "stream", or "episode", a number that one episode's steps share.
            ids: The steps to read.
            key: One part of a Dict or Tuple space, or one of the extras.
        """
        members, path = self.members(), () if key is None else (key,)

        def read(part: Part, own: np.ndarray | None) -> Tree:
            values = part.source.column(name, own, path)
            return numbered(values, part.number) if name in ("id", "episode") else values

        if ids is not None:
            return in_shape(_in_rows(members.each(members.flat(ids), read)), shape_of(ids))
        if any(part.source is not part.core for part in members.parts):
            raise Unsupported(
                "a cluster has no whole columns: pass ids, or go through it with epoch"
            )
        pieces = []
        for part in [x for x in members.parts if x.is_bound] or [
            members.parts[members.nothing()[0].place]
        ]:
            with part.source.held():
                pieces.append(read(part, None))
        return join_rows(name, pieces)

    # Writing back

    def update(
        self,
        ids: ArrayLike,
        *,
        reward: ArrayLike | None = None,
        extras: Mapping[str, Tree] | None = None,
    ) -> None:
        """Rewrite the reward, or some extras, of stored steps. After an error, nothing has changed.

        `ids` may have any shape, and the shape of each value must start with it. An evicted id is
        skipped, and so is the -1 that pads a sequence. If an id is repeated, its last value counts.
        """
        members = self.members()
        flat, edit = members.flat(ids), Edit.of(shape_of(ids), reward, extras, self.extras)
        routed = members.route(flat, lenient=True)
        with locks.holding([members.parts[place].source for place, _, _ in routed]):
            for apply in (False, True):
                for place, rows, own in routed:
                    members.parts[place].source.update(own, edit.rows(rows), apply)

    def priorities(self, ids: ArrayLike) -> np.ndarray:
        """The priorities of `ids` as they were set, in its shape. An evicted id is a `KeyError`.

        A step of a buffer without priorities, mixed with one that has them, counts as 1.
        """
        if not self.prioritized:
            raise no_priorities("priorities")
        members = self.members()
        found = members.each(members.flat(ids), lambda part, own: part.source.priorities(own))
        return _in_rows(found).reshape(shape_of(ids))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of `ids`, usually to their absolute TD errors. Tensors work too.

        The buffer applies `eps` and `alpha` itself. An evicted id is skipped, and so are the -1
        that pads a sequence and the steps of a buffer without priorities. After an error, nothing
        has changed.
        """
        members = self.members()
        if not (members.ranked or self.prioritized):
            raise no_priorities("update_priorities")
        flat, parts = members.flat(ids), members.parts
        routed = members.route(flat, lenient=True)
        if not members.ranked:
            return
        self._tell_watchers()
        values = members.ranked[0].sampler.check(priorities, len(flat))
        for place, rows, own in routed:  # ids only grow, so what passes here passes below
            source, core, _, number, _ = parts[place]
            with source.held():
                if (newest := own.max()) >= sum(source.window()[:2]):
                    raise KeyError(f"id {newest + (number << ID_BITS)} was never issued")
            if core.prioritized and core.ranking.limit < members.ranked[0].ranking.limit:
                core.sampler.check(values[rows], len(rows))
        for place, rows, own in routed:
            if parts[place].core.prioritized:
                with parts[place].source.held():
                    parts[place].source.set_priorities(own, values[rows])
        for pool in members.law.pools:
            if len(pool) > 1:
                _share_largest([parts[place] for place in pool if parts[place].core.prioritized])


def buffers_in(replay: Replay, name: str = "") -> dict[str, "ReplayBuffer"]:
    """The buffers under a replay, by names for people: a folder's path, or a place such as "1/0".

    The steps of a cluster are not in this process, so it is refused.
    """
    if isinstance(replay, Buffer):
        buffer = cast("ReplayBuffer", replay)
        return {str(buffer.path or name): buffer}
    if not replay.wrapped and replay.members().paces:
        raise Unsupported("a cluster's steps lie on its shards: load the files of its checkpoint")
    found: dict[str, ReplayBuffer] = {}
    for place, inner in enumerate(wrapped := replay.wrapped):
        where = f"{name}/{place}".lstrip("/") if len(wrapped) > 1 else name
        for key, buffer in buffers_in(inner, where).items():
            # Two buffers have one path if they hold that folder as of different moments.
            found[key if found.get(key, buffer) is buffer else f"{key} ({where})"] = buffer
    return found


def has_axis(ids: ArrayLike) -> bool:
    """Whether `ids` is more than a single number. NumPy cannot look into tensors on a GPU."""
    return isinstance(ids, list | tuple) or bool(np.ndim(ids))


def shape_of(ids: ArrayLike) -> tuple[int, ...]:
    return tuple(np.shape(ids))


def _placed(value: Tree, device: Device) -> Tree:
    """What a transform returns, on a device. Unlike in a batch, lists and named tuples nest."""
    if isinstance(value, dict):
        return {key: _placed(part, device) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_placed(part, device) for part in value)
    return to_device(value, device)


def _in_rows(pieces: list[tuple[np.ndarray, Tree]]) -> Tree:
    """One column from pieces, each with the rows at which it is to stand."""
    if len(pieces) == 1:
        return pieces[0][1]
    order = np.argsort(np.concatenate([rows for rows, _ in pieces]))
    return take_rows(join_rows("the column", [values for _, values in pieces]), order)


def _has_whole(part: Part) -> bool:
    with part.source.held():
        first, count, _ = part.source.window()
        probes = first + np.arange(_PROBES if count else 0) * count // _PROBES
        return bool(
            has_room(part.source, probes, part.spans).any() or len(with_room(part, part.spans))
        )


def _share_largest(parts: list[Part]) -> None:
    """As in one buffer, a new step of a pool gets the largest priority seen in any of its parts."""
    largest = 0.0
    for part in [*parts, *parts[:-1]]:
        with part.source.held():
            largest = part.source.raise_largest(largest)
