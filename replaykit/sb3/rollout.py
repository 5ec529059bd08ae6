"""replaykit's rollout storage behind SB3's `RolloutBuffer` interface."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples

from replaykit import buffers
from replaykit.buffers.inside.spec import Codec, Frames
from replaykit.sb3.shapes import action_rows, as_rows, obs_tensors
from replaykit.schema import as_array, integer
from replaykit.schema.tree import map_leaves


class RolloutBuffer(sb3.RolloutBuffer):
    """For `rollout_buffer_class=` in PPO and A2C: each frame is held once, compressed.

    It gives the minibatches that SB3's own would, for plain and Dict observations. `frames` and
    `codec`, in `rollout_buffer_kwargs`, are those of `replaykit.ReplayBuffer`.
    """

    # The rollout on the model's device, and its values when it was sent, to notice later edits.
    _sent: tuple[Any, list[np.ndarray]] | None = None
    _frames: Frames = "auto"
    _codec: Codec = "fast"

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
    ) -> None:
        self._frames, self._codec = frames, codec
        self.buffer = buffers.RolloutBuffer(
            buffer_size, n_envs, observation_space, action_space, frames=frames, codec=codec
        )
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
    def observations(self) -> Any:  # type: ignore[override]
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
        self, obs: Any, action: Any, reward: Any, episode_start: Any, value: Any, log_prob: Any
    ) -> None:
        """Store one step of every environment. All or nothing."""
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
        )

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: np.ndarray) -> None:
        super().compute_returns_and_advantage(last_values, dones)
        self.buffer.returns[:] = self.returns

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        """One pass over the rollout, shuffled by NumPy's global generator."""
        if not self.full:
            raise ValueError(f"the rollout has {self.pos} of its {self.buffer_size} steps")
        order = np.random.permutation(self.buffer_size * self.n_envs)
        size = len(order) if batch_size is None else integer("batch_size", batch_size, 1)
        for start in range(0, len(order), size):
            yield self._get_samples(order[start : start + size])

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        column, time = np.divmod(batch_inds, self.buffer_size)  # SB3 numbers env by env
        batch = self._on_device(time, column).batch(time * self.n_envs + column)
        numbers = batch.value, batch.log_prob, batch.advantage, batch.returns
        kind = DictRolloutBufferSamples if isinstance(batch.obs, dict) else RolloutBufferSamples
        return kind(
            obs_tensors(batch.obs, self.obs_shape, self.device),
            batch.action.reshape(len(time), self.action_dim).float(),
            *numbers,
        )

    def _on_device(self, *where: np.ndarray) -> Any:
        """The rollout is sent once. It goes again only if someone has edited the steps `where`."""
        buffer = self.buffer
        own = buffer.action, buffer.value, buffer.log_prob, buffer.advantage, buffer.returns
        now = buffer.action, self.values, self.log_probs, self.advantages, self.returns
        if self._sent is None or any(
            x[where].tobytes() != sent[where].tobytes()
            for x, sent in zip(now, self._sent[1], strict=True)
        ):
            for target, values in zip(own, now, strict=True):
                target[...] = values  # a caller may have put another array in its place
            self._sent = buffer.to(self.device), [x.copy() for x in now]
        return self._sent[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sent": None}

    def _share_arrays(self, buffer: buffers.RolloutBuffer) -> None:
        # One statement, which an interrupt cannot split.
        self.buffer, self.rewards, self.values, self.log_probs, self.advantages, self.returns = (
            buffer, buffer.reward, buffer.value, buffer.log_prob, buffer.advantage, buffer.returns,
        )  # fmt: skip

    def _store_as(self, space: Space) -> None:
        """Move the steps so far into a buffer with this observation space."""
        old = self.buffer
        new = buffers.RolloutBuffer(
            self.buffer_size,
            self.n_envs,
            space,
            self.action_space,
            frames=self._frames,
            codec=self._codec,
        )
        for time, indices in enumerate(np.arange(len(old) * self.n_envs).reshape(-1, self.n_envs)):
            self._copy_step(new, time, old.observations(indices))
        self._share_arrays(new)

    def _copy_step(self, target: buffers.RolloutBuffer, time: int, obs: Any) -> None:
        own = self.buffer
        step = obs, own.action[time], own.reward[time], False
        target.add(*step, value=own.value[time], log_prob=own.log_prob[time])


def _zeros(space: Any, count: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _zeros(part, count) for key, part in space.items()}
    return np.zeros((count, *space.shape), space.dtype)


def _with_floats(space: Any, obs: Any) -> Any:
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
