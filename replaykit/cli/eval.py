"""`replaykit eval`: score a trained agent."""

import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from replaykit.agents.base import load_agent
from replaykit.agents.evaluation import MAX_STEPS, evaluate
from replaykit.agents.film import film
from replaykit.cli._parse import parse


@dataclass
class Options:
    """Play whole episodes with a trained agent and report their true returns."""

    run: tyro.conf.Positional[Path]
    """A run folder, or a checkpoint file."""
    episodes: int = 10
    seed: int = 0
    env: str | None = None
    """Another environment than the run's, with the same spaces."""
    stochastic: bool = False
    """Act as in training, not greedily."""
    max_steps: int = MAX_STEPS
    """Where to cut an episode that does not end."""
    device: str = "auto"
    json: bool = False
    """Print only JSON: mean_return, std_return and returns."""
    video: Path | None = None
    """Also film one episode, into a .mp4 or .gif file."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "eval")
    seed, deterministic, max_steps = options.seed, not options.stochastic, options.max_steps
    with contextlib.redirect_stdout(sys.stderr):  # some environments print as they start
        agent = load_agent(options.run, options.env, device=options.device)
        if options.video:
            film(agent, options.video, seed=seed, deterministic=deterministic, max_steps=max_steps)
        returns = evaluate(
            agent, options.episodes, seed=seed, deterministic=deterministic, max_steps=max_steps
        )
    mean, std = float(np.mean(returns)), float(np.std(returns))
    if options.json:
        print(json.dumps({"mean_return": mean, "std_return": std, "returns": returns}))
        return
    print(
        f"return {mean:.2f} +/- {std:.2f} over {len(returns)} episodes "
        f"(from {min(returns):g} to {max(returns):g})"
    )
    if options.video:
        print(f"The video is {options.video}")
