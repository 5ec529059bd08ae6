"""Train PPO from Python, keeping what it plays: python agents/ppo.py [ENV] [STEPS]"""

import sys

import numpy as np

from replaykit.agents import PPOConfig, evaluate, train


def main(env_id: str = "Pendulum-v1", steps: str = "100000") -> None:
    config = PPOConfig.for_env(env_id, steps=int(steps), buffer_size=10_000)
    agent = train(config, progress_bar=True)
    print(agent.buffer)
    print(f"mean return {np.mean(evaluate(agent, 10)):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
