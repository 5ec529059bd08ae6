"""Where trials run: in local processes, or as Ray tasks."""

import contextlib
import math
import multiprocessing
import os
import signal
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from replaykit._optional import require
from replaykit.agents import Agent, train_and_score
from replaykit.agents.config import AgentConfig
from replaykit.tune.hardware import Share, this_machine


@dataclass(frozen=True)
class Outcome:
    """How a trial ended: with a score, or with an error."""

    score: float | None = None
    seconds: float | None = None
    error: str = ""


@dataclass(frozen=True)
class Task:
    """What all trials share: the class, the episodes that score it, and the paths of its data."""

    agent: type[Agent]
    episodes: int
    data: dict[str, str] = field(default_factory=dict)


def run_trial(config: AgentConfig, task: Task) -> Outcome:
    start = time.monotonic()
    try:
        score = train_and_score(config, agent=task.agent, episodes=task.episodes, **task.data)
        if not math.isfinite(score):
            raise ValueError(f"the mean return is {score}")
    except Exception as error:  # one bad setting must not end the search
        return Outcome(None, time.monotonic() - start, f"{type(error).__name__}: {error!s:.300}")
    return Outcome(score, time.monotonic() - start)


class LocalWorkers:
    """Processes that are kept between trials. One that crashes fails only its own trial."""

    def __init__(self, share: Share) -> None:
        self.share = share
        self.processes: dict[Connection, BaseProcess] = {}  # by their pipes
        self.busy: dict[Connection, int] = {}
        self._gpus: dict[Connection, str | None] = {}

    def submit(self, trial: int, config: AgentConfig, task: Task) -> None:
        idle = (
            p for p, process in self.processes.items() if p not in self.busy and process.is_alive()
        )
        pipe = next(idle, None) or self._spawn(config.device)
        pipe.send((self.share.fit(config), task))
        self.busy[pipe] = trial

    def next_outcome(self) -> tuple[int, Outcome]:
        pipe = cast(Connection, wait(list(self.busy))[0])
        trial = self.busy.pop(pipe)
        try:
            return trial, pipe.recv()
        except (EOFError, OSError):
            process = self.processes.pop(pipe)
            process.join()
            return trial, Outcome(error=f"its process ended with status {process.exitcode}")

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.join()

    def _spawn(self, device: str) -> Connection:
        gpu = self._least_used_gpu() if self.share.gpus and ":" not in device else None
        context = multiprocessing.get_context("spawn")  # torch's threads do not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, gpu), daemon=True)
        process.start()
        theirs.close()
        self.processes[ours], self._gpus[ours] = process, gpu
        return ours

    def _least_used_gpu(self) -> str | None:
        """The visible GPU with the fewest trials, by its name for CUDA_VISIBLE_DEVICES."""
        count, visible = this_machine().gpus, os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",")[:count] if visible else map(str, range(count))
        used = [self._gpus[pipe] for pipe in self.busy]
        return min(names, key=used.count, default=None)


def _serve(pipe: Connection, gpu: str | None) -> None:
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(run_trial(*pipe.recv()))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class RayWorkers:
    """Tasks on the connected Ray, which runs one again if its node is lost."""

    def __init__(self, share: Share) -> None:
        self.share, self.ray = share, require("ray", "ray")
        self.task = self.ray.remote(num_cpus=share.cores, num_gpus=share.gpus)(run_trial)
        self.busy: dict[object, int] = {}  # by Ray's reference to the result

    def submit(self, trial: int, config: AgentConfig, task: Task) -> None:
        self.busy[self.task.remote(self.share.fit(config), task)] = trial

    def next_outcome(self) -> tuple[int, Outcome]:
        call = self.ray.wait(list(self.busy))[0][0]
        trial = self.busy.pop(call)
        try:
            return trial, self.ray.get(call)
        except self.ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            return trial, Outcome(error=f"{type(cause).__name__}: {str(cause).strip()[-300:]}")

    def close(self) -> None:
        for call in self.busy:
            self.ray.cancel(call, force=True)
