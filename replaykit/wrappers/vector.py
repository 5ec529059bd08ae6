"""Recording a Gymnasium vector environment."""

from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from replaykit.buffers import ReplayBuffer
from replaykit.wrappers.autoreset import AutoresetTracker
from replaykit.wrappers.describe import action_names, env_id, env_spec
from replaykit.wrappers.recorder import OnInvalid, Recorder, check_on_invalid
from replaykit.wrappers.values import private_copy, with_tuples

__all__ = ["RecordTransitions"]


class RecordTransitions(VectorWrapper):
    """Stores every real step of every environment in `buffer`, in any autoreset mode.

    Each environment has a stream of its own. The arguments are those of
    `replaykit.wrappers.RecordTransitions`; "skip" leaves out only the bad rows of a step.
    """

    def __init__(
        self, env: VectorEnv, buffer: ReplayBuffer | None = None, *, on_invalid: OnInvalid = "raise"
    ) -> None:
        super().__init__(env)
        check_on_invalid(on_invalid)
        self._recorder: Recorder | None = None
        if buffer is not None:
            self._tracker = AutoresetTracker(env)
            spaces = env.single_observation_space, env.single_action_space
            self._recorder = Recorder(buffer, *spaces, env.num_envs, on_invalid=on_invalid)
            self._recorder.describe(env_id(env), action_names(env), env_spec(env))

    @property
    def buffer(self) -> ReplayBuffer | None:
        """The buffer that steps go to."""
        return None if self._recorder is None else self._recorder.buffer

    def set_extras(self, /, **values: Any) -> None:
        """Store these extras with the next step, in place of what its `info` holds.

        Give each a row for every environment, or one value for them all. A row is dropped if
        its environment spends that step on a reset.
        """
        if self._recorder is not None:
            self._recorder.set_extras(values)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset all environments, or those in `options["reset_mask"]`, closing their episodes."""
        if self._recorder is None:
            return self.env.reset(seed=seed, options=options)
        self._recorder.begin_reset()
        result, rows = self._tracker.reset_rows(seed=seed, options=options)
        self._recorder.end_reset(rows)
        return result

    def step(self, actions: Any) -> Any:
        """Step the environments and store their transitions."""
        recorder = self._recorder
        if recorder is None:
            return self.env.step(actions)
        self._tracker.check_ready()
        taken = private_copy(actions)  # some environments clip them in place
        recorder.begin_step()
        step = self._tracker.step(actions)
        mask = None if step.real.all() else step.real
        if mask is not None:
            recorder.end_episodes(~mask)
        names = recorder.buffer.extras
        infos = self._tracker.infos(step, names) if names else ()
        recorder.add_batch(
            step.obs,
            with_tuples(self.single_action_space, taken),
            step.reward,
            step.next_obs,
            step.terminated,
            step.truncated,
            infos,
            mask,
        )
        return step.result

    def close(self, **kwargs: Any) -> None:
        """Close the open episodes and the environments. The buffer stays usable."""
        if self._recorder is not None:
            self._recorder.close()
        super().close(**kwargs)
