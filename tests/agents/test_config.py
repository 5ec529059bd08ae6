import numpy as np
import pytest
import torch

from replaykit.agents import DQN, PPO, DQNConfig
from replaykit.agents.runs.config_file import read_settings, write_config
from tests.agents.mine import Curious


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_a_written_config_reads_back(tmp_path, kind):
    config = kind.config_class(env='odd "id"\n', hidden=(), learning_rate=1 / 3)
    write_config(kind, config, tmp_path / "c.toml")
    assert kind.config_class(**read_settings(tmp_path / "c.toml", kind)) == config


@pytest.mark.parametrize("sticky", [None, 0.25, 0.0])
@pytest.mark.parametrize("kind", [DQN, PPO, Curious])
def test_every_setting_comes_back_as_it_was_given(tmp_path, kind, sticky):
    def other(value):
        if isinstance(value, bool):
            return not value
        return value + 1 if isinstance(value, int) else value / 3 + 1e-3

    usual = vars(kind.config_class())
    given = {x: other(value) for x, value in usual.items() if isinstance(value, int | float)}
    given |= {"env": "ALE/Pong-v5", "sticky_actions": sticky, "max_frames": 108_000}
    given |= {"env_kwargs": {"mode": 1, "a-b": [1.5, "x"]}, "hidden": (), "device": "cuda:1"}
    given |= {"patience": None, "scales": (1e-9, 2)} if kind is Curious else {}
    config = kind.config_class(**given)
    write_config(kind, config, tmp_path / "c.toml")
    assert repr(kind.config_class(**read_settings(tmp_path / "c.toml", kind))) == repr(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_typed_files(tmp_path, encoding, newline):
    text = newline.join(["# café", "steps =\xa01e5", "learning-rate = 1", "hidden = [32]"])
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    config = DQNConfig(**read_settings(tmp_path / "c.toml", DQN))
    assert repr((config.steps, config.learning_rate, config.hidden)) == "(100000, 1.0, (32,))"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "c.toml").write_bytes("# café".encode(encoding))
    with pytest.raises(ValueError, match=r"c\.toml: it is not UTF-8"):
        read_settings(tmp_path / "c.toml", DQN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learnig_rate = 0.1", "'learnig_rate'; did you mean 'learning_rate'"),
        ("lr = 0.1", "did you mean 'learning_rate'"),
        ("self = 1", "DQNConfig has no setting 'self'"),
        ("algorithm = 'ppo'", "algorithm is 'ppo'"),
        ("[dqn]\nsteps = 1", "top level"),
        ("n-step = 1\nn_step = 2", "twice"),
        ("steps = 1.5", "steps must be a whole number"),
        ("steps = true", "steps must be a whole number"),
        ("gamma = nan", "gamma must be a finite number"),
        ("gamma = 2", "gamma must be from 0 to 1"),
        ("double = 'no'", "double must be true or false"),
        ("hidden = [0]", "hidden must be from 1"),
        ("network = 'big'", "network must be one of auto"),
        ("version = 99", "version 99, newer"),
        ("data = 'a.pkl'", "pass --buffer"),
        ("steps = ", "c.toml: Invalid value"),
        pytest.param("#" * 70_000, "at most 65,536 characters", id="large"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_settings(tmp_path / "c.toml", DQN)


def test_torch_and_numpy_values_become_plain():
    config = DQNConfig(device=torch.device("cuda", 1), double=np.False_, seed=np.int64(3))
    assert repr((config.device, config.double, config.seed)) == "('cuda:1', False, 3)"
