"""Handing out work to the collectors, and restarting dead ones, up to an exact number of steps."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import RayActorError

from replaykit._ray import get
from replaykit.agents.dqn import DQNConfig
from replaykit.agents.seeding import derive_seed
from replaykit.distributed.collector import Collector, exploration_ladder
from replaykit.distributed.writer import Writer

_MAX_DEATHS = 5  # of one collector in a row, with no work done between them

_log = logging.getLogger("replaykit.distributed")


class Fleet:
    """`actors` collectors, each given `shift` steps to play at a time."""

    def __init__(
        self, config: DQNConfig, writer: Writer, actors: int, shift: int, seed: int, encoder: Any
    ) -> None:
        remote = ray.remote(Collector).options(num_cpus=1, max_restarts=-1)
        self.collectors: list[Any] = [
            remote.remote(config, exploration_ladder(index, actors, config.num_envs), encoder)
            for index in range(actors)
        ]
        self.writer = writer  # Ray cannot restart an actor for sure if it is made with handles
        self.shift, self.seed, self.starts = shift, seed, 0
        self.pids: dict[int, int] = {}
        self.deaths = [0] * actors
        self.calls: dict[Any, tuple[int, int]] = {}  # the collector and its steps; 0 for a start
        self.waking: dict[Any, int] = {}  # a call that each collector answers once it is up
        self.idle: list[int] = []
        for index in range(actors):
            self._wake(index)

    def assign(self, wanted: int, policy: Callable[[], tuple[Any, float]]) -> None:
        """Have at most `wanted` steps under way. `policy()` gives the weights and epsilon."""
        wanted -= sum(steps for _, steps in self.calls.values())
        arguments = policy() if self.idle and wanted > 0 else ()
        while self.idle and wanted > 0:
            index, steps = self.idle.pop(0), min(self.shift, wanted)
            self.calls[self.collectors[index].collect.remote(*arguments, steps)] = index, steps
            wanted -= steps

    def finished(self) -> Iterator[tuple[int, list[float]]]:
        """The steps and episode returns of each shift that has ended."""
        for call in _ready(self.waking):
            self._start(self.waking.pop(call))
        for call in _ready(self.calls):
            index, steps = self.calls.pop(call)
            try:
                result = get(call)
            except RayActorError:
                result = None
            if result is None:
                self._revive(index)
                continue
            self.idle.append(index)
            if steps:
                self.deaths[index] = 0
                yield steps, result
            else:
                self.pids[index] = result

    def close(self) -> None:
        for collector in self.collectors:
            ray.kill(collector)

    def _wake(self, index: int) -> None:
        # Ray spends a retry for each second of a restart, however slow; a crash must not retry.
        # So `start` is a second call, sent after the answer: queued behind this one, it would
        # make the new process wait 30 seconds for a call that the old one had numbered.
        self.waking[self.collectors[index].ping.options(max_task_retries=-1).remote()] = index

    def _start(self, index: int) -> None:
        """Start a collector. It gets no steps until it answers, since it may await a CPU."""
        self.starts += 1
        seed = derive_seed(self.seed, self.starts)
        self.calls[self.collectors[index].start.remote(seed, self.writer)] = index, 0

    def _revive(self, index: int) -> None:
        self.deaths[index] += 1
        if self.deaths[index] >= _MAX_DEATHS:
            raise ChildProcessError(f"collector {index} died {_MAX_DEATHS} times in a row")
        _log.warning("Collector %d died, with the steps it had not sent; restarting it.", index)
        self._wake(index)


def _ready(calls: dict[Any, Any]) -> list[Any]:
    return ray.wait(list(calls), num_returns=len(calls), timeout=0)[0] if calls else []
