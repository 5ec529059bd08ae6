"""Recording an SB3 `VecEnv`."""

import copy
import re
from collections.abc import Callable

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from replaykit.buffers import ReplayBuffer
from replaykit.sb3.shapes import timeouts
from replaykit.schema.tree import Tree
from replaykit.wrappers.describe import env_spec
from replaykit.wrappers.infos import VectorInfo, final_obs
from replaykit.wrappers.recorder import OnInvalid, Recorder
from replaykit.wrappers.values import private_copy, with_rows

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
        self._recorder.describe(*describe(env), _spec(env))
        self._has_workers = isinstance(env.unwrapped, SubprocVecEnv)
        self._is_waiting = False  # a call has gone to the environments and has not come back
        self._obs: Tree = None
        self._taken: Tree = None

    @property
    def buffer(self) -> ReplayBuffer:
        """The buffer that steps go to."""
        return self._recorder.buffer

    def set_extras(self, /, **values: Tree) -> None:
        """Store these extras with the next step, in place of what its infos hold.

        Give each a row for every environment, or one value for them all.
        """
        self._recorder.set_extras(values)

    def reset(self) -> Tree:
        self._check_workers()
        self._recorder.begin_reset()
        obs = self._ask(self.venv.reset)
        self._is_waiting = False
        self._obs = private_copy(obs)
        self._recorder.end_reset()
        return obs

    def step_async(self, actions: Tree) -> None:
        self._check_workers()
        if self._obs is None:
            raise gym.error.ResetNeeded("reset the recorded environment before stepping it")
        self._recorder.begin_step()
        self._taken = private_copy(actions)  # some environments clip them in place
        self._ask(self.venv.step_async, actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = obs, reward, done, infos = self._ask(self.venv.step_wait)
        self._is_waiting = False
        before, self._obs = self._obs, private_copy(obs)
        done, timeout = np.asarray(done, bool), timeouts(infos)
        try:
            next_obs = self._with_finals(obs, done, infos)
        except ValueError as error:
            self._recorder.refuse(error)
        else:
            flags = done & ~timeout, done & timeout
            self._recorder.add_batch(before, self._taken, reward, next_obs, *flags, infos)
        return result

    def close(self) -> None:
        self._recorder.close()
        self.venv.close()

    def _with_finals(self, obs: Tree, done: np.ndarray, infos: VectorInfo) -> Tree:
        """`obs` is already that of the next episode where one has ended."""
        finals = {row: final_obs(infos, row) for row in np.flatnonzero(done).tolist()}
        if any(final is None for final in finals.values()):
            raise ValueError('an episode ended without info["terminal_observation"]')
        return with_rows(self._space, obs, finals) if finals else obs

    def _ask(self, method: Callable[..., Tree], *arguments: Tree) -> Tree:
        self._is_waiting = True
        try:
            return method(*arguments)
        except Exception:  # unlike Ctrl-C, a wrapper's error comes between calls to the workers
            self._is_waiting = getattr(self.unwrapped, "waiting", False)
            raise

    def _check_workers(self) -> None:
        self._recorder.check_process()
        if self._is_waiting and self._has_workers:
            raise RuntimeError(
                "a call to the SubprocVecEnv was interrupted, so its workers' answers may now come "
                "one step late and be stored with the wrong action: make the environment anew"
            )


def _spec(env: VecEnv) -> str | None:
    """A spec from which `gym.make` builds one environment, unless a wrapper changes them."""
    while isinstance(env, VecMonitor | VecCheckNan):
        env = env.venv
    if not isinstance(env, DummyVecEnv):
        return None
    # `Monitor` only watches, and does not record its arguments.
    specs = {env_spec(x.env if isinstance(x, Monitor) else x) for x in env.envs}
    return specs.pop() if len(specs) == 1 else None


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
