"""Starting settings, chosen from an environment's spaces and from the hardware."""

import os
from collections.abc import Mapping
from typing import Any, Literal, get_args

import gymnasium as gym
from gymnasium.vector import VectorEnv

from replaykit.envs.identity import is_atari_game
from replaykit.schema.pictures import has_picture

Preset = Literal["auto", "quick", "cpu", "gpu", "paper"]

# Below these, the larger networks have hardly begun to learn.
_SHORT_STEPS = 500_000
_SHORT_MINUTES = 15

# Each table lists what differs from the defaults of the config classes.
_DQN_VECTORS = {"hidden": (128, 128), "train_every": 8, "n_step": 10, "learning_rate": 3e-3}
_DQN_QUICK = {
    "steps": 600_000,
    "num_envs": 16,
    "hidden": (),
    "batch_size": 64,
    "train_every": 16,
    "learning_starts": 5_000,
    "double": False,
    "prioritized": True,
    "gamma": 0.98,
    "learning_rate": 7e-4,
    "target_every": 50,
    "adam_eps": 1e-6,
    "exploration_fraction": 0.08,
    "buffer_size": 50_000,
    "overlap": True,
}
_DQN_CPU = _DQN_QUICK | {
    "steps": 1_000_000,
    "network": "residual",
    "layer_norm": True,
    "quantiles": 16,
    "munchausen": True,
    "gamma": 0.99,
    "n_step": 3,
    "alpha": 0.2,
    "learning_rate": 5e-4,
    "target_every": 200,
    "buffer_size": 500_000,
    "eval_epsilon": 0.001,
}
_DQN_GPU = _DQN_CPU | {
    "steps": 2_000_000,
    "num_envs": 64,
    "network": "impala",
    "center_pixels": False,
    "features": 1024,
    "streams": True,
    "batch_size": 256,
    "train_every": 64,
    "learning_starts": 50_000,
    "exploration_fraction": 0.125,
    "learning_rate": 2.5e-4,
    "final_learning_fraction": 1.0,
    "adam_eps": 0.005 / 256,
    "max_grad_norm": 10.0,
    "target_every": 250,
    "final_beta": 0.4,
    "buffer_size": 2**20,
    "compile": True,
    "checkpoint_minutes": 10.0,
}
_NATURE = {
    "steps": 10_000_000,
    "network": "nature",
    "features": 512,
    "hidden": (),
    "center_pixels": False,
    "precision": "float32",
    "compile": True,
    "checkpoint_minutes": 10.0,
}
_DQN_PAPER = _NATURE | {
    "num_envs": 1,
    "batch_size": 32,
    "train_every": 4,
    "target_every": 250,
    "buffer_size": 1_000_000,
    "learning_starts": 80_000,
    "learning_rate": 1e-4,
    "final_learning_fraction": 1.0,
    "adam_eps": 1e-8,
    "exploration_fraction": 0.1,
    "n_step": 1,
    "double": False,
    "dueling": False,
    "overlap": True,
    "eval_epsilon": 0.05,
}

_PPO_VECTORS = {
    "activation": "tanh",
    "horizon": 64,
    "epochs": 8,
    "max_grad_norm": 0.5,
    "scale_rewards": True,
}
_PPO_CONTINUOUS = _PPO_VECTORS | {"steps": 200_000, "horizon": 128, "gamma": 0.95}
_PPO_QUICK = {
    "steps": 400_000,
    "num_envs": 16,
    "hidden": (),
    "epochs": 3,
    "horizon": 64,
    "gamma": 0.98,
    "gae_lambda": 0.85,
    "entropy_weight": 0.01,
    "value_weight": 3.0,  # the critic's loss is what teaches the shared encoder to see
    "max_grad_norm": 0.5,
}
_PPO_CPU = _PPO_QUICK | {
    "steps": 2_000_000,
    "num_envs": 32,
    "horizon": 32,
    "network": "residual",
    "gamma": 0.97,
    "gae_lambda": 0.8,
    "learning_rate": 5e-4,
    "entropy_weight": 0.02,
    "value_weight": 50.0,
    "eval_epsilon": 0.001,
}
_PPO_PAPER = _NATURE | {
    "num_envs": 8,
    "horizon": 128,
    "epochs": 4,
    "batch_size": 256,
    "learning_rate": 2.5e-4,
    "clip_range": 0.1,
    "entropy_weight": 0.01,
    "max_grad_norm": 0.5,
}
_PPO_GPU = _PPO_PAPER | {
    "steps": 5_000_000,
    "num_envs": 64,
    "network": "impala",
    "precision": "auto",
    "horizon": 64,
    "epochs": 3,
    "batch_size": 512,
    "eval_epsilon": 0.001,
}

_PICTURES: dict[str, dict[str, Mapping[str, Any]]] = {
    "dqn": {"quick": _DQN_QUICK, "cpu": _DQN_CPU, "gpu": _DQN_GPU, "paper": _DQN_PAPER},
    "ppo": {"quick": _PPO_QUICK, "cpu": _PPO_CPU, "gpu": _PPO_GPU, "paper": _PPO_PAPER},
}


def preset(algorithm: str, env: gym.Env | VectorEnv, *, name: Preset = "quick") -> dict[str, Any]:
    """The settings with which `"dqn"` or `"ppo"` starts on `env`.

    For pictures, `name` chooses among `quick`, `cpu`, `gpu` and `paper`. On Atari `auto` is `gpu`
    if there is a GPU and otherwise `cpu`; on other pictures it is `quick`. An environment without
    pictures has one preset for all hardware. No preset looks at which game or task `env` is.
    """
    return settings_for(algorithm, env, name, {})


def settings_for(
    algorithm: str, env: gym.Env | VectorEnv, name: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """As `preset`, where `auto` also considers the device and the budget that were `given`."""
    if algorithm not in _PICTURES:
        raise ValueError(f"algorithm must be one of {', '.join(_PICTURES)}, not {algorithm!r}")
    if name not in get_args(Preset):
        raise ValueError(f"preset must be one of {', '.join(get_args(Preset))}, not {name!r:.40}")
    if isinstance(env, VectorEnv):
        observations, actions = env.single_observation_space, env.single_action_space
    else:
        observations, actions = env.observation_space, env.action_space
    atari = is_atari_game(env)
    if not has_picture(observations):
        if name == "paper":
            raise ValueError(f"the paper preset is for pictures, not for {observations}")
        continuous = isinstance(actions, gym.spaces.Box)
        ppo = _PPO_CONTINUOUS if continuous else _PPO_VECTORS
        return {**(_DQN_VECTORS if algorithm == "dqn" else ppo), "clip_rewards": atari}
    if name == "auto":
        name = _suitable(given) if atari else "quick"
    settings = {**_PICTURES[algorithm][name], "clip_rewards": atari}
    if name == "paper" and atari:
        settings["terminal_on_life_loss"] = True
    return settings | _threads(algorithm, name)


def _suitable(given: Mapping[str, Any]) -> str:
    import torch  # slow to import, and environments do not otherwise need it

    if given.get("steps", _SHORT_STEPS) < _SHORT_STEPS:
        return "quick"
    device = given.get("device", "auto")
    if device.startswith("cuda") or (device == "auto" and torch.cuda.is_available()):
        return "gpu"
    return "quick" if 0 < given.get("minutes", 0) < _SHORT_MINUTES else "cpu"


def _threads(algorithm: str, name: str) -> dict[str, int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if name == "gpu":  # two cores are left for feeding the GPU and for storing steps
        return {"env_threads": max(1, min(64, (cores or 1) - 2))}
    if name == "cpu" and algorithm == "ppo":  # DQN's emulators have the second core to themselves
        return {"env_threads": min(2, cores or 1)}
    return {}
