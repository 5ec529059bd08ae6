"""A file of each released format version must open, whole, for ever. Never rewrite one."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import replaykit as rk
from tests.twin import identical, same_batches

FILES = Path(__file__).parent / "files"
SPACE = spaces.Dict(
    first=spaces.Box(0, 255, (4, 12, 12), np.uint8),
    last=spaces.Box(0, 255, (12, 12, 4), np.uint8),
    rest=spaces.Tuple([spaces.Text(9), spaces.Box(-1, 1, (2,)), spaces.Discrete(99)]),
)


def observe(time):
    """Arithmetic, not a random generator, whose stream NumPy may change."""
    frames = np.zeros((4, 12, 12), np.uint8)
    for frame, moment in zip(frames, range(time - 3, time + 1), strict=True):
        if moment % 20:
            frame[:] = np.arange(144).reshape(12, 12)
            frame[moment % 12, 2:9], frame[7, moment % 12] = 200, moment % 256
    rest = f"t{time}", np.float32([time / 64, -1]), np.int64(time)
    return {"first": frames, "last": np.moveaxis(frames, 0, -1), "rest": rest}


def add(buffer, time):
    step = observe(time), time % 3, time / 4, observe(time + 1), time == 20, time == 30
    buffer.add(*step, stream=time // 36, extras={"lives": time}, priority=time)


def transitions():
    buffer = rk.PrioritizedReplayBuffer(
        32, SPACE, spaces.Discrete(3), n_step=3, extras={"lives": 0, "note": "é"}, seed=1
    )
    buffer.metadata["env_id"] = "Stripes-v0"
    for time in range(40):
        add(buffer, time)
    buffer.sample(1)
    return buffer


def scene(time):
    """By turns still, sliding and fading, so that the dense codec uses each of its methods."""
    y, x, colour = np.ogrid[:16, :20, :3]
    phase = time // 12 % 4
    x = x + time * (phase in (1, 2))
    tiles = (x // 2 * 7919 + y * y * 104729 + colour * x * x * 31) % 251
    grain = (x * x * 13 + y * y * y * 7 + x * y * time) % 11 % 3
    frame = tiles if phase < 2 else x * 3 + y * y // 4 + time + grain * (colour + 1) ** (phase - 2)
    frame = np.broadcast_to(frame, (16, 20, 3)).astype(np.uint8)
    frame[time % 2 * 3 : 8 : 2, 2:9:3] = time % 3
    return frame


def blinking(time):
    """Large changes that repeat, so that a chain's history fills up and is dropped."""
    places = np.arange(64 * 64)
    frame = (places % 97) ** 3 % 251
    frame[:1400] = (places[:1400] % 50 + 50 * (time % 5)) ** 3 // 7 % 256
    return frame.reshape(64, 64).astype(np.uint8)


def cameras():
    def look(time):
        frames = [scene(moment) for moment in (time, time + 1)]
        return {
            "first": np.concatenate([frame.transpose(2, 0, 1) for frame in frames]),
            "last": np.concatenate(frames, -1),
            "blinking": blinking(time),
            "depth": frames[1][..., 0].astype(np.uint16) * 130 + frames[1][..., 1],
        }

    buffer = rk.ReplayBuffer(56, codec="dense", seed=1)
    for time in range(60):
        buffer.add(look(time), time % 3, time / 4, look(time + 1), time % 24 == 3)
    return buffer


def objects():
    buffer = rk.ObjectBuffer(3, seed=1)
    buffer.extend([0, {"board": np.eye(2, dtype=np.int8)}, (np.float32(0.5), "x"), torch.ones(2)])
    return buffer


@pytest.fixture(params=[rk.load, lambda path: pickle.loads(path.read_bytes())])
def load(request):
    return request.param


def test_version_1_transitions(load):
    loaded, expected = load(FILES / "transitions-v1.pkl"), transitions()
    assert (loaded.observation_space, loaded.metadata) == (SPACE, expected.metadata)
    for buffer in (loaded, expected):
        add(buffer, 40)
    assert same_batches(loaded[:], expected[:])
    assert same_batches(loaded.sample(50), expected.sample(50))
    assert [len(episode) for episode in loaded.episodes()] == [12, 10, 5, 5]


def test_version_2_dense(load):
    loaded, expected = load(FILES / "dense-v2.pkl"), cameras()
    assert loaded.codec == "dense"
    assert same_batches(loaded[:], expected[:])
    assert same_batches(loaded.sample(50), expected.sample(50))


def test_version_1_objects(load):
    loaded = load(FILES / "objects-v1.pkl")
    assert identical(loaded[:], objects()[:]) and isinstance(loaded[2], torch.Tensor)
