"""What a follower may use of its buffer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replaykit.sampling import UniformSampler
from replaykit.storage.store import Store


class Host(NamedTuple):
    """Everything here is used under `lock` only."""

    buffer: Any  # for its public calls
    lock: Any
    sampler: UniformSampler
    store: Callable[[], Store | None]  # None until the buffer has its spaces
    live: Callable[[Any], np.ndarray]  # ids as a flat array; `KeyError` unless all are stored
    check_sample: Callable[[Any, bool], int]  # the size of a batch that can be drawn
