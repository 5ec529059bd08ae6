"""`replaykit convert`: merge and convert buffers and other libraries' data."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import tyro
from gymnasium import Space

from replaykit.buffers.inside.spec import Codec
from replaykit.cli import paths
from replaykit.cli._parse import parse
from replaykit.io import convert
from replaykit.io.notes import counted
from replaykit.io.target import Format
from replaykit.wrappers.describe import describe


@dataclass
class Options:
    """Merge sources of any kind, in order, into one file. Each one's content tells its kind."""

    sources: tyro.conf.Positional[list[str]]
    """Replaykit files and folders, other programs' buffers and demonstrations (.npz, HDF5, zarr,
    a pickle, or a folder of those), or Minari datasets (a folder, or minari:ID)."""
    out: str
    """NAME.pkl for a replaykit file, NAME/ for a folder, or NAME.npz, NAME.hdf5 or minari:ID."""
    format: Format | None = None
    """The format to write, where the name does not tell; minari makes --out a folder."""
    overwrite: bool = False
    """Replace --out if it exists. A source is never replaced."""
    codec: Codec | None = None
    """How frames are compressed. By default dense if a source is, and otherwise fast."""
    capacity: int | None = None
    """By default the sum of the sources'. A smaller one keeps the newest steps."""
    env: str | None = None
    """Give the result the spaces and channel order that `train` and `record` use for this id."""
    stack: int | None = None
    """With --env: observations to a stack; by default four on Atari, or none."""
    keys: tuple[str, ...] = ()
    """FIELD=ARRAY for arrays with names of their own, as in obs=states,continues=masks."""
    order: tuple[str, ...] = ()
    """The fields of a pickled step, as in obs,action,next_obs,reward. _ skips a value."""
    episode_length: int | None = None
    """The steps after which an episode is cut, for arrays that have no flag for it."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "convert")
    if options.stack is not None and options.env is None:
        raise ValueError("--stack needs --env")
    sources = [paths.source(name) for name in options.sources]
    result = convert(
        sources,
        options.out,
        format=options.format,
        overwrite=options.overwrite,
        codec=options.codec,
        capacity=options.capacity,
        keys=_keys(options.keys),
        episode_length=options.episode_length,
        order=" ".join(options.order) if options.order else None,
        **(_environment(options.env, options.stack) if options.env else _Environment()),
    )
    notes = [f"note: {note}" for note in result.notes]
    written = f"Wrote {counted(len(result.buffer), 'step')} to {options.out}"
    print_lines([*result.sources, *notes, written])


def print_lines(lines: Iterable[str]) -> None:
    """Names come from the files, and must not steer the terminal."""
    for line in lines:
        print("".join(c if c.isprintable() else "?" for c in line))


def _keys(words: Sequence[str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for pair in (pair for word in words for pair in word.split(",") if pair.strip()):
        field, _, name = (part.strip() for part in pair.partition("="))
        if not name or field in keys:
            raise ValueError(f"--keys takes FIELD=ARRAY, once for each field, not {pair!r}")
        keys[field] = name
    return keys


class _Environment(TypedDict, total=False):
    """The arguments of `convert` that an environment gives."""

    observation_space: Space
    action_space: Space
    metadata: dict[str, object]


def _environment(name: str, stack: int | None) -> _Environment:
    from replaykit.envs.factory import make_env  # slow, and most conversions need no environment

    with (
        contextlib.redirect_stdout(sys.stderr),
        contextlib.closing(make_env(name, stack=stack)) as env,
    ):
        describe(metadata := dict[str, object](), env)
        return {
            "observation_space": env.single_observation_space,
            "action_space": env.single_action_space,
            "metadata": metadata,
        }
