"""Followers: members of a parent that come, go, fail or stand idle, and interrupts."""

import os
import pickle
import shutil
import threading
import time

import numpy as np
import pytest

import replaykit as rk
from replaykit._directory import Directory
from replaykit.buffers import followed_roster
from replaykit.buffers.folder import follow, listing
from tests.buffers.test_hindsight import sparse, walk
from tests.folders.test_folders import add, eventually
from tests.interrupts import interrupted_at
from tests.twin import identical


@pytest.fixture
def parent(tmp_path, monkeypatch):
    """The buffers a, b and c, with the rewards 0 and 1, 10 and 11, 20 and 21."""
    for module in (follow, followed_roster):
        monkeypatch.setattr(module, "PERIOD", -1)
    monkeypatch.setattr(listing, "_SETTLED", 0.05)
    for place, name in enumerate("abc"):
        add(rk.ReplayBuffer(9, path=tmp_path / "all" / name), 10 * place, 10 * place + 1).close()
    return tmp_path / "all"


def rewards(replay):
    return sorted(set(replay.sample(200).reward.tolist()))


@pytest.mark.parametrize("how", ["delete", "move away", "replace"])
def test_a_member_leaves_and_its_ids_count_as_evicted(how, parent):
    replay = rk.follow(parent, prioritized=True, seed=0)
    ids = replay.column("id")
    if how == "move away":
        (parent / "a").rename(parent.parent / "elsewhere")
    else:
        shutil.rmtree(parent / "a")
    new = [7, 8] if how == "replace" else []
    if new:
        add(rk.ReplayBuffer(9, path=parent / "a"), *new).close()
    replay.update_priorities(ids, [9, 9, 1, 1, 1, 1])
    for each in (replay, pickle.loads(pickle.dumps(replay))):
        assert rewards(each) == [*new, 10, 11, 20, 21]
        assert each.get(ids[2:]).reward.tolist() == [10, 11, 20, 21]
        assert each.source(ids[2:]).tolist() == [0, 0, 1, 1]
        with pytest.raises(KeyError, match="evicted"):
            each.get(ids[:1])
    assert (replay.priorities(replay.column("id")) == 1).all()


def test_ids_of_members_that_left_are_not_taken_for_those_of_the_last(parent):
    replay = rk.follow(parent, prioritized=True)
    ids = replay.column("id")
    shutil.rmtree(parent / "b"), shutil.rmtree(parent / "c")
    replay.update_priorities(ids, [1, 2, 9, 9, 9, 9])
    assert replay.priorities(ids[:2]).tolist() == [1, 2]


def test_a_member_that_is_renamed_or_resized_or_linked_counts_once(parent):
    replay = rk.follow(parent)
    (parent / "a").rename(parent / "d")
    (parent / "link").symlink_to("b")
    add(rk.ReplayBuffer(99, path=parent / "c"), 22).close()
    assert sorted(replay.column("reward")) == [0, 1, 10, 11, 20, 21, 22]


def test_the_others_keep_their_shares_and_all_may_leave(parent):
    replay = rk.follow(parent)
    replay.shares = [2, 2, 0]
    shutil.rmtree(parent / "a")
    assert rewards(replay) == [10, 11] and replay.shares == (1, 0)
    shutil.rmtree(parent / "b")
    with pytest.raises(ValueError, match="set shares anew"):
        replay.sample(1)
    replay.shares = None
    assert rewards(replay) == [20, 21]
    shutil.rmtree(parent)
    assert len(replay) == 0


@pytest.mark.parametrize("name", ["manifest.json", "rows-000000.bin", "signals.bin"])
def test_a_damaged_member_is_an_error_until_it_is_gone(name, parent):
    early = rk.follow(parent)
    (parent / "b" / name).unlink()
    with pytest.raises(rk.FormatError, match=f"b/{name} is missing"):
        rk.follow(parent)
    if name == "manifest.json":
        with pytest.raises(rk.FormatError, match=f"b/{name} is missing"):
            early.sample(1)
    shutil.rmtree(parent / "b")
    assert rewards(early) == [0, 1, 20, 21]


def test_a_member_that_is_slowly_deleted_or_copied_in_is_no_error(parent, monkeypatch):
    def slowly():
        for path in sorted((parent / "a").iterdir(), key=lambda path: path.suffix, reverse=True):
            path.unlink(), time.sleep(0.02)
        (parent / "d").mkdir()
        for path in sorted((parent / "b").iterdir()):
            shutil.copy(path, parent / "d"), time.sleep(0.02)

    monkeypatch.setattr(listing, "_SETTLED", 30)
    replay = rk.follow(parent)
    (thread := threading.Thread(target=slowly)).start()
    eventually(lambda: sorted(replay.column("reward")) == [10, 10, 11, 11, 20, 21])
    thread.join()


@pytest.mark.parametrize("is_known", [False, True])
def test_a_copy_that_ends_just_after_a_failed_read_is_no_error(is_known, parent, monkeypatch):
    def once_the_copy_has_ended(folder):
        if aside.exists():
            aside.rename(last)
        return contents(folder)

    early, contents = rk.follow(parent), listing._contents
    last = parent / "b" / "manifest.json"
    aside = last.rename(parent.parent / "aside")
    monkeypatch.setattr(listing, "_contents", once_the_copy_has_ended)
    assert rewards(early if is_known else rk.follow(parent)) == [0, 1, 10, 11, 20, 21]


def test_idle_members_have_no_file_read_or_open(parent, monkeypatch):
    before = len(os.listdir("/dev/fd"))
    replay = rk.follow(parent)
    assert len(rewards(replay)) == 6 and len(os.listdir("/dev/fd")) <= before
    monkeypatch.setattr(Directory, "open", None)
    assert len(rewards(replay)) == 6


def test_many_have_the_calls_of_one(parent, tmp_path):
    with rk.follow(parent, n_step=2, gamma=1) as many:
        many.save(tmp_path / "all.pkl")
        one = rk.load(tmp_path / "all.pkl")
        for index in (slice(None), slice(4, 0, -1), slice(0, 0)):
            assert identical(many[index].obs, one[index].obs)
            assert many[index].reward.tolist() == one[index].reward.tolist()
        assert many[-1].id == many.column("id")[-1] and many[2].probability == pytest.approx(1 / 6)
        assert [step.reward for step in many] == [step.reward for step in one]
        assert [x.reward.tolist() for x in many.episodes()] == [[0, 1], [10, 11], [20, 21]]
        assert many.returns_to_go().tolist() == one.returns_to_go().tolist()
        assert many.reward_counts() == one.reward_counts()
        assert many.subset(many[1:4].id).column("reward").tolist() == [1, 10, 11]
        with pytest.raises(TypeError, match="only follows"):
            add(many, 1)
    single = rk.follow(parent / "a", prioritized=True)
    inner = {
        "core",
        "core_class",
        "follower",
        "from_core",
        "own_priorities",
        "settings",
        "with_settings",
    }
    assert {name for name in dir(single) if name[0] != "_"} - set(dir(many)) <= inner


def test_a_follower_can_tell_the_priorities_that_the_writer_stored(tmp_path):
    with add(rk.PrioritizedReplayBuffer(2, path=tmp_path), 0, 1, 2) as writer:
        reader = rk.follow(tmp_path)
        writer.update_priorities([1, 2], [3, 4]), writer.flush()
        with reader.core.held():
            assert reader.follower.stored_priorities().tolist() == [3, 4]


@pytest.mark.parametrize("change", ["clear", "clear and refill", "evict"])
def test_an_interrupt_at_any_call_of_a_catch_up_leaves_only_stored_steps(change, tmp_path):
    with walk(rk.ReplayBuffer(4, path=tmp_path), range(7)) as writer:
        writer.flush()
        readers = [rk.follow(tmp_path, prioritized=True, seed=0) for _ in range(400)]
        for reader in readers:
            reader.update_priorities([2, 5], [50, 9])
        if change != "evict":
            writer.clear()
        walk(writer, range(20, 23 if change == "clear" else 27)).flush()
        stored = writer[:]
        for moment, reader in enumerate(readers):
            was_interrupted = interrupted_at(moment, reader.__len__)
            with reader.core.lock:  # as for a thread that was waiting for it: no catch-up
                assert not len(reader) or np.isin(reader.sample(9).id, reader[:].id).all()
            assert np.isin(reader.sample(30).id, stored.id).all()
            assert identical(reader[:].obs, stored.obs)
            assert np.isin(rk.Hindsight(reader, sparse).sample(9).id, stored.id).all()
            if not was_interrupted:
                break
    assert moment > 100 and not was_interrupted
