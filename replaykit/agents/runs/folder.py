"""The folder of one run, kept so that it can be resumed whenever the process dies."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from replaykit._files import StrPath, atomic_path, expanded, locked
from replaykit.agents.checkpoint import CHECKPOINT, read_checkpoint
from replaykit.agents.config import AgentConfig, DQNConfig, PPOConfig
from replaykit.agents.data import open_buffer
from replaykit.agents.runs.config_file import write_config
from replaykit.agents.runs.metrics import Records, plot_curve
from replaykit.buffers import ReplayBuffer, load
from replaykit.buffers.inside.transfer import transfer

_log = logging.getLogger("replaykit.agents")


class RunFolder:
    """`config.toml`, `metrics.csv`, `curve.png`, `checkpoint.pt`, `buffer.pkl` and a few more."""

    def __init__(self, path: StrPath) -> None:
        self.path = expanded(path)
        self.config = self.path / "config.toml"
        self.checkpoint = self.path / CHECKPOINT
        self.buffer = self.path / "buffer.pkl"
        self.buffer_folder = self.path / "buffer"  # in its place, with `buffer_in_folder`
        self.curve = self.path / "curve.png"
        self.backend = self.path / "backend.txt"  # only while SB3 does the training
        self.names = self.path / "names.json"  # of a user's own environment and encoder

    @property
    def has_run(self) -> bool:
        return self.config.exists() or self.checkpoint.exists()

    def check_unused(self, resume: bool = False) -> None:
        # A run that died before its first checkpoint starts again, and may empty its own folder.
        for path in (self.checkpoint, self.buffer, *([] if resume else [self.buffer_folder])):
            if path.exists():
                raise FileExistsError(
                    f"{self.path} already holds a {path.name}: choose another --out"
                    + (", or pass --resume" if self.has_run and path is not self.buffer else "")
                )

    def open(self, resume: bool) -> bool:
        """Make the locked folder ready for a run, and say if it goes on from a checkpoint."""
        if resume and not self.has_run:
            raise FileNotFoundError(f"there is no run to resume in {self.path}")
        goes_on = resume and self.checkpoint.exists()
        if not goes_on:
            self.check_unused(resume)
        self.recover()
        return goes_on

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and keep other runs out. The lock dies with the process."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, and a run needs a folder")
        new = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with locked(self.path / ".lock", f"another run is training in {self.path}"):
                yield
        finally:
            with contextlib.suppress(OSError):
                for path in new:
                    path.rmdir()  # succeeds only if the run never started

    def start(self, config: AgentConfig, steps: int, names: dict[str, str]) -> Records:
        """Write the config, and open the records of a run that stands at `steps`."""
        records = Records(self.path, steps)
        write_config(config, self.config)
        if names:
            with atomic_path(self.names) as temporary:
                temporary.write_text(json.dumps(names), encoding="utf-8")
        else:
            self.names.unlink(missing_ok=True)
        return records

    def saved_buffer(self, config: AgentConfig, recorded: Any, *, expected: bool) -> Any:
        """The buffer to resume with. The run's own already holds the recording it started from."""
        path = self.buffer_folder if keeps_in_folder(config) else self.buffer
        if path.exists():
            return load_for(config, path) if path is self.buffer else None  # see `keeping`
        if recorded is None and expected:
            raise FileNotFoundError(f"{path} is missing: put it back, or pass --buffer")
        return recorded

    @contextlib.contextmanager
    def keeping(self, agent: Any) -> Iterator[None]:
        """Let `agent` train on the buffer in this folder, which takes over any steps it has."""
        spaces = agent.observation_space, agent.action_space
        with open_buffer(agent.config, spaces, self.buffer_folder) as buffer:
            if not self.checkpoint.exists():
                buffer.clear()
            transfer(agent.buffer, buffer)
            agent.buffer = buffer
            yield
        agent.buffer = load(self.buffer_folder)  # learning on must not change the run

    def save(self, steps: int, save: Callable[[Path], None], buffer: ReplayBuffer | None) -> None:
        """Write a checkpoint with `save`, and the buffer that belongs to it.

        Two files cannot be replaced at once. So the buffer waits under another name, the
        checkpoint commits both, and `recover` finishes or undoes what a kill left between.
        """
        if buffer is not None and buffer.path == Path(os.path.abspath(self.buffer_folder)):
            buffer.flush()  # it needs no commit: steps from after the checkpoint are true ones too
            buffer = None
        if buffer is not None:
            buffer.save(self._pending(steps))
        save(self.checkpoint)
        if buffer is not None:
            os.replace(self._pending(steps), self.buffer)

    def recover(self) -> None:
        """Make `buffer.pkl` the buffer of the checkpoint, and delete unfinished files."""
        if self.checkpoint.exists():
            committed = self._pending(read_checkpoint(self.checkpoint).get("steps", -1))
            if committed.exists():
                os.replace(committed, self.buffer)
        for pattern in (".pending-*.pkl", "..pending-*.pkl.part-*"):
            for leftover in self.path.glob(pattern):
                leftover.unlink()

    def plot(self, config: AgentConfig, records: Records) -> None:
        title = (
            f"{config.algorithm.upper()} on {config.env or 'an environment'}, seed {config.seed}"
        )
        try:
            plot_curve(records, title, self.curve)
        except OSError as error:  # a picture viewer may hold it, and the next checkpoint draws anew
            _log.warning("The run goes on without its chart: %s", error)

    def _pending(self, steps: int) -> Path:
        return self.path / f".pending-{steps}.pkl"


def keeps_in_folder(config: AgentConfig) -> bool:
    return isinstance(config, DQNConfig) and config.buffer_in_folder


def load_for(config: AgentConfig, path: StrPath) -> ReplayBuffer:
    """A saved buffer. PPO records into it as it is, so there it gets the config's size."""
    capacity = config.buffer_size if isinstance(config, PPOConfig) else 0
    return load(path, capacity=capacity or None)
