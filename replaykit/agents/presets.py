"""The names of the presets, and which of them `auto` stands for. A config holds their values."""

import os
from typing import Literal

import torch

from replaykit.agents.settings import Settings

Preset = Literal["auto", "quick", "cpu", "gpu", "paper"]

# What the paper presets share: the network of the original DQN, for ten million steps.
NATURE: Settings = {
    "steps": 10_000_000,
    "network": "nature",
    "features": 512,
    "hidden": (),
    "center_pixels": False,
    "precision": "float32",
    "compile": True,
    "checkpoint_minutes": 10.0,
}

# Below these, the larger networks have hardly begun to learn.
_SHORT_STEPS = 500_000
_SHORT_MINUTES = 15
# The gpu preset aims at five minutes on a card with 132 multiprocessors, such as an H100.
_MULTIPROCESSOR_MINUTES = 5 * 132
_FEWEST_MULTIPROCESSORS = 24
_LEAST_MEMORY = 7.5e9  # bytes; a card that is sold as 8 GB reports a little less


def suitable(given: Settings) -> Preset:
    """The strongest Atari preset that the device can finish within the budget that is `given`."""
    if given.get("steps", _SHORT_STEPS) < _SHORT_STEPS:
        return "quick"
    minutes, card = given.get("minutes") or float("inf"), _card(given.get("device", "auto"))
    if card:
        memory, multiprocessors = card
        is_large = memory >= _LEAST_MEMORY and multiprocessors >= _FEWEST_MULTIPROCESSORS
        if is_large and minutes * multiprocessors >= _MULTIPROCESSOR_MINUTES:
            return "gpu"
    return "quick" if minutes < _SHORT_MINUTES else "cpu"


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def emulator_threads() -> int:
    """Threads for the emulators beside a GPU. Two cores are left to feed it and to store steps."""
    return max(1, min(64, usable_cores() - 2))


def _card(device: str) -> tuple[int, int] | None:
    """The memory and the multiprocessors of the GPU that `device` names, if there is one."""
    if not (device == "auto" or device.startswith("cuda")) or not torch.cuda.is_available():
        return None
    try:
        card = torch.cuda.get_device_properties(None if device == "auto" else device)
    except (AssertionError, RuntimeError):  # the agent says what is wrong with the device
        return None
    return card.total_memory, card.multi_processor_count
