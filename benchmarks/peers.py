"""Each library's buffer behind one small interface, with no work that its users would not do."""

from typing import Any

import numpy as np

import replaykit as rk
from benchmarks.recordings import Recording, Step

ALPHA, BETA = 0.6, 0.4


class Contender:
    """`prepare` turns a step into the library's own arguments, outside the timing."""

    name: str
    gives_tensors = False
    has_priorities = True
    buffer: Any

    def prepare(self, step: Step) -> tuple[Any, ...]:
        return step

    def add(self, *step: Any) -> None:
        self.buffer.add(*step)

    def fill(self, steps: list[tuple[Any, ...]]) -> None:
        for step in steps:
            self.add(*step)

    def sample(self, size: int) -> Any:
        return self.buffer.sample(size)

    def contents(self, batch: Any) -> tuple[Any, Any, Any]:
        """(obs, reward, next_obs)."""
        raise NotImplementedError

    def sample_and_update(self, size: int, priorities: np.ndarray) -> Any:
        raise NotImplementedError


class Replaykit(Contender):
    name = "replaykit"

    def __init__(self, data: Recording, capacity: int, prioritized: bool) -> None:
        kind = rk.PrioritizedReplayBuffer if prioritized else rk.ReplayBuffer
        self.buffer = kind(capacity, data.observation_space, data.action_space)

    def contents(self, batch):
        return batch.obs, batch.reward, batch.next_obs

    def sample_and_update(self, size, priorities):
        batch = self.buffer.sample(size)
        self.buffer.update_priorities(batch.id, priorities)
        return batch


class ReplaykitTensors(Replaykit):
    name, gives_tensors = "replaykit, as tensors", True

    def __init__(self, buffer: rk.ReplayBuffer) -> None:
        self.buffer = buffer

    def sample(self, size):
        return self.buffer.sample(size).to("cpu")

    def sample_and_update(self, size, priorities):
        return super().sample_and_update(size, priorities).to("cpu")


class SB3(Contender):
    """Without `optimize_memory_usage`, which overwrites the last observation of an episode."""

    name, gives_tensors, has_priorities = "Stable-Baselines3", True, False

    def __init__(self, data: Recording, capacity: int, prioritized: bool) -> None:
        from stable_baselines3.common.buffers import ReplayBuffer

        self.buffer = ReplayBuffer(capacity, data.observation_space, data.action_space, "cpu")

    def prepare(self, step):
        obs, action, reward, next_obs, done = (np.asarray(part)[None] for part in step)
        return obs, next_obs, action, reward, done, [{}]

    def contents(self, batch):
        return batch.observations, batch.rewards, batch.next_observations


class SB3Extra(SB3):
    """With the codec that its documentation recommends."""

    name, codec = "sb3-extra-buffers (zstd)", "zstd-3"

    def __init__(self, data: Recording, capacity: int, prioritized: bool) -> None:
        from sb3_extra_buffers.compressed import CompressedReplayBuffer, find_buffer_dtypes

        space = data.observation_space
        dtypes = find_buffer_dtypes(space.shape, space.dtype.type, self.codec)
        self.buffer = CompressedReplayBuffer(
            capacity, space, data.action_space, "cpu", dtypes=dtypes, compression_method=self.codec
        )


class SB3ExtraLZ4(SB3Extra):
    name, codec = "sb3-extra-buffers (LZ4)", "lz4-block/1"


class Cpprb(Contender):
    name, next_of = "cpprb", None

    def __init__(self, data: Recording, capacity: int, prioritized: bool) -> None:
        import cpprb

        obs, action = data.observation_space, data.action_space
        fields = {
            "obs": {"shape": obs.shape, "dtype": obs.dtype},
            "act": {"shape": action.shape or 1, "dtype": action.dtype},
            "rew": {},
            "done": {},
        }
        if not self.next_of:
            fields["next_obs"] = fields["obs"]
        kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
        self.fields = fields
        self.buffer = kind(capacity, fields, next_of=self.next_of)

    def add(self, obs, action, reward, next_obs, done):
        self.buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=done)
        if done:
            self.buffer.on_episode_end()

    def contents(self, batch):
        return batch["obs"], batch["rew"], batch["next_obs"]

    def sample_and_update(self, size, priorities):
        batch = self.buffer.sample(size, beta=BETA)
        self.buffer.update_priorities(batch["indexes"], priorities)
        return batch


class CpprbNextOf(Cpprb):
    name, next_of = "cpprb (next_of)", "obs"


class Tianshou(Contender):
    """Without `ignore_obs_next` and `stack_num`, which lose the last observation of an episode."""

    name = "Tianshou"

    def __init__(self, data: Recording, capacity: int, prioritized: bool) -> None:
        from tianshou.data import PrioritizedReplayBuffer, ReplayBuffer

        self.buffer = (
            PrioritizedReplayBuffer(capacity, ALPHA, BETA)
            if prioritized
            else ReplayBuffer(capacity)
        )

    def prepare(self, step):
        from tianshou.data import Batch

        names = "obs", "act", "rew", "obs_next", "terminated", "truncated"
        return (Batch(dict(zip(names, (*step, False), strict=True))),)

    def contents(self, batch):
        return batch[0].obs, batch[0].rew, batch[0].obs_next

    def sample_and_update(self, size, priorities):
        batch, indices = self.buffer.sample(size)
        self.buffer.update_weight(indices, priorities)
        return batch


class TorchRL(Contender):
    name, gives_tensors = "TorchRL", True

    def __init__(self, data: Recording, capacity: int, prioritized: bool) -> None:
        from torchrl.data import LazyTensorStorage, PrioritizedSampler, RandomSampler, ReplayBuffer

        sampler = PrioritizedSampler(capacity, ALPHA, BETA) if prioritized else RandomSampler()
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler)

    def prepare(self, step):
        import torch
        from tensordict import TensorDict

        names = "obs", "action", "reward", "next_obs", "done"
        return (TensorDict(dict(zip(names, map(torch.as_tensor, step), strict=True))),)

    def fill(self, steps):
        import torch

        for start in range(0, len(steps), 100):
            self.buffer.extend(torch.stack([step for (step,) in steps[start : start + 100]]))

    def contents(self, batch):
        return batch["obs"], batch["reward"], batch["next_obs"]

    def sample_and_update(self, size, priorities):
        batch, info = self.buffer.sample(size, return_info=True)
        self.buffer.update_priority(info["index"], priorities)
        return batch


# The time that these take to sample does not depend on what the frames show.
UNCOMPRESSED = [SB3, Cpprb, CpprbNextOf, Tianshou, TorchRL]
PEERS = [*UNCOMPRESSED, SB3Extra, SB3ExtraLZ4]


def is_exact(contender: Contender, data: Recording, batches: int = 20) -> bool:
    """Whether samples match the recording, whose rewards are the numbers of its steps."""
    for _ in range(batches):
        batch = map(np.asarray, contender.contents(contender.sample(256)))
        for obs, reward, next_obs in zip(*batch, strict=True):
            start = data.starts[int(reward.item())]
            if not np.array_equal((obs, next_obs), (data.window(start), data.window(start + 1))):
                return False
    return True
