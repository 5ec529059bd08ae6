"""Records an arm in MuJoCo, with two cameras and depth: `python -m tests.view.robot FILE`.

It is a program of its own, since a renderer can take its process down with it.
"""

import os
import sys

import gymnasium as gym
import numpy as np

import replaykit as rk

NO_RENDERER = 77


def record(path, steps=12, size=64):
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")
    try:
        import mujoco

        env = gym.make("Pusher-v5").unwrapped
        renderer = mujoco.Renderer(env.model, size, size)
    except Exception:
        sys.exit(NO_RENDERER)

    def see(azimuth, elevation):
        camera = mujoco.MjvCamera()
        camera.lookat[:] = 0.3, -0.3, -0.2
        camera.azimuth, camera.elevation, camera.distance = azimuth, elevation, 2.0
        renderer.update_scene(env.data, camera)
        return renderer.render()

    def observe(state):
        renderer.disable_depth_rendering()
        cameras = {"front": see(-90, -30), "wrist": see(20, -60)}
        renderer.enable_depth_rendering()
        return {"arm": np.resize(state, 30), "depth": see(-90, -30), **cameras}

    buffer, obs = rk.ReplayBuffer(steps), observe(env.reset(seed=0)[0])
    env.action_space.seed(0)
    for t in range(steps):
        state, reward, *_ = env.step(action := env.action_space.sample())
        buffer.add(obs, action, reward, obs := observe(state), False, t == steps - 1)
    renderer.close()
    buffer.save(path)


if __name__ == "__main__":
    record(sys.argv[1], *map(int, sys.argv[2:]))
