"""Suiting the steps that a user brings to an agent: its own buffer, and replays that it reads."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from replaykit.buffers import Hindsight, Mixture, Replay, ReplayBuffer, Windows
from replaykit.buffers.folder.follow import Follower
from replaykit.buffers.folder.writer import FolderWriter
from replaykit.buffers.inside.filler import Filler
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import Spec, has_shape
from replaykit.buffers.inside.steps import Steps
from replaykit.buffers.inside.transfer import make, transfer
from replaykit.buffers.replay import buffers_in
from replaykit.io.fit import fitting
from replaykit.schema.tree import Tree, on_host
from replaykit.wrappers.describe import describe as describe_env

Spaces = tuple[gym.Space, gym.Space]

_log = logging.getLogger("replaykit.agents")


class BufferSettings(NamedTuple):
    """What an off-policy agent's config says about its buffer."""

    buffer_size: int
    n_step: int
    gamma: float
    prioritized: bool
    alpha: float
    clip_rewards: bool
    seed: int


def own_buffer(
    config: BufferSettings, spaces: Spaces, given: Replay | None, demonstrations: Replay | None
) -> ReplayBuffer:
    """The buffer for an agent to fill: `given` if it is empty or fits, else a whole copy of it.

    A buffer that is all new declares the extras of the `demonstrations`.
    """
    if given is None:
        extras = {} if demonstrations is None else demonstrations.extras
        return new_buffer(config, Spec(spaces, extras=extras))
    check_replay("buffer", given)
    is_shown = demonstrations is not None and any(x is given for x in replays_in(demonstrations))
    if isinstance(given, ReplayBuffer) and not is_shown and _can_take_over(given, config, spaces):
        Filler(given).bind(spaces)
        given.n_step, given.gamma = config.n_step, config.gamma
        return given
    if not all(isinstance(part, ReplayBuffer | Mixture) for part in replays_in(given)):
        raise ValueError(
            f"the steps of buffer are copied, which would leave out its {type(given).__name__}: "
            "pass it as demonstrations=, or with offline=True"
        )
    sources = list(buffers_in(given).values())
    if writes_folder(given):
        place = sources[0].path
        _log.warning("The agent fills a copy in memory: its settings do not fit %s.", place)
    spec = _in_spaces(sources[0], spaces) if sources else Spec(spaces)
    buffer = new_buffer(config, spec, len(given))
    for source in sources:
        _copy(source, buffer, spaces, clip_rewards=config.clip_rewards)
    return buffer


def new_buffer(
    config: BufferSettings, spec: Spec, room: int = 0, path: Path | None = None
) -> ReplayBuffer:
    """A buffer as `config` describes it, for at least `room` steps. `path` may hold one already."""
    options: dict[str, Tree] = {"alpha": config.alpha} if config.prioritized else {}
    return make(
        spec.but(n_step=config.n_step, gamma=config.gamma),
        max(config.buffer_size, room),
        prioritized=config.prioritized,
        seed=config.seed,
        path=path,
        **options,
    )


def readable(name: str, replay: Replay, spaces: Spaces, *, exactly: bool) -> Replay:
    """`replay` if the agent can read it as it is, else a converted copy of a single buffer.

    With `exactly`, the bounds must match too, as they must in a mixture.
    """
    check_replay(name, replay)
    if (spec := replay.members().spec) is None:  # a followed folder that has no steps yet
        return replay
    try:
        strict = [exactly and not inferred for inferred in spec.inferred]
        spec.check_spaces(spaces, strict)
        if spec.action_scale != "env":
            raise ValueError("its actions are scaled to [-1, 1]")
    except ValueError as error:
        if not isinstance(replay, ReplayBuffer) or is_followed(replay):
            raise ValueError(
                f"{name} does not suit the environment, so use replaykit convert --env: {error}"
            ) from None
        copy = make(_in_spaces(replay, spaces), max(len(replay), 1), like=replay)
        _copy(replay, copy, spaces, clip_rewards=False)
        return copy
    return replay


@contextlib.contextmanager
def read_with(replay: Replay, config: BufferSettings, seed: int) -> Iterator[None]:
    """Inside the block, `replay` draws from `seed` and sums rewards as `config` says."""
    before = [(part, part.n_step, part.gamma) for part in replays_in(replay)]
    try:
        replay.n_step, replay.gamma = config.n_step, config.gamma
        replay.reseed(seed)
        yield
    finally:
        for part, n_step, gamma in before:
            if n_step is not None:
                part.n_step = n_step
            if gamma is not None:
                part.gamma = gamma


class ClippedRewards:
    """The n-step rewards of a replay that holds true rewards, as if each had been clipped."""

    def __init__(self, replay: Replay, config: BufferSettings) -> None:
        for part in replays_in(replay):
            if isinstance(part, Hindsight | Windows):
                kind = type(part).__name__
                raise ValueError(
                    f"the rewards of a {kind} cannot be clipped: turn clip_rewards off"
                )
        self.rewards = Windows(replay, {"reward": range(config.n_step)}, pad="zero")
        self.discounts = (config.gamma ** np.arange(config.n_step)).astype(np.float32)

    def of(self, ids: Tree) -> np.ndarray:
        """The reward of each of these steps."""
        return on_host(self.rewards.get(on_host(ids)).reward).clip(-1, 1) @ self.discounts


def replays_in(replay: Replay) -> list[Replay]:
    """`replay` and all that it wraps, from the outside in."""
    return [replay, *(part for inner in replay.wrapped for part in replays_in(inner))]


def gives_windows(replay: Replay | None) -> bool:
    """Whether the batches of `replay` hold windows, and not transitions."""
    return replay is not None and any(isinstance(part, Windows) for part in replays_in(replay))


def writes_folder(buffer: object) -> bool:
    """Whether `buffer` is the writer of a folder, so that what is added to it is on the disk."""
    return isinstance(buffer, ReplayBuffer) and isinstance(buffer.core.backing, FolderWriter)


def is_followed(buffer: ReplayBuffer) -> bool:
    """Whether `buffer` reads a folder that another process may be writing."""
    return isinstance(buffer.core.backing, Follower)


def check_replay(name: str, replay: object) -> None:
    """Refuse anything but a replay of transitions."""
    if not isinstance(replay, Replay):
        hint = ": pass its .buffer" if isinstance(getattr(replay, "buffer", None), Replay) else ""
        raise ValueError(f"{name} must hold transitions, and is a {type(replay).__name__}{hint}")


def check_recording(buffer: Replay, spaces: Spaces) -> None:
    """Refuse a buffer into which steps of these spaces cannot be recorded."""
    check_replay("buffer", buffer)
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(
            f"this agent records into buffer, which a {type(buffer).__name__} cannot be"
        )
    Spec((buffer.observation_space, buffer.action_space)).check_shapes(spaces, "the environment")


def describe(buffer: ReplayBuffer, env: VectorEnv) -> None:
    """Note in `buffer` where its steps come from, for the viewers."""
    found: dict[str, Tree] = {}
    describe_env(found, env)
    if found.get("env_id") not in (None, buffer.metadata.get("env_id")):
        buffer.metadata.pop("env_spec", None)  # a recording's spec does not describe the new steps
    buffer.metadata.update(found)


def _can_take_over(buffer: ReplayBuffer, config: BufferSettings, spaces: Spaces) -> bool:
    spec = Reader(buffer).spec
    if is_followed(buffer) or spec.action_scale != "env":
        return False
    if not len(buffer):
        if config.prioritized and not buffer.prioritized:
            raise ValueError(
                "prioritized is on, and the buffer has no priorities: pass a "
                "PrioritizedReplayBuffer, or turn prioritized off"
            )
        return True
    alpha = config.alpha if config.prioritized else None
    held = spec.spaces, buffer.capacity, getattr(buffer, "alpha", None)
    if held != (spaces, config.buffer_size, alpha):
        return False
    # A recording in memory whose size happens to be the config's must not be changed for that.
    if not writes_folder(buffer) and (buffer.n_step, buffer.gamma) != (config.n_step, config.gamma):
        return False
    return not (config.clip_rewards and np.abs(buffer.column("reward")).max() > 1)


def _in_spaces(buffer: ReplayBuffer, spaces: Spaces) -> Spec:
    """The spec of a buffer with the codec and extras of `buffer`, for the agent's spaces."""
    spec = Reader(buffer).spec
    return spec.but(spaces=spaces, inferred=(False, False), action_scale="env")


def _copy(
    source: ReplayBuffer, target: ReplayBuffer, spaces: Spaces, *, clip_rewards: bool
) -> None:
    spec, move = Reader(source).spec, None
    if spec.spaces[0] is not None and not has_shape(spec.spaces[0], spaces[0]):
        spec, move = fitting(spec, spaces[0])  # its channels may lie elsewhere
    spec.check_shapes(spaces, "the environment")

    def change(steps: Steps) -> None:
        if move:
            move(steps)
        if clip_rewards:
            steps.reward = np.clip(steps.reward, -1, 1)

    transfer(source, target, change=change)
