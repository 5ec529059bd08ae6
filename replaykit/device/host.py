"""What a follower may use of its buffer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaykit.sampling import UniformSampler
from replaykit.storage.store import Store


class Settings(Protocol):
    """How a buffer's transitions are read."""

    @property
    def n_step(self) -> int: ...

    @property
    def gamma(self) -> float: ...


class Host(NamedTuple):
    """The buffer as a device sees it. The buffer is held while any of this is used."""

    buffer: Settings
    sampler: UniformSampler
    store: Callable[[], Store | None]  # None until the buffer has its spaces
    live: Callable[[Any], np.ndarray]  # ids as a flat array; `KeyError` unless all are stored
    check_sample: Callable[[Any, bool], int]  # the size of a batch that can be drawn
