"""A Gymnasium vector environment as a Stable-Baselines3 `VecEnv`, and the other way round."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from replaykit.agents.player import Lives
from replaykit.schema.tree import Tree
from replaykit.wrappers.ale import is_ale
from replaykit.wrappers.autoreset import AutoresetTracker, autoreset_mode
from replaykit.wrappers.values import private_copy
from replaykit.wrappers.vector import RecordTransitions

_LIFE_LOST = "life_lost"


class VectorAsVecEnv(VecEnv):
    """A vector environment as a `VecEnv`.

    In any autoreset mode it resets an ended environment within the same step, as SB3 expects.
    """

    def __init__(self, env: VectorEnv, *, watch_lives: bool = False) -> None:
        self.env = env
        resets_at_once = autoreset_mode(env) is AutoresetMode.SAME_STEP
        self._tracker = AutoresetTracker(env if resets_at_once else _resettable_by_row(env))
        self._lives = Lives(self._tracker) if watch_lives else None
        spaces = copy.deepcopy((env.single_observation_space, env.single_action_space))
        super().__init__(env.num_envs, *spaces)

    def reset(self) -> VecEnvObs:
        self._tracker.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._lives = self._lives and Lives(self._tracker)
        self._reset_seeds()
        self._reset_options()
        return private_copy(self._tracker.obs)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions, self.action_space.dtype)

    def step_wait(self) -> VecEnvStepReturn:
        tracker = self._tracker
        step = tracker.step(self._actions)
        done = step.terminated | step.truncated
        infos: list[dict[str, object]] = [{} for _ in range(self.num_envs)]
        for row in np.flatnonzero(self._lives.lost(step)) if self._lives else ():
            infos[row][_LIFE_LOST] = True
        if done.any():
            if tracker.mode is not AutoresetMode.SAME_STEP:
                done = self._reset_rows(done)
            finals = list(iterate(self.env.observation_space, step.next_obs))
            for row in np.flatnonzero(done):
                infos[row]["terminal_observation"] = private_copy(finals[row])
                infos[row]["TimeLimit.truncated"] = not step.terminated[row]
        return private_copy(tracker.obs), step.reward.astype(np.float32), done, infos

    def _reset_rows(self, ended: np.ndarray) -> np.ndarray:
        reset = self._tracker.reset_rows(options=_KeptOptions(reset_mask=ended))[1]
        if (reset & ~ended).any():
            warnings.warn(
                f"{self.env} ignores reset_mask, so each ending cuts every episode short: give "
                "to_sb3 a SyncVectorEnv, or an environment in SAME_STEP autoreset mode",
                stacklevel=1,
            )
        return reset

    def close(self) -> None:
        self.env.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[object]:
        return [getattr(self.env, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError("give to_sb3 an SB3 environment to set its attributes")

    def env_method(
        self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object
    ) -> list[object]:
        raise NotImplementedError("give to_sb3 an SB3 environment to call its methods")

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class VecEnvAsVector(VectorEnv):
    """A `VecEnv`, with all its wrappers, as a Gymnasium vector environment. It never closes it.

    Args:
        venv: The environments.
        before_reset: Tells whoever else plays in them that their episodes are over.
    """

    def __init__(self, venv: VecEnv, before_reset: Callable[[], None] = lambda: None) -> None:
        self.venv, self.num_envs, self._before_reset = venv, venv.num_envs, before_reset
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        self.observation_space = batch_space(venv.observation_space, venv.num_envs)
        self.action_space = batch_space(venv.action_space, venv.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Tree, Any]:
        self._before_reset()
        if seed is not None:
            self.venv.seed(seed)
        return self.venv.reset(), [{}] * self.num_envs

    def step(self, actions: np.ndarray) -> tuple[Tree, np.ndarray, np.ndarray, np.ndarray, Any]:
        obs, reward, done, infos = self.venv.step(actions)
        truncated = done & [info.get("TimeLimit.truncated", False) for info in infos]
        infos = [
            {"final_obs": info.get("terminal_observation"), "final_info": info} if ended else info
            for info, ended in zip(infos, done, strict=True)
        ]
        return obs, reward, done & ~truncated, truncated, infos


class ClipRewards(VecEnvWrapper):
    """Gives the model rewards between -1 and 1."""

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs, reward, done, infos = self.venv.step_wait()
        return obs, np.clip(reward, -1, 1), done, infos


class EndAtLifeLoss(VecEnvWrapper):
    """Tells the model, but not the monitor beneath, that a lost life ended the episode."""

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs, reward, done, infos = self.venv.step_wait()
        lost = np.array([_LIFE_LOST in info for info in infos])
        for row in np.flatnonzero(lost):
            finals = list(iterate(batch_space(self.observation_space, self.num_envs), obs))
            infos[row]["terminal_observation"] = private_copy(finals[row])
        return obs, reward, done | lost, infos


def _resettable_by_row(env: VectorEnv) -> VectorEnv:
    """`env`, or a stand-in for it, in which `reset_mask` leaves the other rows as they are."""
    if not isinstance(env, VectorWrapper):
        if isinstance(env, SyncVectorEnv | AsyncVectorEnv) or is_ale(env):
            return env
        # A class of its own, such as CartPole's, may ignore the mask. Its single ones cannot.
        if not (env.spec and env.spec.entry_point and env.spec.vector_entry_point):
            return env
        spec = copy.deepcopy(env.spec)
        spec.kwargs["vectorization_mode"] = "sync"
        return gym.make_vec(spec)
    inner = _resettable_by_row(env.env)
    if inner is not env.env:
        if isinstance(env, RecordTransitions):
            return RecordTransitions(inner, env.buffer)
        env = copy.copy(env)  # it shares what it has measured with the user's wrapper
        env.env = inner
    normalisers = gym.wrappers.vector.NormalizeObservation, gym.wrappers.vector.NormalizeReward
    return _NormalisedByRow(env) if isinstance(env, normalisers) else env


class _NormalisedByRow(VectorWrapper):
    """One of Gymnasium's two normalisers, made to reset single rows.

    Left alone, one refuses a mask and the other forgets every row's sum.
    """

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Tree, dict[str, object]]:
        env: Any = self.env
        if isinstance(env, VectorObservationWrapper):
            return VectorObservationWrapper.reset(env, seed=seed, options=options)
        kept = np.where((options or {}).get("reset_mask", True), 0, env.accumulated_reward)
        result = env.reset(seed=seed, options=options)
        env.accumulated_reward[:] = kept
        return result


class _KeptOptions(dict):
    """Options of a reset from which nothing can be popped.

    Gymnasium pops the mask as it reads it, which hides it from the wrappers further out.
    """

    def pop(self, *key_and_default: object) -> object:
        return self.get(*key_and_default)
