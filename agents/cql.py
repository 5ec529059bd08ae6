"""Conservative Q-learning, which learns from recorded steps: python agents/cql.py ENV DATA [STEPS]

Offline, plain DQN overrates the actions that the data lacks, and never finds out. CQL's penalty
holds their values below those of the actions that were taken. As a command, from this folder:

    replaykit train cql:CQL --env CartPole-v1 --buffer data.pkl --offline
"""

import sys
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from replaykit import Batch
from replaykit.agents import DQN, DQNConfig, evaluate, setting, train


@dataclass(frozen=True, kw_only=True)
class CQLConfig(DQNConfig):
    """The settings of `CQL`."""

    search_space = DQNConfig.search_space | {"cql_weight": (0.1, 10.0, "log")}

    cql_weight: float = setting(1.0, 0)
    """Of the penalty. With more, the agent stays closer to the actions in the data."""


class CQL(DQN):
    config_class = CQLConfig
    config: CQLConfig

    def loss(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        loss, errors = super().loss(batch)
        # The soft maximum of the values, less the value of the action that was taken.
        penalty = F.cross_entropy(self.network(batch.obs), batch.action.long() - self.first_action)
        self.stats["penalty"] = penalty
        return loss + self.config.cql_weight * penalty, errors


def main(env_id: str, data: str, steps: str = "10000") -> None:
    config = CQLConfig.for_env(env_id, steps=int(steps), offline=True)
    agent = train(config, agent=CQL, buffer=data, progress_bar=True)
    print(f"mean return {np.mean(evaluate(agent, 10)):.1f}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:4])
