"""Damages buffer files under a valid checksum. Run it with bounds checks on:

NUMBA_BOUNDSCHECK=1 python -m tests.snapshot.fuzz ROUNDS [SEED]
"""

import collections
import copy
import hashlib
import pickle
import resource
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import zstandard
from gymnasium import spaces

import replaykit as rk
from replaykit._jit import BYTES, INT, TABLE, kernel
from replaykit._jit.memory import read_u32, span_of
from replaykit.buffers.base import restore
from replaykit.snapshot import file
from replaykit.storage.codecs import DENSE
from replaykit.storage.codecs.dense import methods, workspace
from replaykit.storage.codecs.dense.pictures import picture_of
from tests.camera import film
from tests.twin import Screen, fill

ODD = [None, -1, 0, 1, 2, 7, 2**31 - 1, 2**40, 2**70, 0.5, np.nan, "", "x", b"", [], {}, True]


@kernel(BYTES)
def _read_past_the_end(data):
    return read_u32(span_of(data), len(data) - 3)


@kernel(BYTES, TABLE, BYTES, BYTES, INT, INT)
def _unpack(work, layouts, canvas, body, method, timed):
    memory = workspace.workspace_for(span_of(work), layouts, 0)
    return methods.unpack(memory, span_of(canvas), span_of(body), method, len(body), timed)


def originals():
    yield film(rk.ReplayBuffer(50, codec="dense"), 70, layout="planes", pan=0.3, blank=0.05)
    yield film(rk.ReplayBuffer(30, codec="dense"), 30, layout="last", dtype=np.uint16, pan=0.1)
    yield fill(rk.PrioritizedReplayBuffer(40, n_step=3), 70, blank=0.1, noise=0.05, skip=0.1)
    yield fill(rk.ReplayBuffer(60), 40, layout="last", size=(9, 13))
    screen = Screen(np.random.default_rng(0), "pixels", (6, 6))
    parts = spaces.Text(4), spaces.Graph(spaces.Discrete(3), spaces.Box(0, 1)), spaces.Box(0, 1)
    space = spaces.Dict(a=spaces.Box(0, 255, screen.obs.shape, np.uint8), b=spaces.Tuple(parts))
    action = spaces.OneOf([spaces.MultiBinary(2), spaces.Sequence(spaces.MultiDiscrete([2, 3]))])
    space.seed(0), action.seed(0)
    mixed, obs = rk.ReplayBuffer(9, space, action, extras={"x": 0.0, "s": ""}), space.sample()
    for step in range(12):
        next_obs = space.sample() | {"a": screen.step()}
        mixed.add(obs, action.sample(), 1, obs := next_obs, False, stream=step // 8)
    yield mixed
    objects = rk.PrioritizedObjectBuffer(5)
    objects.extend([{"a": np.arange(4)}, (1, "b", {2.0}), np.float32(1), collections.deque([1])])
    yield objects


def damage(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 5) if data else 0):
        at = rng.integers(len(data))
        data[at] = rng.choice([0, 255, rng.integers(256), data[at] ^ 1 << int(rng.integers(8))])
    return bytes(data[: rng.integers(len(data) + 1)] if rng.random() < 0.05 else data)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def write_damaged(rng, path, state):
    state = copy.deepcopy(state)
    found = list(places(state))
    bulk = [
        (part, key) for part, key in found if isinstance(part[key], bytes) and len(part[key]) > 60
    ]
    kind = rng.choice(["bulk", "value", "pickle"], p=[0.5, 0.3, 0.2])
    if kind == "bulk":
        part, key = bulk[rng.integers(len(bulk))]
        part[key] = damage(rng, part[key])
    elif kind == "value":
        part, key = found[rng.integers(len(found))]
        part[key] = ODD[rng.integers(len(ODD))]
    data = pickle.dumps(file._Call(restore, state), 5)
    data = damage(rng, data) if kind == "pickle" else data
    path.write_bytes(data + file._MARKER + hashlib.sha256(data).digest())


def unpack_forged(rng):
    """Random damage seldom gets past zstd, so these bodies are sound zstd around wrong contents."""
    shape = [(9, 11, 3), (3, 7, 40), (70,), (65, 2), (4, 4, 17)][rng.integers(5)]
    size, height, *_ = picture = picture_of(shape, int(rng.choice([1, 2, 4])))
    length = rng.choice([size, size + height, size + height + 1, rng.integers(9), 50 * size])
    contents = rng.integers(rng.choice([1, 2, 8, 256]), size=length, dtype=np.uint8)
    body = np.frombuffer(zstandard.compress(contents.tobytes())[4:], np.uint8).copy()  # no magic
    work, _ = workspace.prepare(0, size, {workspace.UNPACK: methods.unpacker})
    layouts, canvas = np.array([[1, 1, size, DENSE, 0, *picture]]), np.zeros(size + 64, np.uint8)
    return _unpack.run(work, layouts, canvas, body, rng.integers(1, 8), rng.integers(2))


def use(buffer):
    """A file that loads must then work: it may hold other data, but nothing may go wrong."""
    repr(buffer), buffer[:]
    if isinstance(buffer, rk.ReplayBuffer) and len(buffer):
        buffer.get(buffer[:].id)
        assert sum(map(len, buffer.episodes())) == len(buffer)
        step = buffer[-1]
        try:
            buffer.sample(4), buffer.sample_sequences(2, 3, burn_in=1)
            for _ in range(min(buffer.capacity, 45)):
                buffer.add(step.next_obs, step.action, 0, step.obs, False)
        except rk.FormatError:
            raise
        except ValueError as error:
            assert "priority above zero" in str(error), error
        copy.deepcopy(buffer)[:]


def try_to_use(buffer):
    """Only the dense codec may find damage after loading, when it unpacks a frame."""
    try:
        use(buffer)
    except rk.FormatError as error:
        assert buffer.codec == "dense" and "does not unpack" in str(error), error
        return "refused"
    return "loaded"


def main(rounds, seed=0):
    try:
        _read_past_the_end.run(np.zeros(8, np.uint8))
    except IndexError:
        pass
    else:
        raise SystemExit("set NUMBA_BOUNDSCHECK=1")
    warnings.simplefilter("ignore")
    rng, outcomes = np.random.default_rng(seed), collections.Counter()
    states = [file.for_protocol(buffer.core.state(True), 4) for buffer in originals()]
    for buffer in originals():
        use(copy.deepcopy(buffer))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(rounds):
            write_damaged(rng, path := Path(folder, "buffer.pkl"), states[turn % len(states)])
            try:
                buffer = rk.load(path, capacity=7 if rng.random() < 0.2 else None)
            except rk.FormatError:
                outcomes["refused"] += 1
            else:
                outcomes[try_to_use(buffer)] += 1
    assert {unpack_forged(rng) for _ in range(2 * rounds)} == {False, True}
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 * peak
    print(f"{outcomes['loaded']} loaded, {outcomes['refused']} refused")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
