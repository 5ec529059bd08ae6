import gymnasium as gym
import torch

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


def same_weights(first, second):
    pairs = zip(*(a.network.state_dict().values() for a in (first, second)), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)
