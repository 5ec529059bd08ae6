"""Playing without learning: scores, recordings and the frames of a video."""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from replaykit.agents.agent import Agent
from replaykit.agents.config import env_from
from replaykit.agents.environments import AnyEnv, as_vector, copies
from replaykit.agents.player import OpenEpisodes
from replaykit.agents.seeding import derive_seed
from replaykit.agents.torch_state import fast_torch
from replaykit.envs.identity import is_atari_game, score_changers
from replaykit.schema import integer, number
from replaykit.wrappers.autoreset import AutoresetTracker, VectorStep

MAX_STEPS = 100_000
_AT_ONCE = 10  # environments
_FIRST_REPORT, _NEXT_REPORTS = 3.0, 10.0  # seconds


def evaluate(
    agent: Agent,
    episodes: int = 10,
    *,
    env: AnyEnv | None = None,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int = MAX_STEPS,
    epsilon: float | None = None,
    quiet: bool = False,
) -> list[float]:
    """The true returns of `episodes` whole episodes, on `env` or on new copies of the agent's.

    If the agent was given an environment object that cannot be rebuilt from an id, it plays in that
    same object.

    Args:
        deterministic: Play greedily, not as in training.
        max_steps: An episode that has not ended by then counts with what it has earned, and a
            warning says so.
        epsilon: The chance of a random action, by default the agent's `eval_epsilon`.
        quiet: Show no progress. Otherwise an evaluation that takes long reports on stderr.
    """
    games = Evaluation(agent, episodes, seed, deterministic, max_steps, epsilon)
    games.run(env, None if quiet else progress_printer(games))
    for doubt in games.doubts():
        warnings.warn(doubt, stacklevel=2)
    return games.returns


@dataclass
class Evaluation:
    """The work of `evaluate`, with all that it finds out."""

    agent: Agent
    episodes: int
    seed: int = 0
    deterministic: bool = True
    max_steps: int = MAX_STEPS
    epsilon: float | None = None
    returns: list[float] = field(default_factory=list)
    cut_short: int = 0
    ended: int = 0
    steps: int = 0  # of the episodes under way
    changers: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.episodes = integer("episodes", self.episodes, 1)
        self.max_steps = integer("max_steps", self.max_steps, 1)
        if self.epsilon is None:
            self.epsilon = self.agent.config.eval_epsilon

    def run(self, env: AnyEnv | None = None, stop: Callable[[], Any] | None = None) -> bool:
        """Play all the episodes. `stop()` is asked after each step; False if it ended the play."""
        with fast_torch(self.agent.config.threads), self._opened(env) as vector:
            # One episode from each environment a turn: taking the first to end favours short ones.
            for turn in range(-(-self.episodes // vector.num_envs)):
                seed = derive_seed(self.seed, turn) if turn else self.seed
                count = min(vector.num_envs, self.episodes - len(self.returns))
                if not self._turn(vector, seed, count, stop):
                    return False
        return True

    def doubts(self) -> list[str]:
        """Why the returns may not be the scores of whole games."""
        found = [f"these returns may not be true scores: {cause}" for cause in self.changers]
        if self.cut_short:
            found.append(
                f"{self.cut_short} of {self.episodes} episodes were cut short at a limit, and "
                "count with what they had earned. If the agent is stuck, an epsilon such as 0.01 "
                "frees it"
            )
        return found

    def _turn(self, env: VectorEnv, seed: int, count: int, stop: Callable[[], Any] | None) -> bool:
        tracker, is_game = AutoresetTracker(env), is_atari_game(env)
        sums, largest = OpenEpisodes(env.num_envs, tracker), 0.0
        totals: dict[int, float] = {}
        self.steps = 0
        options: Any = {"deterministic": self.deterministic, "epsilon": self.epsilon}
        for _, step in play(tracker, self.agent, seed=seed, **options):
            self.steps += 1
            largest = max(largest, np.abs(step.reward).max())
            for row, total in sums.finished(step):
                if row < count and row not in totals:
                    totals[row] = total
                    self.ended += 1
                    # Elsewhere a time limit is part of the task, as on CartPole.
                    self.cut_short += bool(is_game and step.truncated[row])
            if stop and stop():
                return False
            if len(totals) == count or self.steps == self.max_steps:
                break
        self.cut_short += count - len(totals)
        self.returns += [totals.get(row, sums.total(row)) for row in range(count)]
        self.ended = len(self.returns)
        self.changers = [] if sums.monitored else score_changers(env, largest)
        return True

    def _opened(self, env: AnyEnv | None) -> contextlib.AbstractContextManager[VectorEnv]:
        own, config = self.agent.environments, self.agent.config
        count = min(self.episodes, _AT_ONCE)
        if env is None and not own.can_copy(config) and self.agent.started is None:
            env = own.given  # inside `learn`, that would reset it under the training
        if isinstance(env, gym.Env | VectorEnv):
            return contextlib.nullcontext(as_vector(env))
        if isinstance(env, str):
            return contextlib.closing(env_from(config.replace(env=env), count))
        return contextlib.closing(own.fresh(config, count) if env is None else copies(env, count))


def play(
    env: VectorEnv | AutoresetTracker,
    agent: Agent | None,
    *,
    seed: int,
    deterministic: bool,
    epsilon: float = 0.0,
) -> Iterator[tuple[Any, VectorStep]]:
    """Actions and their results, for ever. Without an agent the actions are random."""
    if seed < 0:
        raise ValueError(f"seed must be at least 0, not {seed}")
    epsilon = number("epsilon", epsilon, 0, 1)
    tracker = env if isinstance(env, AutoresetTracker) else AutoresetTracker(env)
    if agent:
        agent.check_env(tracker.env)
    rng, space = np.random.default_rng(seed), tracker.env.action_space
    tracker.reset(seed=derive_seed(seed, 0, 2))  # not the starts that training saw
    space.seed(seed)
    while True:
        if agent is None:
            actions = space.sample()
        else:
            actions = agent.act(tracker.obs, deterministic=deterministic, rng=rng)
            if epsilon and (explores := rng.random(len(actions)) < epsilon).any():
                actions[explores] = space.sample()[explores]
        step = tracker.step(actions)
        tracker.reset_ended()
        yield actions, step


def progress_printer(games: Evaluation) -> Callable[[], None]:
    """A function to call after each step. It is silent unless the evaluation takes a while."""
    due = time.monotonic() + _FIRST_REPORT

    def report() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _NEXT_REPORTS
            ended = f"{games.ended} of {games.episodes} episodes have ended"
            print(
                f"Evaluating: {ended}; those in play are at step {games.steps:,}", file=sys.stderr
            )

    return report
