"""Record an Atari game from ALE's vector environment: python envs/atari.py [ENV] [STEPS]"""

import sys

import replaykit as rk
from replaykit.envs import make_env


def main(env_id: str = "ALE/Breakout-v5", steps: str = "10000") -> None:
    buffer = rk.ReplayBuffer(int(steps))
    env = rk.record(make_env(env_id, num_envs=4), buffer)
    env.reset(seed=0)
    while len(buffer) < buffer.capacity:
        env.step(env.action_space.sample())
    env.close()
    print(buffer)
    print(f"{buffer.nbytes / len(buffer):,.0f} bytes a transition; {buffer.reward_counts()}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
