from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch

from replaykit.agents import DQN, DQNConfig, PPOConfig
from replaykit.envs import Corridor, make_env, preset


@pytest.fixture(scope="module")
def games():
    return make_env("ALE/Breakout-v5"), make_env("QbertNoFrameskip-v4")


@pytest.mark.parametrize("kind", [DQNConfig, PPOConfig])
@pytest.mark.parametrize("name", ["auto", "quick", "cpu", "gpu", "paper"])
def test_no_preset_looks_at_the_game(kind, name, games):
    first, second = (kind.for_env(game, preset=name) for game in games)
    assert first == second and first.clip_rewards
    assert first.terminal_on_life_loss == (name == "paper")


H100, LAPTOP, OLD = (80e9, 132), (8.2e9, 24), (4e9, 14)  # bytes and multiprocessors


@pytest.mark.parametrize(
    ("card", "settings", "network"),
    [
        (None, {}, "residual"),
        (None, {"minutes": 5}, "auto"),
        (None, {"steps": 1000}, "auto"),
        (H100, {"minutes": 5}, "impala"),
        (H100, {"minutes": 1}, "auto"),
        (H100, {"device": "cpu"}, "residual"),
        (LAPTOP, {}, "impala"),
        (LAPTOP, {"minutes": 20}, "residual"),
        (LAPTOP, {"minutes": 5, "device": "cuda:1"}, "auto"),
        (OLD, {}, "residual"),
    ],
)
def test_auto_follows_the_hardware_and_the_budget(card, settings, network, games, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(card))
    found = card and SimpleNamespace(total_memory=card[0], multi_processor_count=card[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    assert DQNConfig.for_env(games[0], **settings).network == network
    assert settings or preset("dqn", games[0]).get("network") == network


def test_other_environments_follow_their_spaces(games):
    quick = preset("dqn", games[0], name="quick")
    assert preset("dqn", Corridor(pixels=True)) == quick | {"clip_rewards": False}
    assert preset("ppo", gym.make("CartPole-v1")) == preset("ppo", Corridor(), name="gpu")


def test_paper_has_the_nature_network(games):
    network = DQN(games[0], preset="paper", buffer_size=10).network
    layers = 4 * 8 * 8 * 32 + 32, 32 * 4 * 4 * 64 + 64, 64 * 3 * 3 * 64 + 64, 3137 * 512, 513 * 4
    assert sum(weight.numel() for weight in network.parameters()) == sum(layers)


def test_mistakes_are_named():
    for message, options in {
        "one of auto": {"preset": "tpu"},
        "is for pictures": {"preset": "paper"},
        "not both": {"preset": "cpu", "config": DQNConfig()},
    }.items():
        with pytest.raises(ValueError, match=message):
            DQN(Corridor(), **options)
