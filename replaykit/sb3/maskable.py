"""The rollout buffer for sb3-contrib's `MaskablePPO`."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from sb3_contrib.common.maskable import buffers as contrib

from replaykit.buffers import RolloutBatch
from replaykit.sb3.rollout import RolloutBuffer
from replaykit.schema import as_array
from replaykit.schema.tree import Tree


class MaskableRolloutBuffer(RolloutBuffer, contrib.MaskableRolloutBuffer):  # type: ignore[misc]
    """For `rollout_buffer_class=` in `MaskablePPO`: a `RolloutBuffer` that keeps action masks.

    It gives the minibatches that sb3-contrib's own would, for plain and Dict observations.
    """

    @property
    def mask_dims(self) -> int:  # type: ignore[override]
        """How many flags a step's mask has: one for each choice of each part of the action."""
        space = self.action_space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return spaces.flatdim(space)
        if isinstance(space, spaces.MultiBinary):
            return 2 * spaces.flatdim(space)
        raise ValueError(f"action masks need discrete actions, not {space}")

    @property
    def action_masks(self) -> np.ndarray:  # type: ignore[override]
        """Which actions were allowed, as a writable bool array with axes (time, env, choice)."""
        return self.buffer.extras["action_masks"]

    def add(self, *step: Tree, action_masks: ArrayLike | None = None, **named: Tree) -> None:
        """Store one step of every environment. Without masks, every action was allowed."""
        if action_masks is not None:
            masks = as_array("action_masks", action_masks).reshape(self.n_envs, -1) != 0
            named["extras"] = {"action_masks": masks}
        super().add(*step, **named)

    def _extras(self) -> dict[str, ArrayLike]:
        return {"action_masks": np.ones(self.mask_dims, bool)}

    def _samples(self, batch: RolloutBatch) -> Tree:
        obs, _, *numbers = super()._samples(batch)
        action = batch.action.reshape(len(batch), self.action_dim)  # here it keeps its dtype
        fields = obs, action, *numbers, batch.extras["action_masks"].float()
        if isinstance(batch.obs, dict):
            return contrib.MaskableDictRolloutBufferSamples(*fields)
        return contrib.MaskableRolloutBufferSamples(*fields)
