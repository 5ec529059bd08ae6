import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from replaykit.agents import RolloutCollector
from replaykit.buffers import RolloutBuffer


class Counter(gym.Env):
    """Episodes 0, 1, 2 (truncated), then 10, 11, 12 (terminated), and so on."""

    observation_space = gym.spaces.Box(0, 1000, (1,))
    action_space = gym.spaces.Discrete(3, start=5)
    episode, fail_in = -1, -1

    def reset(self, *, seed=None, options=None):
        self.episode = 0 if seed is not None else self.episode + 1
        self.value = 10 * self.episode
        return np.float32([self.value]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.fail_in -= 1
        if self.fail_in == 0:
            raise RuntimeError("broken")
        self.value += 1
        ended, odd = self.value % 10 == 2, self.episode % 2 == 1
        return np.float32([self.value]), 1.0, ended and odd, ended and not odd, {}


class Model(torch.nn.Module):
    """Uniform actions; the value of an observation is itself."""

    fail_in = -1

    def __init__(self, actions=3):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(actions))

    def forward(self, obs):
        self.fail_in -= 1
        if self.fail_in == 0:
            raise KeyboardInterrupt
        return self.logits.expand(len(obs), -1), obs


def make(mode=AutoresetMode.NEXT_STEP, horizon=6, **options):
    env = SyncVectorEnv([Counter] * 2, autoreset_mode=mode)
    buffer = RolloutBuffer(horizon, 2, Counter.observation_space, Counter.action_space)
    return RolloutCollector(env, Model(), horizon, **options), buffer


def counters(collector):
    return (
        collector.collections,
        collector.env_steps,
        collector.transitions,
        collector.seed_position,
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_mode_gives_the_same_transitions(mode):
    horizon = 7 if mode is AutoresetMode.NEXT_STEP else 5
    collector, buffer = make(mode, horizon)
    assert collector.collect(buffer) == [2.0] * 4
    real = buffer.mask[:, 0]
    assert buffer.value[real, 0].tolist() == [0, 1, 10, 11, 20]
    assert buffer.next_value[real, 0].tolist() == [1, 2, 11, 0, 21]
    assert counters(collector) == (1, 2 * horizon, 10, horizon)
    buffer.compute_advantages(0.5, 1.0)
    (batch,) = buffer.minibatches()
    returns = dict(zip(batch.obs[:, 0].tolist(), batch.returns.tolist(), strict=True))
    assert returns == {0: 2, 1: 2, 10: 1.5, 11: 1, 20: 11.5}


def test_a_limit_is_met_exactly_and_still_bootstraps():
    collector, buffer = make()
    collector.collect(buffer, limit=3)
    buffer.compute_advantages(0.5, 1.0)
    (batch,) = buffer.minibatches()
    assert collector.transitions == 3
    assert sorted(batch.returns.tolist()) == [1.5, 2, 2]


def test_actions_ignore_and_spare_the_global_generator():
    def actions(global_seed, seed):
        collector, buffer = make(horizon=20, seed=seed)
        state = torch.manual_seed(global_seed).get_state()
        collector.collect(buffer)
        first = buffer.action.tolist()
        collector.collect(buffer)
        assert torch.equal(state, torch.get_rng_state())
        assert first != buffer.action.tolist()
        return first, buffer.action.tolist()

    assert actions(1, seed=0) == actions(2, seed=0) != actions(1, seed=1)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("culprit", ["env", "model"])
def test_a_failed_collection_leaves_no_trace(mode, culprit):
    (collector, buffer), (twin, twin_buffer) = make(mode), make(mode)
    collector.collect(buffer)
    before = counters(collector)
    (collector.env.envs[1] if culprit == "env" else collector.model).fail_in = 4
    with pytest.raises((RuntimeError, KeyboardInterrupt)):
        collector.collect(buffer)
    assert len(buffer) == 0
    assert counters(collector) == before
    assert set(collector.collect(buffer)) == {2.0}
    assert buffer.value[0].tolist() == [0, 0]
    assert buffer.mask[0].all()
    twin.collect(twin_buffer)
    twin.collect(twin_buffer)
    assert np.array_equal(buffer.action, twin_buffer.action)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, 5, "horizon"),
        (1, 3, "number of environments"),
        (2, gym.spaces.Box(0, 1, (2,)), "observation space"),
        (3, gym.spaces.Discrete(3), "action space"),
    ],
)
def test_a_mismatched_buffer_is_named_before_any_step(position, value, message):
    collector, _ = make()
    arguments = [6, 2, Counter.observation_space, Counter.action_space]
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        collector.collect(RolloutBuffer(*arguments))
    assert collector.env.envs[0].episode == -1


def test_storage_device_and_model_mismatches_are_named():
    collector, buffer = make(device="meta")
    with pytest.raises(ValueError, match="device is cpu"):
        collector.collect(buffer)
    collector, buffer = make()
    collector.model = Model(actions=4)
    with pytest.raises(ValueError, match="among 4 actions"):
        collector.collect(buffer)
    buffer.value = np.zeros((6, 3), np.float32)
    with pytest.raises(ValueError, match="storage shape of value"):
        collector.collect(buffer)
