"""Train DQN from Python: python agents/dqn.py [ENV] [STEPS]"""

import sys

import numpy as np

from replaykit.agents import DQNConfig, evaluate, train


def main(env_id: str = "CartPole-v1", steps: str = "50000") -> None:
    config = DQNConfig.for_env(env_id, steps=int(steps), prioritized=True)
    agent = train(config, progress_bar=True)
    print(agent.buffer)
    print(f"mean return {np.mean(evaluate(agent, 10)):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
