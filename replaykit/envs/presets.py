"""Looking up the settings with which an agent starts on an environment."""

from typing import Any, Literal

import gymnasium as gym
from gymnasium.vector import VectorEnv


def preset(
    algorithm: str | type,
    env: gym.Env | VectorEnv,
    *,
    name: Literal["auto", "quick", "cpu", "gpu", "paper"] = "auto",
) -> dict[str, Any]:
    """The values that a preset sets for `env`. No preset looks at which game or task that is.

    Args:
        algorithm: "dqn", "ppo", or a class of agents.
        env: The environment, whose spaces choose among the presets.
        name: The preset. On Atari "auto" follows the hardware, and elsewhere it is "quick".
    """
    from replaykit.agents.agent import agent_class  # each class holds its own presets

    return agent_class(algorithm).config_class.preset_for(env, name, {})
