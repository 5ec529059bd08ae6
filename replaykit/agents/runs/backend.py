"""Who plays and updates in a run."""

import contextlib
from collections.abc import Iterator

from replaykit._files import StrPath
from replaykit.agents.agent import Agent
from replaykit.agents.config import AgentConfig
from replaykit.agents.data import writes_folder
from replaykit.agents.off_policy import is_offline, keeps_in_folder
from replaykit.agents.runs.folder import RunFolder


class Backend:
    """Lets the agent itself play and update. SB3 and Ray's actors each have a subclass."""

    def settings(self, kind: type[Agent], config: AgentConfig, resume: bool) -> AgentConfig:
        """`config` as this backend will follow it for `kind`. `ValueError` if it cannot."""
        return config

    def check(self, agent: Agent) -> None:
        """Refuse an agent whose data this backend would leave out."""

    def folder(self, path: StrPath) -> RunFolder:
        return RunFolder(path)

    @contextlib.contextmanager
    def running(self, agent: Agent, folder: RunFolder | None) -> Iterator[None]:
        """Take over from `agent` for the block, in which its `learn` is called."""
        if folder:
            folder.backend.unlink(missing_ok=True)
        with folder.keeping(agent) if folder else contextlib.nullcontext():
            yield


def check_plain_data(agent: Agent, backend: str) -> None:
    """Refuse data that `backend` would leave out, as it learns only from a buffer of its own."""
    if is_offline(agent.config):
        raise ValueError(f"{backend} cannot learn offline")
    if getattr(agent, "demonstrations", None) is not None:
        raise ValueError(f"{backend} cannot learn from demonstrations")
    if keeps_in_folder(agent.config) or writes_folder(agent.buffer):
        raise ValueError(f"{backend} keeps no buffer in a folder: turn buffer_in_folder off")
