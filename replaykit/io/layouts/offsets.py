"""Flat arrays with a list of where episodes end: those of Diffusion Policy and of imitation."""

import itertools
from collections.abc import Iterator

from replaykit.flags.rules import SHIFTED_OFFSETS
from replaykit.io.containers.arrays import Contents, inside
from replaykit.io.episodes.endings import Endings
from replaykit.io.episodes.fields import FLAGS, root
from replaykit.io.episodes.stream import Episodes, by_flags
from replaykit.io.episodes.table import Reading, Table, flags_of
from replaykit.io.notes import named


def is_diffusion_policy(contents: Contents, reading: Reading) -> bool:
    return bool(contents.arrays.keys() & {"meta/episode_ends", "episode_ends"})


def read_diffusion_policy(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    """Unless an array is named as the observation, all that have no other field are its parts."""
    name = "meta/episode_ends" if "meta/episode_ends" in contents.arrays else "episode_ends"
    arrays = inside(contents.arrays, "data/") or dict(contents.arrays)
    arrays.pop(name, None)
    usual = reading.stated.fields(arrays, prefix="data/")
    if "obs" not in map(root, usual):
        usual |= {f"obs/{x}": x for x in arrays if x not in usual.values()}
    table = Table.of(arrays, reading, usual, prefix="data/")
    table.check_aligned(steps := table.length("action"), "the action")
    for episode, rows in enumerate(_spans(name, contents.arrays[name].integers(name), steps)):
        with named(f"episode {episode}"):
            yield from by_flags(table.rows(*rows), reading, is_episode=True)


def is_imitation(contents: Contents, reading: Reading) -> bool:
    return {"obs", "acts", "indices", "terminal"} <= contents.arrays.keys()


def read_imitation(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    """`indices` split the actions, and `obs` has one more row for each episode."""
    arrays = contents.arrays
    reading.rules.add(SHIFTED_OFFSETS)
    usual = {"obs": "obs", "action": "acts", "reward": "rews", "terminated": "terminal"}
    table = Table.of(arrays, reading, usual, known=["indices"]).without(*FLAGS)
    steps, terminal = table.length("action"), flags_of("terminal", arrays["terminal"])
    spans = _spans("indices", [*arrays["indices"].integers("indices"), steps], steps)
    table.check_aligned(steps, "acts", but=["obs"])
    if len(terminal) != len(spans) or table.length("obs") != steps + len(spans):
        raise ValueError(
            f"indices make {len(spans):,} episodes of {steps:,} steps, but terminal has "
            f"{len(terminal):,} rows and obs has {table.length('obs'):,}"
        )
    for episode, (start, stop) in enumerate(spans):
        rows = table.rows(start, stop, obs=(start + episode, stop + episode + 1))
        ended = terminal[episode]
        yield Episodes.of(rows, Endings.at_last(stop - start, ended, not ended))


def _spans(name: str, ends: list[int], steps: int) -> list[tuple[int, int]]:
    """Each episode's first row, and the row after its last."""
    spans = list(itertools.pairwise([0, *ends]))
    if ends[-1:] != [steps] or any(start >= stop for start, stop in spans):
        raise ValueError(
            f"{name} must rise to the {steps:,} rows, with one past each episode's last, "
            f"but it ends in {ends[-3:]}"
        )
    return spans
