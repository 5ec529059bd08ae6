"""Experiences as tensors."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn.utils.rnn import pad_sequence

from replaykit.selfplay.experience import Experience


class ExperienceBatch(NamedTuple):
    """Float32 tensors of B experiences."""

    state: torch.Tensor  # (B, *state's shape)
    policy: torch.Tensor  # (B, the longest policy)
    value: torch.Tensor  # (B,)


def collate(
    experiences: Iterable[Experience], *, device: torch.device | str | None = None
) -> ExperienceBatch:
    """Stack experiences. Policies are flattened, and shorter ones padded with trailing zeros."""
    items = list(experiences)
    if not items:
        raise ValueError("cannot collate no experiences")
    states = [_tensor(item.state) for item in items]
    shapes = {tuple(state.shape) for state in states}
    if len(shapes) > 1:
        raise ValueError(f"cannot stack states of different shapes: {sorted(shapes)}")
    policy = pad_sequence([_tensor(item.policy).flatten() for item in items], batch_first=True)
    value = torch.tensor([float(item.value) for item in items], dtype=torch.float32)
    state = torch.stack(states).to(device)
    return ExperienceBatch(state, policy.to(state.device), value.to(state.device))


def _tensor(value: ArrayLike | torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().float()
    # Copied, because torch refuses the negative strides of a flipped array.
    return torch.from_numpy(np.array(value, dtype=np.float32, order="C"))
