"""The folder of one run, kept so that it can be resumed whenever the process dies."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from replaykit._files import StrPath, expanded
from replaykit.agents.base import CHECKPOINT
from replaykit.agents.config import AgentConfig
from replaykit.agents.runs.checkpoint import read_checkpoint
from replaykit.agents.runs.config_file import write_config
from replaykit.agents.runs.metrics import MetricsLog, plot_curve, read_metrics
from replaykit.buffers import ReplayBuffer


class RunFolder:
    """`config.toml`, `metrics.csv`, `curve.png`, `checkpoint.pt` and `buffer.pkl`."""

    def __init__(self, path: StrPath) -> None:
        self.path = expanded(path)
        self.config = self.path / "config.toml"
        self.checkpoint = self.path / CHECKPOINT
        self.buffer = self.path / "buffer.pkl"
        self.curve = self.path / "curve.png"
        self.backend = self.path / "backend.txt"  # only while SB3 does the training

    def check_unused(self) -> None:
        for path in (self.checkpoint, self.buffer):
            if path.exists():
                raise FileExistsError(
                    f"{self.path} already holds a {path.name}: choose another --out"
                    + (", or pass --resume" if path is self.checkpoint else "")
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and keep other runs out. The lock dies with the process."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, and a run needs a folder")
        new = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with _lock(self.path):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    for path in new:
                        path.rmdir()  # succeeds only if the run never started

    def start(self, config: AgentConfig, steps: int = 0) -> MetricsLog:
        """Write the config, and open the metrics of a run that stands at `steps`."""
        metrics = MetricsLog(self.path, steps)
        write_config(config, self.config)
        return metrics

    def save(self, steps: int, save: Callable[[Path], None], buffer: ReplayBuffer | None) -> None:
        """Write a checkpoint with `save`, and the buffer that belongs to it.

        Two files cannot be replaced at once. So the buffer waits under another name, the
        checkpoint commits both, and `recover` finishes or undoes what a kill left between.
        """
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

    def plot(self, config: AgentConfig) -> None:
        title = f"{config.algorithm.upper()} on {config.env}, seed {config.seed}"
        plot_curve(read_metrics(self.path / "metrics.csv"), title, self.curve)

    def _pending(self, steps: int) -> Path:
        return self.path / f".pending-{steps}.pkl"


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError(f"another run is training in {folder}") from None
            except OSError:  # some network file systems have no locks
                pass
        yield
