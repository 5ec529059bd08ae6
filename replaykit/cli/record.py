"""`replaykit record`: play an environment into a file or a folder."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import tyro
from gymnasium.vector import VectorEnv

from replaykit.agents.agent import Agent, load_agent
from replaykit.agents.checkpoint import Checkpoint
from replaykit.agents.config import OF_AN_ID
from replaykit.agents.evaluate import play
from replaykit.agents.interrupts import holding_interrupts
from replaykit.agents.player import Player, Scores, first_real
from replaykit.agents.runs.progress import Progress, show_progress
from replaykit.agents.torch_state import fast_torch
from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.spec import Codec, Spec
from replaykit.cli import paths
from replaykit.cli._agents import Keywords, find_encoder
from replaykit.cli._parse import parse
from replaykit.cli.convert import print_lines
from replaykit.envs.factory import make_env
from replaykit.io.staging import Stage
from replaykit.io.target import Format, Target
from replaykit.wrappers.describe import describe


@dataclass
class Options:
    """Record random play, or a trained agent's, with the environment's true rewards."""

    env: tyro.conf.Positional[str]
    """A Gymnasium id, or module:id."""
    out: str
    """NAME.pkl for a replaykit file, NAME/ for a folder, or NAME.npz, NAME.hdf5 or minari:ID."""
    format: Format | None = None
    """The format to write, where the name does not tell."""
    codec: Codec | None = None
    """How frames are compressed: fast by default, or dense for camera and rendered pictures."""
    steps: int = 10_000
    """Transitions over all environments."""
    agent: paths.Existing | None = None
    """A run folder whose agent plays, acting as it did in training."""
    agent_class: str | None = None
    """That agent's class, as MODULE:CLASS, if that is your own."""
    encoder: str | None = None
    """That agent's own network, as MODULE:NAME, if it had one."""
    env_kwargs: Keywords = field(default_factory=dict)
    """Arguments for the environment, on top of the agent's."""
    deterministic: bool = False
    """Let the agent act greedily."""
    stack: int | None = None
    """Observations to a stack; by default the agent's, four on Atari, or none."""
    num_envs: int = 1
    seed: int = 0
    overwrite: bool = False
    """Replace --out if it exists."""
    quiet: bool = False
    """Show no progress."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "record")
    if options.steps < 1:
        raise ValueError(f"steps must be at least 1, not {options.steps}")
    sources = [options.agent] if options.agent else []
    target = Target.named(
        options.out, options.format, options.codec, overwrite=options.overwrite, sources=sources
    )
    agent = _player(options)
    with (
        holding_interrupts(saves=True) as interrupted,
        contextlib.closing(_environments(options, agent)) as env,
        Stage(target, in_place=True) as stage,
    ):
        spec = Spec(
            (env.single_observation_space, env.single_action_space), codec=options.codec or "fast"
        )
        describe(spec.metadata, env)
        buffer = stage.new_buffer(spec, options.steps, options.steps, seed=options.seed)
        with fast_torch(1), show_progress(options.quiet) as show:
            for now in _record(env, agent, buffer, options):
                show(now)
                if interrupted.is_set():
                    break
            buffer.end_episode()
            _, notes = stage.finish(buffer)
        print_lines([*str(now).splitlines(), *(f"note: {note}" for note in notes)])
        print_lines([f"The buffer is {options.out}"])


def _player(options: Options) -> Agent | None:
    """The agent that plays, or None for random play."""
    if not options.agent:
        if options.encoder or options.agent_class:
            raise ValueError("--encoder and --agent-class describe the run in --agent")
        return None
    held = Checkpoint(options.agent).algorithm
    if ":" in held and not options.agent_class:
        raise ValueError(f"{options.agent} holds a {held} agent: pass --agent-class MODULE:CLASS")
    return load_agent(
        options.agent, agent=options.agent_class, encoder=find_encoder(options.encoder)
    )


def _environments(options: Options, agent: Agent | None) -> VectorEnv:
    """The environments to record. In the one that it was trained in, an agent keeps its rules."""
    stack = (agent.config.stack or None) if agent and options.stack is None else options.stack
    is_its_own = agent and agent.config.env == options.env
    rules = {name: getattr(agent.config, name) for name in OF_AN_ID} if agent and is_its_own else {}
    rules["env_kwargs"] = rules.get("env_kwargs", {}) | options.env_kwargs
    return make_env(options.env, options.num_envs, stack=stack, **rules)


def _record(
    env: VectorEnv, agent: Agent | None, buffer: ReplayBuffer, options: Options
) -> Iterator[Progress]:
    """Fill `buffer`, pausing a few times a second and at the end."""
    player, scores = Player(env), Scores()
    start = shown = time.monotonic()
    for actions, step in play(
        player, agent, seed=options.seed, deterministic=options.deterministic
    ):
        step = first_real(step, options.steps - len(buffer))
        scores.extend(player.returns)
        player.store(buffer, step, actions)
        full = len(buffer) == options.steps
        if full or time.monotonic() - shown > 0.2:
            shown = time.monotonic()
            yield Progress.measure(
                len(buffer), len(buffer) / options.steps, shown - start, scores, buffer
            )
        if full:
            return
