import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.io import convert

FILES = Path(__file__).parent / "files"
FIELDS = "obs", "action", "reward", "next_obs", "terminated", "truncated", "extras"

IMAGE = spaces.Box(0, 255, (12, 10, 3), np.uint8)
VECTOR = spaces.Box(-2, 2, (3,), np.float32)
NESTED = spaces.Dict(
    [
        ("zoom", spaces.Box(0, 255, (32, 32, 3), np.uint8)),
        ("count", spaces.Box(0, 2**60, (2,), np.int64)),
        ("pair", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(4)])),
        ("words", spaces.Text(6, min_length=0, charset="aé<")),
    ]
)
SPACES = {
    "vector": (VECTOR, spaces.Box(-3, 5, (2,), np.float64)),
    "image": (IMAGE, spaces.Discrete(4)),
    "discrete": (spaces.Discrete(9), spaces.MultiDiscrete([2, 5])),
    "nested": (NESTED, spaces.Tuple([spaces.Discrete(2), VECTOR])),
}


def played(obs_space, action_space, steps=30, *, streams=1, capacity=None, kind=None, **options):
    """Random episodes that end in every way: terminated, truncated, closed, and by a bare reset."""
    buffer = (kind or rk.ReplayBuffer)(capacity or steps, obs_space, action_space, **options)
    rng = np.random.default_rng(steps)
    obs_space.seed(steps), action_space.seed(steps)
    obs = [obs_space.sample() for _ in range(streams)]
    for step in range(steps):
        stream, following, end = step % streams, obs_space.sample(), step % 19
        extras = {
            k: f"é{step}" if isinstance(v, str) else v + step for k, v in buffer.extras.items()
        }
        buffer.add(
            obs[stream], action_space.sample(), rng.normal(), following, end == 3, end == 7,
            stream=stream, extras=extras,
        )  # fmt: skip
        obs[stream] = obs_space.sample() if end in (3, 7, 15) else following
        if end == 11:
            buffer.end_episode(stream)
    return buffer


def d4rl(**changes):
    """Episodes 0-2 (terminated), 10-13 (a timeout) and 20-22 (unfinished)."""
    obs = np.array([0, 1, 10, 11, 12, 20, 21], "f4")[:, None] * np.ones(2, "f4")
    arrays = {
        "observations": obs,
        "actions": -obs[:, :1],
        "rewards": np.arange(7, dtype="f4"),
        "next_observations": obs + 1,
        "terminals": np.arange(7) == 1,
        "timeouts": np.arange(7) == 4,
    }
    return {name: value for name, value in (arrays | changes).items() if value is not None}


def assert_same(got, expected):
    """Bit for bit, through dicts and tuples."""
    if isinstance(expected, dict | tuple):
        assert type(got) is type(expected) and len(got) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(got[key], expected[key])
    elif isinstance(expected, list):
        assert got == expected
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()


def assert_same_episodes(got, expected):
    for ours, theirs in zip(got.episodes(), expected.episodes(), strict=True):
        for field in FIELDS:
            assert_same(getattr(ours, field), getattr(theirs, field))


def noted(result, text):
    return any(text in note for note in result.notes)


def pickled(path, value, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def assert_refused(source, cause):
    """The message names the source and the cause, and nothing is written."""
    before = set(source.parent.iterdir())
    with pytest.raises(rk.FormatError, match=cause) as caught:
        convert(source, source.parent / "out.pkl")
    assert source.name in str(caught.value)
    assert set(source.parent.iterdir()) == before


def recipe(name):
    """A function from the manual."""
    page = (Path(__file__).parents[2] / "docs" / "converting.md").read_text("utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    exec(next(block for block in blocks if f"def {name}" in block), names := {"np": np})
    return names[name]
