"""Drawing ids from a buffer without reading its steps."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from replaykit.buffers.transitions import ReplayBuffer


class Draws:
    """A buffer's sampler, for adapters that read the drawn ids themselves. It takes the lock."""

    def __init__(self, buffer: "ReplayBuffer") -> None:
        self._core = buffer.core

    def check_sample(self, batch_size: int, replace: bool = True) -> int:
        """`batch_size` as an int, or the error that `sample` would give."""
        with self._core.held():
            return self._core.check_sample(batch_size, replace)

    def draw(self, count: int, replace: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, probabilities and weights that `sample` would draw. It counts as a batch."""
        with self._core.held():
            return self._core.drawn(count, replace)
