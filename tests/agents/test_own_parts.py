"""An encoder or an environment of the user's own."""

import tomllib

import gymnasium as gym
import numpy as np
import pytest
import torch

from replaykit.agents import DQN, PPO, evaluate, load_agent, train
from replaykit.agents.runs.metrics import read_metrics
from replaykit.envs import Corridor
from tests.agents.helpers import AGENTS, CORRIDOR, QUICK, Noisy, bare_runs, same_weights  # noqa: F401

both = pytest.mark.parametrize("algorithm", ["dqn", "ppo"])


def doubled():
    env = gym.make(CORRIDOR, max_episode_steps=3)
    return gym.wrappers.TransformReward(env, lambda _: 2.0)


def config(algorithm, **settings):
    return AGENTS[algorithm].config_class(**{**QUICK[algorithm], "steps": 64, **settings})


@both
def test_a_run_with_both_resumes_and_is_evaluated(algorithm, tmp_path):
    settings, own = (
        config(algorithm, env=CORRIDOR, eval_every=40),
        {"env": doubled, "encoder": Noisy},
    )
    train(settings, tmp_path, **own)
    saved = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (saved["env"], saved["network"]) == ("", "own")  # the id describes another task
    for missing, message in (("env", "pass it as env="), ("encoder", "pass it again as encoder=")):
        with pytest.raises(ValueError, match=message):
            train(settings, tmp_path, resume=True, **own | {missing: None})
    agent = train(settings.replace(steps=100), tmp_path, resume=True, **own)
    assert agent.num_timesteps == 100 and agent.scores.mean == 6
    rows = read_metrics(tmp_path / "evaluations.csv")
    assert len(rows) >= 3 and rows[-1]["steps"] == 100
    assert {row["mean_return"] for row in rows} == {6}
    loaded = load_agent(tmp_path, encoder=Noisy)
    assert same_weights(agent, loaded) and evaluate(loaded, 2, env=doubled) == [6, 6]


@both
def test_it_trains_in_train_mode_and_plays_in_eval_mode(algorithm):
    seen = set()

    class Watched(Noisy):
        def forward(self, obs):
            seen.add((self.training, torch.is_grad_enabled()))
            return super().forward(obs)

    agent = AGENTS[algorithm](CORRIDOR, encoder=Watched, **QUICK[algorithm]).learn(64)
    evaluate(agent, 1)
    agent.predict(np.zeros(4, np.float32))
    assert seen == {(True, True), (False, False)}
    assert agent.network.encoder.module.norm.num_batches_tracked == agent.updates


@both
def test_dropout_follows_the_seed_and_evaluations_change_nothing(algorithm):
    first = train(config(algorithm), env=doubled, encoder=Noisy)
    torch.manual_seed(99)
    state = torch.get_rng_state()
    assert same_weights(first, train(config(algorithm, eval_every=20), env=doubled, encoder=Noisy))
    assert torch.equal(state, torch.get_rng_state())


def test_pretrained_and_frozen_weights_are_left_alone():
    def pretrained(space):
        layer = torch.nn.Linear(4, 3)
        torch.nn.init.ones_(layer.weight)
        return layer.requires_grad_(False)

    agent = DQN(CORRIDOR, encoder=pretrained, max_grad_norm=1, **QUICK["dqn"]).learn(40)
    assert agent.updates and (agent.network.encoder.module.weight == 1).all()


def test_a_function_may_make_a_vector():
    agent = PPO(lambda: gym.make_vec(CORRIDOR, 3), **QUICK["ppo"]).learn(20)
    assert (agent.config.num_envs, agent.config.env) == (3, CORRIDOR)
    assert len(evaluate(agent, 4)) == 4


def test_mistakes_are_named(tmp_path):
    shared = Corridor()
    DQN(CORRIDOR).save(tmp_path / "plain.pt")
    for message, attempt in {
        "a class or a function": lambda: DQN(CORRIDOR, encoder=torch.nn.Flatten()),
        "not a torch.nn.Module": lambda: DQN(CORRIDOR, encoder=lambda space: 3),
        r"returned \(8,\)": lambda: DQN(CORRIDOR, encoder=lambda _: torch.nn.Flatten(0)),
        "not both": lambda: DQN(CORRIDOR, encoder=Noisy, network="mlp"),
        "pass your encoder": lambda: DQN(CORRIDOR, network="own"),
        "pass no encoder": lambda: load_agent(tmp_path / "plain.pt", encoder=Noisy),
        "a new environment each time": lambda: DQN(lambda: shared),
        "returned None": lambda: DQN(lambda: None),
        "noops applies to an environment id": lambda: DQN(doubled, noops=0),
        "eval_every needs new": lambda: train(config("dqn", eval_every=9), env=doubled()),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
