"""Record stacked observations in each autoreset mode: python envs/vector.py [ENV] [STEPS]

Whatever the mode, a reset never becomes a transition.
"""

import functools
import sys

import gymnasium as gym

import replaykit as rk


def main(env_id: str = "CartPole-v1", steps: str = "500") -> None:
    for mode in gym.vector.AutoresetMode:
        copies = gym.make_vec(
            env_id,
            num_envs=4,
            vectorization_mode="sync",
            vector_kwargs={"autoreset_mode": mode},
            wrappers=[functools.partial(gym.wrappers.FrameStackObservation, stack_size=3)],
        )
        buffer = rk.ReplayBuffer(4 * int(steps))
        env = rk.record(copies, buffer)
        env.reset(seed=0)
        for _ in range(int(steps)):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if mode is gym.vector.AutoresetMode.DISABLED and (terminated | truncated).any():
                env.reset(options={"reset_mask": terminated | truncated})
        env.close()
        print(f"{mode.value:9} {buffer}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
