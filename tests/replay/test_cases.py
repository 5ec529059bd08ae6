"""Combinations with known answers."""

import copy
import gc
import multiprocessing
import os
import pickle
import weakref

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.buffers.replay import buffers_in
from tests.buffers.test_mixture import SPACES, counting, ranked
from tests.replay import contract


def in_folder(path, start, count):
    with rk.ReplayBuffer(100, *SPACES, path=path) as buffer:
        buffer.merge(counting(start, count))


def test_demonstrations_mix_with_actors_that_appear_later(tmp_path):
    actors = rk.follow(tmp_path, prioritized=True)
    replay = rk.Mixture([counting(0, 10), actors], [0.5, 0.5])
    replay.n_step, replay.gamma, replay.beta = 2, 1.0, 0.9
    assert not replay.is_ready(1)
    with pytest.raises(ValueError, match=r"buffers\[1\] has a share, but is empty"):
        replay.sample(2)
    in_folder(tmp_path / "a", 100, 10)
    before = replay.sample(40)
    in_folder(tmp_path / "b", 200, 10)
    while len(replay) < 30:
        pass
    batch = replay.sample(400)
    assert (replay.source(batch.id) == (batch.obs >= 100)).all() and (batch.obs < 100).sum() == 200
    assert (batch.reward == np.where(batch.obs % 10 == 9, batch.obs, 2 * batch.obs + 1)).all()
    assert (batch.obs >= 200).any() and [x.beta for x in actors.buffers] == [0.9, 0.9]
    assert (replay.get(before.id).obs == before.obs).all()
    assert list(buffers_in(replay)) == ["0", str(tmp_path / "a"), str(tmp_path / "b")]


def test_shares_inside_shares_are_exact():
    inner = rk.Mixture(
        [counting(100, 5), rk.Mixture([counting(200, 5), counting(300, 50)])], [1, 3]
    )
    replay = rk.Mixture([counting(0, 5), inner], [1, 1])
    for _ in range(50):
        assert np.bincount(np.minimum(replay.sample(16).obs // 100, 2)).tolist() == [8, 2, 6]
    inner.shares = [0, 1]
    assert np.bincount(np.minimum(replay.sample(16).obs // 100, 2)).tolist() == [8, 0, 8]


@pytest.mark.parametrize("shares", [None, [1, 1]])
def test_distinct_steps_from_a_mixture_on_a_device(shares):
    replay = rk.Mixture([counting(0, 2), ranked(2, [1e-6, 1e6])], shares).on("cpu")
    assert sorted(replay.sample(4, replace=False).obs.tolist()) == [0, 1, 2, 3]


def test_a_setting_reads_as_none_where_the_buffers_differ():
    mixture = rk.Mixture([counting(0, 9, n_step=2), counting(9, 9)])
    assert (mixture.n_step, mixture.gamma, mixture.beta) == (None, 0.99, None)


def test_a_subclass_of_ones_own_may_have_attributes():
    class Counted(rk.ReplayBuffer):
        def __init__(self):
            super().__init__(3)
            self.calls = 1

    assert Counted().calls == 1


def test_ids_cut_to_32_bits_are_refused_where_they_could_name_another_step():
    mixture = rk.Mixture([ranked(0, [1, 1]), ranked(2, [1, 1])], [0, 1])
    old = rk.PrioritizedReplayBuffer(9, *SPACES)
    old.core.ring.state[0] = old.core.sampler.known = 2**32
    old.add(0, 0, 0, 1, False)
    for replay in mixture, old, old.on("cpu"), rk.Windows(mixture, {"obs": [0]}):
        ids = np.asarray(replay.sample(2).id).astype(np.int32)
        for call in (
            lambda: replay.update_priorities(ids, 5),  # noqa: B023
            lambda: replay.update(ids, reward=5),  # noqa: B023
            lambda: replay.priorities(ids),  # noqa: B023
            lambda: replay.get_sequences(ids, 2),  # noqa: B023
        ):
            with pytest.raises(ValueError, match="int32"):
                call()
    assert mixture.buffers[0].priorities(np.int32([0, 1])).tolist() == [1, 1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_followed_parent_keeps_its_settings_and_its_ids(duplicate, tmp_path):
    in_folder(tmp_path / "b", 0, 10)
    replay = rk.follow(tmp_path, prioritized=True)
    in_folder(tmp_path / "a", 100, 10)  # found second, though its name comes first
    while len(replay) < 20:
        pass
    replay.shares, replay.n_step, replay.gamma, replay.beta = [1, 0], 2, 0.5, 0.3
    replay.update_priorities([3], [50])
    twin = duplicate(replay)
    assert twin.priorities(3) == duplicate(replay.buffers[0]).priorities(3) == 50
    assert (twin.shares, twin.n_step, twin.gamma, twin.beta) == ((1, 0), 2, 0.5, 0.3)
    assert (twin.sample(99).obs < 100).all()
    assert (twin.column("obs", replay.column("id")) == replay.column("obs")).all()
    # The two find the next buffers in opposite orders, so those ids must not be mixed up.
    replay.shares = twin.shares = None
    for start, name, first in (200, "z", twin), (300, "c", replay):
        in_folder(tmp_path / name, start, 10)
        while len(first) < start // 10 + 10:
            pass
    with pytest.raises(KeyError, match="never issued"):
        replay.get(twin.column("id")[20])


def test_shares_can_be_given_to_a_buffer_that_has_appeared(tmp_path):
    in_folder(tmp_path / "a", 0, 10)
    replay = rk.follow(tmp_path)
    replay.shares = [1]
    in_folder(tmp_path / "b", 100, 10)
    while len(replay) < 20:
        pass
    with pytest.raises(ValueError, match="has no share"):
        replay.sample(1)
    replay.shares = [0, 1]
    assert replay.source(replay.sample_sequences(9, 11).id[:, [0, -1]]).tolist() == [[1, -1]] * 9


def drawn_by_forks(replay):
    """What the parent draws, after each of two children has drawn."""
    found = []
    for _ in range(2):
        ours, theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            try:
                theirs.send(drawn(replay))
            finally:
                os._exit(0)
        theirs.close()
        found.append(ours.recv())
        os.waitpid(pid, 0)
    return [*found, drawn(replay)]


def drawn(replay):
    batch = replay.sample(30)
    return batch.items if hasattr(batch, "items") else repr((batch.id, batch.obs))


def objects(seed):
    buffer = rk.ObjectBuffer(99, seed=seed)
    buffer.extend(range(99))
    return buffer


def seeded(buffer, seed):
    buffer.reseed(seed)
    return buffer


def one_goal_step(seed):
    """Its buffer has one step to draw, so only the choice of goals can differ."""
    buffer = rk.PrioritizedReplayBuffer(30, *contract.SPACES, eps=0, **contract.OPTIONS)
    contract.Steps([buffer], 30, 0, 30)
    buffer.update_priorities(np.arange(30), np.arange(30) == 0)
    return rk.Hindsight(buffer, contract.reward, seed=seed)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: seeded(counting(0, 99), seed),
        lambda seed: pickle.loads(pickle.dumps(seeded(ranked(0, [1] * 99), seed))),
        lambda seed: rk.Mixture([counting(0, 1), counting(1, 1)], seed=seed),
        objects,
        one_goal_step,
    ],
)
def test_forks_draw_other_batches_and_a_seed_repeats_them(make):
    drawn(make(0))  # compiles
    for seed in None, 3:
        first, second, parent = found = drawn_by_forks(make(seed))
        assert first != second != parent != first
    assert drawn_by_forks(make(3)) == found and drawn(make(3)) == parent


def test_dropping_wrappers_lets_go_of_a_folder_at_once(tmp_path):
    gc.disable()
    try:
        buffer = rk.ReplayBuffer(30, *contract.SPACES, path=tmp_path, **contract.OPTIONS)
        contract.Steps([buffer], 30, 0)
        replay = rk.Mixture([rk.Hindsight(buffer, contract.reward), buffer]).on("cpu")
        replay.sample(4)
        core = weakref.ref(buffer.core)
        del buffer, replay
        rk.ReplayBuffer(30, path=tmp_path).close()
        assert core() is None
    finally:
        gc.enable()


def test_members_that_cannot_share_a_batch_are_named():
    buffer = counting(0, 9)
    windows = rk.Windows(buffer, {"obs": [0, 1]})
    for other in (
        buffer,
        rk.Windows(buffer, {"obs": [0]}),
        rk.Windows(buffer, {"obs": [0, 1]}, pad="zero"),
    ):
        with pytest.raises(ValueError, match=r"buffers\[1\] is unlike the others.*Windows"):
            rk.Mixture([windows, other])
    with pytest.raises(ValueError, match=r"buffers\[1\].*on meta"):
        rk.Mixture([buffer.on("cpu"), buffer.on("meta")])
    with pytest.raises(ValueError, match=r"buffers\[1\].*observation space"):
        rk.Mixture([buffer, rk.Mixture([rk.ReplayBuffer(3, spaces.Discrete(3), SPACES[1])])])


def test_a_buffer_merges_the_steps_under_any_replay():
    buffer = counting(0, 3)
    buffer.merge(rk.Mixture([counting(10, 2), buffer.on("cpu")]))
    assert buffer.column("obs").tolist() == [0, 1, 2, 10, 11, 0, 1, 2]
