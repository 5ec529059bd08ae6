"""replaykit's transition buffers behind SB3's `ReplayBuffer` interface."""

import collections
import copy
import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from gymnasium import Space
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from replaykit import buffers
from replaykit._files import StrPath
from replaykit.buffers import base
from replaykit.buffers.inside.draws import Draws
from replaykit.buffers.inside.spec import Codec, Frames
from replaykit.buffers.replay import Replay
from replaykit.sb3.attributes import Attributes
from replaykit.sb3.folder import Folder
from replaykit.sb3.model import (
    ActionScale,
    adding_model,
    maker_of,
    n_step_settings,
    warn_of_other_n_steps,
    warn_of_unused_path,
)
from replaykit.sb3.recordings import fitted
from replaykit.sb3.shapes import (
    TIME_LIMIT,
    action_rows,
    as_rows,
    info_rows,
    obs_tensors,
    timeouts,
)
from replaykit.schema import as_array, integer
from replaykit.schema.batch import Batch, to_device
from replaykit.schema.tree import Tree
from replaykit.snapshot import file
from replaykit.snapshot.errors import reading
from replaykit.snapshot.versions import Format, State, unchanged
from replaykit.wrappers.infos import ExtrasWatch, VectorInfo

FORMAT = Format("SB3 buffer", 2, (unchanged,))  # version 2 added hindsight buffers

_SETTINGS = ("n_envs", "optimize_memory_usage", "handle_timeout_termination")
_REBUILT = {
    *("_buffer", "_reader", "_on_device", "_scale", "_knows_caller", "_watch"),
    *("_unstored", "_not_done"),
}
_DECODING_DEVICES = ("cuda",)
_FORGOTTEN_BATCHES = 100
_KINDS: dict[str, type["ReplayBuffer"]] = {}  # the classes that a file may name without pickle


class ReplayBuffer(Attributes):
    """A compressed replay buffer with the interface of SB3's, for plain and Dict observations.

    Pass it to a model as `replay_buffer_class=`, or use it in a loop of your own. It holds the
    transitions that SB3's buffer would, and draws the same ones from the same seed. With a model,
    the keyword-only options go in `replay_buffer_kwargs`.

    Args:
        optimize_memory_usage: Saves nothing further here, and is accepted so that programs run.
        n_steps: How many rewards a sample sums. By default it is the model's.
        gamma: The discount for those sums. By default it is the model's.
        frames: How observations stack frames, as for `replaykit.ReplayBuffer`.
        extras: Further values to store with each step. They come from `infos`.
        codec: How pictures are compressed, as for `replaykit.ReplayBuffer`.
        path: A folder to keep the steps in. A loaded model opens it when it first needs its steps.
        resume: Whether to go on with the steps in `path`. By default a new model refuses them, a
            loaded model takes only its own, and a loop takes any.
        resident: Whether batches are decoded on the GPU, as for `Replay.on`. By default they are
            if the observations have pictures.
        action_scale: Whether you add Box actions as played ("env") or rescaled to [-1, 1]
            ("unit"), which exports need to know. By default a model adds "unit", and a loop "env".
    """

    _on_device: tuple[tuple[torch.device, bool | None], Replay] | None = None  # see `_decoder`

    def __init_subclass__(cls, kind: str | None = None, **options: object) -> None:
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
        extras: Mapping[str, Tree] | None = None,
        codec: Codec = "fast",
        path: StrPath | None = None,
        resume: bool | None = None,
        resident: bool | None = None,
        action_scale: str | None = None,
    ) -> None:
        for name, flag in (("resume", resume), ("resident", resident)):
            if not isinstance(flag, bool | None):
                raise ValueError(f"{name} must be True, False or None, got {flag!r}")
        if resume and path is None:
            raise ValueError("resume needs a path, the folder whose steps to go on with")
        n_envs, maker = integer("n_envs", n_envs, 1), maker_of(self)
        capacity = max(integer("buffer_size", buffer_size, 1) // n_envs, 1) * n_envs
        spaces = copy.deepcopy((observation_space, action_space))
        options = n_step_settings(n_steps, gamma, maker.model)
        self._set_up(spaces, device, n_envs, optimize_memory_usage, handle_timeout_termination)
        self._knows_caller = maker.model is not None
        self._scale = ActionScale(action_scale, has_model=self._knows_caller)
        self._seed, self.resident = _seed_from_numpy(), resident

        def make(path: Path | None) -> buffers.ReplayBuffer:
            buffer = self._new_buffer(
                capacity, *spaces, **options,
                frames=frames, extras=extras, codec=codec, path=path, seed=self._seed,
            )  # fmt: skip
            self._scale.start(buffer)
            return buffer

        if path is None:
            self._buffer = make(None)
            return
        folder = Folder(path, resume, maker)
        if folder.is_deferred:
            self._open = functools.partial(folder.open, make)
        else:
            self._buffer = folder.open(make)
        folder.note_in(maker)

    @property
    def n_steps(self) -> int:
        """How many rewards a sample sums. This and `gamma` may be changed at any time."""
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
        return f"<SB3 adapter of {vars(self).get('_buffer', 'a folder that is not open yet')}>"

    def reseed(self, seed: int) -> None:
        """Seed the draws by priority. All others come from NumPy's global generator, as in SB3."""
        self._seed = seed
        if "_buffer" in vars(self):
            self._buffer.reseed(seed)

    def add(
        self,
        obs: Tree,
        next_obs: Tree,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: VectorInfo,
    ) -> None:
        """Store one step of every environment, however many there now are.

        `infos` is a list with a dict for each environment, or Gymnasium's one dict for them all.
        """
        reward, done = as_array("reward", reward).ravel(), as_array("done", done).ravel() != 0
        count, declared = len(reward), self._buffer.extras
        if not count or len(done) not in (1, count):
            raise ValueError(f"got {count} rewards and {len(done)} dones")
        handles = self.handle_timeout_termination
        keys = [*declared, TIME_LIMIT] if handles else list(declared)
        rows = info_rows(infos, count, None if self._watch.unseen else keys)
        timeout = timeouts(rows) if handles else timeouts(rows) & done
        extras = {name: [row.get(name, x) for row in rows] for name, x in declared.items()}
        if not self._knows_caller:
            self._meet_caller(
                from_vec_env=isinstance(infos, list | tuple) and TIME_LIMIT in rows[0]
            )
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
        if self._watch.unseen:
            self._watch.see(rows, ended=bool((done | timeout).any()))

    def merge(self, recorded: "Replay | ReplayBuffer | StrPath") -> None:
        """Append the transitions of a buffer, or of a saved one, as SB3 would have stored them.

        Pictures become channel-first where the model's are, and Box actions are rescaled. Extras
        that this buffer does not declare are left out. A mismatch of spaces changes nothing.
        """
        source: Tree = recorded
        if isinstance(recorded, str | os.PathLike):
            source = buffers.load(recorded)
        elif isinstance(recorded, ReplayBuffer):
            source = recorded.buffer
        if isinstance(source, buffers.ReplayBuffer):
            source = fitted(source, self._buffer)
        self._buffer.merge(source)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Draw `batch_size` transitions with NumPy's global generator, normalized by `env`."""
        with self._reader.held():
            if not self._declared_full:
                batch_size = Draws(self._buffer).check_sample(batch_size)
            count, size = len(self._buffer), self.size()
            if count % self.n_envs:  # after a merge, or a change of n_envs
                return self._at_slots(np.random.randint(count, size=batch_size), env)
            if self.optimize_memory_usage and self.full and size > 1:
                # SB3 has overwritten its oldest row, and leaves it out. So do we, to draw alike.
                return self._get_samples(np.random.randint(1, size, batch_size) + self.pos, env)
            return self._get_samples(np.random.randint(size, size=batch_size), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Tree:
        columns = np.random.randint(self.n_envs, size=len(batch_inds))
        return self._at_slots(
            np.asarray(batch_inds) % self.buffer_size * self.n_envs + columns, env
        )

    def _at_slots(self, slots: np.ndarray, env: VecNormalize | None) -> Tree:
        with self._reader.held():
            first, count, head = self._reader.window()
            if slots.max(initial=-1) < count:
                fields = self._fields((slots - head) % max(count, 1) + first, env)
            else:
                fields = self._from_arrays(slots, env)
        kind = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(*fields)

    def _fields(self, ids: np.ndarray, env: VecNormalize | None) -> list[Tree]:
        """SB3's six fields, in its order. The caller holds the lock."""
        batch = self._decoder(env).get(ids)
        if self.n_steps > 1:
            return self._tensors(batch, *self._summed(ids, env), env)
        reward = batch.reward
        if env is not None:
            reward = self._normalize_reward(self._buffer.column("reward", ids), env)
        return self._tensors(batch, reward, None, env)  # the model discounts with its own gamma

    def _decoder(self, env: VecNormalize | None) -> Replay:
        """What reads a batch: the buffer itself, or the buffer on the model's GPU."""
        if _normalizes_obs(env):
            if self.resident:
                raise ValueError("resident=True cannot be, as VecNormalize works on the CPU")
            return self._buffer
        wanted = self.device, self.resident  # `load_replay_buffer` and programs change them
        if self._on_device is None or self._on_device[0] != wanted:
            device = torch.device(self.device)
            # Without pictures there is nothing to decode, and sending SB3's few fields is quickest.
            gains = device.type in _DECODING_DEVICES and bool(self._reader.pictures)
            there = gains or self.resident
            source = self._buffer.on(device, resident=self.resident) if there else self._buffer
            self._on_device = wanted, source
        return self._on_device[1]

    def _from_arrays(self, slots: np.ndarray, env: VecNormalize | None) -> list[Tree]:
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

    def _tensors(
        self, batch: Batch | SimpleNamespace, reward: Tree, discount: Tree, env: VecNormalize | None
    ) -> list[Tree]:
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
        return [obs, to_device(action, self.device), next_obs, *columns]

    def _summed(self, ids: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, np.ndarray]:
        """The n-step rewards and discounts of `ids`, as SB3 computes them.

        It normalizes and clips each reward before the sum, and never zeroes a discount. The
        arithmetic is in float32 and in SB3's order, so that the last bit agrees too.
        """
        windows = self._reader.walk(ids, 0, min(self.n_steps, self._buffer.capacity) - 1)
        inside, rewards = windows >= 0, np.zeros(windows.shape, np.float32)
        rewards[inside] = self._normalize_reward(
            self._buffer.column("reward", windows[inside]), env
        )
        powers = self.gamma ** np.arange(windows.shape[1], dtype=np.float32)
        return (rewards * powers).sum(1), self.gamma ** inside.sum(1).astype(np.float32)

    def _column(self, values: np.ndarray | torch.Tensor) -> torch.Tensor:
        if isinstance(values, np.ndarray):
            return torch.from_numpy(values.astype(np.float32)[:, None]).to(self.device)
        return values.float()[:, None]

    @functools.cached_property
    def _watch(self) -> ExtrasWatch:
        return ExtrasWatch(self._buffer.extras)

    def _meet_caller(self, from_vec_env: bool) -> None:
        """Find out whether a model or a hand-written loop adds to a buffer that no model made."""
        self._knows_caller = from_vec_env
        model = adding_model() if from_vec_env else None
        if model is None:
            self._scale.meet_loop(self._buffer)
        else:
            self._scale.meet_model(self._buffer)
            self.resident = model.replay_buffer_kwargs.get("resident", self.resident)
            warn_of_other_n_steps(self.n_steps, model)
            warn_of_unused_path(self._buffer, model)

    def _new_buffer(self, *arguments: Any, **options: Any) -> buffers.ReplayBuffer:
        return buffers.ReplayBuffer(*arguments, **options)

    def _set_up(
        self,
        spaces: tuple[Space, Space],
        device: torch.device | str,
        n_envs: int,
        optimize_memory: bool,
        handle_timeouts: bool,
    ) -> None:
        """Set the plain attributes of SB3's class."""
        self._forget_writes()
        self.observation_space, self.action_space = spaces
        self.obs_shape = get_obs_shape(self.observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(self.action_space)
        self.device, self.n_envs = get_device(device), n_envs
        self.optimize_memory_usage = bool(optimize_memory)
        self.handle_timeout_termination = bool(handle_timeouts)

    def _attributes(self) -> dict[str, object]:
        """The attributes that a subclass may have added, among others that are safe to pickle."""
        return {name: value for name, value in vars(self).items() if name not in _REBUILT}

    def _contents(self) -> State:
        """The adapter as plain data."""
        contents: State = {"buffer": self._reader.state(), "device": str(self.device)}
        contents |= {"not_done": list(self._not_done), "scale_is_known": self._scale.is_known}
        return contents | {name: getattr(self, name) for name in (*_SETTINGS, "resident")}

    @classmethod
    def from_contents(cls, buffer: buffers.ReplayBuffer, contents: State) -> Self:
        """The adapter that `_contents` described, around its restored `buffer`."""
        adapter = object.__new__(cls)
        spaces = buffer.observation_space, buffer.action_space
        adapter._set_up(spaces, contents["device"], *(contents[name] for name in _SETTINGS))
        adapter._buffer, adapter.resident = buffer, contents.get("resident")
        adapter._not_done = collections.OrderedDict.fromkeys(contents.get("not_done", ()))
        known = contents.get("scale_is_known", True)
        adapter._scale = ActionScale(buffer.action_scale if known else None, has_model=False)
        adapter._knows_caller = False
        return adapter

    def __reduce_ex__(self, protocol: Any) -> tuple[object, ...]:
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

    observations: Tree
    actions: torch.Tensor
    next_observations: Tree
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

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> PrioritizedSamples:  # type: ignore[override]
        """Draw `PrioritizedSamples` of `batch_size` transitions, normalized by `env`."""
        self._check_answered()
        fields, weights, ids = self._draw(batch_size, env)
        self._unanswered += 1
        return PrioritizedSamples._make([*fields, self._column(weights), ids])

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike | torch.Tensor) -> None:
        """Set the priorities of a batch, usually to its absolute TD errors."""
        self._buffer.update_priorities(ids, priorities)
        self.has_learner, self._unanswered = True, 0

    def _draw(
        self, batch_size: int, env: VecNormalize | None
    ) -> tuple[list[Tree], np.ndarray, np.ndarray]:
        """SB3's fields, the weights and the ids."""
        with self._reader.held():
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
        buffer = buffers.PrioritizedReplayBuffer(*arguments, **(options | self._priority_options))
        buffer.beta = self._priority_options["beta"]  # which stops its own schedule
        return buffer


def _normalizes_obs(env: VecNormalize | None) -> bool:
    # A subclass may have a `normalize_obs` of its own, which does not look at `norm_obs`.
    return env is not None and (type(env) is not VecNormalize or env.norm_obs)


def _seed_from_numpy() -> int:
    """A seed from NumPy's global generator, which a model seeds. That generator does not move."""
    return int(copy.deepcopy(np.random.get_bit_generator()).random_raw())  # type: ignore[attr-defined]


def restore(envelope: Tree, kind: type[ReplayBuffer] | None = None) -> ReplayBuffer:
    """What a pickled adapter calls. Files name this function, so it never moves."""
    with reading("cannot restore the buffer"):
        contents = FORMAT.upgrade(file.unseal(envelope))
        state = contents["buffer"]
    buffer = base.restore(state)
    name = "prioritized" if isinstance(buffer, buffers.PrioritizedReplayBuffer) else "uniform"
    with reading("cannot restore the buffer"):
        kind = kind or _KINDS[f"{name} hindsight" if "hindsight" in contents else name]
        return kind.from_contents(cast(buffers.ReplayBuffer, buffer), contents)
