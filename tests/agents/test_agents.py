import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from replaykit.agents import DQN, PPO, DQNConfig, evaluate
from replaykit.agents.data import own_buffer
from replaykit.buffers import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.envs import Corridor
from tests.agents.helpers import CORRIDOR, QUICK, Sampled, same_weights

VECTOR = spaces.Box(-1, 1, (2,))
both = pytest.mark.parametrize("kind", [DQN, PPO])


def quick(kind, env=CORRIDOR, **settings):
    return kind(env, **{**QUICK[kind.algorithm], **settings})


@pytest.mark.parametrize(
    "settings",
    [
        {"double": False, "dueling": False},
        {"double": True, "prioritized": True},
        {"quantiles": 4, "layer_norm": True},
    ],
)
def test_dqn_learns_the_known_values(settings):
    fast = {"learning_rate": 1e-2, "target_every": 20, "train_every": 4, "batch_size": 32}
    agent = quick(DQN, gamma=0.5, n_step=1, hidden=(32,), final_epsilon=1, **fast, **settings)
    q = agent.learn(1600).network(torch.eye(4)).detach()
    assert q[:, 1].tolist() == pytest.approx([0.125, 0.25, 0.5, 1], abs=0.03)
    assert evaluate(agent, 3) == [1, 1, 1]


@both
def test_learning_from_pictures(kind):
    env = SyncVectorEnv([lambda: Corridor(3, pixels=True)] * 4)
    extra = {"train_every": 8, "target_every": 10, "n_step": 1} if kind is DQN else {}
    agent = quick(kind, env, gamma=0.7, features=32, hidden=(), batch_size=16, **extra).learn(1200)
    assert evaluate(agent, 2, env=env, max_steps=3) == [1, 1]


def test_ppo_learns_a_continuous_action():
    class Aim(Sampled):
        def step(self, action):
            return super().step(action)[0], -abs(float(action[0]) - 0.5), True, False, {}

    env = SyncVectorEnv([lambda: Aim(spaces.Discrete(1), spaces.Box(-2, 2, (1,)))] * 4)
    agent = quick(PPO, env, learning_rate=0.03, epochs=2, batch_size=32).learn(1200)
    assert agent.predict(0, deterministic=True)[0] == pytest.approx([0.5], abs=0.15)


@pytest.mark.parametrize(("terminated", "target"), [(False, 3), (True, 1)])
def test_dqn_bootstraps_through_a_time_limit_only(terminated, target):
    agent = quick(DQN, gamma=0.5, dueling=False)
    for network, value in ((agent.network, 0), (agent.target, 4)):
        network.head.weight.data.zero_()
        network.head.bias.data.fill_(value)
    agent.buffer.add(np.zeros(4), 0, 1.0, np.ones(4), terminated, True)
    assert agent.update(agent.buffer.sample(2)).tolist() == [target, target]


@both
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=2),
        spaces.Box(0, 1, (2, 3), np.float64),
        spaces.Box(0, 255, (2, 38, 38, 3), np.uint8),
        spaces.Dict(
            eye=spaces.Box(0, 255, (36, 36), np.uint8),
            rest=spaces.Tuple((spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3]))),
        ),
    ],
)
def test_observation_spaces(kind, space, tmp_path):
    agent = quick(kind, Sampled(space, spaces.Discrete(2, start=-1)), features=8).learn(40)
    assert agent.updates > 0
    agent.save(tmp_path / "a.pt")
    obs = space.sample()
    action = agent.predict(obs, deterministic=True)[0]
    assert agent.action_space.contains(action)
    assert kind.load(tmp_path / "a.pt").predict(obs, deterministic=True)[0] == action


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-0.1, 0.1, (2, 2)),
        spaces.Box(-1, 1, (1,), np.float64),
        spaces.MultiDiscrete([2, 5], start=[1, -2]),
        spaces.MultiBinary(3),
    ],
)
def test_ppo_action_spaces(space):
    agent = quick(PPO, Sampled(VECTOR, space), entropy_weight=0.1).learn(33)
    for deterministic in (False, True):
        assert space.contains(agent.predict([0, 0], deterministic=deterministic)[0])


def test_a_leftover_minibatch_of_one_keeps_the_loss_finite():
    agent = quick(PPO, num_envs=1, horizon=5, batch_size=4).learn(5)
    assert np.isfinite(agent.stats["loss"])
    assert all(p.isfinite().all() for p in agent.network.parameters())


@both
@pytest.mark.parametrize("mode", AutoresetMode)
def test_steps_are_exact_and_resets_are_not_stored(kind, mode):
    env = SyncVectorEnv([lambda: Corridor(1)] * 3, autoreset_mode=mode)
    agent = quick(kind, env, buffer_size=500).learn(50).learn(21)
    assert agent.num_timesteps == 71
    assert 71 <= len(agent.buffer) <= (71 if kind is DQN else 75)
    assert (agent.buffer[:].obs == 1).all()


@both
def test_rewards_are_clipped_for_learning_and_true_in_reports(kind):
    env = Sampled(VECTOR, spaces.Discrete(2), reward=7.0)
    extra = {"scale_rewards": False} if kind is PPO else {}
    agent = quick(kind, env, clip_rewards=True, **extra).learn(16)
    assert agent.scores.mean == 35
    assert (agent.buffer[:] if kind is DQN else agent.rollout).reward.max() == 1


@both
def test_a_seed_decides_everything_and_looking_changes_nothing(kind):
    first = quick(kind).learn(100)
    torch.manual_seed(123)
    state = torch.get_rng_state()
    second = quick(kind, **({"overlap": True} if kind is DQN else {}))
    second.learn(100, callback=lambda agent: agent.predict(np.zeros(4)))
    assert same_weights(first, second)
    assert torch.equal(state, torch.get_rng_state())
    assert not same_weights(first, quick(kind, seed=1).learn(100))


@pytest.mark.parametrize("steps", [100, 400])
def test_schedules_follow_the_steps(steps):
    agent = quick(DQN, steps=steps, exploration_fraction=1, final_epsilon=0, learning_rate=0.01)
    agent.learn(callback=lambda agent: agent.num_timesteps < steps // 2)
    assert agent.epsilon == pytest.approx(0.5, abs=0.02)
    assert agent.stats["learning_rate"] == pytest.approx(0.005, abs=0.001)


def test_a_time_limit_ends_the_run():
    agent = quick(DQN, steps=10**12, minutes=0.001).learn()
    assert agent.progress == 1
    assert agent.epsilon == agent.config.final_epsilon


def test_dqn_starts_from_a_recording_and_leaves_it_alone():
    recorded = ReplayBuffer(100)
    for i in range(20):
        recorded.add(np.float32([i] * 4), 1, 5.0, np.float32([i + 1] * 4), i % 10 == 9)
    agent = quick(DQN, buffer=recorded, prioritized=True, clip_rewards=True, train_every=1)
    assert isinstance(agent.buffer, PrioritizedReplayBuffer)
    assert np.array_equal(agent.buffer[:].obs, recorded[:].obs)
    assert set(agent.buffer[:].reward) == {1}
    assert agent.learn(6).updates == 4
    assert (len(recorded), set(recorded[:].reward)) == (20, {5})
    with pytest.raises(ValueError, match="buffer's observation space"):
        DQN("Acrobot-v1", buffer=recorded)


def test_a_recordings_priorities_and_metadata_go_along():
    recorded = PrioritizedReplayBuffer(9, extras={"lives": 0})
    recorded.metadata["by"] = "an expert"
    for priority in (5, 6, 7):
        recorded.add(
            np.zeros(4, np.float32), 0, 1.0, np.zeros(4, np.float32), False, priority=priority
        )
    buffer = quick(DQN, buffer=recorded, prioritized=True).buffer
    assert buffer.priorities(buffer[:].id).tolist() == [5, 6, 7]
    assert buffer.metadata == {"by": "an expert"}


def test_a_long_recorded_episode_is_never_decoded_whole():
    space, count = spaces.Box(0, 255, (4, 84, 84), np.uint8), 4000
    recorded = ReplayBuffer(count, space, spaces.Discrete(2), extras={"lives": 0})
    blank = np.zeros(space.shape, np.uint8)
    for _ in range(count):
        recorded.add(blank, 0, 5.0, blank, False)
    tracemalloc.start()
    try:
        copy = own_buffer(
            DQNConfig(clip_rewards=True).of_buffer(), (space, spaces.Discrete(2)), recorded, None
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(copy.episodes()) == 1 and peak < count * blank.nbytes  # half of both stacks


@both
def test_sb3_evaluates_the_agents(kind):
    from stable_baselines3.common.evaluation import evaluate_policy

    env = gym.wrappers.TimeLimit(Sampled(VECTOR, spaces.Discrete(2)), 5)
    assert evaluate_policy(quick(kind, env), env, 2, warn=False) == (5, 0)


def test_predict_takes_batches_and_channels_last():
    agent = quick(DQN, Corridor(pixels=True), features=8)
    obs = np.random.default_rng(0).integers(0, 256, (9, 1, 40, 40), dtype=np.uint8)
    actions = agent.predict(obs, deterministic=True)[0]
    assert actions.shape == (9,)
    assert np.array_equal(actions, agent.predict(obs.transpose(0, 2, 3, 1), None, None, True)[0])
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        agent.predict([1, 2, 3])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="Discrete actions"):
        DQN("Pendulum-v1")
    with pytest.raises(ValueError, match="did you mean 'gamma'"):
        PPO(CORRIDOR, gama=0.5)
    with pytest.raises(ValueError, match="cannot use device 'cuda:99'"):
        DQN(CORRIDOR, device="cuda:99")
    with pytest.raises(ValueError, match="no environment"):
        DQN(spaces=(VECTOR, spaces.Discrete(2))).learn(1)


@both
def test_nan_observations_stop_training_before_the_weights_suffer(kind):
    env = gym.wrappers.TransformObservation(Corridor(), lambda obs: obs * np.nan, None)
    agent = quick(kind, env)
    with pytest.raises(ValueError, match="NaN"):
        agent.learn(100)
    assert all(p.isfinite().all() for p in agent.network.parameters())
