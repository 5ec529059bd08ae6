import gymnasium as gym
import numpy as np
import pytest
import torch

import replaykit as rk
from replaykit import sb3, view
from replaykit.agents import DQN, PPO, DQNConfig, evaluate, load_agent, train
from replaykit.cli import info, main
from replaykit.envs import Corridor
from tests.agents.helpers import CORRIDOR, QUICK, Sampled, bare_runs  # noqa: F401

SMALL = f"--env {CORRIDOR} --hidden 8 --num-envs 2 --horizon 4 --epochs 1 --quiet"


def test_a_changed_environment_is_never_scored_as_the_registered_one():
    agent = DQN(gym.make("CartPole-v1", max_episode_steps=3), **QUICK["dqn"])
    assert evaluate(agent, 2) == [3, 3]
    assert evaluate(agent, 2, env=gym.make("CartPole-v1", max_episode_steps=2)) == [2, 2]
    with pytest.warns(UserWarning, match="2 of 2 episodes were cut short"):
        assert evaluate(agent, 2, env="CartPole-v1", max_steps=5) == [5, 5]
    with pytest.raises(ValueError, match="give one to play in"):  # it would reset under training
        agent.learn(1, callback=evaluate)
    agent.save("a.pt")
    with pytest.raises(ValueError, match="give one to play in"):
        evaluate(load_agent("a.pt"))


def test_numpys_false_stops_training():
    config = DQNConfig(env=CORRIDOR, steps=20, **QUICK["dqn"])
    assert DQN(None, config).learn(callback=lambda _: np.False_).num_timesteps == 2
    assert train(config, callback=lambda now: np.float64(now.steps) < 4).num_timesteps == 4


def test_a_spent_time_limit_never_stops_training_in_silence(capsys):
    assert main(f"train ppo {SMALL} --minutes 1e-9 --out a".split()) == 0
    assert main(["train", "ppo", "--resume", "--out", "a"]) == 0
    assert "raise --minutes" in capsys.readouterr().out
    agent = load_agent("a")
    assert agent.num_timesteps + 10 == agent.learn(10).num_timesteps


def test_ppo_gives_a_loaded_buffer_the_size_that_was_asked_for():
    for flags, out, size in (
        (f"{SMALL} --steps 8", "a", 5),
        ("--resume --steps 16", "a", 50),
        (f"{SMALL} --steps 8 --buffer a/buffer.pkl", "b", 70),
    ):
        assert main(f"train ppo {flags} --out {out} --buffer-size {size}".split()) == 0
        assert rk.load(f"{out}/buffer.pkl").capacity == size


def test_a_refused_resume_keeps_the_backend(tmp_path):
    assert main(f"train ppo {SMALL} --steps 8 --out a".split()) == 0
    (tmp_path / "a/backend.txt").write_text("sb3\n")
    flags = "--resume --out a --backend replaykit --hidden 9"
    assert main(f"train ppo {flags}".split()) == 1
    assert (tmp_path / "a/backend.txt").exists()


def test_dqn_starts_from_pictures_with_their_channels_last():
    picture = np.random.default_rng(0).integers(256, size=(40, 40, 2), dtype=np.uint8)
    recorded = rk.ReplayBuffer(4)
    recorded.add(picture, 1, 0.0, picture, True)
    env = Sampled(gym.spaces.Box(0, 255, (2, 40, 40), np.uint8), gym.spaces.Discrete(2))
    agent = DQN(env, buffer=recorded, features=8)
    assert np.array_equal(agent.buffer[0].obs, picture.transpose(2, 0, 1))


def test_ppo_refuses_a_box_of_integers_which_its_samples_would_wrap_around():
    with pytest.raises(ValueError, match="MultiDiscrete"):
        PPO(Sampled(gym.spaces.Discrete(2), gym.spaces.Box(0, 5, (1,), np.uint8)))


@pytest.mark.parametrize("use", [view.summary, rk.debug_image, lambda b: DQN(CORRIDOR, buffer=b)])
def test_an_sb3_adapter_is_told_from_the_buffer_in_it(use):
    with pytest.raises(ValueError, match=r"pass its \.buffer"):
        use(sb3.ReplayBuffer(4, Corridor().observation_space, Corridor().action_space))


def test_no_renderer_and_no_memory_get_one_line(capsys, monkeypatch):
    DQN("replaykit/BlindCliffwalk-v0", **QUICK["dqn"]).save("a.pt")
    assert main(["eval", "a.pt", "--video", "a.gif"]) == 1
    monkeypatch.setattr(info, "load", lambda _: torch.empty(2**58))
    assert main(["info", "a.pt"]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "cannot be filmed" in first and "memory" in second
