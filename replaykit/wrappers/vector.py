"""Recording a Gymnasium vector environment."""

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from replaykit.buffers import ReplayBuffer
from replaykit.schema.tree import Tree
from replaykit.wrappers.autoreset import AutoresetTracker, Options, Reset, Seed, Step
from replaykit.wrappers.describe import action_names, env_id, env_spec
from replaykit.wrappers.recorder import OnInvalid, Recorder, check_on_invalid
from replaykit.wrappers.values import private_copy, single_spaces, with_tuples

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
            spaces = single_spaces(env)
            self._one_action = spaces[1]
            self._recorder = Recorder(buffer, *spaces, env.num_envs, on_invalid=on_invalid)
            self._recorder.describe(env_id(env), action_names(env), env_spec(env))

    @property
    def buffer(self) -> ReplayBuffer | None:
        """The buffer that steps go to."""
        return None if self._recorder is None else self._recorder.buffer

    def set_extras(self, /, **values: Tree) -> None:
        """Store these extras with the next step, in place of what its `info` holds.

        Give each a row for every environment, or one value for them all. A row is dropped if
        its environment spends that step on a reset.
        """
        if self._recorder is not None:
            self._recorder.set_extras(values)

    def reset(self, *, seed: Seed = None, options: Options = None) -> Reset:
        """Reset all environments, or those in `options["reset_mask"]`, closing their episodes."""
        if self._recorder is None:
            return self.env.reset(seed=seed, options=options)  # type: ignore[arg-type]
        self._recorder.begin_reset()
        result, rows = self._tracker.reset_rows(seed=seed, options=options)
        self._recorder.end_reset(rows)
        return result

    def step(self, actions: Tree) -> Step:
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
        infos = self._tracker.infos(step, None if recorder.watch.unseen else names) if names else ()
        recorder.add_batch(
            step.obs,
            with_tuples(self._one_action, taken),
            step.reward,
            step.next_obs,
            step.terminated,
            step.truncated,
            infos,
            mask,
        )
        return step.result

    def close(self, **kwargs: object) -> None:
        """Close the open episodes and the environments. The buffer stays usable."""
        if self._recorder is not None:
            self._recorder.close()
        super().close(**kwargs)


class AsVectorEnv(VectorEnv):
    """A `gymnasium.Env` that steps many environments, as Isaac Lab's do, as a `VectorEnv`."""

    def __init__(self, env: gym.Env) -> None:
        self.env, self.metadata = env, env.metadata
        self.observation_space, self.action_space = env.observation_space, env.action_space
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            setattr(self, name, env.get_wrapper_attr(name))
        self.autoreset_mode = getattr(env.unwrapped, "autoreset_mode", None)

    @property
    def unwrapped(self) -> Tree:
        return self.env.unwrapped

    def reset(self, *, seed: int | None = None, options: Options = None) -> Reset:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Tree) -> Step:
        return self.env.step(actions)

    def render(self) -> Tree:
        return self.env.render()

    def close_extras(self, **kwargs: object) -> None:
        self.env.close()
