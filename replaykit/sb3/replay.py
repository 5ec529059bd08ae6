"""replaykit's transition buffers behind SB3's `ReplayBuffer` interface."""

import collections
import copy
import os
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from replaykit import buffers
from replaykit._files import StrPath
from replaykit.buffers import base
from replaykit.buffers.inside.draws import Draws
from replaykit.buffers.inside.spec import Codec, Frames
from replaykit.sb3 import callers
from replaykit.sb3.layout import Layout
from replaykit.sb3.recordings import fitted
from replaykit.sb3.settings import (
    ActionScale,
    n_step_settings,
    warn_of_other_n_steps,
    warn_of_unused_path,
)
from replaykit.sb3.shapes import (
    TIME_LIMIT,
    action_rows,
    as_rows,
    info_rows,
    obs_tensors,
    tensor,
    timeouts,
)
from replaykit.schema import as_array, integer
from replaykit.snapshot import file
from replaykit.snapshot.errors import reading
from replaykit.snapshot.versions import Format, unchanged

FORMAT = Format("SB3 buffer", 2, (unchanged,))  # version 2 is for hindsight buffers only

_SETTINGS = ("n_envs", "optimize_memory_usage", "handle_timeout_termination")
_REBUILT = "_buffer", "_access", "_follower", "_scale", "_has_model", "_spare", "_not_done"
_DECODING_DEVICES = ("cuda",)
_FORGOTTEN_BATCHES = 100
_KINDS: dict[str, type["ReplayBuffer"]] = {}  # the classes that a file may name without pickle


class ReplayBuffer(Layout):
    """A compressed replay buffer with the interface of SB3's, for plain and Dict observations.

    Pass it to a model as `replay_buffer_class=`, or use it in a loop of your own. It holds the
    transitions that SB3's buffer would, and draws the same ones from the same seed. With a model,
    the keyword-only options go in `replay_buffer_kwargs`.

    Args:
        optimize_memory_usage: Saves nothing further here, and is accepted so that programs run.
        n_steps, gamma: For n-step returns. By default they are those of the model.
        frames, extras, codec, path: As for `replaykit.ReplayBuffer`. Extras come from `infos`.
        action_scale: Whether you add Box actions as played ("env") or rescaled to [-1, 1]
            ("unit"), which exports need to know. By default a model adds "unit", and a loop "env".
    """

    _follower: tuple[torch.device, Any] | None = None  # the buffer's copy on a GPU

    def __init_subclass__(cls, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if kind:
            _KINDS[kind] = cls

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
        n_steps: int | None = None,
        gamma: float | None = None,
        frames: Frames = "auto",
        extras: Mapping[str, Any] | None = None,
        codec: Codec = "fast",
        path: StrPath | None = None,
        action_scale: str | None = None,
    ) -> None:
        n_envs, model = integer("n_envs", n_envs, 1), callers.building_model(self)
        scale = ActionScale(action_scale, has_model=model is not None)
        buffer = self._new_buffer(
            max(integer("buffer_size", buffer_size, 1) // n_envs, 1) * n_envs,
            *copy.deepcopy((observation_space, action_space)),
            **n_step_settings(n_steps, gamma, model),
            frames=frames,
            extras=extras,
            codec=codec,
            path=path,
            seed=_seed_from_numpy(),
        )
        self._adopt(buffer, device, n_envs, optimize_memory_usage, handle_timeout_termination)
        self._scale, self._has_model = scale, model is not None
        scale.start(buffer)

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

    def __repr__(self) -> str:
        return f"<SB3 adapter of {self._buffer!r}>"

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Store one step of every environment, however many there now are.

        `infos` is a list with a dict for each environment, or Gymnasium's one dict for them all.
        """
        reward, done = as_array("reward", reward).ravel(), as_array("done", done).ravel() != 0
        count, declared = len(reward), self._buffer.extras
        if not count or len(done) not in (1, count):
            raise ValueError(f"got {count} rewards and {len(done)} dones")
        handles = self.handle_timeout_termination
        rows = info_rows(infos, count, [*declared, TIME_LIMIT] if handles else declared)
        timeout = timeouts(rows) if handles else timeouts(rows) & done
        extras = {name: [row.get(name, x) for row in rows] for name, x in declared.items()}
        if not self._has_model:
            self._meet_caller()
        ids = self._buffer.add_batch(
            as_rows("obs", self.observation_space, obs, count),
            action_rows(self.action_space, action, count),
            reward,
            as_rows("next_obs", self.observation_space, next_obs, count),
            done > timeout,
            timeout,
            extras=extras or None,
        )
        self.n_envs = count
        if True in timeout.tolist():
            self._note_not_done(ids[timeout & ~done])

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

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw `batch_size` transitions with NumPy's global generator, normalized by `env`."""
        with self._access.held():
            if not self._declared_full:
                batch_size = Draws(self._buffer).check_sample(batch_size)
            count, size = len(self._buffer), self.size()
            if count % self.n_envs:  # after a merge, or a change of n_envs
                return self._at_slots(np.random.randint(count, size=batch_size), env)
            if self.optimize_memory_usage and self.full and size > 1:
                # SB3 has overwritten its oldest row, and leaves it out. So do we, to draw alike.
                return self._get_samples(np.random.randint(1, size, batch_size) + self.pos, env)
            return self._get_samples(np.random.randint(size, size=batch_size), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        columns = np.random.randint(self.n_envs, size=len(batch_inds))
        return self._at_slots(
            np.asarray(batch_inds) % self.buffer_size * self.n_envs + columns, env
        )

    def _at_slots(self, slots: np.ndarray, env: VecNormalize | None) -> Any:
        with self._access.held():
            first, count, head = self._access.window()
            if slots.max(initial=-1) < count:
                fields = self._fields((slots - head) % max(count, 1) + first, env)
            else:
                fields = self._from_arrays(slots, env)
        kind = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(*fields)

    def _fields(self, ids: np.ndarray, env: VecNormalize | None) -> list[Any]:
        """SB3's six fields, in its order. The caller holds the lock."""
        batch = self._reader(env).get(ids)
        if self.n_steps > 1:
            return self._tensors(batch, *self._summed(ids, env), env)
        reward = batch.reward
        if env is not None:
            reward = self._normalize_reward(self._buffer.column("reward", ids), env)
        return self._tensors(batch, reward, None, env)  # the model discounts with its own gamma

    def _reader(self, env: VecNormalize | None) -> Any:
        """What decodes a batch: a GPU if there is one, unless NumPy has to normalize it first."""
        device = self.device  # `load_replay_buffer` changes it, and programs may give a name
        device = device if isinstance(device, torch.device) else torch.device(device)
        if device.type not in _DECODING_DEVICES or _normalizes_obs(env):
            return self._buffer
        if self._follower is None or self._follower[0] != device:
            self._follower = device, self._buffer.on(device)
        return self._follower[1]

    def _from_arrays(self, slots: np.ndarray, env: VecNormalize | None) -> list[Any]:
        """The fields of slots that may hold no step, which SB3 gives as zeros."""
        where = np.divmod(slots, self.n_envs)
        obs, next_obs = (
            {key: x[where] for key, x in side.items()} if isinstance(side, dict) else side[where]
            for side in (self.observations, self.next_observations)
        )
        ended = self.dones[where] > self.timeouts[where]
        batch = SimpleNamespace(
            obs=obs,
            action=self.actions[where],
            next_obs=next_obs,
            terminated=ended,
            truncated=False,
        )
        return self._tensors(batch, self._normalize_reward(self.rewards[where], env), None, env)

    def _tensors(self, batch: Any, reward: Any, discount: Any, env: Any) -> list[Any]:
        env = env if _normalizes_obs(env) else None  # which would still copy them
        obs, next_obs = (
            obs_tensors(self._normalize_obs(side, env), self.obs_shape, self.device)
            for side in (batch.obs, batch.next_obs)
        )
        action = batch.action.reshape(len(reward), self.action_dim)
        if self.action_space.dtype == np.float64:  # as SB3 does, since networks are float32
            action = torch.as_tensor(action).float().to(self.device)
        done = batch.terminated
        if not self.handle_timeout_termination:
            done = done | batch.truncated
        columns = [None if x is None else self._column(x) for x in (done, reward, discount)]
        return [obs, tensor(action, self.device), next_obs, *columns]

    def _summed(self, ids: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, np.ndarray]:
        """SB3 normalizes and clips each reward before the sum, and never zeroes a discount.

        The arithmetic is in float32 and in SB3's order, so that the last bit agrees too.
        """
        windows = self._access.walk(ids, 0, min(self.n_steps, self._buffer.capacity) - 1)
        inside, rewards = windows >= 0, np.zeros(windows.shape, np.float32)
        rewards[inside] = self._normalize_reward(
            self._buffer.column("reward", windows[inside]), env
        )
        powers = self.gamma ** np.arange(windows.shape[1], dtype=np.float32)
        return (rewards * powers).sum(1), self.gamma ** inside.sum(1).astype(np.float32)

    def _column(self, values: Any) -> torch.Tensor:
        if isinstance(values, np.ndarray):
            return torch.from_numpy(values.astype(np.float32)[:, None]).to(self.device)
        return values.float()[:, None]

    def _meet_caller(self) -> None:
        """Find out whether a model or a loop is adding, which decides the scale of the actions."""
        model = callers.adding_model()
        if model is None:
            self._scale.meet_loop(self._buffer)
        else:
            self._has_model = True
            self._scale.meet_model(self._buffer)
            warn_of_other_n_steps(self.n_steps, model)
            warn_of_unused_path(self._buffer, model)

    def _new_buffer(self, *arguments: Any, **options: Any) -> buffers.ReplayBuffer:
        return buffers.ReplayBuffer(*arguments, **options)

    def _adopt(
        self, buffer: Any, device: Any, n_envs: int, optimize_memory: bool, handle_timeouts: bool
    ) -> None:
        self._lay_out(buffer)
        self.observation_space, self.action_space = buffer.observation_space, buffer.action_space
        self.obs_shape = get_obs_shape(self.observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(self.action_space)
        self.device, self.n_envs = get_device(device), n_envs
        self.optimize_memory_usage = bool(optimize_memory)
        self.handle_timeout_termination = bool(handle_timeouts)

    def _attributes(self) -> dict[str, Any]:
        """The attributes that a subclass may have added, among others that are safe to pickle."""
        return {name: value for name, value in vars(self).items() if name not in _REBUILT}

    def _contents(self) -> dict[str, Any]:
        """The adapter as plain data."""
        contents: dict[str, Any] = {"buffer": self._access.state(), "device": str(self.device)}
        contents |= {"not_done": list(self._not_done), "scale_is_known": self._scale.is_known}
        return contents | {name: getattr(self, name) for name in _SETTINGS}

    @classmethod
    def from_contents(cls, buffer: Any, contents: dict[str, Any]) -> Any:
        """The adapter that `_contents` described, around its restored `buffer`."""
        adapter = object.__new__(cls)
        adapter._adopt(buffer, contents["device"], *(contents[name] for name in _SETTINGS))
        adapter._not_done = collections.OrderedDict.fromkeys(contents.get("not_done", ()))
        known = contents.get("scale_is_known", True)
        adapter._scale = ActionScale(buffer.action_scale if known else None, has_model=False)
        adapter._has_model = False
        return adapter

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        contents = self._contents()
        contents = FORMAT.stamp(contents)
        envelope = file.for_protocol(file.seal(contents), protocol)
        if type(self) in _KINDS.values():
            return restore, (envelope,)
        # Someone's subclass keeps its class and attributes, so only pickle can open its file.
        return restore, (envelope, type(self)), self._attributes()


_KINDS["uniform"] = ReplayBuffer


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


class PrioritizedReplayBuffer(ReplayBuffer, kind="prioritized"):
    """The buffer of `PrioritizedDQN`, `PrioritizedSAC` and `PrioritizedTD3`.

    `alpha`, `beta` and `eps` are those of `replaykit.PrioritizedReplayBuffer`, except that beta
    does not rise by itself: set `.buffer.beta`. Call `update_priorities` after each `sample`.
    SB3's own algorithms never do, so with them the second `sample` raises a `RuntimeError`.
    """

    has_learner = False  # whether anything is known to update the priorities
    _unanswered = 0  # batches drawn since the priorities were last updated

    def __init__(
        self, *args: Any, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6, **kwargs: Any
    ) -> None:
        self._priority_options: dict[str, Any] = {"alpha": alpha, "beta": beta, "eps": eps}
        super().__init__(*args, **kwargs)
        self._buffer.beta = beta

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw `PrioritizedSamples` of `batch_size` transitions, normalized by `env`."""
        self._check_answered()
        fields, weights, ids = self._draw(batch_size, env)
        self._unanswered += 1
        return PrioritizedSamples._make([*fields, self._column(weights), ids])

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of a batch, usually to its absolute TD errors."""
        self._buffer.update_priorities(ids, priorities)
        self.has_learner, self._unanswered = True, 0

    def _draw(self, batch_size: int, env: VecNormalize | None) -> tuple[list[Any], Any, Any]:
        """SB3's fields, the weights and the ids."""
        with self._access.held():
            ids, _, weights = Draws(self._buffer).draw(batch_size)
            return self._fields(ids, env), weights, ids

    def _check_answered(self) -> None:
        advice = (
            "SB3's own algorithms neither update priorities nor weight the loss. Use "
            "PrioritizedDQN, PrioritizedSAC or PrioritizedTD3 from replaykit.sb3, or call "
            "update_priorities after each sample; to look at batches, use .buffer.sample"
        )
        if self._unanswered and not self.has_learner:
            raise RuntimeError(f"the last batch got no priorities: {advice}")
        if self._unanswered == _FORGOTTEN_BATCHES:
            warnings.warn(f"{self._unanswered} batches got no priorities: {advice}", stacklevel=3)

    def _new_buffer(self, *arguments: Any, **options: Any) -> buffers.ReplayBuffer:
        return buffers.PrioritizedReplayBuffer(*arguments, **(options | self._priority_options))


def _normalizes_obs(env: VecNormalize | None) -> bool:
    # A subclass may have a `normalize_obs` of its own, which does not look at `norm_obs`.
    return env is not None and (type(env) is not VecNormalize or env.norm_obs)


def _seed_from_numpy() -> int:
    """A model seeds NumPy's global generator. Drawing from a copy leaves that as it was."""
    return int(copy.deepcopy(np.random.get_bit_generator()).random_raw())  # type: ignore[attr-defined]


def restore(envelope: Any, kind: type[ReplayBuffer] | None = None) -> ReplayBuffer:
    """What a pickled adapter calls. Files name this function, so it never moves."""
    with reading("cannot restore the buffer"):
        contents = FORMAT.upgrade(file.unseal(envelope))
        state = contents["buffer"]
    buffer = base.restore(state)
    name = "prioritized" if isinstance(buffer, buffers.PrioritizedReplayBuffer) else "uniform"
    with reading("cannot restore the buffer"):
        kind = kind or _KINDS[f"{name} hindsight" if "hindsight" in contents else name]
        return kind.from_contents(buffer, contents)
