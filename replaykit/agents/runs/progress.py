"""A snapshot of how a run is going, and the bar that shows it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import rich.console
import rich.progress

from replaykit.agents.agent import Agent
from replaykit.agents.off_policy import is_offline
from replaykit.agents.player import Scores
from replaykit.buffers import ReplayBuffer


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a run has come, and how well it is doing. `train` passes one to its callback."""

    steps: int
    fraction: float  # of the run, by steps or by time
    seconds: float
    episodes: int
    mean_return: float | None  # of the last ten training episodes; None before the first
    # the agent's stats, such as loss, and eval_return once a run has been evaluated
    stats: dict[str, float] = field(default_factory=dict)
    buffer_size: int | None = None
    buffer_bytes: int | None = None
    compression: float | None = None

    @classmethod
    def of(cls, agent: Agent) -> "Progress":
        """Where `agent` stands now."""
        buffer = None if is_offline(agent.config) else agent.buffer
        now = cls.measure(agent.num_timesteps, agent.progress, agent.seconds, agent.scores, buffer)
        now.stats.update(agent.stats)
        return now

    @classmethod
    def measure(
        cls,
        steps: int,
        fraction: float,
        seconds: float,
        scores: Scores,
        buffer: ReplayBuffer | None,
    ) -> "Progress":
        return cls(
            steps=steps,
            fraction=fraction,
            seconds=seconds,
            episodes=scores.episodes,
            mean_return=scores.mean,
            buffer_size=None if buffer is None else len(buffer),
            buffer_bytes=None if buffer is None else buffer.nbytes,
            compression=None if buffer is None else buffer.compression,
        )

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        parts = [f"{self.steps:,} steps", f"{self.steps_per_second:,.0f}/s"]
        if self.mean_return is not None:
            parts.append(f"return {self.mean_return:.1f}")
        if "eval_return" in self.stats:
            parts.append(f"evaluation {self.stats['eval_return']:.1f}")
        if self.buffer_size:
            megabytes, ratio = (self.buffer_bytes or 0) / 1e6, self.compression or 0
            digits = 0 if ratio >= 10 else 1
            parts.append(f"buffer {self.buffer_size:,} in {megabytes:.0f} MB ({ratio:.{digits}f}x)")
        return "  ".join(parts)


@contextlib.contextmanager
def show_progress(quiet: bool = False) -> Iterator[Callable[[Progress], None]]:
    """Yield a function that draws a bar on stderr, or in a log a line at every 5%."""
    console = rich.console.Console(stderr=True)
    if quiet or not console.is_terminal:
        yield (lambda _: None) if quiet else _line_printer()
        return
    columns = (
        rich.progress.BarColumn(bar_width=None),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    with rich.progress.Progress(*columns, console=console, refresh_per_second=2) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda now: bar.update(task, completed=now.fraction, description=str(now))


def _line_printer() -> Callable[[Progress], None]:
    last = 0

    def show(now: Progress) -> None:
        nonlocal last
        if int(now.fraction * 20) > last:
            last = int(now.fraction * 20)
            minutes, seconds = divmod(int(now.seconds), 60)
            print(f"{now.fraction:4.0%} {minutes:3}:{seconds:02}  {now}", file=sys.stderr)

    return show
