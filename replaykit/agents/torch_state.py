"""Torch's device, threads and modes while an agent works, put back however the work ends."""

import contextlib
import sys
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from replaykit.schema.pictures import has_picture

_LARGE_BLOCK = 31 << 20  # bytes, never touched


def find_device(name: str, observation_space: gym.Space) -> torch.device:
    """The device that the setting `name` means, after a check that it works."""
    if name == "auto":  # an MLP is quicker on the CPU than its data is copied to a GPU
        name = "cuda" if torch.cuda.is_available() and has_picture(observation_space) else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use device {name!r}: {error!s:.200}") from None
    return probe.device


@contextlib.contextmanager
def fast_torch(threads: int, *, tune_kernels: bool = False) -> Iterator[None]:
    """Set torch's threads, and flush denormals, which Adam's averages decay into.

    With `tune_kernels`, cuDNN times its convolutions on the first batch and keeps the quickest.
    """
    before, was_tuning = torch.get_num_threads(), torch.backends.cudnn.benchmark
    try:
        torch.set_num_threads(threads)
        # Once glibc has freed a block this large, it keeps smaller ones instead of giving them back
        # to the system. Otherwise each update of a CNN pays for thousands of fresh pages.
        np.empty(_LARGE_BLOCK, np.uint8)
        if tune_kernels:
            torch.backends.cudnn.benchmark = True
        with flushing_denormals():
            yield
    finally:
        torch.set_num_threads(before)
        if tune_kernels:
            torch.backends.cudnn.benchmark = was_tuning


@contextlib.contextmanager
def flushing_denormals() -> Iterator[None]:
    """In this thread, treat the tiniest floats as zero: a CPU is many times slower with them."""
    was_flushing = sys.float_info.min / 2 == 0
    try:
        torch.set_flush_denormal(True)
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards each layer has the mode that it had."""
    training = [layer for layer in model.modules() if layer.training]
    try:
        if training:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for layer in training:
            layer.training = True
