"""Recording an SB3 `VecEnv`."""

import copy
import re
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from replaykit.buffers import ReplayBuffer
from replaykit.sb3.shapes import timeouts
from replaykit.wrappers.recorder import OnInvalid, Recorder
from replaykit.wrappers.values import private_copy, with_rows

_FINAL = "terminal_observation"
_MEANINGS = "get_action_meanings"


class VecRecordTransitions(VecEnvWrapper):
    """Stores every step of every environment in `buffer`; `replaykit.record` makes one."""

    def __init__(self, env: VecEnv, buffer: ReplayBuffer, *, on_invalid: OnInvalid = "raise"):
        super().__init__(env)
        # Copies, because a VecNormalize further out edits a Dict space in place.
        self._space, action_space = copy.deepcopy((env.observation_space, env.action_space))
        self._recorder = Recorder(
            buffer, self._space, action_space, env.num_envs, on_invalid=on_invalid
        )
        self._recorder.describe(*describe(env))
        self._obs: Any = None
        self._taken: Any = None

    @property
    def buffer(self) -> ReplayBuffer:
        """The buffer that steps go to."""
        return self._recorder.buffer

    def reset(self) -> Any:
        self._recorder.check_process()
        self._recorder.end_episodes()
        self._obs = None
        obs = self.venv.reset()
        self._obs = private_copy(obs)
        return obs

    def step_async(self, actions: Any) -> None:
        self._recorder.check_process()
        if self._obs is None:
            raise gym.error.ResetNeeded("reset the recorded environment before stepping it")
        self._taken = private_copy(actions)  # some environments clip them in place
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        # After an error some environments have moved on and some have not, so a reset is needed.
        before, self._obs = self._obs, None
        result = obs, reward, done, infos = self.venv.step_wait()
        self._obs = private_copy(obs)
        done = np.asarray(done, bool)
        finals = {row: infos[row].get(_FINAL) for row in np.flatnonzero(done).tolist()}
        if any(final is None for final in finals.values()):
            self._recorder.end_episodes()
            raise ValueError(f"an episode ended without info[{_FINAL!r}], so its end is unknown")
        next_obs = with_rows(self._space, obs, finals) if finals else obs
        timeout = timeouts(infos)
        flags = done & ~timeout, done & timeout
        self._recorder.add_batch(before, self._taken, reward, next_obs, *flags, infos)
        return result

    def close(self) -> None:
        self._recorder.close()
        self.venv.close()


def describe(env: VecEnv) -> tuple[str | None, list[str] | None]:
    """The id and the action names of the environments in `env`, as far as they tell."""
    base, space = env.unwrapped, env.action_space
    if not isinstance(base, DummyVecEnv | SubprocVecEnv):
        return None, None
    # The id is read from the text: a spec that cannot be pickled would end its worker.
    found = re.search(r"<\w+<([^<> ]+)>>+$", base.env_method("__str__", indices=0)[0])
    names = None
    if (
        isinstance(space, gym.spaces.Discrete)
        and base.has_attr(_MEANINGS)
        and not base.env_is_wrapped(gym.ActionWrapper, indices=0)[0]
    ):
        names = list(base.env_method(_MEANINGS, indices=0)[0])
        names = names if len(names) == space.n else None
    return found and found[1], names
