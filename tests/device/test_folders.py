"""A buffer in a folder can be resident too, for its writer, its followers and `load`."""

import numpy as np
import pytest

import replaykit as rk
from replaykit.device import device_copy
from replaykit.storage.mapped import segments
from tests.device.helpers import add_vectors, assert_follows, assert_same
from tests.twin import fill


def test_a_follower_keeps_up_with_a_writer_that_wraps_edits_and_clears(
    device, tmp_path, monkeypatch
):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 2**10)
    with rk.ReplayBuffer(40, n_step=3, path=tmp_path) as writer:
        writer.flush()
        follower = rk.follow(tmp_path, prioritized=True)
        follower.beta = 0.5
        replay, own = follower.on(device, resident=True), writer.on(device, resident=True)
        for round_, count in enumerate([3, 30, 200, 0, 5, 60]):
            if round_ == 4:
                writer.clear()
            add_vectors(writer, count, width=20).flush()
            replay.sync()
            writer.update(writer.column("id")[::3], reward=np.full(-(-len(writer) // 3), -round_))
            ids = writer.column("id")
            assert replay.get(ids).reward.tolist() == writer.get(ids).reward.tolist()
            batch = replay.sample(4)
            assert_same(batch, follower.get(batch.id))
            replay.update_priorities(batch.id, round_ + 2.0)
            assert (follower.priorities(batch.id.tolist()) == round_ + 2).all()
        assert_follows(replay, follower)
        assert_follows(own, writer)


def test_an_edit_during_a_sync_is_neither_missed_nor_taken_for_a_wrong_step(
    device, tmp_path, monkeypatch
):
    apply, edits = device_copy.DeviceCopy.apply, [9.0]
    with rk.ReplayBuffer(9, path=tmp_path) as writer:
        add_vectors(writer, 3).flush()

        def apply_then_edit(*arguments):
            apply(*arguments)
            if len(edits) < 3:
                edits.append(edits[-1] + 1)
                writer.update([0], reward=edits[-1:])

        monkeypatch.setattr(device_copy.DeviceCopy, "apply", apply_then_edit)
        replay = rk.follow(tmp_path).on(device, resident=True)
        assert replay.get(0).reward.item() == 11


@pytest.mark.usefixtures("unchecked")
def test_a_large_block_takes_only_about_what_it_holds(device, tmp_path, monkeypatch):
    monkeypatch.setattr(device_copy, "_FIRST_BITS", 10)
    with rk.ReplayBuffer(200, path=tmp_path) as writer:
        replay = fill(writer, 1, depth=2, noise=1).on(device, resident=True)
        for _ in range(4):
            fill(writer, 40, depth=2, noise=1), replay.sync()
        assert replay.nbytes < 2 * writer.core.store.log.tail + 10_000 < 2**20
        assert_follows(replay, writer, [0, 160])


def test_a_loaded_folder_is_still_followed_after_its_first_write(device, tmp_path):
    with rk.PrioritizedReplayBuffer(9, n_step=2, path=tmp_path) as writer:
        add_vectors(writer, 12)
    buffer = rk.load(tmp_path)
    replay = buffer.on(device, resident=True)
    replay.update_priorities([10], [4.0])
    add_vectors(buffer, 3)
    assert_follows(replay, buffer)
    assert buffer.priorities([9, 10, 14]).tolist() == [1, 4, 4]
