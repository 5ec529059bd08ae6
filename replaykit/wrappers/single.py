"""Recording a single Gymnasium environment."""

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded

from replaykit.buffers import ReplayBuffer
from replaykit.schema.tree import Tree
from replaykit.wrappers.autoreset import Options, Reset, Step, resets_itself
from replaykit.wrappers.describe import action_names, env_id, env_spec
from replaykit.wrappers.recorder import OnInvalid, Recorder, check_on_invalid
from replaykit.wrappers.values import private_copy


class RecordTransitions(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Stores every step of `env` in `buffer`. `replaykit.record` makes one for you.

    It stores what passes its own place in the stack of wrappers.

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
            self._recorder.describe(env_id(env), action_names(env), env_spec(env))
        self._resets_itself = resets_itself(env)
        self._was_reset = False
        self._obs: Tree = None  # None when the next step is only a reset

    @property
    def buffer(self) -> ReplayBuffer | None:
        """The buffer that steps go to."""
        return None if self._recorder is None else self._recorder.buffer

    def set_extras(self, /, **values: Tree) -> None:
        """Store these extras with the next step, in place of what its `info` holds.

        Use it for what only the policy knows, such as its hidden state. The values are copied,
        and each must be declared in the buffer's `extras`.
        """
        if self._recorder is not None:
            self._recorder.set_extras(values, batched=False)

    def reset(self, *, seed: int | None = None, options: Options = None) -> Reset:
        """Reset the environment, and close the open episode."""
        if self._recorder is None:
            return self.env.reset(seed=seed, options=options)
        self._recorder.begin_reset()
        result = self.env.reset(seed=seed, options=options)
        self._obs, self._was_reset = private_copy(result[0]), True
        self._recorder.end_reset()
        return result

    def step(self, action: Tree) -> Step:
        """Step the environment and store the transition."""
        recorder = self._recorder
        if recorder is None:
            return self.env.step(action)
        if not self._was_reset:
            recorder.check_process()
            raise ResetNeeded("call reset() before step(), on the wrapped environment")
        taken = private_copy(action)  # some environments clip it in place
        recorder.begin_step()
        try:
            result = next_obs, reward, terminated, truncated, info = self.env.step(action)
        except Exception as error:
            if not isinstance(error, MemoryError) and self._is_no_action(taken):
                recorder.cancel_step()  # the environment was refusing it
            raise
        reset_follows = self._resets_itself and (terminated or truncated)
        obs, self._obs = self._obs, None if reset_follows else private_copy(next_obs)
        if obs is None:
            recorder.end_reset()
        else:
            recorder.add(obs, taken, reward, next_obs, terminated, truncated, info)
        return result

    def close(self) -> None:
        """Close the open episode and the environment. The buffer stays usable."""
        if self._recorder is not None:
            self._recorder.close()
        super().close()

    def _is_no_action(self, value: Tree) -> bool:
        """Whether `value` is an integer that a Discrete action space does not have."""
        space = self.action_space
        if not isinstance(space, gym.spaces.Discrete) or not isinstance(value, int | np.integer):
            return False
        return not int(space.start) <= int(value) < int(space.start) + int(space.n)
