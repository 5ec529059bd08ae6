"""Who plays and updates in a run."""

import contextlib
from collections.abc import Iterator
from typing import Any

from replaykit._files import StrPath
from replaykit.agents.config import AgentConfig
from replaykit.agents.runs.folder import RunFolder, keeps_in_folder


class Backend:
    """By default the agent does both. Stable-Baselines3 and Ray's actors each have a subclass."""

    agent_class: Any = None  # in place of the algorithm's own

    def settings(self, config: AgentConfig, resume: bool) -> AgentConfig:
        """`config` as this backend will follow it. `ValueError` if it cannot."""
        return config

    def folder(self, path: StrPath) -> RunFolder:
        return RunFolder(path)

    @contextlib.contextmanager
    def running(self, agent: Any, folder: Any) -> Iterator[None]:
        """Take over from `agent` for the block, in which its `learn` is called."""
        if folder:
            folder.backend.unlink(missing_ok=True)
        with folder.keeping(agent) if keeps_in_folder(agent.config) else contextlib.nullcontext():
            yield
