"""Frames from simulators with cameras, recorded once and cached.

Recording needs the `cameras` extra, and on a machine without a screen also OSMesa
(`apt-get install libosmesa6`). `python -m benchmarks.cameras` records them all.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np

from benchmarks import recordings
from benchmarks.recordings import Recording, Step

STEPS = 600
SIDE = 84
SEED = 0
DEPTH = 3  # frames in a stack


def control(
    domain: str, task: str, repeat: int = 2, depth: bool = False, seed: int = SEED
) -> Iterator[Step]:
    """dm_control as DrQ sees it: camera 0, with each action repeated."""
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    from dm_control import suite

    env, generator = suite.load(domain, task, {"random": seed}), np.random.default_rng(seed)

    def look() -> np.ndarray:
        return env.physics.render(SIDE, SIDE, camera_id=0, depth=depth).copy()

    try:
        while True:
            outcome, obs = env.reset(), look()
            while not outcome.last():
                action = generator.uniform(-1, 1, env.action_spec().shape)
                for _ in range(repeat):
                    outcome = env.step(action)
                yield obs, 0, outcome.reward, (obs := look()), outcome.last()
    finally:
        env.physics.free()


def crafter(seed: int = SEED) -> Iterator[Step]:
    import crafter

    env, generator = crafter.Env(seed=seed), np.random.default_rng(seed)
    while True:
        obs, done = env.reset(), False
        while not done:
            next_obs, reward, done, _ = env.step(generator.integers(env.action_space.n))
            yield obs, 0, reward, (obs := next_obs), done


def car_racing(seed: int = SEED) -> Iterator[Step]:
    """Random steering with little braking, since a car that brakes at random never moves."""
    env, generator = gym.make("CarRacing-v3"), np.random.default_rng(seed)
    env.reset(seed=seed)
    while True:
        (obs, _), done = env.reset(), False
        while not done:
            action = generator.uniform([-1, 0, 0], [1, 1, 0.2]).astype(np.float32)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            yield obs, 0, reward, (obs := next_obs), (done := terminated or truncated)


def doom(scenario: str, seed: int = SEED) -> Iterator[Step]:
    """Drawn at 160x120 and scaled down, with each action held for four frames."""
    import cv2
    import vizdoom

    game, generator = vizdoom.DoomGame(), np.random.default_rng(seed)
    game.load_config(os.path.join(vizdoom.scenarios_path, f"{scenario}.cfg"))
    game.set_window_visible(False)
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_seed(seed)
    buttons = np.eye(game.get_available_buttons_size())

    def look() -> np.ndarray:
        screen = game.get_state().screen_buffer
        return cv2.resize(screen, (SIDE, SIDE), interpolation=cv2.INTER_AREA)

    with tempfile.TemporaryDirectory() as folder, contextlib.closing(game):
        with contextlib.chdir(folder):  # the engine leaves its settings where it starts
            game.init()
        while True:
            game.new_episode()
            obs, done = look(), False
            while not done:
                reward = game.make_action(generator.choice(buttons).tolist(), 4)
                done = game.is_episode_finished()
                yield obs, 0, reward, (obs := obs if done else look()), done


Source = Callable[[], Iterator[Step]]

MOVING: dict[str, Source] = {
    "Crafter": crafter,
    "CarRacing": car_racing,
    "ViZDoom": functools.partial(doom, "health_gathering"),
    "walker": functools.partial(control, "walker", "walk"),
    "cheetah": functools.partial(control, "cheetah", "run"),
}
SOURCES = MOVING | {
    "cartpole": functools.partial(control, "cartpole", "swingup"),
    "walker-depth": functools.partial(control, "walker", "walk", depth=True),
}


def camera(name: str) -> Recording:
    """Single frames of random play, channels last."""
    source = SOURCES[name]
    return recordings.cached(
        f"camera-{name}", lambda: recordings.collect(source(), STEPS, stacked=False)
    )


class Stacked(Recording):
    """A camera's frames in stacks of three, with the colours first, as DrQ has them."""

    @classmethod
    def of(cls, data: Recording) -> "Stacked":
        firsts = data.starts[np.flatnonzero(np.diff(data.starts, prepend=-2) > 1)]
        copies = np.where(np.isin(np.arange(len(data.frames)), firsts), DEPTH, 1)
        starts = np.cumsum(copies)[data.starts] - DEPTH
        frames = data.frames.repeat(copies, 0)
        return cls(frames, starts, data.actions, data.rewards, data.dones, True)

    def window(self, start: int) -> np.ndarray:
        frames = self.frames[start : start + DEPTH]
        return np.concatenate(frames.transpose(0, 3, 1, 2)) if frames.ndim == 4 else frames


def stacked(name: str) -> Recording:
    return Stacked.of(camera(name))


if __name__ == "__main__":
    for name in SOURCES:
        print(name, camera(name).frames.shape, flush=True)
