"""Recording a single Gymnasium environment."""

from typing import Any

import gymnasium as gym
from gymnasium.error import ResetNeeded

from replaykit.buffers import ReplayBuffer
from replaykit.wrappers.autoreset import resets_itself
from replaykit.wrappers.describe import action_names, env_id
from replaykit.wrappers.recorder import OnInvalid, Recorder, check_on_invalid
from replaykit.wrappers.values import private_copy


class RecordTransitions(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Stores every step in `buffer`, as seen at this place in the wrapper stack.

    Args:
        env: The environment. What it takes and returns passes through unchanged.
        buffer: Where steps go; its extras are filled from `info`. With None, as in a wrapper
            rebuilt from `env.spec`, nothing is recorded.
        on_invalid: For a step that cannot be stored faithfully, "raise" raises `ValueError`;
            "skip" warns once and leaves it out.
    """

    def __init__(
        self, env: gym.Env, buffer: ReplayBuffer | None = None, *, on_invalid: OnInvalid = "raise"
    ) -> None:
        # The buffer is left out: Gymnasium deep-copies these into every outer wrapper's spec.
        gym.utils.RecordConstructorArgs.__init__(self, on_invalid=on_invalid)
        gym.Wrapper.__init__(self, env)
        check_on_invalid(on_invalid)
        self._recorder: Recorder | None = None
        if buffer is not None:
            spaces = env.observation_space, env.action_space
            self._recorder = Recorder(buffer, *spaces, 1, on_invalid=on_invalid)
            self._recorder.describe(env_id(env), action_names(env))
        self._resets_itself = resets_itself(env)
        self._was_reset = False
        self._obs: Any = None  # None when the next step is not a known transition

    @property
    def buffer(self) -> ReplayBuffer | None:
        """The buffer that steps go to."""
        return None if self._recorder is None else self._recorder.buffer

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Close the open episode and reset the environment."""
        if self._recorder is None:
            return self.env.reset(seed=seed, options=options)
        self._recorder.check_process()
        self._recorder.end_episodes()
        self._obs = None
        result = self.env.reset(seed=seed, options=options)
        self._obs, self._was_reset = private_copy(result[0]), True
        return result

    def step(self, action: Any) -> Any:
        """Step the environment and store the transition."""
        if self._recorder is None:
            return self.env.step(action)
        self._recorder.check_process()
        if not self._was_reset:
            raise ResetNeeded("call reset() before step(), on the wrapped environment")
        taken = private_copy(action)  # some environments clip it in place
        obs, result = self._obs, self._step(action, taken)
        next_obs, reward, terminated, truncated, info = result
        reset_follows = self._resets_itself and (terminated or truncated)
        self._obs = None if reset_follows else private_copy(next_obs)
        if obs is None:
            self._recorder.end_episodes()
        else:
            self._recorder.add(obs, taken, reward, next_obs, terminated, truncated, info)
        return result

    def close(self) -> None:
        """Close the open episode and the environment. The buffer stays usable."""
        if self._recorder is not None:
            self._recorder.close()
        super().close()

    def _step(self, action: Any, taken: Any) -> Any:
        try:
            return self.env.step(action)
        except BaseException:
            # Unless it was refusing the action, the environment may have moved on unseen.
            space = self.action_space
            if not isinstance(space, gym.spaces.Discrete) or space.contains(taken):
                self._obs = None
            raise
