"""`replaykit convert`: merge and convert buffers and other libraries' data."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tyro

from replaykit.cli._parse import parse
from replaykit.io import convert
from replaykit.io.common.source import counted


@dataclass
class Options:
    """Merge sources of any kind, in order, into one file. Each one's content tells its kind."""

    sources: tyro.conf.Positional[list[str]]
    """Replaykit files, classic DQN pickles, saved SB3 replay buffers, .npz files with D4RL's
    names, or Minari datasets (a folder, or minari:ID)."""
    out: str
    """NAME.npz, minari:ID, or any other name for a replaykit file."""
    format: Literal["replaykit", "npz", "minari"] | None = None
    """The format to write, where the name does not tell; minari makes --out a folder."""
    capacity: int | None = None
    """By default the sum of the sources'. A smaller one keeps the newest steps."""
    env: str | None = None
    """Give the result the spaces and channel order that `train` and `record` use for this id."""
    stack: int | None = None
    """With --env: observations to a stack; by default four on Atari, or none."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "convert")
    if options.stack is not None and options.env is None:
        raise ValueError("--stack needs --env")
    spaces = _spaces(options.env, options.stack) if options.env else {}
    result = convert(
        options.sources, options.out, format=options.format, capacity=options.capacity, **spaces
    )
    notes = [f"note: {note}" for note in result.notes]
    for line in (
        *result.sources,
        *notes,
        f"Wrote {counted(len(result.buffer), 'step')} to {options.out}",
    ):
        # Names come from the files, and must not steer the terminal.
        print("".join(c if c.isprintable() else "?" for c in line))


def _spaces(env_id: str, stack: int | None) -> dict[str, Any]:
    from replaykit.envs.factory import make_env  # slow, and most conversions need no environment

    with (
        contextlib.redirect_stdout(sys.stderr),
        contextlib.closing(make_env(env_id, stack=stack)) as env,
    ):
        return {
            "observation_space": env.single_observation_space,
            "action_space": env.single_action_space,
        }
