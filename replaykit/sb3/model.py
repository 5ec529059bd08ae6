"""What a replay adapter takes from the SB3 model that uses it.

SB3 tells a buffer nothing of its model, yet a model may want n-step returns, and it stores Box
actions rescaled to [-1, 1] where a hand-written loop stores them as played. So the adapter's
constructor looks for the model on the call stack. A buffer that no model made may be given to one
later, and looks at the first step that comes from an SB3 environment.
"""

import inspect
import warnings
from types import FrameType
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside import actions
from replaykit.buffers.inside.filler import Filler
from replaykit.schema import integer


class Maker(NamedTuple):
    """The model that is making a buffer, if any, and whether `load` is making that model."""

    model: OffPolicyAlgorithm | None = None
    is_loading: bool = False


def maker_of(buffer: object) -> Maker:
    model, frame = _caller("_setup_model")
    if model is None or model.replay_buffer is not None:
        return Maker()
    if not isinstance(buffer, model.replay_buffer_class or ()):
        return Maker()
    while frame and not (frame.f_code.co_name == "load" and frame.f_locals.get("model") is model):
        frame = frame.f_back
    return Maker(model, is_loading=frame is not None)


def adding_model() -> OffPolicyAlgorithm | None:
    """The model that is storing a step."""
    return _caller("_store_transition")[0]


def _caller(method: str) -> tuple[OffPolicyAlgorithm | None, FrameType | None]:
    frame = inspect.currentframe()
    while frame is not None:
        model = frame.f_locals.get("self") if frame.f_code.co_name == method else None
        if isinstance(model, OffPolicyAlgorithm):
            return model, frame
        frame = frame.f_back
    return None, None


def n_step_settings(
    n_steps: int | None, gamma: float | None, model: OffPolicyAlgorithm | None
) -> dict[str, float]:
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


def warn_of_other_n_steps(n_steps: int, model: OffPolicyAlgorithm) -> None:
    if (wanted := getattr(model, "n_steps", 1)) not in (1, n_steps):
        warnings.warn(
            f"the model has n_steps={wanted}, but its buffer has n_steps={n_steps}, which is what "
            "counts: set model.replay_buffer.n_steps and model.replay_buffer.gamma",
            stacklevel=4,
        )


def warn_of_unused_path(buffer: ReplayBuffer, model: OffPolicyAlgorithm) -> None:
    """Warn if `load_replay_buffer` has put a buffer in memory in the place of the folder's."""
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
        """Give a new buffer its scale, or check that of a folder which already has steps."""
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
        """A hand-written loop is about to add a step."""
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
        """A model is about to add a step to a buffer that it did not make."""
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
