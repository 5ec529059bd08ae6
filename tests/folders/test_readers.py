"""Mixtures and hindsight over folders that other processes write."""

import numpy as np
import pytest

import replaykit as rk
from replaykit.storage.read import gather
from tests.buffers.test_hindsight import goals, sparse, walk
from tests.twin import fill, identical


@pytest.mark.parametrize("name", ["log-000000.bin", "rows-000000.bin"])
def test_a_damaged_segment_of_one_of_many_folders_is_named(name, tmp_path):
    for seed, folder in enumerate("ab"):
        fill(rk.ReplayBuffer(50, path=tmp_path / folder), 50, seed).close()
    reader = rk.follow(tmp_path, n_step=3, seed=0)
    batch = reader.sample(64)
    assert identical(batch.next_obs, reader.get(batch.id).next_obs)
    del reader
    path = tmp_path / "b" / name
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    with pytest.raises(rk.FormatError, match=name):
        rk.follow(tmp_path, n_step=3, seed=0).sample(64)


def test_a_read_of_many_folders_that_an_edit_overlaps_is_repeated(tmp_path, monkeypatch):
    run, edits = gather.gather_part.run, [5]

    def overlapped(*arguments):
        run(*arguments)
        if edits:
            writer.update([0], reward=edits.pop())

    monkeypatch.setitem(vars(gather.gather_part), "run", overlapped)
    with walk(rk.ReplayBuffer(9, path=tmp_path / "a"), [0, 1]) as writer:
        writer.flush()
        rk.ReplayBuffer(9, path=tmp_path / "b").close()
        assert rk.follow(tmp_path).sample(3).reward.tolist() == [5, 5, 5]


@pytest.mark.parametrize("many", [False, True])
def test_hindsight_takes_goals_from_steps_as_they_are_published(many, tmp_path):
    with rk.ReplayBuffer(4, path=tmp_path / "a") as writer:
        reader = rk.follow(tmp_path if many else tmp_path / "a", n_step=2, gamma=0.5)
        hindsight = rk.Hindsight(reader, sparse, strategy="final", share=1)
        for place in range(9):
            walk(writer, [place, place + 1]).flush()
            batch = hindsight.sample(20)
            assert (goals(batch) == place + 1).all()
            assert (batch.reward == np.array([0, -1, -1.5, -1.5])[place - batch.id]).all()
