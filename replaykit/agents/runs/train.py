"""A whole run from a config: what `replaykit train` does."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaykit._files import StrPath
from replaykit.agents.agent import Agent, agent_class, check_config, class_of
from replaykit.agents.config import AgentConfig, AnyEnv
from replaykit.agents.evaluate import evaluate
from replaykit.agents.networks.encoders import EncoderMaker
from replaykit.agents.off_policy import OffPolicyAgent, is_offline, keeps_in_folder
from replaykit.agents.runs.backend import Backend
from replaykit.agents.runs.given_data import (
    Data,
    paths_of,
)
from replaykit.agents.runs.progress import show_progress
from replaykit.agents.runs.start import Start
from replaykit.agents.runs.supervisor import Callback, Supervisor


def train(
    config: AgentConfig,
    out: StrPath | None = None,
    *,
    agent: type[Agent] | str | None = None,
    env: AnyEnv | None = None,
    encoder: EncoderMaker | None = None,
    resume: bool = False,
    overwrite: bool = False,
    buffer: Data | None = None,
    offline: bool | None = None,
    demonstrations: Data | None = None,
    callback: Callback | None = None,
    progress_bar: bool = False,
    backend: Backend | None = None,
    sources: Sequence[StrPath] = (),
) -> Agent:
    """Train an agent, keeping a run folder at `out` if it is given.

    Ctrl-C and SIGTERM write a checkpoint, then raise `KeyboardInterrupt`.

    Args:
        config: The settings.
        out: The run folder. It is refused if it holds a file with the name of one of a run's.
        agent: The class to train, unless it is `DQN` or `PPO`.
        env: An environment, or a function that makes one, in place of `config.env`.
        encoder: Makes your own network from the observation space.
        resume: Go on from the last checkpoint in `out`. Pass the same `agent`, `env` and `encoder`
            again, and any offline data or demonstrations that were not given as a path.
        overwrite: Replace the run in `out`.
        buffer: Steps to start from, or an empty buffer to fill: a replay, or its file or folder.
        offline: Sets the setting `offline`: learn from `buffer` alone.
        demonstrations: A replay, or its file or folder, that gives a share of every batch.
        callback: Gets a `Progress` about 200 times, and at least every five seconds. `False`
            from it ends the run.
        progress_bar: Show the progress on stderr.
        backend: For replaykit's own commands, which let SB3 or Ray's actors do the work.
        sources: Further files that the run was made from, and that `overwrite` must not replace.
    """
    kind = class_of(config) if agent is None else agent_class(agent)
    check_config(kind, config)
    if offline is not None and offline != is_offline(config):
        config = config.replace(offline=offline)
    if isinstance(env, str):
        config, env = config.replace(env=env), None
    if out is None and (resume or keeps_in_folder(config)):
        raise ValueError(f"{'resume' if resume else 'buffer_in_folder'} needs a run folder as out")
    if resume and overwrite:
        raise ValueError("a run is either resumed or overwritten: pass one of the two")
    if demonstrations is not None and not issubclass(kind, OffPolicyAgent):
        raise ValueError(f"{kind.__name__} learns only from its own play, not from demonstrations")
    backend = backend or Backend()
    start = Start(kind, backend.settings(kind, config, resume), env, encoder, offline)
    folder = None if out is None else backend.folder(out)
    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(folder.locked())
        replaced = []
        if folder and resume:
            trained = start.resumed(folder, buffer, demonstrations)
        else:
            if folder:
                read = *sources, *paths_of(buffer), *paths_of(demonstrations)
                replaced = folder.check_unused(overwrite=overwrite, sources=read)
            trained = start.new(buffer, demonstrations)
        stack.callback(trained.close)
        stack.callback(start.close)
        _check_ready(trained)
        backend.check(trained)
        listeners = [callback] if callback else []
        if folder and not resume:
            stack.enter_context(folder.beginning(trained, replaced))
            folder.describe(trained, start.data)  # first, so that a kill leaves a run to resume
        stack.enter_context(backend.running(trained, folder))
        if folder and resume:  # last, so that a refusal changes nothing
            folder.describe(trained, start.data)
        if progress_bar:
            listeners.append(stack.enter_context(show_progress()))
        # Once a first checkpoint holds the given buffer, the run no longer depends on its source.
        was_given = start.fills and (buffer is not None or "buffer" in start.data)
        is_first = folder is not None and not folder.checkpoint.exists()
        Supervisor(trained, folder, listeners).run(saves_first=is_first and was_given)
    return trained


def train_and_score(
    config: AgentConfig, out: StrPath | None = None, *, episodes: int = 10, **options: Any
) -> float:
    """`train(config, out, **options)`, then the mean return of `episodes` greedy episodes."""
    agent = train(config, out, **options)
    return float(np.mean(evaluate(agent, episodes, seed=config.seed, quiet=True)))


def _check_ready(agent: Agent) -> None:
    """Refuse what would otherwise fail only after the run's files were written."""
    config = agent.config
    if config.eval_every and not agent.environments.can_copy(config):
        raise ValueError("eval_every needs new environments: pass a function that makes one")
    if is_offline(config) and agent.buffer is None:
        raise ValueError("an offline run learns from data: pass it as buffer=, or --buffer")
    for role in ("demonstrations", *(["buffer"] if is_offline(config) else [])):
        if (replay := getattr(agent, role, None)) is not None and not len(replay):
            raise ValueError(f"there is no step in the {role} to learn from")
