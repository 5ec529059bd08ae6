"""Folders as sources and targets, and steps that are too many for memory."""

import gc
import itertools
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.cli import main
from replaykit.io import convert, staging
from tests.io.helpers import SPACES, assert_same, assert_same_episodes, d4rl, played


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_buffer_goes_into_a_folder_and_back(tmp_path):
    buffer = played(*SPACES["nested"], streams=2, kind=rk.PrioritizedReplayBuffer, n_step=2)
    buffer.update_priorities(np.arange(30), np.arange(30.0))
    buffer.metadata["env_id"] = "Thing-v0"
    results = convert(buffer, "data/").buffer, convert("data", "file").buffer, rk.load("file")
    for back in results:
        assert_same_episodes(back, buffer)
        assert back.priorities(np.arange(30)).tolist() == list(range(30))
        assert (back.metadata, back.n_step) == (buffer.metadata, 2)
    assert names(tmp_path) == ["data", "file"]
    with rk.PrioritizedReplayBuffer(30, path="data") as again:  # no writer is left holding it
        assert len(again) == 30


def test_a_folder_of_buffers_is_merged_while_one_is_still_written(tmp_path):
    convert(d4rl(), "data/b", format="folder")
    with rk.ReplayBuffer(9, path="data/a") as writer:
        first = convert(d4rl()).buffer[:2]
        writer.extend(first.obs, first.action, [8, 9], first.next_obs, False)
        writer.flush()
        result = convert("data", "all.npz")
    assert result.sources == [f"data/{x}: replaykit folder, {n} steps" for x, n in ("a2", "b7")]
    assert np.load("all.npz")["rewards"].tolist() == [8, 9, *range(7)]


def test_a_folder_is_never_overwritten_nor_left_half_written(tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(ValueError, match="not finite"):
        convert([d4rl(), d4rl(rewards=np.full(7, np.nan))], "data")
    assert names(tmp_path) == ["data"] and not names(tmp_path / "data")
    convert(d4rl(), "data")
    for command in (["convert", "data"], ["record", "CartPole-v1"]):
        assert main([*command, "--out", "data"]) == 1
    assert len(rk.load("data")) == 7


def test_record_fills_a_folder(tmp_path):
    for out in ("data/", "file"):
        assert (
            main(["record", "CartPole-v1", "--steps", "50", "--num-envs", "2", "--out", out]) == 0
        )
    assert_same_episodes(rk.load("data"), rk.load("file"))
    assert rk.load("data").metadata == rk.load("file").metadata != {}


def test_large_steps_pass_through_every_format_without_being_held(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "MAX_IN_MEMORY", 2**20)
    frames = np.random.default_rng(0).integers(0, 2, (4, 256, 256), np.uint8).repeat(250, axis=0)
    np.savez("a.npz", obs=frames, action=[0] * 1000, reward=[0] * 1000, done=np.arange(1000) == 999)
    convert(played(spaces.Box(0, 9, (32, 32), np.uint8), spaces.Discrete(2), 2), "minari:warm-v0")
    chain = ["a.npz", "b.hdf5", "minari:c-v0", "d/", "e.pkl"]
    tracemalloc.start()
    results = [convert(*pair).buffer for pair in itertools.pairwise(chain)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes * 0.6
    for buffer in (*results, rk.load("e.pkl")):
        assert_same(buffer[::111].obs, frames[::111])
    assert results[0].path.name.startswith(".b.hdf5")
    del results, buffer
    gc.collect()
    assert names(tmp_path) == ["a.npz", "b.hdf5", "d", "e.pkl"]
