"""Deciding when a run reports, evaluates and writes a checkpoint."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from replaykit.agents.agent import Agent, says_stop
from replaykit.agents.evaluate import Evaluation
from replaykit.agents.interrupts import holding_interrupts
from replaykit.agents.off_policy import is_offline
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.metrics import Records
from replaykit.agents.runs.progress import Progress

Callback = Callable[[Progress], object]

_REPORTS = 200  # to a run
_LONGEST_SILENCE = 5.0  # seconds

_log = logging.getLogger("replaykit.agents")


class Supervisor:
    """Runs `agent.learn`, and decides when to report, to evaluate and to write a checkpoint."""

    def __init__(self, agent: Agent, folder: RunFolder | None, listeners: Sequence[Callback]):
        self.agent, self.folder, self.listeners = agent, folder, list(listeners)
        self.last = Progress.of(agent)
        self.saved_at, self.evaluated_at = agent.seconds, 0
        self.interrupted = threading.Event()
        self.doubted = False
        self.eval_every = agent.config.eval_every
        if is_offline(agent.config) and agent.environments.can_copy(agent.config):
            self.eval_every = self.eval_every or agent.config.steps  # it has no other score

    def run(self, *, saves_first: bool) -> None:
        """Train to the end. With `saves_first`, a checkpoint comes before the first step."""
        agent = self.agent
        with contextlib.ExitStack() as stack:
            if self.folder:
                self.records = Records(self.folder.path, agent.num_timesteps)
                stack.callback(self.records.close)
                self.listeners.insert(0, self.records.write)
                self.interrupted = stack.enter_context(holding_interrupts(saves=True))
                for row in self.records.evaluations.rows[-1:]:
                    self.evaluated_at = int(row["steps"])
                if saves_first:
                    self.folder.save(agent)
            agent.learn(callback=lambda _: self._look() and not self.interrupted.is_set())
            self._evaluate()  # a resumed run may owe only its last one
            self._report()
            self._checkpoint()

    def _look(self) -> bool:
        """Do what is due, and say whether to go on."""
        agent, go_on = self.agent, True
        if (
            self._evaluate()
            or int(agent.progress * _REPORTS) > int(self.last.fraction * _REPORTS)
            or agent.seconds - self.last.seconds >= _LONGEST_SILENCE
        ):
            go_on = self._report()
        period = 60 * agent.config.checkpoint_minutes
        if period and agent.seconds - self.saved_at >= period and agent.progress < 1:
            self._checkpoint()
        return go_on

    def _evaluate(self) -> bool:
        """Evaluate if it is time to, and say whether it did."""
        agent, config, steps = self.agent, self.agent.config, self.agent.num_timesteps
        if not self.eval_every or steps == self.evaluated_at or self.interrupted.is_set():
            return False
        passed_a_mark = steps // self.eval_every > self.evaluated_at // self.eval_every
        if not passed_a_mark and agent.progress < 1:
            return False
        began, games = time.monotonic(), Evaluation(agent, config.eval_episodes, config.seed)
        finished = games.run(stop=self.interrupted.is_set)
        if agent.started is not None:  # this time is not training, and `minutes` does not count it
            agent.started += time.monotonic() - began
        if not finished:
            return False
        self.evaluated_at, agent.stats["eval_return"] = steps, float(np.mean(games.returns))
        if self.folder:
            self.records.write_evaluation(steps, agent.seconds, games.returns, games.cut_short)
        for doubt in () if self.doubted else games.doubts():
            _log.warning("At step %d, %s.", steps, doubt)
            self.doubted = True
        return True

    def _report(self) -> bool:
        if self.agent.num_timesteps == self.last.steps:
            return True
        self.last = Progress.of(self.agent)
        answers = [listener(self.last) for listener in self.listeners]
        return not any(map(says_stop, answers))

    def _checkpoint(self) -> None:
        if self.folder:
            self.folder.save(self.agent)
            self.folder.plot(self.agent, self.records)
            self.saved_at = self.agent.seconds
