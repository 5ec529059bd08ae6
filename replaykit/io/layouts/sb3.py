"""The file of Stable-Baselines3's `save_replay_buffer`, read without SB3 or torch."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from replaykit.buffers.inside import actions
from replaykit.buffers.inside.spec import MAX_CAPACITY, MAX_STREAMS, Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.flags import FlagCheck
from replaykit.io.containers.pickled.arrays import PickledArray, pickled_array
from replaykit.io.containers.pickled.unpickler import Foreign, kind_of
from replaykit.io.episodes.reader import judged
from replaykit.io.notes import counted
from replaykit.io.source import Source, empty_reader
from replaykit.schema import integer
from replaykit.schema.steps import MAX_LEAVES, MAX_STEP_BYTES
from replaykit.schema.tree import Tree, leaves

BUFFERS = "ReplayBuffer", "NStepReplayBuffer", "DictReplayBuffer", "HerReplayBuffer"

_NUMBER = spaces.Box(-np.inf, np.inf, ())
_SLACK = 1e-5  # for float32's rounding


class _Saved:
    """A saved buffer: a ring of rows, each one step of every environment."""

    def __init__(self, saved: Foreign) -> None:
        self.state = state = _state("the buffer", saved)
        self.envs = integer("n_envs", _plain(state, "n_envs"), 1, MAX_STREAMS)
        self.size = integer("buffer_size", _plain(state, "buffer_size"), 1, MAX_CAPACITY)
        head, full = integer("pos", _plain(state, "pos"), 0, self.size - 1), _plain(state, "full")
        self.optimized = bool(_plain(state, "optimize_memory_usage"))
        # Old versions allowed both options, though a time limit's next_obs is then overwritten.
        self.has_timeouts = "timeouts" in state and not self.optimized
        # The newest next_obs has overwritten the obs of the oldest row.
        self.lost = int(bool(full) and self.optimized)
        self.first, self.count = (head + self.lost, self.size - self.lost) if full else (0, head)
        budget = [MAX_STEP_BYTES]
        self.spaces = [_space(name, _get(state, name), budget) for name in _SPACES]
        self._arrays: dict[str, PickledArray] = {}

    def read(self, name: str, rows: range, space: spaces.Space = _NUMBER) -> Tree:
        """One of the buffer's arrays, at `rows` counted from the oldest."""
        return self._read(name, _get(self.state, name), space, rows.start, len(rows))

    def steps(self, rows: range) -> Steps:
        obs_space, action_space = self.spaces
        done = self.read("dones", rows) != 0
        timeout = self.read("timeouts", rows) != 0 if self.has_timeouts else np.zeros_like(done)
        following = "next_observations", rows
        if self.optimized:
            following = "observations", range(rows.start + 1, rows.stop + 1)
        return Steps(
            self.read("observations", rows, obs_space), self.read("actions", rows, action_space),
            self.read("rewards", rows), self.read(*following, obs_space), done & ~timeout, timeout,
            stream=np.tile(np.arange(self.envs), len(rows)),
        )  # fmt: skip

    def _read(self, name: str, value: object, space: spaces.Space, start: int, count: int) -> Tree:
        if isinstance(space, spaces.Dict):
            if not isinstance(value, dict) or value.keys() != space.spaces.keys():
                raise ValueError(f"{name} lacks the keys of its space")
            return {
                k: self._read(f"{name}[{k!r}]", value[k], space[k], start, count) for k in space
            }
        # Kept, because an array that is not in C order is put in order at its first read.
        array = self._arrays[name] = self._arrays.get(name) or pickled_array(name, value)
        shape = space.shape or ()
        if array.shape[:2] != (self.size, self.envs) or (
            math.prod(array.shape[2:]) != math.prod(shape)
        ):
            expected = self.size, self.envs, *shape
            raise ValueError(f"{name} has shape {array.shape}, expected {expected}")
        rows = _ring_rows(array, (self.first + start) % self.size, count)
        return rows.reshape(count * self.envs, *shape)


_SPACES = "observation_space", "action_space"


def read_sb3(pickled: Foreign) -> Source:
    saved, notes = _Saved(pickled), []
    spec = Spec((saved.spaces[0], saved.spaces[1]))
    if pickled.kind == "NStepReplayBuffer":
        spec = spec.but(n_step=_plain(saved.state, "n_steps"), gamma=_plain(saved.state, "gamma"))
    if pickled.kind == "HerReplayBuffer":
        notes.append("it holds the steps as played: goal relabelling and infos are left out")
    capacity = integer("buffer_size * n_envs", saved.size * saved.envs, 1, MAX_CAPACITY)
    size = math.ceil(next(empty_reader(spec).chunks(capacity)).stop / saved.envs)
    saved.steps(range(0))  # checks the arrays' shapes, before anything is sized by them
    parts = [range(row, min(row + size, saved.count)) for row in range(0, saved.count, size)]
    if sign := _sign_of_played_actions(saved, parts):
        notes.append(f"its actions {sign}, so they are taken to be in the environment's scale")
    spec = spec.but(action_scale="env" if sign else "unit")
    chunks = _chunks(saved, parts, notes)
    return Source(f"SB3 {pickled.kind}", spec, chunks, saved.count * saved.envs, capacity, notes)


def _sign_of_played_actions(saved: _Saved, parts: list[range]) -> str | None:
    """SB3's algorithms store Box actions in [-1, 1], but other loops, such as CleanRL's, do not."""
    space, inside = saved.spaces[1], bool(parts)
    if not actions.scales(space):
        return None
    for rows in parts:
        action = saved.read("actions", rows, space)
        if np.abs(action).max(initial=0) > 1 + _SLACK:
            return "leave [-1, 1]"
        inside &= bool(((space.low - _SLACK <= action) & (action <= space.high + _SLACK)).all())
    # SB3 starts with random actions all over [-1, 1], which would leave narrower bounds.
    narrower = (space.low > -1).any() or (space.high < 1).any()
    if inside and narrower and not saved.state.get("handle_timeout_termination"):
        return "stay within bounds that do not cover [-1, 1]"
    return None


def _chunks(saved: _Saved, parts: list[range], notes: list[str]) -> Iterator[Steps]:
    ends, check = 0, FlagCheck()
    for rows in parts:
        steps = saved.steps(rows)
        obs, action, next_obs = map(leaves, (steps.obs, steps.action, steps.next_obs))
        ids = rows.start * saved.envs + np.arange(len(steps))
        flags = steps.terminated, steps.truncated
        check.add(ids, obs, action, steps.reward, next_obs, *flags, steps.stream)
        # Nothing has overwritten the next_obs of the newest row.
        newest = saved.envs if rows.stop == saved.count else 0
        ends += int(steps.terminated[: len(steps) - newest].sum())
        yield steps
    notes += _notes(saved, ends) + judged(check.faults(), True, {})


def _notes(saved: _Saved, ends: int) -> list[str]:
    notes = []
    if not (saved.has_timeouts and saved.state.get("handle_timeout_termination")):
        notes.append("it does not tell time limits from true endings: all became terminated")
    if saved.optimized and ends:
        notes.append(
            f"optimize_memory_usage overwrote the final observation of {counted(ends, 'episode')}: "
            "as in SB3, next_obs there is the next episode's first, which no target reads"
        )
    if saved.lost:
        lost = counted(saved.envs, "step")
        notes.append(
            f"{lost} left out at the write head, where optimize_memory_usage overwrote obs"
        )
    return notes


def _ring_rows(array: PickledArray, start: int, count: int) -> np.ndarray:
    before = min(count, array.shape[0] - start)
    rows = array.rows(start, start + before)
    return rows if before == count else np.concatenate([rows, array.rows(0, count - before)])


def _state(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, Foreign) or not isinstance(value.state, dict):
        raise ValueError(f"{name} is a {kind_of(value)} without attributes")
    return value.state


def _get(state: dict[str, object], name: str) -> object:
    if name not in state:
        raise ValueError(f"the saved buffer lacks {name}")
    return state[name]


def _plain(state: dict[str, object], name: str) -> Any:
    """A number, which may be NumPy's."""
    value = _get(state, name)
    if kind_of(value) == "scalar":
        return np.asarray(pickled_array(name, value)).item()
    if not isinstance(value, bool | int | float):
        raise ValueError(f"{name} is a {kind_of(value)}, not a number")
    return value


def _space(name: str, value: object, budget: list[int], nested: bool = False) -> spaces.Space:
    if not isinstance(value, Foreign):
        raise ValueError(f"{name} is a {kind_of(value)}, which SB3 does not store there")
    state = _state(name, value)

    def array(key: str) -> np.ndarray:
        found = pickled_array(f"{name}.{key}", _get(state, key))
        budget[0] -= len(found.data) // 2  # a Box has two bounds
        if budget[0] < 0:
            raise ValueError(f"a step is larger than the limit of {MAX_STEP_BYTES:,} bytes")
        return np.asarray(found).astype(found.dtype.newbyteorder("="))

    match value.kind:
        case "Box":
            low = array("low")
            return spaces.Box(low, array("high"), low.shape, low.dtype.type)
        case "Discrete":
            start = _plain(state, "start") if "start" in state else 0
            dtype = array("n").dtype if kind_of(state.get("n")) == "scalar" else np.dtype(np.int64)
            options: Any = {} if dtype == np.int64 else {"dtype": dtype.type}
            return spaces.Discrete(_plain(state, "n"), start=start, **options)
        case "MultiDiscrete":
            sizes, start = array("nvec"), array("start") if "start" in state else None
            return spaces.MultiDiscrete(sizes, sizes.dtype.type, start=start)
        case "MultiBinary":
            if not isinstance(sides := _get(state, "n"), tuple):
                return spaces.MultiBinary(_plain(state, "n"))
            return spaces.MultiBinary([_plain({"n": side}, "n") for side in sides[:64]])
        case "Dict" if not nested and isinstance(parts := _get(state, "spaces"), dict):
            integer("the number of keys", len(parts), 0, MAX_LEAVES)
            if not all(isinstance(key, str | int) for key in parts):
                raise ValueError(f"{name} has a key that is neither a string nor an integer")
            return spaces.Dict(
                [(key, _space(f"{name}[{key!r}]", x, budget, True)) for key, x in parts.items()]
            )
    raise ValueError(f"{name} is a {value.kind}, which SB3 does not store there")
