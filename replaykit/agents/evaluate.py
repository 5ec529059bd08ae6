"""Playing without learning, for scores, recordings and videos."""

import contextlib
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from replaykit.agents.agent import Agent
from replaykit.agents.config import AgentConfig, AnyEnv, env_from
from replaykit.agents.environments import as_vector, copies
from replaykit.agents.player import Player
from replaykit.agents.seeding import derive_seed, seeded_torch
from replaykit.agents.torch_state import fast_torch
from replaykit.envs.identity import is_atari_game, score_changers
from replaykit.schema import integer, number
from replaykit.schema.tree import Tree
from replaykit.wrappers.autoreset import VectorStep

MAX_STEPS = 100_000
_AT_ONCE = 10  # environments
_FIRST_REPORT, _NEXT_REPORTS = 3.0, 10.0  # seconds


class Policy(Protocol):
    """Anything with Stable-Baselines3's `predict`, such as an agent or an SB3 model."""

    def predict(
        self, observation: Tree, state: Any, episode_start: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, Any]: ...


def evaluate(
    policy: Policy,
    episodes: int = 10,
    *,
    env: AnyEnv | None = None,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int = MAX_STEPS,
    epsilon: float | None = None,
    quiet: bool = False,
) -> list[float]:
    """The true returns of `episodes` whole episodes.

    Args:
        policy: An agent, or anything else with Stable-Baselines3's `predict`.
        episodes: How many to play.
        env: Where to play, which may also be an SB3 `VecEnv`. For an agent it is by default new
            copies of its environment or, if no id describes that, the same object.
        seed: Decides the starts and the random actions.
        deterministic: Play greedily, not as in training.
        max_steps: An episode that has not ended by then counts with what it has earned, and a
            warning says so.
        epsilon: The chance of a random action, by default an agent's `eval_epsilon`.
        quiet: Show no progress. Otherwise an evaluation that takes long reports on stderr.
    """
    games = Evaluation(policy, episodes, seed, deterministic, max_steps, epsilon)
    games.run(env, None if quiet else progress_printer(games))
    for doubt in games.doubts():
        warnings.warn(doubt, stacklevel=2)
    return games.returns


@dataclass
class Evaluation:
    """The work of `evaluate`, with all that it finds out."""

    policy: Policy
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
        if not callable(getattr(self.policy, "predict", None)):
            kind = type(self.policy).__name__
            raise ValueError(f"a policy needs Stable-Baselines3's predict, which a {kind} lacks")
        self.episodes = integer("episodes", self.episodes, 1)
        self.max_steps = integer("max_steps", self.max_steps, 1)
        usual = AgentConfig(threads=torch.get_num_threads())
        self.config = self.policy.config if isinstance(self.policy, Agent) else usual
        if self.epsilon is None:
            self.epsilon = self.config.eval_epsilon

    def run(self, env: AnyEnv | None = None, stop: Callable[[], object] | None = None) -> bool:
        """Play all the episodes. `stop()` is asked after each step; False if it ended the play."""
        with fast_torch(self.config.threads), self._opened(env) as vector:
            # One episode from each environment a turn: taking the first to end favours short ones.
            for turn in range(-(-self.episodes // vector.num_envs)):
                seed = derive_seed(self.seed, turn) if turn else self.seed
                count = min(vector.num_envs, self.episodes - len(self.returns))
                if not self._turn(Player(vector), seed, count, stop):
                    return False
        return True

    def play(self, player: Player, seed: int) -> Iterator[VectorStep]:
        """The steps of one turn, up to `max_steps`."""
        options: Any = {"deterministic": self.deterministic, "epsilon": self.epsilon}
        steps = play(player, self.policy, seed=seed, **options)
        return (step for _, step in itertools.islice(steps, self.max_steps))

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

    def _turn(
        self, player: Player, seed: int, count: int, stop: Callable[[], object] | None
    ) -> bool:
        env, largest = player.tracker.env, 0.0
        is_game = is_atari_game(env)
        totals: dict[int, float] = {}
        self.steps = 0
        for step in self.play(player, seed):
            self.steps += 1
            largest = max(largest, np.abs(step.reward).max())
            for row, total in player.ended:
                if row < count and row not in totals:
                    totals[row] = total
                    self.ended += 1
                    # Elsewhere a time limit is part of the task, as on CartPole.
                    self.cut_short += bool(is_game and step.truncated[row])
            if stop and stop():
                return False
            if len(totals) == count:
                break
        self.cut_short += count - len(totals)
        self.returns += [totals.get(row, player.episodes.total(row)) for row in range(count)]
        self.ended = len(self.returns)
        self.changers = [] if player.episodes.monitored else score_changers(env, largest)
        return True

    def _opened(self, env: AnyEnv | None) -> contextlib.AbstractContextManager[VectorEnv]:
        count = min(self.episodes, _AT_ONCE)
        if env is None:
            if not isinstance(agent := self.policy, Agent):
                raise ValueError("a policy that is no agent needs an environment: pass env=")
            own = agent.environments
            # Inside `learn`, playing in the training's own object would reset it.
            if own.can_copy(self.config) or agent.started is not None or own.given is None:
                return contextlib.closing(own.fresh(self.config, count))
            env = own.given
        if isinstance(env, gym.Env | VectorEnv):
            return contextlib.nullcontext(as_vector(env))
        if isinstance(env, str):
            return contextlib.closing(env_from(self.config.replace(env=env), count))
        if hasattr(env, "step_wait"):
            from replaykit.agents.swap.env import VecEnvAsVector  # SB3 is slow to import

            return contextlib.nullcontext(VecEnvAsVector(env))  # type: ignore[arg-type]
        return contextlib.closing(copies(env, count))


def play(
    player: Player, policy: Policy | None, *, seed: int, deterministic: bool, epsilon: float = 0.0
) -> Iterator[tuple[Tree, VectorStep]]:
    """Actions and their results, for ever. Without a policy the actions are random."""
    if seed < 0:
        raise ValueError(f"seed must be at least 0, not {seed}")
    epsilon, env = number("epsilon", epsilon, 0, 1), player.tracker.env
    if isinstance(policy, Agent):
        policy.check_env(env)
    rng, space = np.random.default_rng(seed), env.action_space
    player.reset(derive_seed(seed, 0, 2))  # not the starts that training saw
    space.seed(seed)
    state, starts = None, np.ones(env.num_envs, bool)
    while True:
        if policy is None:
            actions = space.sample()
        elif isinstance(policy, Agent):
            actions = policy.act_with(rng, player.obs, deterministic=deterministic)
        else:
            with seeded_torch(int(rng.integers(2**63))):
                actions, state = policy.predict(
                    player.obs, state=state, episode_start=starts, deterministic=deterministic
                )
            actions = np.array(actions)
        if epsilon and (explores := rng.random(env.num_envs) < epsilon).any():
            actions[explores] = space.sample()[explores]
        step = player.step(actions)
        starts = step.terminated | step.truncated | ~step.real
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
