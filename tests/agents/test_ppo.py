"""What PPO learns from: rewards on any scale."""

import pytest
import torch
from gymnasium.wrappers import TransformReward

from replaykit.agents import PPO
from replaykit.envs import Corridor
from tests.sb3.conftest import one_thread  # noqa: F401


@pytest.mark.parametrize("factor", [0.25, 1000])
def test_the_cpu_preset_learns_the_same_from_rewards_on_any_scale(factor):
    def outputs(factor):
        def make():
            return TransformReward(Corridor(3, pixels=True), lambda reward: factor * reward)

        agent = PPO(make, preset="cpu", num_envs=4, horizon=16, features=8).learn(192)
        assert agent.updates
        with torch.no_grad():
            return agent.network.outputs(agent.tensors(agent.rollout.observations(range(8))))

    torch.testing.assert_close(outputs(factor), outputs(1), rtol=0, atol=2e-3)
