"""`batches`, and the workers of a `BufferDataset`."""

import dataclasses
import itertools
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import replaykit as rk
from replaykit.io import BufferDataset
from tests.buffers.test_mixture import SPACES, counting, ranked


def drawing_threads():
    return [x for x in threading.enumerate() if x.name.startswith("replaykit-batches")]


def test_a_thread_draws_ahead_from_the_live_data_and_ends_with_the_loop():
    buffer, threads, third = counting(0, 1), [], threading.Event()

    def transform(batch):
        threads.append(threading.current_thread())
        if len(threads) == 3:
            third.set()
        return {"x": batch.obs[::-1], "more": [batch, "text"]}

    for turn, batch in enumerate(buffer.batches(50, device="cpu", transform=transform)):
        if turn == 0:
            assert third.wait(60) and len(threads) == 3 and threads[0] in drawing_threads()
            buffer.add(7, 0, 0, 8, False)
        assert torch.equal(batch["x"], batch["more"][0].obs.flip(0)) and batch["more"][1] == "text"
        assert (7 in batch["x"]) == (turn == 3)
        if turn == 3:
            break
    assert not drawing_threads()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_error_is_raised_in_the_loop_after_the_batches_before_it(prefetch):
    turns = iter([1, 1, 0, *[1] * 9])
    batches = counting(0, 3).batches(2, prefetch=prefetch, transform=lambda _: 1 / next(turns))
    assert [next(batches), next(batches)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert not drawing_threads() and next(batches) == 1


def test_a_forked_child_draws_with_a_thread_of_its_own():
    batches = counting(0, 9).batches(4)
    next(batches)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: [next(batches) for _ in range(5)]
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and len(next(batches)) == 4


def test_a_subclass_still_samples_in_a_worker_and_on_a_device(tmp_path):
    class Paid:
        def sample(self, *arguments, **options):
            return dataclasses.replace(
                super().sample(*arguments, **options), reward=np.float32([self.pay])
            )

    buffer = type("Own", (Paid, rk.ReplayBuffer), {})(9, path=tmp_path)
    buffer.merge(counting(0, 3))
    mixture = type("Own", (Paid, rk.Mixture), {})([buffer])
    buffer.pay, mixture.pay = 7, 8
    assert (next(iter(loader(buffer))).reward, mixture.on("cpu").sample(1).reward) == (7, 8)


def test_without_prefetching_the_batches_are_those_of_sample():
    twin, batches = counting(5, 99), counting(5, 99).batches(8, prefetch=0)
    assert all((next(batches).id == twin.sample(8).id).all() for _ in range(3))
    assert not drawing_threads()


@pytest.mark.parametrize("options", [{"prefetch": -1}, {"transform": 3}, {"device": "gpu"}])
def test_bad_options_are_refused_at_the_call(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        counting(0, 3).batches(2, **options)


def loader(replay, start="fork", **options):
    dataset = BufferDataset(replay, 64, **options)
    return DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=start)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_follow_a_folder_inside_any_replay_and_refuse_a_stale_copy(start, tmp_path):
    demos = counting(0, 5)
    with rk.PrioritizedReplayBuffer(9999, *SPACES, path=tmp_path, alpha=1, eps=0) as buffer:
        buffer.merge(ranked(100, [0] * 99 + [1]))
        mixture = rk.Mixture([demos, buffer], [1, 1])
        mixture.n_step, mixture.gamma = 2, 0.5
        batches = iter(loader(mixture, start))
        first = next(batches)
        assert set(first.obs[first.obs >= 100].tolist()) == {199} and 0.25 in first.discount
        buffer.merge(counting(1000, 5000))
        buffer.flush()
        assert any((batch.obs >= 1000).any() for batch in itertools.islice(batches, 9))
        demos.add(5, 0, 0, 6, False)
        with pytest.raises(RuntimeError, match="batches"):
            list(itertools.islice(batches, 9))


@pytest.mark.parametrize("change", ["priorities", "rewards", "objects", "n_step", "shares"])
def test_any_change_that_a_worker_would_miss_raises_there_but_not_in_the_next(change):
    buffer = rk.ObjectBuffer(9) if change == "objects" else ranked(0, [1, 1])
    if change == "objects":
        buffer.add("first")
    data = loader(replay := rk.Mixture([buffer]) if change in ("n_step", "shares") else buffer)
    batches = iter(data)
    assert len(list(itertools.islice(batches, 9))) == 9
    {
        "priorities": lambda: buffer.update_priorities([0], [5]),
        "rewards": lambda: buffer.update([0], reward=5),
        "n_step": lambda: setattr(buffer, "n_step", 3),
        "shares": lambda: setattr(replay, "shares", [1]),
        "objects": lambda: buffer.add("second"),
    }[change]()
    with pytest.raises(RuntimeError, match="never ends"):
        list(itertools.islice(batches, 9))
    assert len(list(itertools.islice(data, 9))) == 9


def test_a_dataset_that_ends_takes_a_new_copy_in_each_epoch():
    data = loader(buffer := counting(0, 1), batches=5)
    for _ in data:
        buffer.add(7, 0, 0, 8, False)
    assert all(7 in batch.obs for batch in data) and not buffer.core.watchers


def test_a_dataset_of_any_replay_has_sequences_and_fixed_items():
    mixture = rk.Mixture([counting(0, 6), counting(100, 6)])
    sequences = BufferDataset(mixture.on("cpu"), 2, batches=2, length=3)
    assert sorted(torch.cat([sequences[i].obs for i in (0, 1)]).ravel() % 100) == sorted(
        [*range(6)] * 2
    )
    whole = BufferDataset(rk.Windows(mixture, {"obs": [0, 4]}, partial=False), 2, batches=2)
    starts = np.concatenate([whole[i].obs[:, 0] for i in (0, 1)])
    assert sorted(starts) == [0, 1, 100, 101] and next(iter(whole)).mask["obs"].all()
