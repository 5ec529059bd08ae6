"""Atari games, prepared as the literature plays them: grey 84x84 frames, four to a step."""

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

Skip = int | Sequence[int]  # frames to a step, or the range from which each step draws them

NOOPS = 30
MOST_FRAMES = 2**31 - 2  # ALE counts in an int32
_SKIP = 4
_SIDE = 84
_MAX_FRAMES = 108_000  # half an hour of play
# ALE's vector environment takes these under the same names. It knows no mode and no difficulty.
_VECTOR_OPTIONS = {
    *("game", "repeat_action_probability", "max_num_frames_per_episode", "frameskip"),
    *("full_action_space", "continuous", "continuous_action_threshold"),
    *("noop_max", "use_fire_reset", "img_height", "img_width", "grayscale", "maxpool"),
}


def is_atari(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py") and spec.kwargs.get("obs_type") != "ram"


def protocol_of(spec: EnvSpec) -> dict[str, float]:
    """The parts of the protocol that an id decides, under the names of the agents' settings."""
    return {
        "sticky_actions": float(spec.kwargs.get("repeat_action_probability", 0.25)),
        "max_frames": int(spec.kwargs.get("max_num_frames_per_episode", _MAX_FRAMES) or 0),
    }


def frames_to_a_step(spec: EnvSpec, given: Mapping[str, object]) -> Skip:
    """How many frames an action lasts: four for an id's `frameskip=1`, unless it is `given`."""
    skip = spec.kwargs.get("frameskip", _SKIP)
    return _SKIP if skip == 1 and "frameskip" not in given else skip


def vector_options(spec: EnvSpec, skip: Skip) -> dict[str, Any] | None:
    """The arguments of ALE's fast vector environment, or None if it cannot play `spec`."""
    options = {name: value for name, value in spec.kwargs.items() if value is not None}
    if options.get("obs_type") in ("rgb", "grayscale"):
        del options["obs_type"]
    if options.get("render_mode") == "rgb_array":
        del options["render_mode"]
    if spec.additional_wrappers or not isinstance(skip, int) or options.keys() - _VECTOR_OPTIONS:
        return None
    protocol = protocol_of(spec)
    frames = protocol["max_frames"] or MOST_FRAMES
    if spec.max_episode_steps:
        frames = min(frames, spec.max_episode_steps * spec.kwargs.get("frameskip", _SKIP))
    return options | {
        "frameskip": skip,
        "repeat_action_probability": protocol["sticky_actions"],
        "max_num_frames_per_episode": frames,
    }


def single_game(spec: EnvSpec, skip: Skip, stack: int | None) -> gym.Env:
    """One game with any of ALE's options and the id's own wrappers. It is about a third slower.

    If those wrappers already turn the screen into something else, that is what the agent sees.
    """
    options, limit = dict(spec.kwargs), spec.max_episode_steps
    noops, fire = options.pop("noop_max", NOOPS), options.pop("use_fire_reset", True)
    options["max_num_frames_per_episode"] = protocol_of(spec)["max_frames"]
    if not isinstance(skip, int):  # the game draws the number of frames for each step
        options["frameskip"], skip = tuple(skip), 1
    elif spec.additional_wrappers:  # they expect the steps that the id was registered with
        skip //= options.get("frameskip", _SKIP)
    else:  # single frames, so that the last two of a step can be pooled
        limit = limit and limit * options.get("frameskip", _SKIP)
        options["frameskip"] = 1
    bare = dataclasses.replace(spec, kwargs=options, max_episode_steps=None, additional_wrappers=())
    env: Any = _VariedStart(gym.make(bare), noops, fire)
    if limit:
        env = gym.wrappers.TimeLimit(env, limit)
    for wrapper in spec.additional_wrappers:
        env = load_env_creator(wrapper.entry_point)(env=env, **(wrapper.kwargs or {}))
    screen = env.unwrapped.observation_space
    if env.observation_space == screen and isinstance(screen, gym.spaces.Box):
        env, stack = _GreyFrames(env, skip), stack or 4
    return gym.wrappers.FrameStackObservation(env, stack, padding_type="zero") if stack else env


class _VariedStart(gym.Wrapper):
    """Begins each game as ALE's vector environment does: FIRE, then a random wait."""

    def __init__(self, env: gym.Env, noops: int, fire: bool) -> None:
        super().__init__(env)
        self.noops, self.fire = noops, fire

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        obs, info = self.env.reset(seed=seed, options=options)
        game: Any = self.unwrapped
        start = info["episode_frame_number"] + self.np_random.integers(max(self.noops, 1))
        noop = np.zeros(game.action_space.shape, game.action_space.dtype)[()]
        if self.fire and "FIRE" in (names := game.get_action_meanings()):
            fire = np.array([0, 0, 1], np.float32) if game.continuous else names.index("FIRE")
            obs, *_, info = self.env.step(fire)
        while info["episode_frame_number"] < start:
            obs, _, terminated, truncated, info = self.env.step(noop)
            if terminated or truncated:
                return self.env.reset(options=options)
        return obs, info


class _GreyFrames(gym.Wrapper):
    """Repeats each action, and shows the brighter of the last two screens, grey and small.

    Gymnasium's `AtariPreprocessing` reads the emulator's screen, so it would undo a wrapper that
    changes the picture.
    """

    def __init__(self, env: gym.Env, skip: int) -> None:
        super().__init__(env)
        self.skip = skip
        self.observation_space = gym.spaces.Box(0, 255, (_SIDE, _SIDE), np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        screen, info = self.env.reset(seed=seed, options=options)
        return _small_and_grey([screen]), info

    def step(
        self, action: int | np.ndarray
    ) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        total, screens = 0.0, deque[np.ndarray](maxlen=2)
        for _ in range(self.skip):
            screen, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            screens.append(screen)
            if terminated or truncated:
                break
        return _small_and_grey(list(screens)), total, terminated, truncated, info


def _small_and_grey(screens: list[np.ndarray]) -> np.ndarray:
    import cv2  # slow to import, and the vector environment does not need it

    grey = [cv2.cvtColor(x, cv2.COLOR_RGB2GRAY) if x.ndim == 3 else x for x in screens]
    return cv2.resize(np.max(grey, axis=0), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
