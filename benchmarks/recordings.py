"""Real steps to feed to buffers, recorded once and cached as plain arrays."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from replaykit._files import atomic_path

CACHE = Path(__file__).parent / ".cache"
STEPS = 10_000
STACK = 4
GAMES = (
    "alien", "amidar", "assault", "asterix", "asteroids", "atlantis", "bank_heist", "battle_zone",
    "beam_rider", "berzerk", "bowling", "boxing", "breakout", "centipede", "chopper_command",
    "crazy_climber", "defender", "demon_attack", "double_dunk", "enduro", "fishing_derby",
    "freeway", "frostbite", "gopher", "gravitar", "hero", "ice_hockey", "jamesbond", "kangaroo",
    "krull", "kung_fu_master", "montezuma_revenge", "ms_pacman", "name_this_game", "phoenix",
    "pitfall", "pong", "private_eye", "qbert", "riverraid", "road_runner", "robotank", "seaquest",
    "skiing", "solaris", "space_invaders", "star_gunner", "surround", "tennis", "time_pilot",
    "tutankham", "up_n_down", "venture", "video_pinball", "wizard_of_wor", "yars_revenge", "zaxxon",
)  # fmt: skip

Step = tuple[Any, Any, float, Any, bool]


@dataclasses.dataclass
class Recording:
    """Step t goes from the window of `frames` at `starts[t]` to the window one frame on."""

    frames: np.ndarray
    starts: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    stacked: bool

    @property
    def observation_space(self) -> spaces.Box:
        shape, dtype = self.window(0).shape, self.frames.dtype.type
        return spaces.Box(0, 255, shape, dtype) if dtype is np.uint8 else spaces.Box(-9, 9, shape)

    @property
    def action_space(self) -> spaces.Space:
        if self.actions.ndim == 1:
            return spaces.Discrete(18)
        return spaces.Box(-1, 1, self.actions.shape[1:])

    def window(self, start: int) -> np.ndarray:
        return self.frames[start : start + STACK] if self.stacked else self.frames[start]

    def steps(self) -> list[Step]:
        columns = self.starts.tolist(), self.actions, self.rewards.tolist(), self.dones.tolist()
        return [
            (self.window(start), action, reward, self.window(start + 1), done)
            for start, action, reward, done in zip(*columns, strict=True)
        ]

    def numbered(self) -> "Recording":
        """The same steps, with their numbers as their rewards."""
        return dataclasses.replace(self, rewards=np.arange(len(self.starts), dtype=float))

    def loop(self, count: int) -> Iterator[Step]:
        """`count` steps, starting over as needed. No buffer here can exploit the repetition."""
        return itertools.islice(itertools.cycle(self.steps()), count)


def collect(steps: Iterator[Step], count: int, stacked: bool) -> Recording:
    frames: list[np.ndarray] = []
    rows, done = [], True
    for obs, action, reward, next_obs, ended in itertools.islice(steps, count):
        if done:
            frames += list(obs.copy()) if stacked else [obs.copy()]
        assert not stacked or np.array_equal(obs[1:], next_obs[:-1])
        rows.append((len(frames) - (STACK if stacked else 1), action, reward, done := ended))
        frames.append((next_obs[-1] if stacked else next_obs).copy())
    starts, actions, rewards, dones = map(np.array, zip(*rows, strict=True))
    dones[-1] = True
    return Recording(np.stack(frames), starts, actions, rewards.astype(float), dones, stacked)


def cached(name: str, make: Callable[[], Recording]) -> Recording:
    path = CACHE / f"{name}.npz"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        with atomic_path(path) as temporary:
            np.savez_compressed(temporary, **vars(make()))
    with np.load(path) as arrays:
        return Recording(**{**arrays, "stacked": bool(arrays["stacked"])})


def _play_atari(game: str) -> Iterator[Step]:
    from ale_py.vector_env import AtariVectorEnv

    env, generator = AtariVectorEnv(game, 1, num_threads=1), np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    done = False
    while True:
        action = generator.integers(env.single_action_space.n, size=1)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        was_reset, done = done, bool(terminated[0] or truncated[0])
        if not was_reset:
            yield obs[0], action[0], reward[0], next_obs[0], done
        obs = next_obs


def play(env: Any) -> Iterator[Step]:
    """Random play in any single environment."""
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    while True:
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        yield obs, action, reward, next_obs, terminated or truncated
        obs = env.reset()[0] if terminated or truncated else next_obs


def atari(game: str, steps: int = STEPS) -> Recording:
    """Random play as 4x84x84 stacks; `game` is in snake case."""
    return cached(f"{game}-{steps}", lambda: collect(_play_atari(game), steps, stacked=True))


def vectors() -> Recording:
    """17 floats and 6 actions, as in HalfCheetah, in episodes of 1,000 steps."""
    generator = np.random.default_rng(0)
    steps = np.arange(STEPS)
    frames = generator.standard_normal((STEPS + STEPS // 1000, 17), np.float32)
    actions = generator.uniform(-1, 1, (STEPS, 6)).astype(np.float32)
    rewards = generator.standard_normal(STEPS)
    return Recording(frames, steps + steps // 1000, actions, rewards, steps % 1000 == 999, False)
