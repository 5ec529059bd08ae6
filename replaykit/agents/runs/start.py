"""Making the agent of a run, with its data: anew, or from what its folder holds."""

import dataclasses
import os
from typing import Any

from replaykit.agents import names
from replaykit.agents.agent import Agent, class_for
from replaykit.agents.checkpoint import Checkpoint
from replaykit.agents.config import OF_AN_ID, AgentConfig, AnyEnv, explicit
from replaykit.agents.data import writes_folder
from replaykit.agents.networks.encoders import EncoderMaker
from replaykit.agents.off_policy import OffPolicyAgent, is_offline, keeps_in_folder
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
from replaykit.agents.settings import rules_of
from replaykit.buffers import PrioritizedReplayBuffer, Replay, ReplayBuffer, load
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.transfer import make, transfer
from replaykit.envs.factory import find_spec


@dataclasses.dataclass
class Start:
    """Makes a run's agent, with its data.

    Attributes:
        offline: The argument of `train`. Without it, a run that resumes stays as it was.
        data: The names of that data, by the argument that it was given as.
    """

    kind: type[Agent]
    config: AgentConfig
    env: AnyEnv | None
    encoder: EncoderMaker | None
    offline: bool | None = None
    data: dict[str, DataName] = dataclasses.field(default_factory=dict)
    writer: ReplayBuffer | None = None  # of a user's folder, if it was opened here

    @property
    def fills(self) -> bool:
        """Whether the agent adds its steps to its buffer."""
        return not is_offline(self.config)

    def new(self, buffer: Data | None, demonstrations: Data | None) -> Agent:
        """The agent of a run that begins."""
        replays: dict[str, Any] = {}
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
        replays: dict[str, Any] = {}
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
        """Give up the folder that was opened for the run, if any."""
        if self.writer is not None:
            self.writer.close()

    def _check_goes_on(self, saved: AgentConfig, folder: RunFolder) -> None:
        """Refuse settings with which a run that had the `saved` ones cannot go on."""
        if self.encoder is not None:
            self.config = self.config.with_own_encoder()
        if is_offline(saved) and self.offline is None:
            self.config = self.config.replace(offline=True)
        if folder.keeps_its_steps(self.config):  # opened with less room, it would lose some
            sizes = (getattr(config, "buffer_size", 0) for config in (saved, self.config))
            self.config = self.config.replace(buffer_size=max(sizes))
        if self.env is None and not saved.env and (self.fills or "env" in folder.own_parts()):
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
                lost = folder.buffer_folder if keeps_in_folder(self.config) else folder.buffer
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
            alpha = {"alpha": buffer.alpha} if isinstance(buffer, PrioritizedReplayBuffer) else {}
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


def _check_unchanged(saved: AgentConfig, config: AgentConfig) -> None:
    """Refuse a change of the settings that the saved weights and steps depend on."""
    before, after = explicit(saved), explicit(config)
    for name, rule in rules_of(type(saved)).items():
        if (rule.fixed or name in OF_AN_ID) and (was := before[name]) != (now := after[name]):
            raise ValueError(f"{name} cannot change on resuming: it was {was!r}, not {now!r}")
