"""Choosing which ids to read, evenly or by priority.

A sampler sees none of the data, only a *window*: [oldest id, number of ids, slot of the oldest].
An id's *mass* is a number to which its chance of being drawn is proportional.
"""

from replaykit.sampling.prioritized import PrioritizedSampler
from replaykit.sampling.uniform import UniformSampler

__all__ = ["PrioritizedSampler", "UniformSampler"]
