"""SB3's DQN with prioritized replay: python agents/sb3_prioritized_dqn.py [ENV] [STEPS]"""

import sys

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from replaykit.sb3 import PrioritizedDQN


def main(env_id: str = "CartPole-v1", steps: str = "30000") -> None:
    torch.set_num_threads(1)  # quicker than several, for so small a network
    model = PrioritizedDQN(
        "MlpPolicy",
        make_vec_env(env_id, 4),
        double_q=True,
        n_steps=5,
        batch_size=64,
        learning_rate=lambda remaining: 2e-3 * max(remaining, 0),
        learning_starts=1000,
        train_freq=1,
        target_update_interval=200,
        exploration_fraction=0.2,
        seed=0,
    )
    model.learn(int(steps))
    print(model.replay_buffer.buffer)
    print(f"mean return {evaluate_policy(model, make_vec_env(env_id, 10, seed=1))[0]:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
