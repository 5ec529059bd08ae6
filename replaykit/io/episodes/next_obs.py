"""Steps that were saved without their next observations."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaykit.buffers.inside.steps import Steps
from replaykit.io.notes import counted
from replaykit.schema import Field, Schema


def with_next_obs(schema: Schema, chunks: Iterator[Steps], notes: list[str]) -> Iterator[Steps]:
    """Take `next_obs` from the next row. The last step of an episode has none there."""
    dropped = terminal = 0
    steps = next(chunks, None)
    while steps:
        later = next(chunks, None)
        cut = np.append(steps.restart[1:], later.restart[0] if later else True)
        kept, rows = steps.terminated | ~cut, np.arange(len(cut))
        following = np.where(steps.terminated, rows, rows + 1)[kept]
        pairs = zip(*(schema.obs.flatten(x.obs) for x in (steps, later or steps)), strict=True)
        next_obs = [np.concatenate([now, then[:1]])[following] for now, then in pairs]
        if kept.any():
            yield Steps(
                _select(schema.obs, steps.obs, kept), _select(schema.action, steps.action, kept),
                steps.reward[kept], schema.obs.nest(next_obs), steps.terminated[kept],
                steps.truncated[kept], _select(schema.extras, steps.extras, kept),
                restart=steps.restart[kept],
            )  # fmt: skip
        dropped, terminal = dropped + (~kept).sum(), terminal + steps.terminated.sum()
        steps = later
    notes.append("it has no next_observations, so each next_obs is the obs of the next row")
    if dropped:
        notes.append(
            f"{counted(dropped, 'step')} left out at timeouts and the end, with no next_obs"
        )
    if terminal:
        notes.append(f"obs stands in for the next_obs of {counted(terminal, 'terminal step')}")


def _select(field: Field, values: Any, kept: np.ndarray) -> Any:
    return field.nest([np.asarray(leaf)[kept] for leaf in field.flatten(values)])
