"""Runs of steps on their way into or out of a buffer, so that no format is held whole."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from replaykit.buffers import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.buffers.inputs import Rows
from replaykit.storage import rows as r

_ORDER = "stream", "restart"


@dataclasses.dataclass
class Steps:
    """Steps in order. `restart` is true where a stream begins an episode whatever `obs` holds."""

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


def append(buffer: ReplayBuffer, steps: Steps) -> None:
    """Check and store steps of any mix of streams, in a buffer that no other thread has yet."""
    store, rows = buffer._require_store(), Rows(steps.reward)
    if not rows.count:
        return
    step = steps.obs, steps.action, steps.reward, steps.next_obs, steps.terminated, steps.truncated
    leaves, fields = rows.check_steps(store.plan.schema, step, steps.extras)
    order = {name: np.broadcast_to(getattr(steps, name), rows.count) for name in _ORDER}
    store.add_many(leaves, fields | order)
    buffer._admit(steps.priority)


def steps_of(buffer: ReplayBuffer, ids: np.ndarray) -> Iterator[Steps]:
    """The stored steps with these ids, a few megabytes at a time. The caller holds the lock."""
    store = buffer._require_store()
    for chunk in buffer._chunks(len(ids)):
        batch, rows = buffer._read(ids[chunk]), store.table()[store.ring.slots(ids[chunk])]
        # An unflagged reset is left for the comparison to find, and to mark, again.
        restart = (rows["back"] == 0) & (rows["flags"] & r.UNFLAGGED == 0)
        prioritized = isinstance(buffer, PrioritizedReplayBuffer)
        yield Steps(
            batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated,
            batch.truncated, batch.extras, rows["stream"], restart,
            buffer.priorities(batch.id) if prioritized else None,  # type: ignore[attr-defined]
        )  # fmt: skip


def empty_like(
    model: ReplayBuffer, capacity: int, spaces: list[Space], extras: dict[str, Any]
) -> ReplayBuffer:
    """An empty buffer that samples as `model` does."""
    options: dict[str, Any] = {"n_step": model.n_step, "gamma": model.gamma, "extras": extras}
    if spaces[0] == model.observation_space:
        options["frames"] = model._frames
    if isinstance(model, PrioritizedReplayBuffer):
        buffer: ReplayBuffer = PrioritizedReplayBuffer(capacity, *spaces, **options)
        _same_schedule(buffer, model._sampler)
    else:
        buffer = ReplayBuffer(capacity, *spaces, **options)
    buffer._sampler.generator = model._sampler.generator.copy()
    return buffer


def _same_schedule(buffer: Any, sampler: Any) -> None:
    buffer._prioritize(sampler.alpha, sampler.first_beta, sampler.beta_steps or 0, sampler.eps)
    buffer._sampler.beta_steps, buffer._sampler.batches = sampler.beta_steps, sampler.batches
    buffer._sampler.largest[:] = sampler.largest
