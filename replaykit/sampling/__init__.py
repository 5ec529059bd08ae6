"""Which ids to read. A sampler sees a window of ids, [first, count, head], and none of the data."""

from replaykit.sampling.prioritized import PrioritizedSampler
from replaykit.sampling.uniform import UniformSampler

__all__ = ["PrioritizedSampler", "UniformSampler"]
