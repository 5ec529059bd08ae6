"""A recorded buffer, seen with the observations and extras of an SB3 model."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from replaykit.buffers import Batch, PrioritizedReplayBuffer, ReplayBuffer
from replaykit.io.fit import fit


class _View(ReplayBuffer):
    """Shares the steps of `source`, under a wider space or with fewer extras. Only for `merge`."""

    def __init__(self, source: ReplayBuffer, space: Space, extras: dict[str, Any]) -> None:
        vars(self).update(vars(source))
        self._spaces, self._extras = [space, source.action_space], extras

    def _read(self, ids: Any, n_step: int = 1) -> Batch:
        batch = super()._read(ids, n_step)
        batch.extras = {name: batch.extras[name] for name in self._extras}
        return batch


class _PrioritizedView(_View, PrioritizedReplayBuffer):
    pass


def fitted(recorded: ReplayBuffer, target: ReplayBuffer) -> ReplayBuffer:
    """`recorded` as `target` can merge it. A true mismatch stays, for `merge` to name."""
    recorded = fit(recorded, target.observation_space, target.action_space)
    space = _widened(recorded.observation_space, target.observation_space)
    extras = {name: value for name, value in recorded.extras.items() if name in target.extras}
    if space == recorded.observation_space and len(extras) == len(recorded.extras):
        return recorded
    kind = _PrioritizedView if isinstance(recorded, PrioritizedReplayBuffer) else _View
    return kind(recorded, space, extras)


def _widened(recorded: Any, wanted: Any) -> Any:
    """`VecNormalize` declares an image float32, though its raw pixels are what is stored."""
    if isinstance(recorded, spaces.Dict) and isinstance(wanted, spaces.Dict):
        parts = [(key, _widened(part, wanted.get(key))) for key, part in recorded.items()]
        return spaces.Dict(parts)
    is_image = isinstance(recorded, spaces.Box) and recorded.dtype == np.uint8
    if is_image and len(recorded.shape) == 3 and isinstance(wanted, spaces.Box):
        return wanted if (wanted.dtype, wanted.shape) == (np.float32, recorded.shape) else recorded
    return recorded
