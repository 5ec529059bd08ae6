"""Starting settings, chosen from what an environment's spaces look like."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from replaykit.envs.factory import is_atari
from replaykit.envs.images import has_image
from replaykit.wrappers.ale import is_ale

# Each lists what differs from the defaults of the config classes.
_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "dqn": {
        "pictures": {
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
        },
        "vectors": {"hidden": (128, 128), "train_every": 8, "n_step": 10, "learning_rate": 3e-3},
    },
    "ppo": {
        "pictures": {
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
        },
        "vectors": {
            "activation": "tanh",
            "horizon": 64,
            "epochs": 8,
            "max_grad_norm": 0.5,
            "scale_rewards": True,
        },
        "continuous": {
            "steps": 200_000,
            "activation": "tanh",
            "horizon": 128,
            "epochs": 8,
            "gamma": 0.95,
            "max_grad_norm": 0.5,
            "scale_rewards": True,
        },
    },
}


def preset(algorithm: str, env: gym.Env | VectorEnv) -> dict[str, Any]:
    """The settings of `"dqn"` or `"ppo"` for pictures, continuous control, or other vectors.

    Atari adds reward clipping. No preset looks at which game or task `env` is.
    """
    if algorithm not in _PRESETS:
        raise ValueError(f"algorithm must be one of {', '.join(_PRESETS)}, not {algorithm!r}")
    presets = _PRESETS[algorithm]
    if isinstance(env, VectorEnv):
        observations, actions = env.single_observation_space, env.single_action_space
        atari = is_ale(env)
    else:
        observations, actions = env.observation_space, env.action_space
        atari = False
    if has_image(observations):
        settings = presets["pictures"]
    elif isinstance(actions, gym.spaces.Box) and "continuous" in presets:
        settings = presets["continuous"]
    else:
        settings = presets["vectors"]
    return {**settings, "clip_rewards": atari or bool(env.spec and is_atari(env.spec))}
