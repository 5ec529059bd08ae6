"""Fitting a recorded buffer to the observations and extras of an SB3 model's buffer."""

import numpy as np
from gymnasium import Space, spaces

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.transfer import make, transfer
from replaykit.io.fit import fit


def fitted(recorded: ReplayBuffer, target: ReplayBuffer) -> ReplayBuffer:
    """`recorded` as `target` can merge it. A true mismatch stays, for `merge` to name."""
    recorded = fit(recorded, target.observation_space, target.action_space)
    space = _widened(recorded.observation_space, target.observation_space)
    extras = {name: value for name, value in recorded.extras.items() if name in target.extras}
    if space == recorded.observation_space and len(extras) == len(recorded.extras):
        return recorded
    spec = Reader(recorded).spec.but(spaces=(space, recorded.action_space), extras=extras)
    copy = make(spec, max(len(recorded), 1), like=recorded)
    transfer(recorded, copy)
    return copy


def _widened(recorded: Space, wanted: Space | None) -> Space:
    """`recorded` with float32 pictures where `wanted` has them, as under `VecNormalize`."""
    if isinstance(recorded, spaces.Dict) and isinstance(wanted, spaces.Dict):
        parts = [(key, _widened(part, wanted.get(key))) for key, part in recorded.items()]
        return spaces.Dict(parts)
    is_picture = isinstance(recorded, spaces.Box) and recorded.dtype == np.uint8
    if is_picture and len(recorded.shape or ()) == 3 and isinstance(wanted, spaces.Box):
        return wanted if (wanted.dtype, wanted.shape) == (np.float32, recorded.shape) else recorded
    return recorded
