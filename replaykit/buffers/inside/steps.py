"""Steps on their way into or out of a buffer, a few megabytes at a time."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass
class Steps:
    """Steps in order, of any mix of streams. From `truncated` on, one value may serve all rows.

    A step goes on with its stream's open episode if its `obs` is the last `next_obs`. `restart`
    begins a new episode whatever `obs` holds. So does `jump`, which also marks the step as a reset
    that no flag announced, for the viewer to warn of.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any = False
    extras: dict[str, Any] | None = None
    stream: Any = 0
    restart: Any = False
    priority: np.ndarray | None = None
    jump: Any = False

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def values(self) -> tuple[Any, ...]:
        """The first six arguments of `add` and `extend`."""
        return self.obs, self.action, self.reward, self.next_obs, self.terminated, self.truncated
