import copy

import pytest
import torch
from torch import nn

from replaykit.agents.adam import ClippedAdam


@pytest.mark.parametrize("max_norm", [0, 0.05, 1e3])
def test_descend_is_clipping_and_then_plain_adam(max_norm):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(16, 2))
    ours.to(memory_format=torch.channels_last)
    ours.unused = nn.Parameter(torch.ones(2))
    twin = copy.deepcopy(ours)
    fast = ClippedAdam(ours.parameters(), 0.01, 1e-3)
    plain = torch.optim.Adam(twin.parameters(), 0.01, eps=1e-3)
    for step in range(12):
        fast.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = 0.01 / (1 + step)
        x = torch.randn(5, 3, 3, 3) * (1 + step)
        fast.descend(ours(x).square().mean(), max_norm)
        plain.zero_grad()
        twin(x).square().mean().backward()
        if max_norm:
            nn.utils.clip_grad_norm_(twin.parameters(), max_norm)
        plain.step()
        torch.testing.assert_close(ours.state_dict(), twin.state_dict())
    torch.testing.assert_close(fast.state_dict()["state"], plain.state_dict()["state"])
