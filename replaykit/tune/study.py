"""A search over an agent's settings, kept in a folder so that it can be resumed."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from replaykit.agents import names
from replaykit.agents.agent import Agent
from replaykit.agents.config import AgentConfig
from replaykit.agents.runs.config_file import write_config
from replaykit.agents.runs.given_data import DataName
from replaykit.schema import integer
from replaykit.tune.agent_spaces import searched_settings
from replaykit.tune.report import Row, plot_trials, write_table
from replaykit.tune.search import BayesSearch, Trial
from replaykit.tune.space import Space
from replaykit.tune.state_file import read_state, write_state
from replaykit.tune.workers import LocalWorkers, Outcome, RayWorkers, Task

METRIC = "mean_return"
STATE, TABLE, PLOT, BEST = FILES = "study.json", "trials.csv", "trials.png", "best.toml"

_HOPELESS = 5  # failures without one success


class StudySearch(BayesSearch):
    """A search that shows a study more than the public class promises."""

    @property
    def space(self) -> Space:
        return self._space

    @property
    def trials(self) -> list[Trial]:
        return self._trials

    @property
    def random_steps(self) -> int:
        return self._options["random_steps"]

    def state(self) -> dict[str, object]:
        return self._state()

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls._from_state(state)


@dataclass
class Study:
    """A search with its folder. It is saved as `study.json`, from which the rest is made."""

    folder: Path
    agent: type[Agent]
    config: AgentConfig  # what a trial's settings are put on top of
    search: StudySearch
    trials: int
    episodes: int
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    data: dict[str, DataName] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path, agent: type[Agent]) -> Self:
        if not (folder / STATE).exists():
            raise FileNotFoundError(f"there is no search to resume in {folder}")
        with read_state(folder / STATE, "study") as state:
            if not names.is_same(was := state["algorithm"], agent.algorithm):
                raise ValueError(
                    f"algorithm cannot change on resuming: it was {was!r}, not {agent.algorithm!r}"
                )
            study = cls(
                folder,
                agent,
                agent.config_class().replace(**state["config"]),
                StudySearch.from_state(state["search"]),
                integer("trials", state["trials"], 1),
                integer("episodes", state["episodes"], 1),
                {int(trial): Outcome(**outcome) for trial, outcome in state["outcomes"].items()},
                {role: DataName(**entry) for role, entry in state.get("data", {}).items()},
            )
            study.rows()
            return study

    def run(self, workers: LocalWorkers | RayWorkers, show: Callable[[Row], None]) -> None:
        """Run trials until there are `trials`, first those that an interruption cut short."""
        again = list(self.search.running.items())
        task = Task(self.agent, self.episodes, {role: x.path for role, x in self.data.items()})
        try:
            while True:
                while len(workers.busy) < workers.share.at_once and (trial := self._next(again)):
                    workers.submit(trial[0], self.config.replace(**trial[1]), task)
                self._save()
                if not workers.busy:
                    break
                number, outcome = workers.next_outcome()
                self.outcomes[number] = outcome
                self.search.on_trial_complete(number, {METRIC: outcome.score})
                self._save()
                self._report()
                show(next(row for row in self.rows() if row.trial == number))
                if len(self.outcomes) >= _HOPELESS and not self.search.best:
                    break
        finally:
            workers.close()
        self._report()
        if not self.search.best:
            cause = [outcome.error for outcome in self.outcomes.values()][-1]
            raise ValueError(f"all {len(self.outcomes)} trials failed, the last with {cause}")

    def rows(self) -> list[Row]:
        """The finished trials, in the order they began."""
        space = self.search.space
        searched = searched_settings(space)
        rows = []
        for number, trial in enumerate(self.search.trials, 1):
            if not trial.running:
                outcome, config = self.outcomes[number], space.config(trial.point)
                settings = {name: config[name] for name in searched}
                rows.append(
                    Row(number, trial.origin, trial.value, outcome.seconds, settings, outcome.error)
                )
        return rows

    def _next(
        self, again: list[tuple[int, dict[str, object]]]
    ) -> tuple[int, dict[str, object]] | None:
        if again:
            return again.pop(0)
        number = len(self.search.trials) + 1
        settings = self.search.suggest(number) if number <= self.trials else None
        return None if settings is None else (number, settings)

    def _save(self) -> None:
        state = {
            "algorithm": self.agent.algorithm,
            "data": {role: name.entry() for role, name in self.data.items()},
            "config": dataclasses.asdict(self.config),
            "trials": self.trials,
            "episodes": self.episodes,
            "search": self.search.state(),
            "outcomes": {trial: dataclasses.asdict(each) for trial, each in self.outcomes.items()},
        }
        write_state(self.folder / STATE, "study", state)

    def _report(self) -> None:
        rows = self.rows()
        write_table(rows, self.folder / TABLE)
        if best := self.search.best:
            write_config(self.agent, self.config.replace(**best[0]), self.folder / BEST, self.data)
            title = f"{names.short(self.agent.algorithm)} on {self.config.env}"
            plot_trials(rows, title, self.folder / PLOT)
