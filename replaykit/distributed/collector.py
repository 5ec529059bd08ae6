"""An Ape-X actor: it plays with a copy of the learner's network, and sends what it sees."""

import os
from typing import cast

import gymnasium as gym
import numpy as np
import torch

from replaykit.agents.config import env_from
from replaykit.agents.dqn import DQNConfig, epsilon_greedy
from replaykit.agents.networks.encoders import EncoderMaker, make_encoder
from replaykit.agents.networks.inputs import to_tensors
from replaykit.agents.networks.models import QNetwork
from replaykit.agents.player import Player, first_real
from replaykit.distributed.writer import Writer
from replaykit.schema.tree import Tree
from replaykit.wrappers.autoreset import VectorStep


def exploration_ladder(index: int, actors: int, num_envs: int) -> np.ndarray:
    """Ape-X's epsilons, 0.4 to 0.4 ** 8, over all environments. Each actor gets high and low."""
    ranks = np.arange(num_envs) * actors + index
    return 0.4 ** (8 - 7 * ranks / max(1, actors * num_envs - 1))


class Collector:
    """One actor, whose environments explore at least as often as `ladder` says."""

    def __init__(self, config: DQNConfig, ladder: np.ndarray, encoder: EncoderMaker | None) -> None:
        self.config, self.ladder, self.encoder = config, ladder, encoder
        self.started = False

    def ping(self) -> None:
        """Answer, which shows that the process is up."""

    def start(self, seed: int, writer: Writer) -> int:
        """Build the environments, and return the id of this process."""
        config, self.writer = self.config, writer
        torch.set_num_threads(1)
        env = env_from(config.replace(env_threads=1), config.num_envs)
        self.player = Player(env, terminal_on_life_loss=config.terminal_on_life_loss)
        self.player.reset(seed)
        self.rng, architecture = np.random.default_rng(seed), config.architecture()
        encoder = make_encoder(writer.observation_space, architecture, self.encoder)
        self.actions = cast(gym.spaces.Discrete, writer.action_space)
        self.network = QNetwork(
            encoder, architecture, int(self.actions.n), config.quantiles, config.dueling
        )
        writer.end_episode()
        self.started = True
        return os.getpid()

    def collect(
        self, weights: dict[str, np.ndarray], epsilon: float, steps: int
    ) -> list[float] | None:
        """Play and send exactly `steps` transitions; return the returns of episodes that ended.

        None means that this actor has restarted, and needs `start` again.
        """
        if not self.started:
            return None
        self.network.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
        returns: list[float] = []
        values = self._values(self.player.obs)
        while steps:
            choices = epsilon_greedy(values, np.maximum(epsilon, self.ladder), self.rng)
            actions = choices + int(self.actions.start)
            step = self.player.step(actions)
            returns += self.player.returns
            # These environments reset on the next step, so `next_obs` is also what to act on.
            taken, values = values[np.arange(len(choices)), choices], self._values(step.next_obs)
            kept = first_real(step, steps)
            self._store(kept, actions, taken, values.max(1))
            for stream in np.flatnonzero(step.real & ~kept.real).tolist():
                self.writer.end_episode(stream)
            steps -= int(kept.real.sum())
        self.writer.flush()
        return returns

    def _values(self, obs: Tree) -> np.ndarray:
        with torch.no_grad():
            return self.network(to_tensors(obs, torch.device("cpu"))).float().numpy()

    def _store(
        self, step: VectorStep, actions: np.ndarray, taken: np.ndarray, best_next: np.ndarray
    ) -> None:
        config = self.config
        reward = np.clip(step.reward, -1, 1) if config.clip_rewards else step.reward
        error = reward + config.gamma * np.where(step.terminated, 0, best_next) - taken
        self.writer.add_batch(
            step.obs, actions, reward, step.next_obs, step.terminated, step.truncated,
            mask=step.real, priority=np.abs(error) if config.prioritized else None,
        )  # fmt: skip
