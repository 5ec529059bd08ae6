"""Randomness that depends on a seed and a position, never on the global generators."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch


def derive_seed(*parts: int) -> int:
    """One seed from several numbers. It is below 2**30: ALE adds an index and wants an int32."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0] >> 2)


@contextlib.contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seed torch's generators inside the block, and put them back after it."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
