"""Steps on their way into or out of a buffer, a few megabytes at a time."""

import dataclasses

import numpy as np

from replaykit.schema.tree import Tree


@dataclasses.dataclass
class Steps:
    """Steps in order, of any mix of streams. From `truncated` on, one value may serve all rows.

    A step goes on with its stream's open episode if its `obs` is the last `next_obs`. `restart`
    begins a new episode whatever `obs` holds. So does `jump`, which also marks the step as a reset
    that no flag announced, for the viewer to warn of.
    """

    obs: Tree
    action: Tree
    reward: np.ndarray
    next_obs: Tree
    terminated: np.ndarray
    truncated: Tree = False
    extras: dict[str, Tree] | None = None
    stream: Tree = 0
    restart: Tree = False
    priority: np.ndarray | None = None
    jump: Tree = False

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def values(self) -> tuple[Tree, ...]:
        """The first six arguments of `add` and `extend`."""
        return self.obs, self.action, self.reward, self.next_obs, self.terminated, self.truncated
