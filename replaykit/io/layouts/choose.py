"""Which layout a container has."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from replaykit.io.containers.arrays import Contents
from replaykit.io.episodes.stream import Episodes
from replaykit.io.episodes.table import Reading
from replaykit.io.layouts import dreamer, groups, offsets, ogbench, plain, rings


class Layout(NamedTuple):
    name: str
    fits: Callable[[Contents, Reading], bool]
    read: Callable[[Contents, Reading], Iterator[Episodes]]


LAYOUTS = (
    Layout("Tianshou", rings.is_tianshou, rings.read_tianshou),
    Layout("TorchRL", rings.is_torchrl, rings.read_torchrl),
    Layout("d3rlpy", groups.is_d3rlpy, groups.read_d3rlpy),
    Layout("Diffusion Policy", offsets.is_diffusion_policy, offsets.read_diffusion_policy),
    Layout("imitation", offsets.is_imitation, offsets.read_imitation),
    Layout("group-per-episode", groups.is_grouped, groups.read_groups),
    Layout("DrQ or DreamerV2", dreamer.is_version_2, dreamer.read_version_2),
    Layout("DreamerV3", dreamer.is_version_3, dreamer.read_version_3),
    Layout("OGBench", ogbench.fits, ogbench.read),
    Layout("D4RL-style", lambda contents, reading: True, plain.read),
)


def layout_of(contents: Contents, reading: Reading) -> Layout:
    """The first layout that fits."""
    return next(layout for layout in LAYOUTS if layout.fits(contents, reading))
