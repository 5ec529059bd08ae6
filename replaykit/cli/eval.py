"""`replaykit eval`: score a trained agent."""

import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import tyro

from replaykit._outputs import check_file
from replaykit.agents.agent import Agent, load_agent
from replaykit.agents.checkpoint import checkpoint_in
from replaykit.agents.evaluate import MAX_STEPS, Evaluation, progress_printer
from replaykit.agents.film import film
from replaykit.cli import paths
from replaykit.cli._agents import Keywords, find_encoder
from replaykit.cli._parse import parse


@dataclass
class Options:
    """Play whole episodes with a trained agent and report their true returns."""

    run: tyro.conf.Positional[paths.Existing]
    """A run folder, or a checkpoint file."""
    episodes: int = 10
    seed: int = 0
    env: str | None = None
    """Another environment than the run's, with the same spaces."""
    env_kwargs: Keywords = field(default_factory=dict)
    """Arguments for the environment, on top of the run's."""
    agent: str | None = None
    """The run's class, as MODULE:CLASS, if that is your own."""
    encoder: str | None = None
    """The run's own network, as MODULE:NAME, if it had one."""
    stochastic: bool = False
    """Act as in training, not greedily."""
    epsilon: float | None = None
    """The chance of a random action; by default the run's eval_epsilon."""
    max_steps: int = MAX_STEPS
    """Where to cut an episode that does not end."""
    device: str = "auto"
    json: bool = False
    """Print only JSON: mean_return, std_return, returns and cut_short."""
    video: paths.NewFile | None = None
    """Also film one episode, into a .mp4 or .gif file."""
    overwrite: bool = False
    """Replace the --video file if it exists."""
    quiet: bool = False
    """Show no progress."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "eval")
    with contextlib.redirect_stdout(sys.stderr):  # some environments print as they start
        games = _play(options)
    for doubt in games.doubts():
        print(f"Note: {doubt}.", file=sys.stderr)
    returns = games.returns
    mean, std = float(np.mean(returns)), float(np.std(returns))
    if options.json:
        report = {"mean_return": mean, "std_return": std, "returns": returns}
        print(json.dumps(report | {"cut_short": games.cut_short}))
        return
    print(
        f"return {mean:.2f} +/- {std:.2f} over {len(returns)} episodes "
        f"(from {min(returns):g} to {max(returns):g})"
    )
    if options.video:
        print(f"The video is {options.video}")


def _play(options: Options) -> Evaluation:
    if options.video:
        check_file(options.video, overwrite=options.overwrite, sources=[checkpoint_in(options.run)])
    own = {"encoder": find_encoder(options.encoder), "device": options.device}
    agent: Agent = load_agent(options.run, options.env, agent=options.agent, **own)
    agent.config = agent.config.replace(env_kwargs=agent.config.env_kwargs | options.env_kwargs)
    deterministic = not options.stochastic
    games = Evaluation(
        agent, options.episodes, options.seed, deterministic, options.max_steps, options.epsilon
    )
    if options.video:
        film(agent, games, options.video)
    games.run(stop=None if options.quiet else progress_printer(games))
    return games
