"""The settings of a replay adapter that depend on whether a model or a loop is using it."""

import warnings
from typing import Any

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside import actions
from replaykit.buffers.inside.filler import Filler
from replaykit.schema import integer


def n_step_settings(n_steps: int | None, gamma: float | None, model: Any) -> dict[str, Any]:
    """The buffer's `n_step` and `gamma`: those that were given, or else the model's."""
    if n_steps is None:
        n_steps = getattr(model, "n_steps", 1)
    n_steps = integer("n_steps", n_steps, 1)
    if model is not None:
        warn_of_other_n_steps(n_steps, model)
    elif n_steps > 1 and gamma is None:
        warnings.warn(
            "n-step rewards are summed with gamma=0.99: give gamma beside n_steps", stacklevel=3
        )
    return {"n_step": n_steps, "gamma": getattr(model, "gamma", 0.99) if gamma is None else gamma}


def warn_of_other_n_steps(n_steps: int, model: Any) -> None:
    if (wanted := getattr(model, "n_steps", 1)) not in (1, n_steps):
        warnings.warn(
            f"the model has n_steps={wanted}, but its buffer has n_steps={n_steps}, which is what "
            "counts: set model.replay_buffer.n_steps and model.replay_buffer.gamma",
            stacklevel=4,
        )


def warn_of_unused_path(buffer: ReplayBuffer, model: Any) -> None:
    """`load_replay_buffer` puts a buffer in memory in the place of the one in the folder."""
    path = model.replay_buffer_kwargs.get("path")
    if path is not None and buffer.path is None:
        warnings.warn(
            f"the model's buffer was replaced by one in memory, so no more steps go to {path}. "
            "A buffer in a folder goes on without load_replay_buffer, and merge adds a file to it",
            stacklevel=4,
        )


class ActionScale:
    """Keeps a buffer's `action_scale` true, so that its exports hold the actions as played.

    SB3's models add Box actions rescaled to [-1, 1], the scale "unit", and hand-written loops add
    them as played, the scale "env". The stored numbers are never changed, only what they are
    taken to mean. Until something is added, a buffer is taken to be meant for a model.
    """

    def __init__(self, stated: str | None, *, has_model: bool) -> None:
        if stated not in (None, *actions.SCALES):
            raise ValueError(f'action_scale must be "env" or "unit", got {stated!r}')
        if has_model and stated == "env":
            raise ValueError('an SB3 model stores actions in [-1, 1], so action_scale is "unit"')
        self._stated, self._has_model = stated, has_model
        self.is_known = has_model or stated is not None

    def start(self, buffer: ReplayBuffer) -> None:
        """`buffer` is new, or is a folder that goes on with the steps that it has."""
        if not len(buffer) or not actions.scales(buffer.action_space):
            Filler(buffer).set_action_scale(self._stated or "unit")
            return
        self.is_known, wanted = True, "unit" if self._has_model else self._stated
        if wanted not in (None, buffer.action_scale):
            buffer.close()
            raise ValueError(
                f'the actions in {buffer.path} have the scale "{buffer.action_scale}", not '
                f'"{wanted}": merge that folder into a new buffer, which rescales them'
            )

    def meet_loop(self, buffer: ReplayBuffer) -> None:
        if self.is_known:
            return
        self.is_known = True
        if not len(buffer):
            Filler(buffer).set_action_scale("env")
        elif actions.scales(buffer.action_space):
            warnings.warn(
                "the actions that are already stored were rescaled to [-1, 1], as for an SB3 "
                'model. If your loop adds them as played, make the buffer with action_scale="env"; '
                'if it rescales them too, with action_scale="unit"',
                stacklevel=4,
            )

    def meet_model(self, buffer: ReplayBuffer) -> None:
        self.is_known = True
        if buffer.action_scale == "unit":
            return
        Filler(buffer).set_action_scale("unit")
        is_box = actions.scales(buffer.action_space)
        if is_box and np.abs(buffer.column("action")).max(initial=0) > 1 + 1e-5:
            warnings.warn(
                "this buffer holds actions as played, but an SB3 model learns from actions in "
                "[-1, 1]: give it to model.replay_buffer.merge instead, which rescales them",
                stacklevel=4,
            )
