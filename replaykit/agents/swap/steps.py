"""The steps that a Stable-Baselines3 model has stored, in whichever class of replay buffer."""

import copy
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.steps import Steps
from replaykit.buffers.inside.transfer import make, transfer
from replaykit.sb3 import ReplayBuffer as Adapter
from replaykit.schema.tree import Tree


def stored_steps(model: BaseAlgorithm, normalizer: VecNormalize | None) -> ReplayBuffer | None:
    """A copy of the model's steps, if it has any, scaled as `normalizer` would scale them now."""
    held = getattr(model, "replay_buffer", None)
    if held is None or not held.size():
        return None
    steps = copy.copy(held.buffer) if isinstance(held, Adapter) else _from_arrays(held)
    if normalizer is None:
        return steps

    def scale(chunk: Steps) -> None:
        chunk.obs, chunk.next_obs = map(normalizer.normalize_obs, (chunk.obs, chunk.next_obs))
        chunk.reward = normalizer.normalize_reward(chunk.reward)

    spec = Reader(steps).spec.but(spaces=(model.observation_space, model.action_space))
    scaled = make(spec, steps.capacity, like=steps)
    transfer(steps, scaled, change=scale)
    return scaled


def _from_arrays(held: Any) -> ReplayBuffer:
    """The steps in one of SB3's own buffers: a ring of rows, each a step of every environment."""
    size, count, shares_arrays = held.buffer_size, held.n_envs, held.optimize_memory_usage
    steps = ReplayBuffer(size * count, held.observation_space, held.action_space)
    shapes = held.observation_space

    def obs_at(arrays: Tree, row: int) -> Tree:
        if isinstance(arrays, dict):
            return {x: y[row].reshape(count, *shapes[x].shape) for x, y in arrays.items()}
        return arrays[row].reshape(count, *shapes.shape)

    # With shared arrays, the newest next_obs has overwritten the oldest obs.
    rows = range(held.pos + shares_arrays, held.pos + size) if held.full else range(held.pos)
    for row in (row % size for row in rows):
        following = (held.observations, (row + 1) % size) if shares_arrays else None
        done, timeout = held.dones[row] != 0, held.timeouts[row] != 0
        steps.add_batch(
            obs_at(held.observations, row),
            held.actions[row].reshape(count, *held.action_space.shape),
            held.rewards[row],
            obs_at(*following or (held.next_observations, row)),
            done & ~timeout,
            timeout,
        )
    return steps
