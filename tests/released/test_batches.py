"""Batches that commit 1b45977 pickled, from five steps whose observation is their number."""

import pickle

import replaykit as rk
from replaykit.buffers import SequenceBatch
from tests.released.scenes import FILES


def test_pickled_batches_open_and_have_todays_calls():
    batch, sequences = pickle.loads((FILES / "batches-1b45977.pkl").read_bytes())
    assert (type(batch), type(sequences)) == (rk.Batch, SequenceBatch)
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([0.5, 4], [0.25, 0])
    assert batch.as_dict()["next_extras"]["lives"].tolist() == [11, 14]
    assert batch[1].next_obs == {"x": 5} and len(rk.concatenate([batch, batch]).to("cpu")) == 4
    assert (sequences.obs["x"] == sequences.id * sequences.mask).all() and len(sequences) == 2
