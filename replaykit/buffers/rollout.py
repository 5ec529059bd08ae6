"""On-policy storage: a fixed horizon of N environments, with frames on the frame log."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike

from replaykit.buffers.inside.inputs import BatchCheck
from replaykit.buffers.returns import gae
from replaykit.schema import ArrayLeaf, Field, Schema, as_array, extra_defaults, integer, steps
from replaykit.schema.batch import Arrays
from replaykit.schema.fields import storable
from replaykit.schema.tree import Tree, leaves, map_leaves
from replaykit.snapshot.versions import State
from replaykit.storage.codecs import Codec, check_codec
from replaykit.storage.plan import Frames, Plan, check_frames, choose_stackings
from replaykit.storage.ring import MAX_CAPACITY, Ring
from replaykit.storage.rows import MAX_STREAMS
from replaykit.storage.store import Store

if TYPE_CHECKING:
    import torch

    from replaykit.device.rollout import DeviceRollout

_FLOATS = {name: ArrayLeaf(name, np.float32, ()) for name in ("value", "next_value", "log_prob")}
_MASK = ArrayLeaf("mask", bool, ())


@dataclasses.dataclass(slots=True, eq=False)
class RolloutBatch(Arrays):
    """A minibatch from a `RolloutBuffer`, with a row for each step."""

    obs: Tree
    action: Tree
    value: Tree
    log_prob: Tree
    advantage: Tree
    returns: Tree
    extras: dict[str, Tree] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.value)


class RolloutBuffer:
    """Holds `horizon` steps from each of `num_envs` environments, for on-policy methods like PPO.

    Call `add` until it is `full`, then `compute_advantages`, learn from `minibatches`, and `clear`.

    `action`, `reward`, `value`, `next_value`, `log_prob`, `terminated`, `truncated`, `mask`,
    `advantage` and `returns` are writable arrays with axes (time, env), and `extras` is a dict of
    such arrays. `mask` is false for a step that only reset its environment: it is in no minibatch,
    and no advantage crosses it.

    Args:
        horizon: How many steps of each environment it holds.
        num_envs: How many environments step together.
        observation_space: The observations of one environment.
        action_space: The actions of one environment, which must have a fixed size.
        extras: Further numbers or arrays to store with each step, such as action masks, as a dict
            from each one's name to its default. The default also fixes its dtype and shape.
        frames: How observations stack frames, as for `ReplayBuffer`.
        codec: How pictures are compressed, as for `ReplayBuffer`.
        seed: Makes the order of the minibatches repeatable.
    """

    def __init__(
        self,
        horizon: int,
        num_envs: int,
        observation_space: Space,
        action_space: Space,
        *,
        extras: Mapping[str, ArrayLike] | None = None,
        frames: Frames = "auto",
        codec: Codec = "fast",
        seed: int | None = None,
    ) -> None:
        self.num_envs = integer("num_envs", num_envs, 1, MAX_STREAMS)
        self.horizon = integer("horizon", horizon, 1, MAX_CAPACITY // self.num_envs)
        observation_space = storable(observation_space)
        self.observation_space, self.action_space = observation_space, action_space
        # The log holds each observation as the `next_obs` of a step from the one before.
        schema = Schema(observation_space, spaces.Tuple([]), {})
        self._plan = Plan(
            schema, choose_stackings(schema, check_frames(frames)), check_codec(codec)
        )
        self._schema = Schema(observation_space, action_space, extra_defaults(extras))
        self.action = self._new_arrays(self._schema.action)
        self.extras: dict[str, np.ndarray] = self._new_arrays(self._schema.extras)
        shape = self.horizon, self.num_envs
        self.reward, self.value, self.next_value = np.zeros((3, *shape), np.float32)
        self.log_prob, self.advantage, self.returns = np.zeros((3, *shape), np.float32)
        self.terminated, self.truncated, self.mask = np.zeros((3, *shape), bool)
        self._generator = np.random.default_rng(None if seed is None else integer("seed", seed, 0))
        self.clear()

    def __len__(self) -> int:
        """The time steps added so far."""
        return len(self._store.ring) // self.num_envs

    @property
    def full(self) -> bool:
        """Whether the rollout has all of its `horizon` steps."""
        return len(self) == self.horizon

    @property
    def nbytes(self) -> int:
        """The bytes held in memory."""
        flags = self.terminated, self.truncated, self.mask
        arrays = leaves((self._columns(), self.reward, self.next_value, flags))
        return self._store.nbytes + sum(array.nbytes for array in arrays)

    def __repr__(self) -> str:
        return f"RolloutBuffer({len(self)} of {self.horizon} steps, {self.num_envs} environments)"

    def __getstate__(self) -> State:
        # The store is full of addresses, which mean nothing in a copy.
        steps = np.arange(len(self) * self.num_envs).reshape(-1, self.num_envs)
        state = {k: v for k, v in vars(self).items() if k not in ("_store", "_last")}
        return state | {"observations": [self.observations(row) for row in steps]}

    def __setstate__(self, state: State) -> None:
        observations = state.pop("observations")
        vars(self).update(state)
        self._restart()
        for obs in observations:
            self._append(BatchCheck(self.reward[0]).field(self._plan.schema.obs, obs))

    def clear(self) -> None:
        """Start the next rollout."""
        self._restart()
        self.mask[:] = False

    def add(
        self,
        obs: Tree,
        action: Tree,
        reward: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike = False,
        *,
        value: ArrayLike,
        log_prob: ArrayLike,
        next_value: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Store one step of every environment. After an error, nothing has changed.

        `next_value` may be left out and written to the array of that name later. Extras that
        are left out get their defaults.
        """
        if self.full:
            raise ValueError(f"the rollout already has its {self.horizon} steps; clear it first")
        rows = BatchCheck(reward)
        if rows.total != self.num_envs:
            raise ValueError(f"reward has {rows.total} rows for {self.num_envs} environments")
        schema = self._schema
        observed, extras = rows.field(schema.obs, obs), schema.with_defaults(extras, rows.total)
        # NaN until it is written, so that forgetting it is an error and not a silent zero.
        next_value = np.full(rows.total, np.nan) if next_value is None else next_value
        writes = [
            *zip(leaves(self.action), rows.field(schema.action, action), strict=True),
            *zip(leaves(self.extras), rows.field(schema.extras, extras), strict=True),
            (self.reward, rows.numbers(steps.REWARD, reward)),
            (self.terminated, rows.flags(steps.TERMINATED, terminated)),
            (self.truncated, rows.flags(steps.TRUNCATED, truncated)),
            (self.value, rows.numbers(_FLOATS["value"], value)),
            (self.next_value, rows.numbers(_FLOATS["next_value"], next_value)),
            (self.log_prob, rows.numbers(_FLOATS["log_prob"], log_prob)),
            (self.mask, rows.flags(_MASK, True if mask is None else mask)),
        ]
        time = len(self)
        for target, values in writes:
            target[time] = values
        self._append(observed)

    def compute_advantages(self, gamma: float, lam: float) -> None:
        """Fill `advantage` and `returns` for the steps added so far."""
        added = slice(len(self))
        mask, terminated = self.mask[added], self.terminated[added]
        if np.isnan(self.next_value[added][mask & ~terminated]).any():
            raise ValueError("next_value is missing or NaN for a step that did not terminate")
        cut = self.truncated[added].copy()
        cut[:-1] |= ~mask[1:]
        arrays = self.reward[added], self.value[added], self.next_value[added]
        advantage, returns = gae(*arrays, terminated, cut, gamma, lam)
        self.advantage[added], self.returns[added] = np.where(mask, (advantage, returns), 0)

    def observations(self, indices: ArrayLike) -> Tree:
        """The observations of the steps `indices`, which are numbered time * num_envs + env."""
        indices, schema = self._check_indices(indices), self._plan.schema
        numbers = schema.numbers(schema.next_obs)
        return schema.obs.nest([self._store.leaf(number, indices, True) for number in numbers])

    def minibatches(
        self, batch_size: int | None = None, *, seed: int | None = None
    ) -> Iterator[RolloutBatch]:
        """One shuffled pass over the unmasked steps; the last batch may be smaller.

        The order comes from `seed` if it is given, else from the buffer's own generator.
        """
        return (self._batch(indices) for indices in self._shuffle(batch_size, seed))

    def to(
        self, device: "torch.device | str", *, resident: bool | None = None
    ) -> "DeviceRollout[RolloutBatch]":
        """The rollout on a torch device, for minibatches of tensors in any number of epochs.

        Everything is copied once, now. So call it after `compute_advantages`, for each rollout.
        With `resident=False`, and by default where the rollout would take over half of the GPU's
        free memory, each minibatch is decoded on the CPU and copied instead.
        """
        from replaykit.device.rollout import DeviceRollout, HostRollout

        host = HostRollout(self._store, self._check_indices, self._batch, self._shuffle)
        return DeviceRollout(host, device, resident)

    def _check_indices(self, indices: ArrayLike) -> np.ndarray:
        indices, count = as_array("indices", indices).ravel(), len(self) * self.num_envs
        if indices.size and not (
            indices.dtype.kind in "iu" and indices.min() >= 0 and indices.max() < count
        ):
            raise IndexError(f"indices must be integers from 0 to {count - 1}")
        return indices.astype(np.int64, copy=False)

    def _shuffle(self, batch_size: int | None, seed: int | None) -> Iterator[np.ndarray]:
        generator = self._generator if seed is None else np.random.default_rng(seed)
        order = generator.permutation(np.flatnonzero(self.mask[: len(self)]))
        size = max(len(order), 1) if batch_size is None else integer("batch_size", batch_size, 1)
        return (order[start : start + size] for start in range(0, len(order), size))

    def _batch(self, indices: np.ndarray) -> RolloutBatch:
        where = np.divmod(indices, self.num_envs)
        columns = map_leaves(lambda x: x[where], self._columns())
        return RolloutBatch(self.observations(indices), *columns)

    def _columns(self) -> tuple[Tree, ...]:
        """The arrays behind the fields of a minibatch that follow `obs`."""
        return self.action, self.value, self.log_prob, self.advantage, self.returns, self.extras

    def _new_arrays(self, field: Field) -> Tree:
        arrays = []
        for leaf in field.leaves:
            if not isinstance(leaf, ArrayLeaf):
                raise ValueError(f"a rollout needs {leaf.name} to be numbers of a fixed size")
            arrays.append(np.zeros((self.horizon, self.num_envs, *leaf.shape), leaf.dtype))
        return field.nest(arrays)

    def _restart(self) -> None:
        old: Store | None = vars(self).get("_store")
        store = Store(self._plan, Ring(self.horizon * self.num_envs))
        if old:
            store.reader = old.reader  # it holds warm output memory
        self._last: list[Tree] | None
        self._store, self._last = store, None

    def _append(self, observed: list[Tree]) -> None:
        observed = [leaf.copy() for leaf in observed]
        fields = {"stream": np.arange(self.num_envs)}
        self._store.add_many((self._last or observed) + observed, fields, whole=True)
        self._last = observed
