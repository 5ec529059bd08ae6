"""`learn` goes on after a Ctrl-C at any moment."""

import signal
import sys
import threading

import numpy as np
import pytest
import torch

from replaykit.agents import DQN, PPO
from replaykit.envs import Corridor
from tests.agents.helpers import CORRIDOR, QUICK, Noisy, same_weights


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.skipif(sys.platform == "win32", reason="it has no interval timer")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (DQN, {"overlap": True, "train_every": 2, "prioritized": True}),
        (DQN, {"encoder": Noisy, "precision": "bfloat16", "train_every": 2}),
        (PPO, {"horizon": 2, "num_envs": 4, "batch_size": 64}),
    ],
)
def test_real_signals_at_seeded_moments(kind, settings):
    agent = kind(CORRIDOR, **QUICK[kind.algorithm] | settings).learn(40)
    usual = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 6e-3, 60):
            with pytest.raises(KeyboardInterrupt):
                # It rings again, because Python drops an exception that a finalizer raises.
                signal.setitimer(signal.ITIMER_REAL, delay, 1)
                agent.learn(10**6)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    before, updates = agent.network.value.weight.clone(), agent.updates
    assert agent.learn(40).updates > updates
    assert not torch.equal(before, agent.network.value.weight)


def test_ctrl_c_waits_for_the_step_to_end_and_leaves_no_thread():
    class Pressed(Corridor):
        count = 0

        def step(self, action):
            self.count += 1
            if self.count == 30:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    threads, options = threading.active_count(), QUICK["dqn"] | {"steps": 100}
    agent = DQN(Pressed(), **options)
    with pytest.raises(KeyboardInterrupt):
        agent.learn()
    assert len(agent.buffer) == agent.num_timesteps == 30
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    twin = DQN(Corridor(), overlap=True, **options).learn(callback=lambda a: a.num_timesteps < 30)
    assert same_weights(agent, twin) and threading.active_count() == threads


def test_ale_is_not_left_a_step_behind(monkeypatch):
    agent = DQN("ALE/Pong-v5", preset="quick", num_envs=1, features=4, overlap=False).learn(3)
    monkeypatch.setattr(
        agent.env, "step", lambda actions, env=agent.env: interrupt(env.send(actions))
    )
    with pytest.raises(KeyboardInterrupt):
        agent.learn(3)
    assert not agent.env.reset(seed=0)[0][0, 0].any()  # a new game's stack is padded with zeros
