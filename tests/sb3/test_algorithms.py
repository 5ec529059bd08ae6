import copy
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise

from replaykit.sb3 import (
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    PrioritizedSAC,
    PrioritizedTD3,
    ReplayBuffer,
)
from tests.sb3 import helpers as h

STOCK = {PrioritizedDQN: DQN, PrioritizedSAC: SAC, PrioritizedTD3: TD3}


def small(kind, env=None, **options):
    env = env or (h.cartpole() if issubclass(kind, DQN) else h.pendulum())
    defaults = {"buffer_size": 200, "batch_size": 16, "seed": 1, "policy_kwargs": dict(h.SMALL)}
    model = kind(h.policy_for(env), env, **(defaults | options))
    model.set_logger(Logger(None, []))
    return model


def train_on(model, batch, steps=1):
    model.replay_buffer.sample = lambda *_, **__: batch
    torch.manual_seed(0)
    model.train(steps, len(batch.rewards))


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (PrioritizedDQN, {"max_grad_norm": 0.1}),
        (PrioritizedSAC, {"target_update_interval": 2}),
        (PrioritizedSAC, {"ent_coef": 0.3, "use_sde": True}),
        (PrioritizedTD3, {"target_noise_clip": 0.1}),
    ],
)
def test_with_alpha_0_updates_are_the_stock_ones(kind, options, n_steps):
    options = {**options, "n_steps": n_steps, "gamma": 0.9, "learning_rate": 0.01}
    ours, theirs = small(kind, alpha=0, **options).learn(80), small(STOCK[kind], **options)
    batch = ours.replay_buffer.sample(32)
    assert (batch.weights == 1).all() and (batch.discounts is None) == (n_steps == 1)
    for steps in (1, 3):
        for model in (ours, theirs):
            train_on(model, batch, steps)
        h.assert_same(ours.policy.state_dict(), theirs.policy.state_dict(), atol=1e-6)
    for name, value in theirs.logger.name_to_value.items():
        assert ours.logger.name_to_value[name] == pytest.approx(value, rel=1e-5)


def uneven_batch(model):
    """A batch of distinct transitions, and its weights worked out from their priorities."""
    buffer = model.learn(80).replay_buffer
    priorities = np.random.default_rng(0).uniform(0.1, 5, 80)
    buffer.update_priorities(np.arange(80), priorities)
    batch = buffer.sample(6)
    assert len(set(batch.ids)) == 6
    weights = (priorities[batch.ids] + 1e-6) ** (-0.6 * 0.4)
    return batch, weights / weights.max()


def weighted_gradient(network, losses, weights):
    """The mean of each transition's own gradient times its weight."""
    parameters = list(network.parameters())
    each = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses]
    return tuple(
        sum(float(w) * g for w, g in zip(weights, gradients, strict=True)) / len(weights)
        for gradients in zip(*each, strict=True)
    )


@pytest.mark.parametrize("double_q", [False, True])
def test_dqn_gradient_and_priorities(double_q):
    model = small(PrioritizedDQN, double_q=double_q, gamma=0.9, max_grad_norm=1e9)
    batch, weights = uneven_batch(model)
    online, target = copy.deepcopy(model.q_net), model.q_net_target
    with torch.no_grad():  # so that the two networks disagree about every action
        target.q_net[-1].weight.neg_()
        target.q_net[-1].bias.neg_()
    errors = []
    for obs, action, next_obs, done, reward in zip(*batch[:5], strict=True):
        values = target(next_obs[None])[0].detach()
        value = values[online(next_obs[None]).argmax()] if double_q else values.max()
        errors.append(online(obs[None])[0, action[0]] - reward[0] - 0.9 * (1 - done[0]) * value)
    losses = [e**2 / 2 if abs(e) < 1 else abs(e) - 0.5 for e in errors]
    train_on(model, batch)
    got = tuple(p.grad for p in model.q_net.parameters())
    h.assert_same(got, weighted_gradient(online, losses, weights), atol=1e-6)
    priorities = model.replay_buffer.buffer.priorities(batch.ids)
    np.testing.assert_allclose(priorities, [abs(e.item()) for e in errors], rtol=1e-5)


@pytest.mark.parametrize("kind", [PrioritizedSAC, PrioritizedTD3])
def test_critic_gradient_and_priorities(kind):
    is_sac = kind is PrioritizedSAC
    model = small(kind, gamma=0.9, **({"ent_coef": 0.3} if is_sac else {"target_policy_noise": 0}))
    batch, weights = uneven_batch(model)
    critic, got = copy.deepcopy(model.critic), []
    with torch.no_grad():
        torch.manual_seed(0)
        if is_sac:
            model.actor.action_log_prob(batch.observations)  # the first use of the generator
            action, log_prob = model.actor.action_log_prob(batch.next_observations)
        else:
            action, log_prob = model.actor_target(batch.next_observations), 0
        value = torch.minimum(*model.critic_target(batch.next_observations, action))[:, 0]
        target = batch.rewards[:, 0] + 0.9 * (value - 0.3 * log_prob)
    first, second = (q[:, 0] - target for q in critic(batch.observations, batch.actions))
    model.critic.optimizer.register_step_pre_hook(
        lambda *_: got.extend(p.grad.clone() for p in model.critic.parameters())
    )
    train_on(model, batch)
    losses = (first**2 + second**2) / (2 if is_sac else 1)
    h.assert_same(got, weighted_gradient(critic, losses, weights), atol=1e-5, rtol=1e-5)
    priorities = model.replay_buffer.buffer.priorities(batch.ids)
    np.testing.assert_allclose(priorities, (abs(first) + abs(second)).detach() / 2, rtol=1e-5)


@pytest.mark.parametrize("kind", STOCK)
def test_dict_n_step_beta_and_seed(kind):
    def run(seed):
        env = h.maze(continuous=kind is not PrioritizedDQN)
        policy = {**h.SMALL, "features_extractor_kwargs": {"cnn_output_dim": 4}}
        with warnings.catch_warnings(action="error"):
            model = small(
                kind, env, n_steps=3, gamma=0.5, beta=0.2, seed=seed, batch_size=4,
                learning_starts=16, train_freq=5, policy_kwargs=policy,
            )  # fmt: skip
        betas = []
        model.learn(40, lambda *_: betas.append(model.replay_buffer.buffer.beta) or True)
        assert sorted(set(betas)) == pytest.approx([0.2, 0.6, 0.8])
        assert model.logger.name_to_value["train/beta"] == 1
        assert model.replay_buffer.sample(64).discounts.min() == 0.125
        return model.replay_buffer.buffer.priorities(np.arange(40)).tolist()

    assert run(0) == run(0) != run(1)


def test_a_stock_algorithm_does_not_train_silently(tmp_path):
    with pytest.raises(RuntimeError, match="PrioritizedDQN"):
        small(DQN, replay_buffer_class=PrioritizedReplayBuffer, learning_starts=0).learn(50)
    ours, stock = small(PrioritizedDQN).learn(120), small(DQN, learning_starts=0)
    ours.save_replay_buffer(tmp_path / "buffer")
    stock.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(RuntimeError, match="PrioritizedDQN"):
        stock.learn(50)
    stock.replay_buffer = ours.replay_buffer
    with pytest.warns(UserWarning, match="no priorities"):
        stock.train(101, 2)
    with pytest.raises(ValueError, match="replay_buffer_class"):
        small(PrioritizedDQN, replay_buffer_class=ReplayBuffer)


@pytest.mark.parametrize("kind", STOCK)
def test_save_load_and_go_on(kind, tmp_path):
    extra = {"double_q": True} if kind is PrioritizedDQN else {}
    model = small(kind, alpha=0.3, n_steps=2, **extra).learn(112)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    env = h.cartpole(3) if kind is PrioritizedDQN else h.pendulum(3)
    again = kind.load(tmp_path / "model", env, n_steps=4)
    again.load_replay_buffer(tmp_path / "buffer")
    buffer, ids = again.replay_buffer.buffer, np.arange(112)
    assert (buffer.alpha, buffer.n_step, getattr(again, "double_q", True)) == (0.3, 4, True)
    assert np.array_equal(buffer.priorities(ids), model.replay_buffer.buffer.priorities(ids))
    assert again.learn(12, reset_num_timesteps=False)._n_updates > model._n_updates
    stock = STOCK[kind].load(tmp_path / "model", env).learn(24, reset_num_timesteps=False)
    assert stock._n_updates > model._n_updates and stock.replay_buffer.n_steps == 2


def test_going_on_from_a_stock_model(tmp_path):
    for name, buffer_class in (("stock", None), ("uniform", ReplayBuffer)):
        model = small(DQN, replay_buffer_class=buffer_class).learn(104)
        model.save(tmp_path / name)
        model.save_replay_buffer(tmp_path / name)
    model = PrioritizedDQN.load(tmp_path / "stock.zip", h.cartpole())
    with pytest.raises(ValueError, match="replaykit convert"):
        model.load_replay_buffer(tmp_path / "stock.pkl")
    assert isinstance(model.replay_buffer, PrioritizedReplayBuffer)
    model.load_replay_buffer(tmp_path / "uniform.pkl")
    model.learn(8, reset_num_timesteps=False)
    assert len(set(model.replay_buffer.buffer.priorities(np.arange(112)))) > 1


def test_a_stock_algorithm_plays_a_model_that_has_buffer_options(tmp_path):
    model = small(PrioritizedDQN, replay_buffer_kwargs={"codec": "dense", "eps": 0.1})
    model.save(tmp_path / "model")
    obs = np.random.default_rng(0).normal(size=(20, 4))
    actions = [x.predict(obs, deterministic=True)[0] for x in (model, DQN.load(tmp_path / "model"))]
    assert np.array_equal(*actions)


def best_score(model, env_id, steps, enough):
    """Train until a check on ten greedy episodes, made every 1,000 steps, reaches `enough`."""
    scores = []

    def check(*_):
        if model.num_timesteps % 1000 == 0 and model.num_timesteps > model.learning_starts:
            scores.append(evaluate_policy(model, make_vec_env(env_id, 10, seed=100))[0])
        return not scores or scores[-1] < enough

    model.learn(steps, check)
    return max(scores)


def test_dqn_learns_cartpole():  # random play scores about 22
    model = small(
        PrioritizedDQN, make_vec_env("CartPole-v1", 4), double_q=True, n_steps=5,
        buffer_size=30_000, batch_size=64, learning_rate=2e-3, learning_starts=1000, train_freq=1,
        target_update_interval=200, exploration_fraction=0.2, policy_kwargs={"net_arch": [64, 64]},
    )  # fmt: skip
    assert best_score(model, "CartPole-v1", 30_000, 400) >= 400


@pytest.mark.parametrize("kind", [PrioritizedSAC, PrioritizedTD3])
def test_learns_pendulum(kind):  # random play scores about -1,200
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.2))
    model = small(
        kind, make_vec_env("Pendulum-v1", 4), n_steps=3, gamma=0.98, tau=0.05,
        buffer_size=20_000, batch_size=128, learning_rate=3e-3, learning_starts=1000,
        policy_kwargs={"net_arch": [64, 64]},
        **({"ent_coef": 0.1} if kind is PrioritizedSAC else {"action_noise": noise}),
    )  # fmt: skip
    assert best_score(model, "Pendulum-v1", 20_000, -300) >= -300


def test_the_program_runs(capsys):
    program = Path(__file__).parents[2] / "agents" / "sb3_prioritized_dqn.py"
    runpy.run_path(str(program))["main"]("CartPole-v1", "1040")
    assert "1,040 of 1,000,000 transitions" in capsys.readouterr().out
