"""A Gymnasium vector environment as a Stable-Baselines3 `VecEnv`."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from replaykit.wrappers.autoreset import AutoresetTracker
from replaykit.wrappers.values import private_copy


class VectorAsVecEnv(VecEnv):
    """Resets an ended environment within the same step, as SB3 expects, in any autoreset mode."""

    def __init__(self, env: VectorEnv) -> None:
        self.env, self._tracker = env, AutoresetTracker(env)
        spaces = copy.deepcopy((env.single_observation_space, env.single_action_space))
        super().__init__(env.num_envs, *spaces)

    def reset(self) -> Any:
        self._tracker.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        return private_copy(self._tracker.obs)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions, self.action_space.dtype)

    def step_wait(self) -> Any:
        tracker = self._tracker
        step = tracker.step(self._actions)
        done = step.terminated | step.truncated
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        if done.any():
            if tracker.mode is not AutoresetMode.SAME_STEP:
                # An environment that ignores the mask cuts the other episodes short too.
                done = tracker.reset_rows(options={"reset_mask": done})[1]
            finals = list(iterate(self.env.observation_space, step.next_obs))
            for row in np.flatnonzero(done):
                infos[row]["terminal_observation"] = private_copy(finals[row])
                infos[row]["TimeLimit.truncated"] = not step.terminated[row]
        return private_copy(tracker.obs), step.reward.astype(np.float32), done, infos

    def close(self) -> None:
        self.env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.env, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise NotImplementedError("give to_sb3 an SB3 environment to set its attributes")

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        raise NotImplementedError("give to_sb3 an SB3 environment to call its methods")

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class ClipRewards(VecEnvWrapper):
    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        obs, reward, done, infos = self.venv.step_wait()
        return obs, np.clip(reward, -1, 1), done, infos
