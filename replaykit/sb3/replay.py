"""replaykit's transition buffers behind SB3's `ReplayBuffer` interface."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from replaykit import buffers
from replaykit._files import StrPath
from replaykit.buffers import base
from replaykit.buffers.batch import map_leaves
from replaykit.sb3.recordings import fitted
from replaykit.sb3.shapes import action_rows, as_rows, ending_flags, obs_tensors
from replaykit.schema import as_array, integer
from replaykit.snapshot import FormatError, file
from replaykit.snapshot.errors import reading
from replaykit.storage import episodes
from replaykit.storage.plan import Frames

FORMAT_VERSION = 1

_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
_SETTINGS = ("n_envs", "optimize_memory_usage", "handle_timeout_termination")
_FORGOTTEN_BATCHES = 100


class ReplayBuffer(sb3.ReplayBuffer):
    """A compressed buffer for `replay_buffer_class=`, for plain and Dict observations.

    It holds the transitions that SB3's own would, and draws the same ones from the same seed.
    The keyword-only options go in `replay_buffer_kwargs`.

    Args:
        optimize_memory_usage: Accepted, and without effect.
        n_steps, gamma: For n-step returns. SB3 passes neither on to a custom buffer.
        frames, extras: As for `replaykit.ReplayBuffer`; extras are filled from `infos`.
    """

    # SB3's constructors are skipped: they allocate the arrays that this class does without.
    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frames: Frames = "auto",
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        n_envs = integer("n_envs", n_envs, 1)
        if integer("n_steps", n_steps, 1) > 1 and gamma is None:
            warnings.warn(
                "n-step rewards are summed with gamma=0.99, since SB3 does not tell a buffer the "
                "model's: give gamma beside n_steps in replay_buffer_kwargs",
                stacklevel=2,
            )
        # The model has seeded NumPy. Drawing from a copy leaves its later draws as they were.
        bits = copy.deepcopy(np.random.get_bit_generator())  # type: ignore[attr-defined]
        buffer = self._new_buffer(
            max(integer("buffer_size", buffer_size, 1) // n_envs, 1) * n_envs,
            *copy.deepcopy((observation_space, action_space)),
            n_step=n_steps,
            gamma=0.99 if gamma is None else gamma,
            frames=frames,
            extras=extras,
            seed=int(bits.random_raw()),
        )
        buffer._action_scale = "unit"
        self._adopt(buffer, device, n_envs, optimize_memory_usage, handle_timeout_termination)

    @property
    def buffer(self) -> Any:
        """The replaykit buffer that holds the transitions."""
        return self._buffer

    @property
    def n_steps(self) -> int:
        return self._buffer.n_step

    @n_steps.setter
    def n_steps(self, value: int) -> None:
        self._buffer.n_step = value

    @property
    def gamma(self) -> float:
        return self._buffer.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._buffer.gamma = value

    # As in SB3, these three and `size` count rows of `n_envs` transitions.

    @property
    def buffer_size(self) -> int:  # type: ignore[override]
        return -(-self._buffer.capacity // self.n_envs)

    @property
    def full(self) -> bool:  # type: ignore[override]
        return len(self._buffer) == self._buffer.capacity

    @property
    def pos(self) -> int:  # type: ignore[override]
        _, count, head = self._buffer._ring.window()
        return head // self.n_envs if self.full else -(-count // self.n_envs)

    def __getattr__(self, name: str) -> Any:
        if name == "dones" and self.optimize_memory_usage:
            return _EpisodeEnds(self._buffer)
        advice = ": read transitions from .buffer, as in .buffer[-10:]" if name in _ARRAYS else ""
        raise AttributeError(f"replaykit's {type(self).__name__} has no {name!r}{advice}")

    def __repr__(self) -> str:
        return f"<SB3 adapter of {self._buffer!r}>"

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: Sequence[Mapping[str, Any]],
    ) -> None:
        """Store one step of every environment, however many there now are."""
        reward, done = as_array("reward", reward).ravel(), as_array("done", done).ravel() != 0
        count, buffer = len(reward), self._buffer
        if not count == len(done) == len(infos) > 0:
            raise ValueError(f"got {count} rewards, {len(done)} dones and {len(infos)} infos")
        step = (
            as_rows("obs", self.observation_space, obs, count),
            action_rows(self.action_space, action, count),
            reward,
            as_rows("next_obs", self.observation_space, next_obs, count),
            *ending_flags(done, infos),
        )
        extras = {
            name: [info.get(name, default) for info in infos]
            for name, default in buffer.extras.items()
        }
        if count == 1 and not extras and _is_one_row(step):  # several times quicker
            buffer.add(*map_leaves(lambda rows: rows[0], step))
        else:
            buffer.add_batch(*step, extras=extras)
        self.n_envs = count

    def merge(self, recorded: "buffers.ReplayBuffer | ReplayBuffer | StrPath") -> None:
        """Append the transitions of a buffer, or of a saved one, as SB3 would have stored them.

        Images become channel-first where the model's are, and Box actions are rescaled. Extras
        that this buffer does not declare are left out. A mismatch of spaces changes nothing.
        """
        source: Any = recorded
        if isinstance(recorded, str | os.PathLike):
            source = buffers.load(recorded)
        elif isinstance(recorded, ReplayBuffer):
            source = recorded.buffer
        if isinstance(source, buffers.ReplayBuffer):
            source = fitted(source, self._buffer)
        self._buffer.merge(source)

    def reset(self) -> None:
        self._buffer.clear()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw `batch_size` transitions with NumPy's global generator, normalized by `env`."""
        with self._buffer._lock:
            batch_size, count = self._buffer._check_sample(batch_size, True), len(self._buffer)
            if count % self.n_envs:  # after a merge, or a change of n_envs
                return self._at_slots(np.random.randint(count, size=batch_size), env)
            return self._get_samples(np.random.randint(self.size(), size=batch_size), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        columns = np.random.randint(self.n_envs, size=len(batch_inds))
        return self._at_slots(batch_inds * self.n_envs + columns, env)

    def _at_slots(self, slots: np.ndarray, env: VecNormalize | None) -> Any:
        with self._buffer._lock:
            first, count, head = self._buffer._ring.window()
            fields = self._fields(self._buffer.get(first + (slots - head) % count), env)
        kind = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(*fields)

    def _fields(self, batch: buffers.Batch, env: VecNormalize | None) -> list[Any]:
        """SB3's six fields, in its order. The caller has held the lock since `batch` was read."""
        obs, next_obs = (
            obs_tensors(self._normalize_obs(side, env), self.obs_shape, self.device)
            for side in (batch.obs, batch.next_obs)
        )
        action = batch.action.reshape(len(batch), self.action_dim)
        action = action.astype(self._maybe_cast_dtype(action.dtype), copy=False)
        done = batch.terminated
        if not self.handle_timeout_termination:
            done = done | batch.truncated
        if self.n_steps == 1:  # the model then discounts with its own gamma
            reward, discount = self._normalize_reward(batch.reward, env), None
        else:
            reward, discount = self._summed(batch.id, env)
        columns = [None if x is None else self._column(x) for x in (done, reward, discount)]
        return [obs, self.to_torch(action, copy=False), next_obs, *columns]

    def _summed(self, ids: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, np.ndarray]:
        """SB3 normalizes and clips each reward before the sum, and never zeroes a discount."""
        store = self._buffer._require_store()
        windows = episodes.follow(store, ids, 0, min(self.n_steps, len(self._buffer)) - 1)
        inside = windows >= 0
        rewards = np.zeros(windows.shape)
        stored = store.table()["reward"][store.ring.slots(windows[inside])]
        rewards[inside] = self._normalize_reward(stored, env)
        return rewards @ self.gamma ** np.arange(windows.shape[1]), self.gamma ** inside.sum(1)

    def _column(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values.astype(np.float32)[:, None]).to(self.device)

    def _new_buffer(self, *arguments: Any, **options: Any) -> buffers.ReplayBuffer:
        return buffers.ReplayBuffer(*arguments, **options)

    def _adopt(
        self, buffer: Any, device: Any, n_envs: int, optimize_memory: bool, handle_timeouts: bool
    ) -> None:
        self._buffer = buffer
        self.observation_space, self.action_space = buffer.observation_space, buffer.action_space
        self.obs_shape = get_obs_shape(self.observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(self.action_space)
        self.device, self.n_envs = get_device(device), n_envs
        self.optimize_memory_usage = bool(optimize_memory)
        self.handle_timeout_termination = bool(handle_timeouts)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        contents = {"version": FORMAT_VERSION, "buffer": self._buffer._detached_state()}
        contents |= {"device": str(self.device)} | {name: getattr(self, name) for name in _SETTINGS}
        envelope = file.for_protocol(file.seal(contents), protocol)
        if type(self) in (ReplayBuffer, PrioritizedReplayBuffer):
            return restore, (envelope,)
        # Someone's subclass keeps its class and attributes, so only pickle can open its file.
        attributes = {name: value for name, value in vars(self).items() if name != "_buffer"}
        return restore, (envelope, type(self)), attributes


class PrioritizedSamples(NamedTuple):
    """SB3's six fields, importance weights (B, 1), and the ids for `update_priorities`."""

    observations: Any
    actions: torch.Tensor
    next_observations: Any
    dones: torch.Tensor
    rewards: torch.Tensor
    discounts: torch.Tensor | None
    weights: torch.Tensor
    ids: np.ndarray


class PrioritizedReplayBuffer(ReplayBuffer):
    """The buffer of `PrioritizedDQN`, `PrioritizedSAC` and `PrioritizedTD3`.

    `alpha`, `beta` and `eps` are those of `replaykit.PrioritizedReplayBuffer`, but beta stays
    until `.buffer.beta` is set. An algorithm that never calls `update_priorities`, as SB3's own
    do not, gets a `RuntimeError` for its second batch.
    """

    _has_learner = False  # whether anything is known to update the priorities
    _unanswered = 0  # batches since they were last updated

    def __init__(
        self, *args: Any, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6, **kwargs: Any
    ) -> None:
        self._priority_options: dict[str, Any] = {"alpha": alpha, "beta": beta, "eps": eps}
        super().__init__(*args, **kwargs)
        self._buffer.beta = beta

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw `PrioritizedSamples` of `batch_size` transitions, normalized by `env`."""
        self._check_answered()
        with self._buffer._lock:
            batch = self._buffer.sample(batch_size)
            fields = [*self._fields(batch, env), self._column(batch.weight), batch.id]
        self._unanswered += 1
        return PrioritizedSamples._make(fields)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the raw priorities of a batch, usually to its absolute TD errors."""
        self._buffer.update_priorities(ids, priorities)
        self._has_learner, self._unanswered = True, 0

    def _check_answered(self) -> None:
        advice = (
            "SB3's own algorithms neither update priorities nor weight the loss. Use "
            "PrioritizedDQN, PrioritizedSAC or PrioritizedTD3 from replaykit.sb3, or call "
            "update_priorities after each sample; to look at batches, use .buffer.sample"
        )
        if self._unanswered and not self._has_learner:
            raise RuntimeError(f"the last batch got no priorities: {advice}")
        if self._unanswered == _FORGOTTEN_BATCHES:
            warnings.warn(f"{self._unanswered} batches got no priorities: {advice}", stacklevel=3)

    def _new_buffer(self, *arguments: Any, **options: Any) -> buffers.ReplayBuffer:
        return buffers.PrioritizedReplayBuffer(*arguments, **(options | self._priority_options))


class _EpisodeEnds:
    """With `optimize_memory_usage`, SB3 sets `dones[last_row]` before it resets."""

    def __init__(self, buffer: buffers.ReplayBuffer) -> None:
        self._buffer = buffer

    def __setitem__(self, row: int, done: bool) -> None:
        self._buffer.end_episode()


def restore(envelope: Any, kind: type[ReplayBuffer] | None = None) -> ReplayBuffer:
    """What a pickled adapter calls. Files name this function, so it never moves."""
    with reading("cannot restore the buffer"):
        contents = file.unseal(envelope)
        if (version := integer("the format version", contents["version"], 1)) > FORMAT_VERSION:
            raise FormatError(
                f"it has format version {version}, newer than {FORMAT_VERSION}: upgrade replaykit"
            )
        device, settings = contents["device"], [contents[name] for name in _SETTINGS]
    buffer = base.restore(contents["buffer"])
    if kind is None:
        kind = PrioritizedReplayBuffer if isinstance(buffer, base.Prioritized) else ReplayBuffer
    adapter = object.__new__(kind)
    adapter._adopt(buffer, device, *settings)
    return adapter


def _is_one_row(value: Any) -> bool:
    if isinstance(value, dict | tuple):
        return all(map(_is_one_row, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray) and value.shape[:1] == (1,)
