"""What the two paths may use of their buffer."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from replaykit.sampling import UniformSampler
from replaykit.schema.batch import Batch
from replaykit.storage.store import Store


class Buffer(Protocol):
    """The public calls of the buffer."""

    @property
    def n_step(self) -> int: ...

    @property
    def gamma(self) -> float: ...

    def sample(self, batch_size: int, *, replace: bool = True) -> Batch: ...

    def get(self, ids: ArrayLike) -> Batch: ...

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None: ...


class Host(NamedTuple):
    """The buffer as a device sees it. The buffer is held while any of this is used."""

    buffer: Buffer
    sampler: UniformSampler
    store: Callable[[], Store | None]  # None until the buffer has its spaces
    live: Callable[[ArrayLike], np.ndarray]  # ids as a flat array; `KeyError` unless all are stored
    check_sample: Callable[[int, bool], int]  # the size of a batch that can be drawn
