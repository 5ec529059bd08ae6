"""A whole run from a config: reports, evaluations, checkpoints, interruption and resuming."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replaykit._files import StrPath
from replaykit.agents.agent import Agent, says_stop
from replaykit.agents.checkpoint import Checkpoint
from replaykit.agents.config import OF_AN_ID, AgentConfig, explicit, with_encoder
from replaykit.agents.dqn import DQN
from replaykit.agents.environments import AnyEnv
from replaykit.agents.evaluate import Evaluation, evaluate
from replaykit.agents.interrupts import deferring_signals
from replaykit.agents.networks.encoders import EncoderMaker
from replaykit.agents.ppo import PPO
from replaykit.agents.runs.backend import Backend
from replaykit.agents.runs.folder import RunFolder, keeps_in_folder
from replaykit.agents.runs.progress import Progress, show_progress
from replaykit.buffers import ReplayBuffer
from replaykit.envs.factory import find_spec
from replaykit.wrappers.describe import env_id

AGENTS: dict[str, type[Agent]] = {"dqn": DQN, "ppo": PPO}
Callback = Callable[[Progress], Any]

# The saved weights and buffer mean something else under other values of these.
_FIXED = (
    *("env", *OF_AN_ID, "stack", "clip_rewards", "terminal_on_life_loss"),
    *("network", "features", "center_pixels", "hidden", "activation"),
    *("dueling", "streams", "quantiles", "layer_norm", "buffer_in_folder"),
)
_REPORTS = 200  # to a run
_LONGEST_SILENCE = 5.0  # seconds

_log = logging.getLogger("replaykit.agents")


def train(
    config: AgentConfig,
    out: StrPath | None = None,
    *,
    env: AnyEnv | None = None,
    encoder: EncoderMaker | None = None,
    resume: bool = False,
    buffer: ReplayBuffer | None = None,
    callback: Callback | None = None,
    progress_bar: bool = False,
    backend: Backend | None = None,
) -> Agent:
    """Train the agent that `config` describes, keeping a run folder at `out` if it is given.

    Ctrl-C and SIGTERM write a checkpoint, then raise `KeyboardInterrupt`.

    Args:
        env: An environment, or a function that makes one, in place of `config.env`.
        encoder: Makes your own network from the observation space.
        resume: Go on from the last checkpoint in `out`. Pass the same `env` and `encoder` again.
        callback: Gets a `Progress` about 200 times, and at least every five seconds. `False`
            from it ends the run.
        backend: For replaykit's own commands, which let SB3 or Ray's actors do the work.
    """
    if not isinstance(config, AgentConfig):
        raise ValueError(f"config must be a DQNConfig or a PPOConfig, not {config!r:.40}")
    if out is None and resume:
        raise ValueError("resume needs the run folder as out")
    if out is None and keeps_in_folder(config):
        raise ValueError("buffer_in_folder needs a run folder as out")
    if isinstance(env, str):
        config, env = config.replace(env=env), None
    backend = backend or Backend()
    config = backend.settings(config, resume)
    kind = backend.agent_class or AGENTS[config.algorithm]
    folder = None if out is None else backend.folder(out)
    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(folder.locked())
        if folder and folder.open(resume):
            agent = _resumed(kind, config, folder, env, encoder, buffer)
        else:
            agent = kind(env, config, encoder=encoder, buffer=buffer)
        stack.callback(agent.close)
        if agent.config.eval_every and not agent.environments.can_copy(agent.config):
            raise ValueError("eval_every needs new environments: pass a function that makes one")
        stack.enter_context(backend.running(agent, folder))
        listeners = [callback] if callback else []
        if progress_bar:
            listeners.append(stack.enter_context(show_progress()))
        _Supervisor(agent, folder, listeners).run()
    return agent


def train_and_score(
    config: AgentConfig,
    out: StrPath | None = None,
    *,
    episodes: int = 10,
    callback: Callback | None = None,
    env: AnyEnv | None = None,
    encoder: EncoderMaker | None = None,
) -> float:
    """`train`, then the mean return of `episodes` greedy episodes."""
    agent = train(config, out, callback=callback, env=env, encoder=encoder)
    return float(np.mean(evaluate(agent, episodes, seed=config.seed, quiet=True)))


class _Supervisor:
    """Runs `agent.learn`, and decides when to report, to evaluate and to write a checkpoint."""

    def __init__(self, agent: Agent, folder: RunFolder | None, listeners: Sequence[Callback]):
        self.agent, self.folder, self.listeners = agent, folder, list(listeners)
        self.last = Progress.of(agent)
        self.saved_at, self.evaluated_at = agent.seconds, 0
        self.interrupted = threading.Event()
        self.doubted = False

    def run(self) -> None:
        agent = self.agent
        with contextlib.ExitStack() as stack:
            if self.folder:
                self.records = self.folder.start(agent.config, agent.num_timesteps, _names(agent))
                stack.callback(self.records.close)
                self.listeners.insert(0, self.records.write)
                self.interrupted = stack.enter_context(deferring_signals())
                for row in self.records.evaluations.rows[-1:]:
                    self.evaluated_at = int(row["steps"])
            agent.learn(callback=lambda _: self._look() and not self.interrupted.is_set())
            self._evaluate()  # a resumed run may owe only its last one
            self._report()
            self._checkpoint()
        if self.interrupted.is_set():
            raise KeyboardInterrupt

    def _look(self) -> bool:
        """Do what is due, and say whether to go on."""
        agent, go_on = self.agent, True
        if (
            self._evaluate()
            or int(agent.progress * _REPORTS) > int(self.last.fraction * _REPORTS)
            or agent.seconds - self.last.seconds >= _LONGEST_SILENCE
        ):
            go_on = self._report()
        period = 60 * agent.config.checkpoint_minutes
        if period and agent.seconds - self.saved_at >= period and agent.progress < 1:
            self._checkpoint()
        return go_on

    def _evaluate(self) -> bool:
        """Evaluate if it is time to, and say whether it did."""
        agent, config, steps = self.agent, self.agent.config, self.agent.num_timesteps
        if not config.eval_every or steps == self.evaluated_at or self.interrupted.is_set():
            return False
        passed_a_mark = steps // config.eval_every > self.evaluated_at // config.eval_every
        if not passed_a_mark and agent.progress < 1:
            return False
        began, games = time.monotonic(), Evaluation(agent, config.eval_episodes, config.seed)
        finished = games.run(stop=self.interrupted.is_set)
        if agent.started is not None:  # this time is not training, and `minutes` does not count it
            agent.started += time.monotonic() - began
        if not finished:
            return False
        self.evaluated_at, agent.stats["eval_return"] = steps, float(np.mean(games.returns))
        if self.folder:
            self.records.write_evaluation(steps, agent.seconds, games.returns, games.cut_short)
        for doubt in () if self.doubted else games.doubts():
            _log.warning("At step %d, %s.", steps, doubt)
            self.doubted = True
        return True

    def _report(self) -> bool:
        if self.agent.num_timesteps == self.last.steps:
            return True
        self.last = Progress.of(self.agent)
        answers = [listener(self.last) for listener in self.listeners]
        return not any(map(says_stop, answers))

    def _checkpoint(self) -> None:
        if self.folder:
            self.folder.save(self.agent.num_timesteps, self.agent.save, self.agent.buffer)
            self.folder.plot(self.agent.config, self.records)
            self.saved_at = self.agent.seconds


def _resumed(
    kind: type[Agent], config: AgentConfig, folder: RunFolder, env: Any, encoder: Any, recorded: Any
) -> Agent:
    checkpoint = Checkpoint(folder.checkpoint, kind.config_class)
    checkpoint.check_encoder(encoder)
    saved, config = checkpoint.config, with_encoder(config, encoder)
    if env is None and not saved.env:
        raise ValueError(f"the run in {folder.path} has your own environment: pass it as env=")
    if env is None and config.env:
        find_spec(config.env)  # it imports the id's module, so that the id's protocol is known
    _check_unchanged(saved, config if env is None else config.replace(env=saved.env))
    settings = dataclasses.asdict(config)
    del settings["env"]
    buffer = folder.saved_buffer(config, recorded, expected=bool(saved.buffer_size))
    agent = kind.load(folder.checkpoint, env, encoder=encoder, buffer=buffer, **settings)
    _check_unchanged(saved, agent.config)  # only now is it known which id describes `env`
    return agent


def _check_unchanged(saved: AgentConfig, config: AgentConfig) -> None:
    before, after = explicit(saved), explicit(config)
    for name in _FIXED:
        if (was := before.get(name)) != (now := after.get(name)):
            raise ValueError(f"{name} cannot change on resuming: it was {was!r}, not {now!r}")


def _names(agent: Agent) -> dict[str, str]:
    """What to call the user's own parts in a comparison of runs."""
    names = {}
    if not agent.config.env:
        base: Any = agent.env.unwrapped
        single = getattr(base, "envs", [base])[0].unwrapped
        names["env"] = env_id(agent.env) or type(single).__name__
    if agent.make_encoder:
        module = type(agent.network.encoder.module).__name__
        name = getattr(agent.make_encoder, "__name__", module)
        names["encoder"] = name if name.isidentifier() else module
    return names
