"""Random operations on a buffer and on a plain list of copies must agree in every byte."""

import pytest

import replaykit as rk
from replaykit.storage.read.decode import STREAM_FROM
from tests.scenario import Scenario
from tests.twin import LAYOUTS, fill, identical, row


@pytest.mark.parametrize("seed", range(70))
def test_no_byte_differs_from_a_list_of_copies(seed, tmp_path):
    Scenario(seed, tmp_path / "buffer.pkl").run(200)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(20, 20), (21, 19)])
def test_batches_large_enough_to_bypass_the_cache_are_exact(layout, size):
    buffer = fill(rk.ReplayBuffer(60, n_step=2), 80, layout=layout, size=size, skip=0.1)
    batch, each = buffer.sample(STREAM_FROM // buffer[0].obs.nbytes + 1), buffer.get(range(20, 80))
    assert batch.obs.nbytes > STREAM_FROM > 2 * each.obs.nbytes  # one takes each path
    assert identical((batch.obs, batch.next_obs), row((each.obs, each.next_obs), batch.id - 20))


@pytest.mark.parametrize("seed", range(100, 114))
def test_merge_appends_what_the_other_buffer_holds(seed, tmp_path):
    scenario = Scenario(seed, tmp_path / "buffer.pkl")
    scenario.run(60)
    source = scenario.buffer
    merged = rk.ReplayBuffer(1000, extras=source.extras, gamma=0.5)
    merged.merge(source)
    merged.merge(source)
    scenario.twin.check_all(source)
    for half in (merged[: len(source)], merged[len(source) :]):
        half.id[:] = source[:].id
        scenario.twin.check(half, 1, 0.5)
    assert [*map(len, merged.episodes())] == 2 * [*map(len, source.episodes())]
