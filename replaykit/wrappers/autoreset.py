"""Real transitions from a vector environment: the one place that knows autoreset modes."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from replaykit.schema import as_array
from replaykit.wrappers.ale import AleGuard, is_ale
from replaykit.wrappers.values import private_copy, same, with_rows

__all__ = ["AutoresetTracker", "VectorStep", "autoreset_mode"]


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """The mode that `env` really runs in; `NEXT_STEP` if it states none."""
    while isinstance(env, VectorWrapper):
        if env.metadata is not env.env.metadata and "autoreset_mode" in env.metadata:
            return AutoresetMode(env.metadata["autoreset_mode"])
        env = env.env
    # The attribute comes first: all of ALE's instances write into one shared metadata dict.
    mode = getattr(env, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def resets_itself(env: gym.Env) -> bool:
    """Whether a single environment spends the step after an episode's end on a reset."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False


class VectorStep(NamedTuple):
    """One step of N environments, with a row for each.

    Only the rows where `real` is true are transitions. In the others the environment was only
    being reset, or an error has left its last observation unknown.
    """

    obs: Any
    next_obs: Any  # at an episode's end, its final observation
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    real: np.ndarray
    result: tuple[Any, Any, Any, Any, Any]  # what the environment returned, untouched


class AutoresetTracker:
    """Resets and steps a vector environment, and gives its true transitions.

    It works alike in all three of Gymnasium's autoreset modes, so your loop need not know them.

    Attributes:
        obs: The observations to act on next. Like the observations of a `VectorStep`, they are
            a private copy that is never written to again.
        needs_reset: Bool (N,), the environments that the caller must reset before the next
            step. Only `DISABLED` mode ever sets one.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.mode = autoreset_mode(env)
        self.obs: Any = None
        self.needs_reset = self._no_rows()
        self._pending = self._no_rows()  # their next step is only a reset
        self._doubtful: np.ndarray | None = None  # their next step may be only a reset
        self._in_step = True  # false after an error, when `obs` may be out of date
        self._workers_lag = False
        self._ale = AleGuard(env) if is_ale(env) else None
        base = env.unwrapped
        self._obeys_masks = bool(self._ale) or isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        self._keeps_pending = isinstance(base, AsyncVectorEnv) and not base.shared_memory
        self._watch_reuse = isinstance(base, AsyncVectorEnv)
        if self.mode is AutoresetMode.SAME_STEP and isinstance(base, SyncVectorEnv):
            _protect_final_observations(base)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Reset all environments, or those in `options["reset_mask"]`."""
        return self.reset_rows(seed=seed, options=options)[0]

    def reset_rows(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[tuple[Any, Any], np.ndarray]:
        """Return what `reset` does, and a bool mask of the environments that were reset."""
        mask = private_copy((options or {}).get("reset_mask"))  # the environment pops it
        was_in_step = self._begin()
        obs, info = self.env.reset(seed=seed, options=options)
        rows = self._rows_reset(mask, obs)
        if self._keeps_pending:
            # Without shared memory, Gymnasium 1.4 forgets to cancel a pending reset step.
            cancelled = self._pending & rows if was_in_step else rows
            self._doubtful = cancelled if self._doubtful is None else cancelled | self._doubtful
        self.obs = private_copy(obs)
        self._pending = self._pending & ~rows
        self.needs_reset = self.needs_reset & ~rows
        if self._ale:
            self._ale.see_reset(info)
        self._in_step = was_in_step or bool(rows.all())  # last, so that an interrupt leaves it off
        return (obs, info), rows

    def reset_ended(self) -> None:
        """Reset the environments in `needs_reset`, if there are any."""
        if np.count_nonzero(self.needs_reset):
            self.reset(options={"reset_mask": self.needs_reset.copy()})

    def step(self, actions: Any) -> VectorStep:
        """Step all environments. After an error, no row of the following step is real."""
        self.check_ready()
        real = ~self._pending if self._begin() else self._no_rows()
        result = self.env.step(actions)
        reward = as_array("reward", result[1])
        terminated = as_array("terminated", result[2]).astype(bool)
        truncated = as_array("truncated", result[3]).astype(bool)
        ended = terminated | truncated
        if self._doubtful is not None:
            real &= ~self._doubtful | ended | (reward != 0)
            self._doubtful = None
        obs, self.obs = self.obs, private_copy(result[0])
        next_obs = self._advance(ended, result[4])
        self._in_step = True
        return VectorStep(obs, next_obs, reward, terminated, truncated, real, result)

    def infos(self, step: VectorStep, keys: Iterable[str]) -> list[dict[str, Any]]:
        """For each environment, what the info of its step (never of a reset) holds of `keys`."""
        info, infos = step.result[4], []
        for row, ended in enumerate(step.terminated | step.truncated):
            source = info
            if ended and self.mode is AutoresetMode.SAME_STEP:
                source = final_info(info)
            infos.append(row_info(source, row, keys))
        return infos

    def check_ready(self) -> None:
        """Raise `ResetNeeded` unless the environments may be stepped."""
        if self.obs is None:
            raise ResetNeeded("call reset() before step(), on the wrapped environment")
        # AsyncVectorEnv would step on in silence.
        if self.mode is AutoresetMode.DISABLED and self.needs_reset.any():
            raise ResetNeeded(
                f"environments {self.needs_reset.nonzero()[0].tolist()} have ended and autoreset "
                'is disabled: call reset(options={"reset_mask": terminated | truncated})'
            )

    def _begin(self) -> bool:
        """Note that the environments are about to move. False if the last call was broken off."""
        was_in_step, self._in_step = self._in_step, False
        if not was_in_step:
            if self._ale:
                self._ale.see_reset({})  # its frame counters are out of date too
            self._check_workers()
        return was_in_step

    def _check_workers(self) -> None:
        """A call that broke off while it was handing out commands leaves answers unread.

        Every later result of those workers would belong to the action before.
        """
        base = self.env.unwrapped
        if isinstance(base, AsyncVectorEnv) and not self._workers_lag:
            answers = base.call("has_wrapper_attr", "step")
            self._workers_lag = any(answer is not True for answer in answers)
        if self._workers_lag:
            raise RuntimeError(
                "an interrupted call has left the workers of this AsyncVectorEnv out of step with "
                "it: close it with terminate=True, and make a new one"
            )

    def _advance(self, ended: np.ndarray, info: Any) -> Any:
        """Note which episodes ended, and return the true next observations."""
        if self.mode is AutoresetMode.DISABLED:
            self.needs_reset = ended
        elif self.mode is AutoresetMode.NEXT_STEP:
            restarted, self._pending = self._pending, ended
            if self._ale:
                self._ale.see_step(info, restarted)
        else:
            if self._ale:
                self._ale.see_step(info, ended)
            if ended.any():
                return self._with_final_observations(ended, info)
        return self.obs

    def _with_final_observations(self, ended: np.ndarray, info: Any) -> Any:
        # Rows are picked by the flags: ALE's `final_obs` has no mask, and junk in other rows.
        finals = {row: _final_obs(info, row) for row in ended.nonzero()[0].tolist()}
        next_obs = with_rows(self.env.single_observation_space, self.obs, finals)
        if self._watch_reuse and same(next_obs, self.obs):
            warnings.warn(
                "the first episode's final observation equals the next one's first. If the "
                "environment reuses its observation array, AsyncVectorEnv has overwritten it: "
                "return a copy, or use another autoreset mode than SAME_STEP",
                stacklevel=5,
            )
        self._watch_reuse = False
        return next_obs

    def _rows_reset(self, mask: Any, obs: Any) -> np.ndarray:
        if mask is None or self.obs is None:
            return ~self._no_rows()
        rows = as_array("reset_mask", mask).astype(bool)
        if not self._obeys_masks:  # CartPole's own vector class ignores the mask
            space = self.env.observation_space
            pairs = zip(iterate(space, self.obs), iterate(space, private_copy(obs)), strict=True)
            rows |= [not same(before, after) for before, after in pairs]
        return rows

    def _no_rows(self) -> np.ndarray:
        return np.zeros(self.env.num_envs, dtype=bool)


def _final_obs(info: Any, row: int) -> Any:
    final = row_info(info, row, ["final_obs"]).get("final_obs")
    if final is None:
        raise ValueError(
            f'environment {row} ended in SAME_STEP autoreset mode without info["final_obs"]'
        )
    return final


def final_info(info: Any) -> Any:
    """The infos of ending steps, laid out as `info` is. ALE gives none."""
    if isinstance(info, dict):
        return info.get("final_info", {})
    return [single.get("final_info", {}) for single in info]


def row_info(info: Any, row: int, keys: Iterable[str]) -> dict[str, Any]:
    if not isinstance(info, dict):  # behind DictInfoToList
        return {key: info[row][key] for key in keys if key in info[row]}
    found = {}
    for key in keys:
        mask = info.get(f"_{key}")
        if key in info and (mask is None or mask[row]):
            value = info[key]
            if isinstance(value, dict):
                found[key] = row_info(value, row, value)
            else:  # a native vector environment may give one value for all rows
                has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
                found[key] = value[row] if has_rows else value
    return found


class _CopyFinal:
    """An environment's `step`, returning a copy of each episode's final observation."""

    def __init__(self, step: Any) -> None:
        self.step = step

    def __call__(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self.step(action)
        if terminated or truncated:
            obs = private_copy(obs)
        return obs, reward, terminated, truncated, info


def _protect_final_observations(env: SyncVectorEnv) -> None:
    # SyncVectorEnv keeps only a reference to the final observation while it resets, so an
    # environment that reuses its array overwrites it. Shadowing `step`, where a wrapper would
    # not, leaves `env.envs[i]` the object that the user made.
    for single in env.envs:
        if not isinstance(single.step, _CopyFinal):
            single.step = _CopyFinal(single.step)  # type: ignore[method-assign]
