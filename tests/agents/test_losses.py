"""DQN's loss in every combination of its settings, against a twin written with loops."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from replaykit.agents import DQN
from replaykit.agents.dqn import quantile_loss

SPACES = spaces.Box(-1, 1, (3,)), spaces.Discrete(4, start=2)


def log_policy(quantiles, temperature):
    values = quantiles.mean(0)
    return values - temperature * np.logaddexp.reduce(values / temperature)


def naive_loss(agent, row):
    config = agent.config

    def quantiles(network, obs):
        return network.quantiles(obs[None])[0].detach().double().numpy()

    now, later = quantiles(agent.network, row.obs), quantiles(agent.target, row.next_obs)
    chooser = quantiles(agent.network, row.next_obs) if config.double else later
    action, reward = int(row.action) - 2, float(row.reward)
    future = later[:, chooser.mean(0).argmax()]
    if config.munchausen:
        reward += 0.9 * max(-1, log_policy(now, config.temperature)[action])
        logs = log_policy(chooser, config.temperature)
        future = sum(np.exp(x / config.temperature) * (later[:, a] - x) for a, x in enumerate(logs))
    total, sizes = 0, []
    for i, found in enumerate(now[:, action]):
        for target in reward + float(row.discount) * future:
            error = target - found
            huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
            side = abs((i + 0.5) / len(now) - (error < 0)) if len(now) > 1 else 1
            total += side * huber / len(future)
            sizes.append(abs(error))
    return float(row.weight) * total, np.mean(sizes)


@pytest.mark.parametrize(
    ("quantiles", "munchausen", "double", "dueling"),
    [*itertools.product((0, 5), *[(False, True)] * 3)],
)
def test_the_loss_matches_its_twin(quantiles, munchausen, double, dueling):
    settings = {"quantiles": quantiles, "munchausen": munchausen, "double": double}
    agent = DQN(spaces=SPACES, dueling=dueling, hidden=(6,), temperature=0.5, **settings)
    torch.manual_seed(0)
    for weight in (*agent.network.parameters(), *agent.target.parameters()):
        weight.data.normal_()
    batch = {name: torch.rand(7) for name in ("reward", "discount", "weight")}
    batch |= {name: torch.randn(7, 3) for name in ("obs", "next_obs")}
    batch["action"] = torch.randint(2, 6, (7,))
    loss, errors = agent.loss(SimpleNamespace(**batch))
    rows = [SimpleNamespace(**{name: x[i] for name, x in batch.items()}) for i in range(7)]
    losses, sizes = zip(*(naive_loss(agent, row) for row in rows), strict=True)
    assert loss.item() == pytest.approx(np.mean(losses), rel=1e-4)
    assert errors.tolist() == pytest.approx(sizes, rel=1e-4, abs=1e-5)


def test_quantiles_settle_at_their_places_in_the_distribution():
    target = torch.linspace(0, 1000, 201)[None]
    found = torch.tensor([[125.0, 375, 625, 875]], requires_grad=True)
    quantile_loss(found, target)[0].backward()
    assert found.grad.abs().max() < 0.005
    shifted = (found.detach() + 100).requires_grad_()
    quantile_loss(shifted, target)[0].backward()
    assert shifted.grad[0].tolist() == pytest.approx([0.1] * 4, abs=0.005)


def test_each_stream_reads_its_own_half():
    network = DQN(spaces=SPACES, hidden=(6,), streams=True, quantiles=3).network
    features = torch.rand(2, 6, generator=torch.Generator().manual_seed(0))
    before = network.heads(features)
    for half, moves_the_mean in ((slice(0, 3), True), (slice(3, 6), False)):
        changed = features.clone()
        changed[:, half] += 1
        gap = network.heads(changed) - before
        assert (gap.mean(2).abs().max() > 1e-4) == moves_the_mean
        assert (gap.std(2).max() > 1e-4) != moves_the_mean
