"""Real transitions from a vector environment: the one place that knows autoreset modes."""

import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from replaykit.schema import as_array
from replaykit.schema.tree import Tree
from replaykit.wrappers.ale import AleGuard, is_ale
from replaykit.wrappers.infos import FINAL_KEYS, VectorInfo, final_obs, row_info
from replaykit.wrappers.values import private_copy, same, single_spaces, with_rows

__all__ = ["AutoresetTracker", "VectorStep", "autoreset_mode"]

Seed = int | list[int] | None
Options = dict[str, Tree] | None
Reset = tuple[Tree, Tree]  # observations and infos
Step = tuple[Tree, Tree, Tree, Tree, Tree]  # observations, rewards, both flags and infos


def autoreset_mode(env: VectorEnv) -> AutoresetMode | None:
    """The mode that `env` declares, or None if it declares none."""
    while isinstance(env, VectorWrapper):
        if env.metadata is not env.env.metadata and "autoreset_mode" in env.metadata:
            return AutoresetMode(env.metadata["autoreset_mode"])
        env = env.env
    # What stands in the base class's metadata may be any other environment's: ALE writes there.
    metadata = {} if env.metadata is VectorEnv.metadata else env.metadata
    mode = getattr(env, "autoreset_mode", None) or metadata.get("autoreset_mode")
    return AutoresetMode(mode) if mode else None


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

    obs: Tree
    next_obs: Tree  # at an episode's end, its final observation
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    real: np.ndarray
    result: Step  # what the environment returned, untouched


class AutoresetTracker:
    """Resets and steps a vector environment, and gives its true transitions.

    It works alike in all three of Gymnasium's autoreset modes, so your loop need not know them.
    An environment that declares no mode must give each episode's final observation in its info.

    Attributes:
        mode: The autoreset mode. If none is declared, it is None until an episode has ended.
        obs: The observations to act on next. Like the observations of a `VectorStep`, they are
            a private copy that is never written to again.
        needs_reset: Bool (N,), the environments that the caller must reset before the next
            step. Only `DISABLED` mode ever sets one.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.mode = autoreset_mode(env)
        self._is_declared = self.mode is not None
        self.obs: Tree = None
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

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        """Reset all environments, or those in `options["reset_mask"]`."""
        return self.reset_rows(seed=seed, options=options)[0]

    def reset_rows(self, *, seed: Seed = None, options: Options = None) -> tuple[Reset, np.ndarray]:
        """Return what `reset` does, and a bool mask of the environments that were reset."""
        mask = private_copy((options or {}).get("reset_mask"))  # the environment pops it
        was_in_step = self._begin()
        obs, info = self.env.reset(seed=seed, options=options)  # type: ignore[arg-type]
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

    def step(self, actions: Tree) -> VectorStep:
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

    def infos(self, step: VectorStep, keys: Iterable[str] | None = None) -> list[dict[str, Tree]]:
        """For each environment, what the info of its step holds of `keys`, by default of all."""
        info, infos = step.result[4], []
        for row, ended in enumerate(step.terminated | step.truncated):
            if ended and self.mode is AutoresetMode.SAME_STEP:
                # In Gymnasium's own mode, all but "final_info" belongs to the reset.
                final = row_info(info, row, ["final_info"]).get("final_info")
                if final is not None or self._is_declared:
                    infos.append(row_info([final or {}], 0, keys))
                    continue
            infos.append(row_info(info, row, keys))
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

    def _advance(self, ended: np.ndarray, info: VectorInfo) -> Tree:
        """Note which episodes ended, and return the true next observations."""
        if self.mode is None and ended.any():
            _check_resets_at_once(info, int(ended.argmax()))
            self.mode = AutoresetMode.SAME_STEP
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

    def _with_final_observations(self, ended: np.ndarray, info: VectorInfo) -> Tree:
        # Rows are picked by the flags: ALE's `final_obs` has no mask, and junk in other rows.
        finals = {row: final_obs(info, row) for row in ended.nonzero()[0].tolist()}
        if lacking := [row for row, final in finals.items() if final is None]:
            raise ValueError(
                f"environment {lacking[0]} ended in SAME_STEP autoreset mode, and its info has no "
                '"final_obs"'
            )
        next_obs = with_rows(single_spaces(self.env)[0], self.obs, finals)
        if self._watch_reuse and same(next_obs, self.obs):
            warnings.warn(
                "the first episode's final observation equals the next one's first. If the "
                "environment reuses its observation array, AsyncVectorEnv has overwritten it: "
                "return a copy, or use another autoreset mode than SAME_STEP",
                stacklevel=5,
            )
        self._watch_reuse = False
        return next_obs

    def _rows_reset(self, mask: Tree, obs: Tree) -> np.ndarray:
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


def _check_resets_at_once(info: VectorInfo, row: int) -> None:
    """Refuse an ending that shows no mode: the observation may be this episode's or the next's."""
    if final_obs(info, row) is None:
        raise ValueError(
            f"environment {row} ended an episode, but it declares no autoreset mode and its info "
            f"has none of {', '.join(FINAL_KEYS)}. If that step returns the episode's last "
            'observation, set env.unwrapped.autoreset_mode to "NextStep" (the next step resets) or '
            '"Disabled" (you reset) before wrapping it. Otherwise put that observation in the info'
        )


class _CopyFinal:
    """An environment's `step`, returning a copy of each episode's final observation."""

    def __init__(self, step: Callable[[Tree], Step]) -> None:
        self.step = step

    def __call__(self, action: Tree) -> Step:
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
