"""The folder of one run, kept so that it can be resumed whenever the process dies."""

import contextlib
import errno
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from replaykit._files import StrPath, atomic_path, expanded, locked, made_folder, read_text
from replaykit._outputs import check_in_folder, remove_all
from replaykit.agents import names
from replaykit.agents.agent import Agent
from replaykit.agents.checkpoint import CHECKPOINT, read_checkpoint
from replaykit.agents.config import AgentConfig
from replaykit.agents.data import new_buffer, writes_folder
from replaykit.agents.off_policy import OffPolicyAgent, is_offline, keeps_in_folder
from replaykit.agents.runs.config_file import CONFIG, read_config, write_config
from replaykit.agents.runs.given_data import DataName
from replaykit.agents.runs.metrics import METRICS, Records, is_metrics, plot_curve
from replaykit.agents.seeding import seeded_torch
from replaykit.buffers import load
from replaykit.buffers.folder.listing import is_buffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.transfer import transfer
from replaykit.snapshot.errors import reading
from replaykit.wrappers.describe import env_id

# Every name in the folder that a run writes or deletes. Anything else there is left alone.
_NAMES = (
    *(CONFIG, CHECKPOINT, "buffer.pkl", "buffer", "shards", ".pending-*.pkl"),
    *("metrics.csv", "metrics-complete.csv", "evaluations.csv", "evaluations-complete.csv"),
    *("curve.png", "tensorboard", "backend.txt", "names.json"),
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_log = logging.getLogger("replaykit.agents")


class RunFolder:
    """`config.toml`, `metrics.csv`, `curve.png`, `checkpoint.pt`, `buffer.pkl` and a few more."""

    def __init__(self, path: StrPath) -> None:
        self.path = expanded(path)
        self.config = self.path / CONFIG
        self.checkpoint = self.path / CHECKPOINT
        self.buffer = self.path / "buffer.pkl"
        self.buffer_folder = self.path / "buffer"  # in its place, with `buffer_in_folder`
        self.shards = self.path / "shards"  # in its place, with actors
        self.curve = self.path / "curve.png"
        self.backend = self.path / "backend.txt"  # only while SB3 does the training
        self.names = self.path / "names.json"  # of a user's own environment and encoder

    @property
    def has_run(self) -> bool:
        """Whether a run has begun here, which a user's own files of the same names do not show."""
        with contextlib.suppress(OSError, ValueError):
            if self.checkpoint.exists():
                return self.config.exists() or bool(read_checkpoint(self.checkpoint))
            metrics = self.path / METRICS
            is_ours = is_metrics(metrics) or not metrics.exists()
            return is_ours and read_config(self.config).of_a_run
        return False

    def files(self) -> list[Path]:
        """What the run has written here."""
        return [path for name in _NAMES for path in self.path.glob(name)]

    def check_unused(self, *, overwrite: bool, sources: Iterable[StrPath]) -> list[Path]:
        """Refuse to begin a run over other files. Returns those that `overwrite` gives up."""
        return check_in_folder(
            self.path, _NAMES, overwrite=overwrite, sources=sources, resumable=self.has_run
        )

    def check_resumable(self) -> None:
        """Refuse a folder without a run, and one where starting again would lose steps."""
        if not self.has_run:
            raise FileNotFoundError(f"there is no run to resume in {self.path}")
        if self.buffer.exists() and not self.checkpoint.exists():
            raise FileNotFoundError(f"{self.checkpoint} is missing: put it back")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and keep other runs out. The lock dies with the process."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, and a run needs a folder")
        busy = f"another run is training in {self.path}"
        with made_folder(self.path), locked(self.path / ".lock", busy):
            yield

    @contextlib.contextmanager
    def beginning(self, agent: Agent, replaced: list[Path]) -> Iterator[None]:
        """Clear the way for a new run. One that cannot start, or finds no room, leaves nothing."""
        remove_all(replaced)
        try:
            yield
        except Exception as error:
            is_void = not agent.num_timesteps or getattr(error, "errno", None) in _NO_ROOM
            if is_void and not self.checkpoint.exists():
                with contextlib.suppress(OSError, ValueError):
                    if not (agent.num_timesteps and self.holds_steps()):
                        remove_all(self.check_unused(overwrite=True, sources=()))
            raise

    def describe(self, agent: Agent, data: Mapping[str, DataName]) -> None:
        """Write the config, and what the user's own parts are called."""
        write_config(type(agent), agent.config, self.config, data)
        if own := _names_of_own_parts(agent):
            with atomic_path(self.names) as temporary:
                temporary.write_text(json.dumps(own), encoding="utf-8")
        else:
            self.names.unlink(missing_ok=True)

    def own_parts(self) -> dict[str, str]:
        """What the user's own "env" and "encoder" are called, if the run has them."""
        with reading(str(self.names)):
            own = json.loads(read_text(self.names)) if self.names.exists() else {}
            return {part: str(name) for part, name in own.items()}

    def holds_steps(self) -> int:
        """How many steps the buffer has that is kept in files here."""
        return len(load(self.buffer_folder)) if is_buffer(self.buffer_folder) else 0

    def keeps_its_steps(self, config: AgentConfig) -> bool:
        """Whether the run's steps lie elsewhere than in `buffer.pkl`, and need no loading."""
        return keeps_in_folder(config) and self.buffer_folder.exists()

    @contextlib.contextmanager
    def keeping(self, agent: Agent) -> Iterator[None]:
        """With `buffer_in_folder`, let `agent` train on the buffer in this folder for the block."""
        if not (isinstance(agent, OffPolicyAgent) and agent.config.buffer_in_folder):
            yield
            return
        if writes_folder(agent.buffer):
            raise ValueError(f"the buffer is in {agent.buffer.path}: turn buffer_in_folder off")
        held, exists = self.holds_steps(), is_buffer(self.buffer_folder)
        spec = Reader(load(self.buffer_folder) if exists else agent.buffer).spec
        with new_buffer(agent.config.of_buffer(), spec, held, self.buffer_folder) as buffer:
            if held < len(agent.buffer):  # a recording that the folder has not taken over yet
                buffer.clear()
                transfer(agent.buffer, buffer)
            agent.buffer, agent.config = buffer, agent.config.replace(buffer_size=buffer.capacity)
            yield
        agent.buffer = load(self.buffer_folder)  # learning on must not change the run

    def save(self, agent: Agent) -> None:
        """Write the checkpoint of `agent`, and the buffer that belongs to it.

        Two files cannot be replaced at once. So the buffer waits under another name, the
        checkpoint commits both, and `recover` finishes or undoes what a kill left between.
        """
        buffer = None if is_offline(agent.config) else agent.buffer
        if writes_folder(buffer):
            agent.buffer.flush()  # it needs no commit: steps from after the checkpoint are true too
            buffer = None
        pending = self._pending(agent.num_timesteps)
        try:
            if buffer is not None:
                buffer.save(pending)
            agent.save(self.checkpoint)
        except OSError:
            pending.unlink(missing_ok=True)
            raise
        if buffer is not None:
            os.replace(pending, self.buffer)

    def recover(self) -> None:
        """Make `buffer.pkl` the buffer of the checkpoint, and delete unfinished files."""
        if self.checkpoint.exists():
            committed = self._pending(read_checkpoint(self.checkpoint).get("steps", -1))
            if committed.exists():
                os.replace(committed, self.buffer)
        for pattern in (".pending-*.pkl", "..pending-*.pkl.part-*"):
            for leftover in self.path.glob(pattern):
                leftover.unlink()

    def plot(self, agent: Agent, records: Records) -> None:
        """Draw `curve.png`."""
        env, seed = agent.config.env or "an environment", agent.config.seed
        title = f"{names.short(agent.algorithm)} on {env}, seed {seed}"
        try:
            plot_curve(records, title, self.curve)
        except OSError as error:  # a picture viewer may hold it, and the next checkpoint draws anew
            _log.warning("The run goes on without its chart: %s", error)

    def _pending(self, steps: int) -> Path:
        return self.path / f".pending-{steps}.pkl"


def _names_of_own_parts(agent: Agent) -> dict[str, str]:
    """What to call the user's own environment and encoder in a comparison of runs."""
    own, environments = {}, agent.environments
    if not agent.config.env and (environments.given or environments.maker):
        base = agent.env.unwrapped
        single = getattr(base, "envs", [base])[0].unwrapped
        own["env"] = env_id(agent.env) or type(single).__name__
    if maker := agent.own_encoder:
        name = getattr(maker, "__name__", "")
        if not name.isidentifier():  # a lambda or a partial
            with seeded_torch(0):
                name = type(maker(agent.observation_space)).__name__
        own["encoder"] = name
    return own
