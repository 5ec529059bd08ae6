"""A killed writer leaves a folder that opens, with every flushed step and only whole ones."""

import os
import signal

import numpy as np
import pytest

import replaykit as rk
from replaykit.storage.mapped import edits
from tests.buffers.test_concurrency import in_a_child
from tests.folders import kills

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


def test_kills_at_seeded_moments_with_a_reader_running(tmp_path):
    steps, batches = kills.run(tmp_path, 6)
    assert steps > 100 and batches


@pytest.mark.parametrize("first", [rk.follow, lambda path: rk.ReplayBuffer(9, path=path)])
def test_an_edit_that_a_kill_cut_short_is_finished_by_whoever_comes_next(first, tmp_path):
    def die_halfway():
        buffer = rk.ReplayBuffer(9, extras={"state": np.zeros(2)}, path=tmp_path)
        buffer.extend([0, 1], [0, 0], [0, 0], [1, 2], False), buffer.flush()
        edits.together = lambda begin, *_: (begin(), os.kill(os.getpid(), signal.SIGKILL))
        buffer.update([1], reward=[3], extras={"state": [[4, 5]]})

    assert not in_a_child(die_halfway)
    batch = first(tmp_path)[:]
    assert (batch.reward.tolist(), batch.extras["state"].tolist()) == ([0, 3], [[0, 0], [4, 5]])
