import gymnasium as gym
import pytest
import torch

from replaykit.agents import DQN, PPO
from replaykit.agents.runs import metrics
from replaykit.agents.runs.folder import RunFolder

AGENTS = {"dqn": DQN, "ppo": PPO}
CORRIDOR = "replaykit/Corridor-v0"
# Small enough that a run of a few hundred steps makes updates in a fraction of a second.
QUICK = {
    "dqn": {"num_envs": 2, "hidden": (8,), "batch_size": 8, "learning_starts": 16},
    "ppo": {"num_envs": 2, "hidden": (8,), "batch_size": 16, "horizon": 16, "epochs": 1},
}


class Sampled(gym.Env):
    """Random observations of any space; checks each action; episodes of five steps."""

    def __init__(self, observation_space, action_space, reward=1.0):
        self.observation_space, self.action_space = observation_space, action_space
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.observation_space.sample(), self.reward, False, self.time == 5, {}


class Noisy(torch.nn.Module):
    """A user's encoder that behaves differently in train mode."""

    def __init__(self, space):
        super().__init__()
        self.linear = torch.nn.Linear(space.shape[0], 6)
        self.norm, self.dropout = torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.2)

    def forward(self, obs):
        rows = self.linear(obs).repeat(2, 1)  # batch normalisation refuses a single row
        return self.dropout(self.norm(rows))[: len(obs)]


@pytest.fixture(autouse=True)
def bare_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(RunFolder, "plot", lambda *_: None)  # both are slow to import
    monkeypatch.setattr(metrics, "_tensorboard", lambda *_: None)


def same_weights(first, second):
    pairs = zip(*(a.network.state_dict().values() for a in (first, second)), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)
