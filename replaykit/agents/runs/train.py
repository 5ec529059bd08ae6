"""A whole run from a config: its agent, its data and its folder, begun anew or resumed."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaykit._files import StrPath
from replaykit.agents import names
from replaykit.agents.agent import Agent, agent_class, check_config, class_for, class_of
from replaykit.agents.checkpoint import Checkpoint
from replaykit.agents.config import OF_AN_ID, AgentConfig, AnyEnv, explicit
from replaykit.agents.data import writes_folder
from replaykit.agents.evaluate import evaluate
from replaykit.agents.networks.encoders import EncoderMaker
from replaykit.agents.off_policy import OffPolicyAgent
from replaykit.agents.runs.backend import Backend
from replaykit.agents.runs.config_file import read_config
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.given_data import (
    Data,
    DataName,
    opened,
    opened_again,
    paths_of,
    reopened,
)
from replaykit.agents.runs.progress import show_progress
from replaykit.agents.runs.supervisor import Callback, Supervisor
from replaykit.agents.settings import rules_of
from replaykit.buffers import Replay, ReplayBuffer, load
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.transfer import make, transfer
from replaykit.envs.factory import find_spec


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
    if offline is not None and offline != getattr(config, "offline", False):
        config = config.replace(offline=offline)
    if isinstance(env, str):
        config, env = config.replace(env=env), None
    if out is None and (resume or getattr(config, "buffer_in_folder", False)):
        raise ValueError(f"{'resume' if resume else 'buffer_in_folder'} needs a run folder as out")
    if resume and overwrite:
        raise ValueError("a run is either resumed or overwritten: pass one of the two")
    if demonstrations is not None and not issubclass(kind, OffPolicyAgent):
        raise ValueError(f"{kind.__name__} learns only from its own play, not from demonstrations")
    backend = backend or Backend()
    start = _Start(kind, backend.settings(kind, config, resume), env, encoder)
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
            stack.enter_context(folder.beginning(replaced))
        if folder:
            folder.describe(trained, start.data)
        stack.enter_context(backend.running(trained, folder))
        if progress_bar:
            listeners.append(stack.enter_context(show_progress()))
        # Once a first checkpoint holds the recording, the run no longer depends on its source.
        is_first = folder is not None and not folder.checkpoint.exists()
        Supervisor(trained, folder, listeners).run(saves_first=is_first and start.has_recording)
    return trained


def train_and_score(
    config: AgentConfig, out: StrPath | None = None, *, episodes: int = 10, **options: Any
) -> float:
    """`train(config, out, **options)`, then the mean return of `episodes` greedy episodes."""
    agent = train(config, out, **options)
    return float(np.mean(evaluate(agent, episodes, seed=config.seed, quiet=True)))


@dataclasses.dataclass
class _Start:
    """Makes a run's agent, with its data.

    Attributes:
        data: The names of that data, by the argument that it was given as.
    """

    kind: type[Agent]
    config: AgentConfig
    env: AnyEnv | None
    encoder: EncoderMaker | None
    data: dict[str, DataName] = dataclasses.field(default_factory=dict)
    writer: ReplayBuffer | None = None  # of a user's folder, if it was opened here

    @property
    def fills(self) -> bool:
        """Whether the agent adds its steps to its buffer."""
        return not getattr(self.config, "offline", False)

    @property
    def has_recording(self) -> bool:
        return self.fills and bool(self.data.get("buffer", DataName()).name)

    def new(self, buffer: Data | None, demonstrations: Data | None) -> Agent:
        """The agent of a run that begins."""
        replays = {}
        for role, given in {"buffer": buffer, "demonstrations": demonstrations}.items():
            if given is not None:
                fills = self.fills and role == "buffer"
                replays[role], self.data[role] = opened(role, given, fills=fills)
        if isinstance(buffer, str | os.PathLike):
            replays["buffer"] = self._from_disk(replays["buffer"])
        agent = self.kind(self.env, self.config, encoder=self.encoder, **replays)
        if self.fills and writes_folder(agent.buffer):
            place = os.path.abspath(agent.buffer.path)
            self.data["buffer"] = dataclasses.replace(self.data["buffer"], folder=place)
        self.data = {role: name for role, name in self.data.items() if name.entry()}
        return agent

    def resumed(self, folder: RunFolder, buffer: Data | None, demonstrations: Data | None) -> Agent:
        """The agent of the run in `folder`, with all that the run began with."""
        folder.check_resumable()
        checkpoint = Checkpoint(folder.checkpoint) if folder.checkpoint.exists() else None
        begun = read_config(folder.config) if folder.config.exists() else None
        self.data = dict(begun.data) if begun else {}
        if checkpoint:
            class_for(checkpoint, self.kind)
            checkpoint.check_encoder(self.encoder)
            with checkpoint.blamed():
                before = self.kind.config_class().replace(**checkpoint.settings)
        elif begun and names.is_same(begun.algorithm or "", self.kind.algorithm):
            before = self.kind.config_class().replace(**begun.settings_for(self.kind))
        else:
            held = begun and begun.algorithm
            raise ValueError(f"{folder.path} holds a run of {held}, not of {self.kind.algorithm}")
        self._check_goes_on(before, folder)
        folder.recover()
        replays = {}
        if saved := self.data.get("demonstrations"):
            role = "demonstrations"
            replays[role] = opened_again(role, demonstrations, saved, fills=False)
        elif demonstrations is not None:
            raise ValueError("demonstrations cannot change on resuming: the run has none")
        expected = checkpoint is not None and bool(checkpoint.settings.get("buffer_size"))
        if (replay := self._buffer_again(folder, buffer, expected)) is not None:
            replays["buffer"] = replay
        if not checkpoint:
            return self.kind(self.env, self.config, encoder=self.encoder, **replays)
        settings = {name: value for name, value in vars(self.config).items() if name != "env"}
        agent = self.kind.load(
            checkpoint.path, self.env, encoder=self.encoder, **replays, **settings
        )
        _check_unchanged(before, agent.config)  # only now is it known which id describes `env`
        return agent

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()

    def _check_goes_on(self, saved: AgentConfig, folder: RunFolder) -> None:
        """Refuse settings with which a run that had the `saved` ones cannot go on."""
        if self.encoder is not None:
            self.config = self.config.with_own_encoder()
        if getattr(saved, "offline", False):  # it is part of the data that the run began with
            self.config = self.config.replace(offline=True)
        if self.env is None and not saved.env and self.fills:
            raise ValueError(f"the run in {folder.path} has your own environment: pass it as env=")
        if self.env is None and self.config.env:
            find_spec(self.config.env)  # it imports the id's module, so that its protocol is known
        now = self.config if self.env is None else self.config.replace(env=saved.env)
        _check_unchanged(saved, now)

    def _buffer_again(self, folder: RunFolder, given: Data | None, expected: bool) -> Replay | None:
        """What a resumed agent gets as `buffer`. The run's own steps hold its recording already."""
        saved = self.data.get("buffer", DataName())
        if saved.folder:
            return self._filled_folder(saved.folder, given)
        if self.fills and folder.checkpoint.exists():
            if (is_kept := folder.keeps_its_steps(self.config)) or folder.buffer.exists():
                if saved.name and isinstance(given, str | os.PathLike):
                    opened_again("buffer", given, saved, fills=False)  # other steps are refused
                return None if is_kept else self._from_disk(load(folder.buffer))
            if given is None and expected:
                place = getattr(self.config, "buffer_in_folder", False)
                lost = folder.buffer_folder if place else folder.buffer
                raise FileNotFoundError(f"{lost} is missing: put it back, or pass --buffer")
        elif saved.name:
            return self._from_disk(opened_again("buffer", given, saved, fills=self.fills))
        if given is None:
            return None
        replay, name = opened("buffer", given, fills=self.fills)
        self.data |= {"buffer": name} if name.name and not saved.name else {}
        return replay if replay is given else self._from_disk(replay)

    def _filled_folder(self, place: str, given: Data | None) -> ReplayBuffer:
        """The user's folder that the run has been filling."""
        is_open = isinstance(given, ReplayBuffer) and writes_folder(given)
        if not os.path.isdir(place):
            raise FileNotFoundError(f"the run keeps its steps in {place}, which is missing")
        if given is not None and not any(os.path.samefile(x, place) for x in paths_of(given)):
            raise ValueError(f"buffer cannot change on resuming: the run fills {place}")
        buffer = given if is_open else self._from_disk(reopened(place))
        assert isinstance(buffer, ReplayBuffer)
        if issubclass(self.kind, OffPolicyAgent):
            if getattr(self.config, "prioritized", False) != buffer.prioritized:
                raise ValueError(f"prioritized must be {buffer.prioritized} to go on in {place}")
            alpha = {"alpha": buffer.alpha} if buffer.prioritized else {}
            self.config = self.config.replace(buffer_size=buffer.capacity, **alpha)
        return buffer

    def _from_disk(self, replay: Replay) -> Replay:
        """A buffer that was read for this run, ready to be filled without losing a step."""
        if not (self.fills and isinstance(replay, ReplayBuffer)):
            return replay
        if writes_folder(replay):
            self.writer = replay
            return replay
        size = getattr(self.config, "buffer_size", 0)
        if 0 < size < len(replay):
            self.config = self.config.replace(buffer_size=(size := len(replay)))
        if size in (0, replay.capacity) or issubclass(self.kind, OffPolicyAgent):
            return replay
        larger = make(Reader(replay).spec, size, like=replay)  # the agent records into it as it is
        transfer(replay, larger)
        return larger


def _check_ready(agent: Agent) -> None:
    """Refuse what would otherwise fail only after the run's files were written."""
    config = agent.config
    if config.eval_every and not agent.environments.can_copy(config):
        raise ValueError("eval_every needs new environments: pass a function that makes one")
    if getattr(config, "offline", False) and agent.buffer is None:
        raise ValueError("an offline run learns from data: pass it as buffer=, or --buffer")
    for role in ("demonstrations", *(["buffer"] if getattr(config, "offline", False) else [])):
        if (replay := getattr(agent, role, None)) is not None and not len(replay):
            raise ValueError(f"there is no step in the {role} to learn from")


def _check_unchanged(saved: AgentConfig, config: AgentConfig) -> None:
    """The saved weights and steps mean something else under other values of some settings."""
    before, after = explicit(saved), explicit(config)
    for name, rule in rules_of(type(saved)).items():
        if (rule.fixed or name in OF_AN_ID) and (was := before[name]) != (now := after[name]):
            raise ValueError(f"{name} cannot change on resuming: it was {was!r}, not {now!r}")
