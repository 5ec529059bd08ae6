"""Hand-written loops in CleanRL's manner, on SB3's buffer class and on ours."""

import copy
import pickle
import re
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from stable_baselines3 import SAC
from stable_baselines3.common import buffers as stock
from torch import nn

import replaykit as rk
from replaykit.flags import check_buffer
from replaykit.io import convert
from replaykit.sb3 import ReplayBuffer
from replaykit.sb3 import model as sb3_model
from tests.sb3 import helpers as h


def vector(make, count):
    mode = gym.vector.AutoresetMode.SAME_STEP
    return gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.RecordEpisodeStatistics(make())] * count, autoreset_mode=mode
    )


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=15)


def pendulum():
    """With float64 observations, as MuJoCo's tasks have."""
    env = gym.make("Pendulum-v1", max_episode_steps=11)
    space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    return gym.wrappers.TransformObservation(env, lambda obs: obs.astype(float) / 3, space)


def breakout():
    env = gym.make("BreakoutNoFrameskip-v4")
    env = gym.wrappers.AtariPreprocessing(env, noop_max=0, terminal_on_life_loss=True)
    return gym.wrappers.FrameStackObservation(env, 4)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class QLearner(nn.Module):
    def __init__(self, envs):
        super().__init__()
        inputs = int(np.prod(envs.single_observation_space.shape))
        self.q = nn.Sequential(nn.Flatten(), nn.Linear(inputs, envs.single_action_space.n))
        self.target, self.optimizer = copy.deepcopy(self.q), torch.optim.Adam(self.q.parameters())

    def act(self, obs):
        return self.q(obs).argmax(1).numpy()

    def learn(self, data):
        best = self.target(data.next_observations.float()).max(1).values.detach()
        wanted = data.rewards.flatten() + 0.99 * best * (1 - data.dones.flatten())
        values = self.q(data.observations.float()).gather(1, data.actions).squeeze()
        descend(self.optimizer, F.mse_loss(values, wanted))


class ActorCritic(nn.Module):
    """Twin critics, with SAC's sampled actions and entropy bonus or with TD3's smoothing noise."""

    def __init__(self, envs, soft):
        super().__init__()
        self.soft, self.actor = soft, nn.Linear(3, 2)
        self.critics = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        self.target = copy.deepcopy(self.critics)
        self.optimizers = [torch.optim.Adam(x.parameters()) for x in (self.critics, self.actor)]

    def policy(self, obs):
        mean, log_std = self.actor(obs).chunk(2, 1)
        spread = log_std.tanh().exp() if self.soft else 0.1
        action = 2 * (mean + spread * torch.randn_like(mean)).tanh()
        return action, 0.2 * log_std.tanh() * self.soft

    def act(self, obs):
        return self.policy(obs)[0].detach().numpy()

    def value(self, critics, obs):
        action, bonus = self.policy(obs)
        return critics(torch.cat([obs, action], 1)).min(1, keepdim=True).values + bonus

    def learn(self, data):
        later = self.value(self.target, data.next_observations).detach()
        errors = self.critics(torch.cat([data.observations, data.actions], 1)) - data.rewards
        descend(self.optimizers[0], (errors - 0.99 * (1 - data.dones) * later).square().mean())
        descend(self.optimizers[1], -self.value(self.critics, data.observations).mean())


LOOPS = {
    "dqn": (cartpole, 1, QLearner, {}),
    "atari dqn": (breakout, 1, QLearner, {"optimize_memory_usage": True}),
    "sac": (pendulum, 2, lambda envs: ActorCritic(envs, soft=True), {"n_envs": 2}),
    "td3": (pendulum, 1, lambda envs: ActorCritic(envs, soft=False), {}),
}


def train(name, buffer_class, steps=70, **more):
    make, count, make_learner, options = LOOPS[name]
    np.random.seed(1), torch.manual_seed(1)
    envs = vector(make, count)
    if make is pendulum:
        envs.single_observation_space.dtype = np.float32
    learner, played = make_learner(envs), []
    rb = buffer_class(
        40, envs.single_observation_space, envs.single_action_space, torch.device("cpu"),
        handle_timeout_termination=False, **options, **more,
    )  # fmt: skip
    obs, _ = envs.reset(seed=1)
    envs.action_space.seed(1)
    for step in range(steps):
        actions = envs.action_space.sample() if step < 45 else learner.act(torch.Tensor(obs))
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        real_next_obs = next_obs.copy()
        for row in np.flatnonzero(truncations):
            real_next_obs[row] = infos["final_obs"][row]
        rb.add(obs, real_next_obs, actions, rewards, terminations, infos)
        obs = next_obs
        played.extend(actions)
        if step > 20:
            learner.learn(rb.sample(8))
    return learner, rb, np.array(played)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_ends_with_the_same_weights(name, tmp_path):
    (ours, rb, played), (theirs, _, _) = (
        train(name, x) for x in (ReplayBuffer, stock.ReplayBuffer)
    )
    h.assert_same(ours.state_dict(), theirs.state_dict())
    assert rb.full and len(rb.buffer.episodes()) > 1
    (tmp_path / "rb.pkl").write_bytes(pickle.dumps(rb))
    convert(tmp_path / "rb.pkl", tmp_path / "rb.npz")
    exported = np.load(tmp_path / "rb.npz")["actions"]
    assert sorted(exported.ravel().tolist()) == sorted(played[-40:].ravel().tolist())


@pytest.mark.parametrize("is_right", [True, False])
def test_the_manuals_loop_stores_no_reset_and_one_that_does_is_found(
    is_right, tmp_path, monkeypatch
):
    page = (Path(__file__).parents[2] / "docs/own-loop.md").read_text()
    (code,) = (x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "SameStep" in x)
    if not is_right:
        code = code.replace("SameStep", "NextStep").replace('infos["final_obs"]', "next_obs")
    monkeypatch.chdir(tmp_path)
    exec(code, {"gym": gym})
    buffer = rk.load("replay.pkl")
    assert len(buffer) == 1000 and buffer.column("reward").all() == is_right
    assert ("reset_steps" in [fault.kind for fault in check_buffer(buffer)]) != is_right


def test_extras_come_from_gymnasiums_infos():
    envs = vector(h.Maze, 3)
    spaces = envs.single_observation_space, envs.single_action_space
    rb = ReplayBuffer(99, *spaces, n_envs=3, extras={"time": -1})
    obs, _ = envs.reset(seed=0)
    for _ in range(12):
        next_obs, rewards, terminations, _, infos = envs.step(np.zeros(3, int))
        rb.add(obs, next_obs, np.zeros(3), rewards, terminations, infos)
        obs = next_obs
    stored = rb.buffer[:]
    assert stored.terminated.any()
    assert np.array_equal(stored.extras["time"], stored.obs["big"][:, 0] + 1)


def by_hand(**options):
    env = gym.make("Pendulum-v1")
    return ReplayBuffer(50, env.observation_space, env.action_space, "cpu", **options)


def add(rb, action, infos=({},)):
    rb.add(np.zeros((1, 3)), np.ones((1, 3)), np.array([[action]]), [0.0], [False], infos)
    return rb


def played(rb):
    """The actions in the environment's own scale."""
    copy = rk.ReplayBuffer(50)
    copy.merge(rb.buffer)
    return copy.column("action").ravel().tolist()


@pytest.mark.parametrize("infos", [{}, [{}], [], None, {"x": np.ones(1), "_x": np.ones(1, bool)}])
def test_infos_that_are_not_needed_may_be_anything(infos):
    assert played(add(by_hand(handle_timeout_termination=False), 1.5, infos)) == [1.5]


def test_the_scale_of_actions_is_that_of_whoever_adds_them():
    assert played(add(by_hand(), 0.5)) == [0.5]
    assert played(add(pickle.loads(pickle.dumps(by_hand())), 0.5)) == [0.5]
    assert played(add(by_hand(action_scale="unit"), 0.5)) == [1]
    model = SAC("MlpPolicy", "Pendulum-v1", buffer_size=50, replay_buffer_class=ReplayBuffer)
    assert played(add(model.replay_buffer, 0.5)) == [1]
    with warnings.catch_warnings(action="error"):
        model.replay_buffer = add(by_hand(), 0.5)  # filled for the model, in its scale
        assert played(model.learn(1).replay_buffer)[0] == 1
    model.replay_buffer = add(by_hand(), 1.5)
    with pytest.warns(UserWarning, match="merge"):
        model.learn(1)


def test_the_call_stack_is_not_searched_step_by_step(monkeypatch):
    looks, look = [], sb3_model._caller
    monkeypatch.setattr(sb3_model, "_caller", lambda method: looks.append(method) or look(method))
    train("dqn", ReplayBuffer)
    model = SAC("MlpPolicy", "Pendulum-v1", buffer_size=50, replay_buffer_class=ReplayBuffer)
    model.learn(9)
    assert looks == ["_setup_model"] * 2
    model.replay_buffer = by_hand()
    assert model.learn(9).replay_buffer.buffer.action_scale == "unit"
    assert looks[2:] == ["_setup_model", "_store_transition"]


def test_an_extra_that_is_in_no_info_is_named():
    with pytest.warns(UserWarning, match="'succes'.*'success'"):
        add(by_hand(extras={"succes": False}), 0, {"success": np.ones(1, bool)})


def test_a_loop_can_start_from_a_recording():
    recorded = add(by_hand(), 1.5)
    rb = by_hand(action_scale="env")
    rb.merge(recorded)
    assert add(rb, -1.5).actions[:2].ravel().tolist() == [1.5, -1.5]
    rb = by_hand()
    rb.merge(recorded)
    assert rb.actions[0].item() == 0.75
    with pytest.warns(UserWarning, match="action_scale"):
        add(rb, -1.5)
    with pytest.raises(ValueError, match="action_scale"):
        by_hand(action_scale="raw")
