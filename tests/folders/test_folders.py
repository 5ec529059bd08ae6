"""A buffer in a folder, as its writer and its readers meet it."""

import json
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from torch.utils.data import DataLoader

import replaykit as rk
from replaykit.buffers.folder import manifest
from replaykit.buffers.inside.reader import Reader
from replaykit.io import BufferDataset
from tests.buffers.test_concurrency import in_a_child
from tests.snapshot import test_released_formats as released
from tests.twin import fill, identical, same_batches

SAMPLES = sorted(Path(__file__).parent.glob("folder-v*"))
SAMPLE = SAMPLES[-1]


def add(buffer, *times, **options):
    for t in times:
        buffer.add(np.float32([t]), 0, t, np.float32([t + 1]), False, **options)
    return buffer


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def disk(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_each_version_opens_and_goes_on(sample, tmp_path):
    folder, expected = shutil.copytree(sample, tmp_path / "copy"), released.transitions()
    assert same_batches(rk.load(sample)[:], expected[:])
    with rk.PrioritizedReplayBuffer(32, path=folder, n_step=3) as reopened:
        assert (reopened.observation_space, reopened.metadata) == (
            released.SPACE,
            expected.metadata,
        )
        for buffer in (reopened, expected):
            released.add(buffer, 40)
        assert same_batches(reopened.sample(50), expected.sample(50))
        assert [len(episode) for episode in reopened.episodes()] == [12, 10, 5, 5]
    assert same_batches(rk.load(folder)[:], expected[:])


def test_steps_edits_and_priorities_show_without_a_flush(tmp_path):
    buffer = rk.PrioritizedReplayBuffer(9, extras={"note": ""}, path=tmp_path)
    reader = rk.follow(tmp_path)
    add(buffer, 0, 1, 2, priority=3).metadata["env_id"] = "Line-v0"
    eventually(lambda: len(reader) == 3)
    mark = Reader(reader).mark()
    buffer.update([1], reward=[7], extras={"note": ["é"]})
    buffer.update_priorities([2], [5])
    assert reader.column("reward").tolist() == [0, 7, 2]
    assert 1 in Reader(reader).changes(mark).edited
    eventually(lambda: rk.load(tmp_path).priorities([0, 2]).tolist() == [3, 5])
    eventually(lambda: reader.column("extras", key="note") == ["", "é", ""])
    assert reader.metadata == {"env_id": "Line-v0"}


def test_a_window_stops_at_the_last_published_step(tmp_path):
    with rk.ReplayBuffer(9, n_step=3, gamma=1, path=tmp_path) as buffer:
        add(buffer, 1, 2).flush()
        loaded = rk.load(tmp_path)
        add(buffer, 3).flush()
        assert loaded.get([0, 1]).reward.tolist() == [3, 2]
        assert rk.follow(tmp_path).get([0, 1]).reward.tolist() == [6, 5]
        assert rk.follow(tmp_path, n_step=2, gamma=0.5).get(0).reward == 2
        loaded.save(tmp_path / "copy.pkl")
        assert same_batches(rk.load(tmp_path / "copy.pkl").get([0, 1]), loaded.get([0, 1]))


def test_eviction_and_clear_free_the_disk_while_a_reader_keeps_its_steps(tmp_path):
    with rk.ReplayBuffer(100, path=tmp_path) as buffer:
        fill(buffer, 100, noise=1).flush()
        early, expected = rk.load(tmp_path), buffer[:]
        fill(buffer, 3000, noise=1).flush()
        assert disk(tmp_path) < 150_000
        assert same_batches(early[:], expected)
        buffer.clear()
    assert not [*tmp_path.glob("log-*")] and len(rk.load(tmp_path)) == 0


def test_a_second_writer_is_refused_by_name_until_the_first_is_gone(tmp_path):
    first = add(rk.ReplayBuffer(9, path=tmp_path), 0)
    with pytest.raises(BlockingIOError, match=f"{tmp_path} already has a writer"):
        rk.ReplayBuffer(9, path=tmp_path)
    del first
    assert len(rk.ReplayBuffer(9, path=tmp_path)) == 1


BOX = spaces.Box(-9, 9, (1,))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"observation_space": spaces.Box(-9, 9, (2,))}, "observation space"),
        ({"action_space": spaces.Discrete(3)}, "action space"),
        ({"extras": {}}, r"extras\['lives'\] is declared only by the folder"),
        ({"extras": {"lives": 0, "x": 0}}, r"extras\['x'\] is declared only by this buffer"),
        ({"extras": {"lives": 0.0}}, r"extras\['lives'\] is array\(0\) there"),
        ({"frames": None}, "frames='auto', not None"),
        ({"codec": "dense"}, "codec='fast', not 'dense'"),
        ({"capacity": 2}, "would delete"),
    ],
)
def test_reopening_with_other_settings_is_refused_and_changes_nothing(change, words, tmp_path):
    settings = {"capacity": 9, "observation_space": BOX, "action_space": spaces.Discrete(2)}
    settings |= {"extras": {"lives": 0}, "path": tmp_path}
    add(rk.ReplayBuffer(**settings), 0, 1, 2).close()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=words):
        rk.ReplayBuffer(**settings | change)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(rk.ReplayBuffer(**settings)) == 3


def test_priorities_can_be_taken_up_but_not_dropped(tmp_path):
    add(rk.ReplayBuffer(2, path=tmp_path), 0, 1, 2).close()
    add(rk.PrioritizedReplayBuffer(2, path=tmp_path), 3, priority=4).close()
    assert rk.load(tmp_path).priorities([2, 3]).tolist() == [1, 4]
    with pytest.raises(ValueError, match="has priorities"):
        rk.ReplayBuffer(2, path=tmp_path)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_only_the_open_writer_writes(tmp_path):
    buffer = add(rk.ReplayBuffer(9, path=tmp_path), 0, 1)
    buffer.flush()

    def refuses(other, words):
        for write in (lambda: add(other, 2), other.clear, lambda: other.update([0], reward=5)):
            with pytest.raises(ValueError, match=words):
                write()
        assert other.column("reward").tolist() == [0, 1]

    refuses(rk.follow(tmp_path), "only follows")
    assert in_a_child(lambda: (refuses(buffer, "a fork of it"), buffer.close()))
    buffer.close()
    refuses(buffer, "is closed")
    assert len(add(rk.load(tmp_path), 2)) == 3 and len(rk.load(tmp_path)) == 2


def test_wrong_paths_are_named(tmp_path):
    add(rk.ReplayBuffer(9, path=tmp_path / "a"), 0).save(tmp_path / "file.pkl")
    with pytest.raises(NotADirectoryError, match="takes a folder"):
        rk.ReplayBuffer(9, path=tmp_path / "file.pkl")
    with pytest.raises(NotADirectoryError, match="it is a file"):
        rk.follow(tmp_path / "file.pkl")
    with pytest.raises(FileNotFoundError, match="no such folder"):
        rk.follow(tmp_path / "b")
    with pytest.raises(IsADirectoryError, match=f"such as {tmp_path / 'a'}"):
        rk.load(tmp_path)


def test_many_folders_are_one_mixture_that_finds_later_ones(tmp_path):
    reader = rk.follow(tmp_path, prioritized=True, seed=0)
    assert len(reader) == 0
    add(rk.ReplayBuffer(9, path=tmp_path / "b"), 1).close()
    first = reader.sample(4)
    add(rk.ReplayBuffer(9, path=tmp_path / "a" / "deep"), 5, 6).close()
    eventually(lambda: len(reader) == 3)
    assert isinstance(reader, rk.Mixture) and identical(reader.get(first.id).obs, first.obs)
    reader.update_priorities(first.id, [1e-9] * 4)
    assert set(reader.sample(50).reward) == {5, 6}
    assert len(data := pickle.dumps(reader)) < 1000 and len(pickle.loads(data)) == 3


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("where", ["", "a"])
def test_dataloader_workers_share_the_folder(where, tmp_path):
    add(rk.ReplayBuffer(99, path=tmp_path / "a"), *range(99)).close()
    dataset = BufferDataset(rk.follow(tmp_path / where), 8, batches=4)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=2))
    assert all((batch.obs[:, 0] == batch.reward).all() for batch in batches)
    assert len({tuple(batch.id.tolist()) for batch in batches}) == 4


def test_hindsight_and_a_device_follow_a_growing_folder(tmp_path):
    def goal(t):
        return {"achieved_goal": np.float32([t]), "desired_goal": np.float32([99])}

    with rk.ReplayBuffer(9, path=tmp_path) as buffer:
        buffer.add(goal(0), 0, -1, goal(1), False), buffer.flush()
        reader = rk.follow(tmp_path)
        on_cpu = reader.on("cpu")
        hindsight = rk.Hindsight(
            reader, lambda a, b, _: -1.0 * (a != b)[:, 0], strategy="final", share=1
        )
        buffer.add(goal(1), 0, -1, goal(2), False), buffer.flush()
        assert (hindsight.sample(9).obs["desired_goal"] == 2).all()
        assert set(on_cpu.sample(50).id.tolist()) == {0, 1}


def files_of_each_kind():
    names = sorted(path.name for path in SAMPLE.glob("*-*.bin"))
    return list({name.split("-")[0]: name for name in names}.values())


@pytest.mark.parametrize("name", [*files_of_each_kind(), "manifest.json"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_or_missing_file_is_named(name, harm, tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "copy") / name
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data if harm == "flip" else data[: len(data) // 2])
    if harm == "delete":
        path.unlink()
    for reader in (rk.load, lambda path: rk.PrioritizedReplayBuffer(32, path=path)):
        with pytest.raises(rk.FormatError, match=name):
            reader(path.parent)[:]


def test_an_edited_row_has_its_checksum_again_after_closing(tmp_path):
    with add(rk.ReplayBuffer(9, path=tmp_path), 0, 1) as buffer:
        buffer.update([0], reward=[4])
    with open(tmp_path / "rows-000000.bin", "r+b") as file:
        file.write(np.float32(2).tobytes())
    with pytest.raises(rk.FormatError, match=r"rows-000000\.bin is damaged"):
        rk.load(tmp_path).column("reward")


def test_reading_rewards_checks_no_segment_of_the_log(tmp_path):
    fill(rk.ReplayBuffer(50, path=tmp_path), 50).close()
    (path := tmp_path / "log-000000.bin").write_bytes(bytes(path.stat().st_size))
    loaded = rk.load(tmp_path)
    assert loaded.reward_counts() == (30, 10, 10)
    with pytest.raises(rk.FormatError, match=path.name):
        loaded.sample(1)


def test_a_newer_folder_asks_for_an_upgrade(tmp_path):
    rk.ReplayBuffer(9, path=tmp_path).close()
    path = tmp_path / manifest.NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))
    with pytest.raises(rk.FormatError, match="upgrade replaykit"):
        rk.follow(tmp_path)


def test_a_reader_notices_that_its_folder_was_replaced(tmp_path):
    add(rk.ReplayBuffer(9, path=tmp_path / "a"), 0).close()
    reader = rk.follow(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    add(rk.ReplayBuffer(9, path=tmp_path / "a"), 5).close()
    with pytest.raises(rk.FormatError, match="another buffer"):
        eventually(lambda: len(reader) == 0)


def test_a_full_disk_is_an_error_from_add_and_the_folder_goes_on(small_disk):
    (small_disk / "other").write_bytes(bytes(2**20))
    buffer = rk.ReplayBuffer(10**6, path=small_disk / "buffer")
    with pytest.raises(OSError, match=r"cannot write .*No space left"):
        fill(buffer, 10**4, noise=1)
    buffer.flush()
    assert len(buffer) > 100 and same_batches(rk.load(buffer.path)[:], buffer[:])
    (small_disk / "other").unlink()
    fill(buffer, 100, noise=1).close()
    assert same_batches(rk.load(buffer.path)[:], buffer[:])


def test_a_failure_to_publish_reaches_the_next_add(tmp_path):
    buffer = add(rk.ReplayBuffer(9, path=tmp_path), 0)
    buffer.metadata["bad"] = object()
    with pytest.raises(ValueError, match="metadata must be JSON"):
        eventually(lambda: not add(buffer, 1))
    del buffer.metadata["bad"]
    add(buffer, 2).close()
    assert rk.load(tmp_path)[-1].reward == 2
