"""replaykit's rollout storage behind SB3's `RolloutBuffer` interface."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from replaykit import buffers
from replaykit.buffers.inside.spec import Codec, Frames
from replaykit.sb3.shapes import action_rows, as_rows, obs_tensors
from replaykit.schema import as_array, integer
from replaykit.schema.tree import Tree, leaves, map_leaves

if TYPE_CHECKING:
    from replaykit.device.rollout import DeviceRollout


class _Sent(NamedTuple):
    """A rollout on the model's device, and its arrays when it was sent, to notice later edits."""

    rollout: "DeviceRollout[buffers.RolloutBatch]"
    arrays: list[np.ndarray]


class RolloutBuffer(sb3.RolloutBuffer):
    """A rollout buffer that holds each frame once, for `rollout_buffer_class=` in PPO and A2C.

    It gives the minibatches that SB3's own would, for plain and Dict observations. With a model,
    the keyword-only options go in `rollout_buffer_kwargs`.

    Args:
        frames: How observations stack frames, as for `replaykit.ReplayBuffer`.
        codec: How pictures are compressed, as for `replaykit.ReplayBuffer`.
        resident: Whether the whole rollout goes to the device at once, or each minibatch by
            itself. By default the whole of it goes, where it fits.
    """

    _sent: _Sent | None = None
    _frames: Frames = "auto"
    _codec: Codec = "fast"
    _resident: bool | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        *,
        frames: Frames = "auto",
        codec: Codec = "fast",
        resident: bool | None = None,
    ) -> None:
        self._frames, self._codec, self._resident = frames, codec, resident
        self.buffer_size, self.n_envs, self.action_space = buffer_size, n_envs, action_space
        self.buffer = self._new_buffer(observation_space)
        super().__init__(
            buffer_size, observation_space, action_space, device, gae_lambda, gamma, n_envs
        )

    # `pos` and `full` follow the buffer beneath, so that Ctrl-C cannot set them apart.

    @property
    def pos(self) -> int:
        return len(self.buffer)

    @pos.setter
    def pos(self, value: int) -> None:
        if value != self.pos:
            raise ValueError("pos cannot be moved: call reset() to start the next rollout")

    @property
    def full(self) -> bool:
        return self.buffer.full

    @full.setter
    def full(self, value: bool) -> None:
        if self.buffer.full and not value:
            raise ValueError("the rollout is full, and stays so: call reset() to start the next")
        while value and not self.buffer.full:  # SB3 would hand out the zeros of its arrays
            self._copy_step(self.buffer, self.pos, _zeros(self.observation_space, self.n_envs))

    @property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        return self.buffer.action.reshape(self.buffer_size, self.n_envs, self.action_dim)

    @property
    def observations(self) -> Tree:  # type: ignore[override]
        """A decoded, read-only copy of the steps so far, with axes (time, env)."""

        def by_time(flat: np.ndarray) -> np.ndarray:
            flat.flags.writeable = False
            return flat.reshape(self.pos, self.n_envs, *flat.shape[1:])

        return map_leaves(by_time, self.buffer.observations(np.arange(self.pos * self.n_envs)))

    def reset(self) -> None:
        """Start the next rollout."""
        self._sent = None
        self.buffer.clear()
        self._share_arrays(self.buffer)
        self.episode_starts = np.zeros_like(self.rewards)

    def add(
        self,
        obs: Tree,
        action: ArrayLike,
        reward: ArrayLike,
        episode_start: ArrayLike,
        value: torch.Tensor,
        log_prob: torch.Tensor,
        *,
        extras: dict[str, ArrayLike] | None = None,
    ) -> None:
        """Store one step of every environment. After an error, nothing has changed."""
        obs = as_rows("obs", self.observation_space, obs, self.n_envs)
        if (space := _with_floats(self.buffer.observation_space, obs)) is not None:
            self._store_as(space)
        self._sent = None
        if not self.buffer.full:  # first, since the step counts as soon as the buffer has it
            self.episode_starts[self.pos] = episode_start
        self.buffer.add(
            obs,
            action_rows(self.action_space, action, self.n_envs),
            as_array("reward", reward).ravel(),
            False,  # SB3 tells of an ending only with the next step, as `episode_start`
            value=as_array("value", value).ravel(),
            log_prob=as_array("log_prob", log_prob).ravel(),
            extras=extras,
        )

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: np.ndarray) -> None:
        """Fill `advantages` and `returns`, with SB3's own arithmetic."""
        super().compute_returns_and_advantage(last_values, dones)
        self.buffer.returns[:] = self.returns

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples, None, None]:
        """One pass over the rollout, shuffled by NumPy's global generator."""
        if not self.full:
            raise ValueError(f"the rollout has {self.pos} of its {self.buffer_size} steps")
        order = np.random.permutation(self.buffer_size * self.n_envs)
        size = len(order) if batch_size is None else integer("batch_size", batch_size, 1)
        for start in range(0, len(order), size):
            yield self._get_samples(order[start : start + size])

    def _get_samples(
        self, batch_inds: np.ndarray, env: VecNormalize | None = None
    ) -> RolloutBufferSamples:
        column, time = np.divmod(batch_inds, self.buffer_size)  # SB3 numbers env by env
        return self._samples(self._on_device(time, column).batch(time * self.n_envs + column))

    def _samples(self, batch: buffers.RolloutBatch) -> Tree:
        """A minibatch as the named tuple that the algorithm expects."""
        numbers = batch.value, batch.log_prob, batch.advantage, batch.returns
        kind = DictRolloutBufferSamples if isinstance(batch.obs, dict) else RolloutBufferSamples
        return kind(
            obs_tensors(batch.obs, self.obs_shape, self.device),
            batch.action.reshape(len(batch), self.action_dim).float(),
            *numbers,
        )

    def _on_device(self, *where: np.ndarray) -> "DeviceRollout[buffers.RolloutBatch]":
        """The rollout is sent once. It goes again only if someone has edited the steps `where`."""
        buffer = self.buffer
        shared = leaves((buffer.action, buffer.extras))
        own = [buffer.value, buffer.log_prob, buffer.advantage, buffer.returns, *shared]
        now = [self.values, self.log_probs, self.advantages, self.returns, *shared]
        if self._sent is None or any(
            x[where].tobytes() != sent[where].tobytes()
            for x, sent in zip(now, self._sent.arrays, strict=True)
        ):
            for target, values in zip(own, now, strict=True):
                target[...] = values  # a caller may have put another array in its place
            there = buffer.to(self.device, resident=self._resident)
            self._sent = _Sent(there, [x.copy() for x in now])
        return self._sent.rollout

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sent": None}

    def _share_arrays(self, buffer: buffers.RolloutBuffer) -> None:
        # One statement, which an interrupt cannot split.
        self.buffer, self.rewards, self.values, self.log_probs, self.advantages, self.returns = (
            buffer, buffer.reward, buffer.value, buffer.log_prob, buffer.advantage, buffer.returns,
        )  # fmt: skip

    def _extras(self) -> dict[str, ArrayLike]:
        """The defaults of what a subclass stores with each step."""
        return {}

    def _new_buffer(self, observation_space: Space) -> buffers.RolloutBuffer:
        return buffers.RolloutBuffer(
            self.buffer_size, self.n_envs, observation_space, self.action_space,
            extras=self._extras(), frames=self._frames, codec=self._codec,
        )  # fmt: skip

    def _store_as(self, space: Space) -> None:
        """Move the steps so far into a buffer with this observation space."""
        old, new = self.buffer, self._new_buffer(space)
        for time, indices in enumerate(np.arange(len(old) * self.n_envs).reshape(-1, self.n_envs)):
            self._copy_step(new, time, old.observations(indices))
        self._share_arrays(new)

    def _copy_step(self, target: buffers.RolloutBuffer, time: int, obs: Tree) -> None:
        own = self.buffer
        step = obs, own.action[time], own.reward[time], False
        extras = {name: x[time] for name, x in own.extras.items()} if time < len(own) else None
        target.add(*step, value=own.value[time], log_prob=own.log_prob[time], extras=extras)


def _zeros(space: Space, count: int) -> Tree:
    if isinstance(space, spaces.Dict):
        return {key: _zeros(part, count) for key, part in space.items()}
    return np.zeros((count, *(space.shape or ())), space.dtype)


def _with_floats(space: Space, obs: Tree) -> Space | None:
    """`space` with float32 where it declares whole numbers but `obs` has floats; else None.

    `VecNormalize` hands out floats for a Box of integers, such as Atari's RAM, and leaves the
    space as it was. SB3's buffer casts them back, which turns -1.5 into 255.
    """
    if isinstance(space, spaces.Dict) and isinstance(obs, dict):
        parts = {key: _with_floats(part, obs.get(key)) for key, part in space.items()}
        if all(part is None for part in parts.values()):
            return None
        return spaces.Dict([(key, space[key] if x is None else x) for key, x in parts.items()])
    is_float = isinstance(obs, np.ndarray) and obs.dtype.kind == "f"
    if is_float and isinstance(space, spaces.Box) and np.dtype(space.dtype).kind != "f":
        return spaces.Box(-np.inf, np.inf, space.shape, np.float32)
    return None
