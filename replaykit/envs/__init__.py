"""The environment factory, presets, and small environments with known answers."""

from replaykit.envs.cliffwalk import BlindCliffwalk
from replaykit.envs.corridor import Corridor
from replaykit.envs.factory import make_env
from replaykit.envs.presets import preset

__all__ = ["BlindCliffwalk", "Corridor", "make_env", "preset"]
