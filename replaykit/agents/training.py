"""A whole run from a config: reports, checkpoints, interruption and resuming."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replaykit._files import StrPath
from replaykit.agents.base import Agent, says_stop
from replaykit.agents.config import AgentConfig, PPOConfig
from replaykit.agents.dqn import DQN
from replaykit.agents.evaluation import evaluate
from replaykit.agents.ppo import PPO
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.progress import Progress, show_progress
from replaykit.agents.runs.signals import deferring_signals
from replaykit.buffers import ReplayBuffer, load

AGENTS: dict[str, type[Agent]] = {"dqn": DQN, "ppo": PPO}
Callback = Callable[[Progress], Any]

# The saved weights and buffer mean something else under other values of these.
_FIXED = (
    *("env", "stack", "network", "features", "center_pixels", "hidden", "activation"),
    *("dueling", "clip_rewards"),
)
_REPORTS = 200  # to a run
_LONGEST_SILENCE = 5.0  # seconds


def train(
    config: AgentConfig,
    out: StrPath | None = None,
    *,
    resume: bool = False,
    buffer: ReplayBuffer | None = None,
    callback: Callback | None = None,
    progress_bar: bool = False,
) -> Agent:
    """Train the agent that `config` describes, keeping a run folder at `out` if it is given.

    `callback(progress)` is called about 200 times, and at least every five seconds; `False`
    from it ends the run. Ctrl-C and SIGTERM write a checkpoint, then raise `KeyboardInterrupt`.
    """
    if not isinstance(config, AgentConfig):
        raise ValueError(f"config must be a DQNConfig or a PPOConfig, not {config!r:.40}")
    if out is None and resume:
        raise ValueError("resume needs the run folder as out")
    folder = None if out is None else RunFolder(out)
    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(folder.locked())
        agent = open_agent(config, folder, resume, buffer)
        stack.callback(agent.close)
        if folder:
            folder.backend.unlink(missing_ok=True)
        listeners = [callback] if callback else []
        if progress_bar:
            listeners.append(stack.enter_context(show_progress()))
        supervise(agent, agent.learn, folder, listeners)
    return agent


def train_and_score(
    config: AgentConfig,
    out: StrPath | None = None,
    *,
    episodes: int = 10,
    callback: Callback | None = None,
) -> float:
    """`train`, then the mean return of `episodes` greedy episodes."""
    agent = train(config, out, callback=callback)
    return float(np.mean(evaluate(agent, episodes, seed=config.seed)))


def open_agent(
    config: AgentConfig, folder: RunFolder | None, resume: bool, buffer: ReplayBuffer | None
) -> Agent:
    """A new agent, or with `resume` the one at the folder's last checkpoint."""
    kind = AGENTS[config.algorithm]
    if folder and resume:
        if not (folder.config.exists() or folder.checkpoint.exists()):
            raise FileNotFoundError(f"there is no run to resume in {folder.path}")
        folder.recover()
        if folder.checkpoint.exists():
            return _resumed(kind, config, folder, buffer)
    if folder:
        folder.check_unused()
        folder.recover()
    return kind(None, config, buffer=buffer)


def load_for(config: AgentConfig, path: StrPath) -> ReplayBuffer:
    """A saved buffer. PPO records into it as it is, so there it gets the config's size."""
    capacity = config.buffer_size if isinstance(config, PPOConfig) else 0
    return load(path, capacity=capacity or None)


def supervise(
    agent: Agent,
    learn: Callable[..., Any],
    folder: RunFolder | None,
    listeners: Sequence[Callback] = (),
) -> None:
    """Run `learn(callback=...)`, which advances `agent`, with reports and checkpoints."""
    with contextlib.ExitStack() as stack:
        interrupted = threading.Event()
        if folder:
            metrics = folder.start(agent.config, agent.num_timesteps)
            stack.callback(metrics.close)
            listeners = [metrics.write, *listeners]
            interrupted = stack.enter_context(deferring_signals())
        watcher = _Watcher(agent, folder, listeners)
        learn(callback=lambda _: watcher.look() and not interrupted.is_set())
        watcher.report()
        watcher.checkpoint()
    if interrupted.is_set():
        raise KeyboardInterrupt


class _Watcher:
    """Decides when to report and when to write a checkpoint."""

    def __init__(self, agent: Agent, folder: RunFolder | None, listeners: Sequence[Callback]):
        self.agent, self.folder, self.listeners = agent, folder, listeners
        self.last = Progress.of(agent)
        self.saved_at = agent.seconds

    def look(self) -> bool:
        """Do what is due, and say whether to go on."""
        agent, go_on = self.agent, True
        if (
            int(agent.progress * _REPORTS) > int(self.last.fraction * _REPORTS)
            or agent.seconds - self.last.seconds >= _LONGEST_SILENCE
        ):
            go_on = self.report()
        period = 60 * agent.config.checkpoint_minutes
        if period and agent.seconds - self.saved_at >= period and agent.progress < 1:
            self.checkpoint()
        return go_on

    def report(self) -> bool:
        if self.agent.num_timesteps == self.last.steps:
            return True
        self.last = Progress.of(self.agent)
        answers = [listener(self.last) for listener in self.listeners]
        return not any(map(says_stop, answers))

    def checkpoint(self) -> None:
        if self.folder:
            self.folder.save(self.agent.num_timesteps, self.agent.save, self.agent.buffer)
            self.folder.plot(self.agent.config)
            self.saved_at = self.agent.seconds


def _resumed(
    kind: type[Agent], config: AgentConfig, folder: RunFolder, recorded: ReplayBuffer | None
) -> Agent:
    saved = kind.load(folder.checkpoint, device="cpu").config
    for name in _FIXED:
        if (was := getattr(saved, name, None)) != (now := getattr(config, name, None)):
            raise ValueError(f"{name} cannot change on resuming: it was {was!r}, not {now!r}")
    # The run's own buffer already holds the recording that it started from.
    buffer = load_for(config, folder.buffer) if folder.buffer.exists() else recorded
    if buffer is None and saved.buffer_size:
        raise FileNotFoundError(f"{folder.buffer} is missing: put it back, or pass --buffer")
    return kind.load(folder.checkpoint, buffer=buffer, **dataclasses.asdict(config))
