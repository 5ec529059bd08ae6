import gymnasium as gym
import pytest
import torch
from torch.distributions import Categorical

from replaykit.agents.networks.distributions import ActionHead


@pytest.mark.parametrize("sample_shape", [(), (3,)])
def test_discrete_actions_follow_torchs_own_categorical(sample_shape):
    torch.manual_seed(0)
    head, features = ActionHead(4, gym.spaces.Discrete(5)), 30 * torch.randn(7, 4)
    found = []
    for distribution in (head(features), Categorical(logits=head.linear(features))):
        torch.manual_seed(1)
        action = distribution.sample(sample_shape)
        values = distribution.log_prob(action.float()), distribution.entropy()
        gradient = torch.autograd.grad(sum(x.sum() for x in values), head.linear.weight)
        found.append((action, distribution.mode, distribution.probs, *values, *gradient))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
