"""Finding the SB3 model, if any, that is calling a buffer.

SB3 tells a buffer nothing of its model, yet two things depend on it. A model may want n-step
returns, and it stores Box actions rescaled to [-1, 1], where a hand-written loop stores them as
played. The call stack is the only place where a buffer can learn either.
"""

import inspect
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def building_model(buffer: Any) -> OffPolicyAlgorithm | None:
    """The model that is making `buffer` as its replay buffer."""
    model = _model_in("_setup_model")
    if model is None or model.replay_buffer is not None:
        return None
    return model if isinstance(buffer, model.replay_buffer_class or ()) else None


def adding_model() -> OffPolicyAlgorithm | None:
    """The model that is storing a step."""
    return _model_in("_store_transition")


def is_starting_over() -> bool:
    """Whether a model is getting ready for another `learn`."""
    return _model_in("_setup_learn") is not None


def _model_in(method: str) -> OffPolicyAlgorithm | None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method:
            model = frame.f_locals.get("self")
            if isinstance(model, OffPolicyAlgorithm):
                return model
        frame = frame.f_back
    return None
