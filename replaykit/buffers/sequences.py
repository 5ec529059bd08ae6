"""Choosing windows of steps inside one episode."""

import numpy as np

from replaykit.sampling import UniformSampler, generator
from replaykit.storage import episodes
from replaykit.storage.store import Store

_TRIES = 16


def draw_windows(
    store: Store, sampler: UniformSampler, count: int, before: int, after: int, partial: bool
) -> np.ndarray:
    """Ids with axes (window, time), -1 where the episode has no step. Column `before` is drawn."""
    window, found = store.ring.window(), []
    starts, probability, weight = np.empty(count, np.int64), np.empty(count), np.empty(count, "f4")
    missing = count
    # Rejection keeps the sampler's proportions, and costs nothing that grows with the buffer.
    for _ in range(_TRIES):
        sampler.draw(window, starts, probability, weight, True)
        windows = episodes.follow(store, starts, before, after)
        found.append(windows if partial else windows[(windows >= 0).all(axis=1)][:missing])
        missing -= len(found[-1])
        if not missing:
            return np.concatenate(found)
    # Full windows are rare here, so list them all.
    candidates = episodes.with_room(store, before, after)
    masses = sampler.masses(window, candidates)
    if not masses.any():
        raise ValueError(
            f"no episode holds a full window of {before + 1 + after} steps that can be sampled; "
            "partial=True pads shorter ones"
        )
    chosen = generator.spawn(sampler.generator).choice(candidates, missing, p=masses / masses.sum())
    return np.concatenate([*found, episodes.follow(store, chosen, before, after)])
