"""Recording a PettingZoo parallel environment, in which all agents act at once."""

import reprlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from gymnasium import Space
from gymnasium.error import ResetNeeded
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from replaykit.buffers import ReplayBuffer
from replaykit.schema.tree import Tree
from replaykit.wrappers.autoreset import Options, Reset, Step
from replaykit.wrappers.recorder import OnInvalid, Recorder, check_on_invalid
from replaykit.wrappers.values import private_copy

__all__ = ["RecordTransitions"]

Agent = Hashable
Buffers = ReplayBuffer | Mapping[Any, ReplayBuffer | None] | Callable[[Any], ReplayBuffer | None]


class RecordTransitions(BaseParallelWrapper):
    """Stores every agent's steps, each agent in a stream of its own.

    An agent's episode runs from its arrival to its departure. If its buffer declares a text extra
    named "agent", each step has the agent's name there.

    Args:
        env: The environment. What it takes and returns passes through unchanged.
        buffer: One buffer for all agents, whose spaces must then be the same; or a dict or a
            function that gives each agent's buffer, or None to leave that agent out.
        on_invalid: As for `replaykit.record`. One agent's bad step never costs another its own.
    """

    def __init__(self, env: ParallelEnv, buffer: Buffers, *, on_invalid: OnInvalid = "raise"):
        super().__init__(env)
        check_on_invalid(on_invalid)
        self.buffer = buffer
        self._on_invalid = on_invalid
        self._recorders: dict[Agent, Recorder | None] = {}
        self._obs: dict[Agent, Tree] | None = None  # what each agent acts on next, where known
        # These keep their streams. Agents that are made up as play goes on hand theirs back.
        self._permanent = dict.fromkeys(getattr(env, "possible_agents", ()))
        buffers = {agent: self._buffer_of(agent) for agent in self._permanent}
        self._check_sharing(buffers)
        for agent, chosen in buffers.items():
            self._recorders[agent] = self._new_recorder(agent, chosen)

    @property
    def streams(self) -> dict[Agent, int]:
        """The stream that each agent has in its buffer."""
        return {agent: recorder.streams[0] for agent, recorder in self._recording().items()}

    def set_extras(self, /, **values: Tree) -> None:
        """Store these extras with the next step, in place of what the agents' infos hold.

        Each is a dict with a value for some of the agents, or one value for them all.
        """
        for name, value in values.items():
            each = value if isinstance(value, Mapping) else dict.fromkeys(self._obs or (), value)
            for agent, own in each.items():
                if agent not in self._recorders:
                    raise ValueError(f"the extra {name!r} names {agent!r}, which is no agent")
                if recorder := self._recorders[agent]:
                    recorder.set_extras({name: own}, batched=False)

    def reset(self, seed: int | None = None, options: Options = None) -> Reset:
        """Reset the environment, and close the open episodes."""
        for recorder in self._recording().values():
            recorder.check_process()
        self._obs = {}
        result = self.env.reset(seed=seed, options=options)
        for agent in list(self._recorders):
            self._end_episode_of(agent)
        self._obs = self._keep(result[0])
        return result

    def step(self, actions: dict[Agent, Tree]) -> Step:
        """Step the environment and store a transition for each agent that acted."""
        if self._obs is None:
            raise ResetNeeded("call reset() before step(), on the wrapped environment")
        taken = private_copy(dict(actions))  # some environments clip them in place
        # If this call breaks off, no observation is known, and so the next step is left out.
        before, self._obs = self._obs, {}
        recording = self._recording()
        for recorder in recording.values():
            recorder.begin_step()
        result = self.env.step(actions)
        after, errors = self._keep(result[0]), []
        for agent, recorder in recording.items():
            try:
                if agent in before and agent in taken:
                    _store(recorder, agent, before[agent], taken[agent], result)
                else:
                    recorder.end_reset()
            except ValueError as error:
                errors.append(ValueError(f"agent {agent!r}: {error}"))
        for agent in [agent for agent in self._recorders if agent not in after]:
            self._end_episode_of(agent)
        self._obs = after
        if errors:
            raise errors[0]
        return result

    def close(self) -> None:
        """Close the open episodes and the environment. The buffers stay usable."""
        for recorder in self._recording().values():
            recorder.close()
        self.env.close()

    def _recording(self) -> dict[Agent, Recorder]:
        return {agent: recorder for agent, recorder in self._recorders.items() if recorder}

    def _keep(self, observations: Mapping[Agent, Tree]) -> dict[Agent, Tree]:
        """Copy the observations of the agents in play, and give newcomers their streams."""
        kept = {}
        for agent in self.env.agents:
            if agent not in self._recorders:
                self._recorders[agent] = self._new_recorder(agent, self._buffer_of(agent))
            if agent in observations:
                recorded = self._recorders[agent] is not None
                kept[agent] = private_copy(observations[agent]) if recorded else None
        return kept

    def _end_episode_of(self, agent: Agent) -> None:
        """End the episode of an agent that has left the game, whether or not a flag said so."""
        if agent in self._permanent:
            if recorder := self._recorders[agent]:
                recorder.end_reset()
        elif recorder := self._recorders.pop(agent):
            recorder.close()

    def _buffer_of(self, agent: Agent) -> ReplayBuffer | None:
        if not isinstance(self.buffer, Mapping):
            return self.buffer(agent) if callable(self.buffer) else self.buffer
        try:
            return self.buffer[agent]
        except KeyError:
            raise ValueError(
                f"agent {agent!r} has no buffer among {reprlib.repr(list(self.buffer))}: "
                "give it one, or None to leave it out"
            ) from None

    def _check_sharing(self, buffers: dict[Agent, ReplayBuffer | None]) -> None:
        """Refuse before any buffer has taken the first agent's spaces as its own."""
        first_in: dict[int, Agent] = {}
        for agent, buffer in buffers.items():
            first = first_in.setdefault(id(buffer), agent)
            if buffer is not None and self._spaces(agent) != self._spaces(first):
                raise ValueError(
                    f"agents {first!r} and {agent!r} have different spaces, so they cannot share "
                    "a buffer: pass a dict with a buffer for each agent"
                )

    def _spaces(self, agent: Agent) -> tuple[Space, Space]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def _new_recorder(self, agent: Agent, buffer: ReplayBuffer | None) -> Recorder | None:
        if buffer is None:
            return None
        try:
            recorder = Recorder(buffer, *self._spaces(agent), 1, on_invalid=self._on_invalid)
        except ValueError as error:
            raise ValueError(f"agent {agent!r} needs another buffer: {error}") from None
        recorder.describe(getattr(self.env, "metadata", {}).get("name"), None)
        return recorder


def _store(recorder: Recorder, agent: Agent, obs: Tree, action: Tree, result: Step) -> None:
    next_obs, rewards, terminations, truncations, infos = result
    if agent not in next_obs or agent not in rewards:
        lacking = "reward" if agent in next_obs else "observation"
        recorder.refuse(ValueError(f"the environment gave no {lacking} after its action"))
        return
    info = infos.get(agent, {})
    if isinstance(recorder.buffer.extras.get("agent"), str):
        info = {"agent": str(agent), **info}
    flags = terminations.get(agent, False), truncations.get(agent, False)
    recorder.add(obs, action, rewards[agent], next_obs[agent], *flags, info)
