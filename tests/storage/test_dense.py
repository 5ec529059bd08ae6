"""The dense codec gives back every byte, in less room than the fast one."""

import copy
import functools
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.buffers.estimate import dense_gain
from replaykit.buffers.inside.reader import Reader
from replaykit.storage.codecs.dense import methods as dense
from tests import scenario
from tests.camera import STYLES, Camera, film
from tests.twin import LAYOUTS, fill, identical, same_batches


def both(count, add=film, **options):
    return [add(rk.ReplayBuffer(count, codec=c), count, **options) for c in ("fast", "dense")]


def log_bytes(buffer):
    return sum(len(part) for _, part in Reader(buffer).changes(None).log)


def methods(buffer):
    """The (kind, method) of each record that a step of single frames names."""
    store, found = buffer.core.store, set()
    blocks = dict(Reader(buffer).changes(None).log)
    for reference in store.raw_rows(buffer[:].id)[:, 23:31].copy().view(np.int64).ravel():
        start = max(start for start in blocks if start <= reference >> 8)
        word = int(blocks[start][(reference >> 8) - start + 4 :][:4].view(np.uint32)[0])
        found.add((word & 3, word >> 29))
    return found


@pytest.mark.parametrize("seed", range(200, 242))
def test_no_byte_differs_from_a_list_of_copies(seed, tmp_path, monkeypatch):
    if seed % 3:
        monkeypatch.setattr(scenario, "Screen", Camera)
    factory = functools.partial(scenario.in_memory, codec="dense")
    played = scenario.Scenario(seed, tmp_path / "buffer.pkl", factory)
    played.run(130)
    assert played.buffer.codec == "dense"


def test_the_camera_calls_on_every_method_with_every_kind():
    found = set()
    for seed, pan in enumerate([0, 0.1, 0.1, 0.5, 1, 0.1, 0.2, 0.05, 0.3]):
        fast, packed = both(300, seed=seed, layout="single", size=(40, 40), pan=pan, noise=0.02)
        assert same_batches(fast[:], packed[:])
        found |= methods(packed)
    expected = {(kind, method) for kind in (0, 2, 3) for method in range(dense.PIXELS + 1)}
    assert found == expected - {(0, dense.TOKENS)}


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_moving_camera_takes_far_less_room(layout, dtype):
    fast, packed = both(30, layout=layout, dtype=dtype, size=(33, 47), style="tiles", pan=1)
    assert same_batches(fast[:], packed[:])
    assert 3 * log_bytes(packed) < log_bytes(fast)


@pytest.mark.parametrize(
    "shape",
    [(300,), (1, 300), (300, 1), (40, 9), (40, 40, 2), (40, 40, 4), (4, 40, 40), (20, 20, 7),
     (7, 20, 20), (20, 20, 17), (20, 9, 9), (2, 17, 19, 3), (2, 3, 17, 19), (2, 2, 2, 8, 8)],
)  # fmt: skip
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_pictures_of_any_shape_come_back(shape, dtype):
    rng = np.random.default_rng(0)
    frames = rng.integers(-1, 2, (12, *shape))
    for axis in range(frames.ndim):
        frames = frames.cumsum(axis) if frames.shape[axis] > 8 else frames
    frames = (frames % 251).astype(dtype)
    if dtype is np.float32:
        frames.reshape(12, -1)[:, :4] = np.nan, np.inf, -0.0, 1e-45
    buffer = rk.ReplayBuffer(11, frames=None, codec="dense")
    buffer.extend(frames[:-1], np.zeros(11, int), np.zeros(11), frames[1:], np.zeros(11, bool))
    batch = buffer.get(order := rng.permutation(11))
    assert identical((batch.obs, batch.next_obs), (frames[order], frames[order + 1]))


@pytest.mark.parametrize(
    "options",
    [{"noise": 1}, {"noise": 0.3}, {}, {"still": 0.95}, {"blank": 0.3}, {"size": (8, 8)},
     {"skip": 1}, {"zero_pad": 1, "layout": "last"}],
)  # fmt: skip
def test_it_is_never_much_larger_than_fast(options):
    fast, packed = both(400, add=fill, **options)
    assert log_bytes(packed) <= 1.02 * log_bytes(fast)


def test_buffers_in_several_threads_do_not_share_working_memory():
    def work(seed):
        fast, packed = both(80, seed=seed, size=(30 + seed, 30), layout="colour")
        results[seed] = same_batches(fast[:], packed[:])

    results = {}
    workers = [threading.Thread(target=work, args=[seed]) for seed in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert results == dict.fromkeys(range(3), True)


def test_a_base_that_lasts_is_kept_unpacked():
    """The left of the picture keeps still, so key frames are small; the right flickers."""
    rng = np.random.default_rng(0)
    frames = np.repeat(rng.integers(64, size=(1, 100, 100), dtype=np.uint8), 201, 0)
    frames[:, :, 60:] = rng.integers(4, size=(201, 100, 40))
    fast, packed = (rk.ReplayBuffer(200, codec=codec) for codec in ("fast", "dense"))
    for buffer in (fast, packed):
        buffer.extend(frames[:-1], np.zeros(200, int), np.zeros(200), frames[1:], [False] * 200)
    assert same_batches(fast[:], packed[:])
    assert (0, dense.PLAIN) in methods(packed) and 2 * log_bytes(packed) < log_bytes(fast)


def test_a_damaged_record_is_refused_when_it_is_read():
    buffer = film(rk.ReplayBuffer(20, codec="dense"), 20, layout="single", style="waves")
    first_block = Reader(buffer).changes(None).log[0][1]
    first_block[8:40] = 255  # the first frame's body
    loaded = pickle.loads(pickle.dumps(buffer))
    for read in (lambda: loaded[0], lambda: loaded.sample(2000), lambda: loaded.column("obs")):
        with pytest.raises(rk.FormatError, match="frame is damaged"):
            read()
    assert loaded.column("reward").tolist() == list(range(20))


def test_a_rollout_is_the_same_with_either_codec():
    def rolled(codec):
        camera = Camera(np.random.default_rng(0), "colour")
        space = spaces.Box(0, 255, camera.obs.shape, np.uint8)
        rollout = rk.RolloutBuffer(8, 1, space, spaces.Discrete(2), codec=codec)
        for _ in range(8):
            rollout.add(camera.step()[None], [0], [0.0], [False], value=[0.0], log_prob=[0.0])
        return pickle.loads(pickle.dumps(rollout))

    fast, packed = rolled("fast"), rolled("dense")
    assert identical(fast.observations(np.arange(8)), packed.observations(np.arange(8)))
    assert packed.nbytes < fast.nbytes


def test_the_codec_goes_with_copies_and_merging_changes_it(tmp_path):
    fast, packed = both(40, layout="colour")
    packed.save(tmp_path / "dense.pkl")
    copies = rk.load(tmp_path / "dense.pkl"), copy.copy(packed), pickle.loads(pickle.dumps(packed))
    for other in (*copies, packed.subset(packed[:].id)):
        assert other.codec == "dense" and "dense" in repr(other)
        assert same_batches(other[:], fast[:])
    for source, codec in [(fast, "dense"), (packed, "fast")]:
        target = rk.ReplayBuffer(40, codec=codec)
        target.merge(source)
        assert target.codec == codec and same_batches(target[:], fast[:])


@pytest.mark.parametrize("codec", ["zstd", "Dense", None, 1, ["dense"], np.array(["fast", "x"])])
def test_an_unknown_codec_is_refused(codec):
    space = spaces.Discrete(2)
    for make in (rk.ReplayBuffer, rk.PrioritizedReplayBuffer):
        with pytest.raises(ValueError, match='codec must be "fast" or "dense"'):
            make(5, codec=codec)
    with pytest.raises(ValueError, match='codec must be "fast" or "dense"'):
        rk.RolloutBuffer(5, 1, space, space, codec=codec)


def test_the_fast_codec_neither_compiles_nor_imports_the_dense_one():
    program = """
import sys, replaykit as rk
from replaykit.storage.codecs.dense import read, write
from tests.twin import fill
fill(rk.ReplayBuffer(9), 9).sample(2)
assert not any("_compiled" in vars(k) for k in (read.KERNELS | write._KERNELS).values())
assert "zstandard" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("style", STYLES)
def test_the_estimate_is_near_the_real_gain(style):
    fast, packed = both(400, layout="planes", size=(40, 40), depth=3, style=style, cut=0)
    assert dense_gain(fast) == pytest.approx(log_bytes(fast) / log_bytes(packed), rel=0.3)
    assert dense_gain(packed) is None


def test_there_is_no_estimate_where_little_could_be_saved():
    vectors = rk.ReplayBuffer(5)
    vectors.add([0.0], 0, 0, [1.0], False)
    for buffer in (rk.ReplayBuffer(5), vectors, fill(rk.ReplayBuffer(50), 50)):
        assert dense_gain(buffer) is None
    assert dense_gain(fill(rk.ReplayBuffer(1), 1, size=(40, 40), noise=1)) == 1
