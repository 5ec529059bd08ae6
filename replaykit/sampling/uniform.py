"""The sampler that gives every stored id the same chance."""

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from replaykit._jit import FLOATS, INT, INTS, kernel
from replaykit.sampling.generator import Seeded, uniform

WEIGHTS = types.float32[::1]

Window = list[int]


class UniformSampler(Seeded):
    """Draws ids from a window. It sees none of the data."""

    takes_priorities = False

    def __init__(self, seed: int | None) -> None:
        super().__init__(seed)
        self.batches = 0  # how many have been drawn
        # While this is set, `promise` must be called before the next step is added.
        self.promised: tuple[int, np.ndarray | None] | None = None
        self.offspring = 0  # counts the generators seeded from this one, so that each differs

    @property
    def nbytes(self) -> int:
        return self.generator.nbytes

    def draw(
        self,
        window: Window,
        ids: np.ndarray,
        probability: np.ndarray,
        weight: np.ndarray,
        replace: bool,
    ) -> None:
        """Fill the three arrays. The window is not empty, and holds enough if not `replace`."""
        first, count, _ = window
        if replace:
            _draw.run(self.generator, first, count, ids, probability, weight)
        else:
            ids[:] = first + self.rng().choice(count, len(ids), replace=False)
            self.weigh(window, ids, probability, weight)

    def weigh(
        self, window: Window, ids: np.ndarray, probability: np.ndarray, weight: np.ndarray
    ) -> None:
        """Fill `probability` and `weight` for live `ids`, as a draw of them would."""
        probability[:] = 1 / max(window[1], 1)
        weight[:] = 1

    def masses(self, window: Window, ids: np.ndarray) -> np.ndarray:
        """Numbers in proportion to the chances of live `ids`."""
        return np.ones(len(ids))

    def advance(self) -> None:
        """Note that one batch has been sampled."""
        self.batches += 1

    def check(self, priorities: ArrayLike, count: int) -> np.ndarray:
        """`count` valid priorities, from as many or from one."""
        raise ValueError("priority needs a prioritized buffer")

    def mass(self, window: Window) -> float:
        """The sum of the masses of all live ids."""
        return float(window[1])

    def promise(self, window: Window, priorities: np.ndarray | None) -> None:
        """Note that steps are about to be added, with these checked priorities if any."""

    def promise_clear(self, window: Window) -> None:
        """Note that every id is about to be evicted."""


@kernel(INTS, INT, INT, INTS, FLOATS, WEIGHTS)
def _draw(
    state: np.ndarray,
    first: int,
    count: int,
    ids: np.ndarray,
    probability: np.ndarray,
    weight: np.ndarray,
) -> None:
    for item in range(len(ids)):
        ids[item] = first + min(int(uniform(state) * count), count - 1)
        probability[item] = 1.0 / count
        weight[item] = 1.0
