"""Record one ordinary environment, episode by episode: python envs/classic.py [ENV] [EPISODES]"""

import sys

import gymnasium as gym

import replaykit as rk


def main(env_id: str = "CartPole-v1", episodes: str = "5") -> None:
    buffer = rk.ReplayBuffer(100_000)
    env = rk.record(gym.make(env_id), buffer)
    for seed in range(int(episodes)):
        env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
    env.close()
    for episode in buffer.episodes():
        print(f"{len(episode.reward):5} steps, return {episode.reward.sum():g}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
