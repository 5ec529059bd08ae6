"""What sets ALE's own vector environment apart."""

import sys
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from replaykit.wrappers.infos import VectorInfo, row_info

_LIFE_LOSS = (
    "ALE's life_loss_info=True is not supported: it reports termination without resetting, "
    "and gives no valid final observation. Leave it off and read info['lives'] instead"
)


def is_ale(env: VectorEnv) -> bool:
    """Whether `env` is, or wraps, an `AtariVectorEnv`. Does not import ALE."""
    module = sys.modules.get("ale_py.vector_env")
    return module is not None and isinstance(env.unwrapped, module.AtariVectorEnv)


class AleGuard:
    """Refuses the settings under which ALE's steps cannot be told apart from its resets."""

    def __init__(self, env: VectorEnv) -> None:
        base: Any = env.unwrapped
        if base.batch_size != base.num_envs:
            raise ValueError(
                f"ALE's batch_size={base.batch_size} with num_envs={base.num_envs} is not "
                "supported: each step would return different environments. Leave batch_size out"
            )
        if base.spec is not None and base.spec.kwargs.get("life_loss_info"):
            raise ValueError(_LIFE_LOSS)
        self._info: VectorInfo = {}

    def see_reset(self, info: VectorInfo) -> None:
        """Note the frame counters after a reset."""
        self._info = info

    def see_step(self, info: VectorInfo, restarted: np.ndarray) -> None:
        """Check that the games in `restarted` really began again in this step.

        A directly constructed `AtariVectorEnv` does not reveal `life_loss_info`; only its frame
        counters do, at the first lost life.
        """
        before, self._info = self._info, info
        for row in restarted.nonzero()[0].tolist():
            start = _first_frame(info, row)
            if start is not None and start == _first_frame(before, row):
                raise ValueError(_LIFE_LOSS)


def _first_frame(info: VectorInfo, row: int) -> int | None:
    """The frame on which this row's game began, unless a wrapper has removed the counters."""
    counters = row_info(info, row, ["frame_number", "episode_frame_number"])
    if len(counters) < 2:
        return None
    return int(counters["frame_number"] - counters["episode_frame_number"])
