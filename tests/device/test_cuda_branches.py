"""The lines that only a CUDA device reaches, run on the CPU with stand-ins for torch's CUDA calls.

These show that the lines work and ask for the right order. Only a GPU shows what CUDA makes of it.
"""

from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces

import replaykit as rk
from tests.device.helpers import add_vectors, assert_follows, on_host, vectors
from tests.twin import Screen, fill, same_batches


def test_a_new_stream_waits_for_the_last_and_all_memory_knows_of_both(cuda):
    first, second = cuda.current_stream(), mock.Mock()
    buffer = vectors(3, capacity=50)
    replay = buffer.on("cpu", resident=True)
    assert replay.resident and not first.wait_stream.called
    cuda.current_stream.return_value = second
    add_vectors(buffer, 60)
    replay.update_priorities(replay.sample(4).id, 2.0)
    assert_follows(replay, buffer)
    second.wait_stream.assert_called_once_with(first)
    for stream in (first, second):
        known = {call.args[0] for call in stream.uses.call_args_list}
        assert known >= {tensor.data_ptr() for tensor in replay._connection._held.values()}

    cuda.current_stream.return_value = capturing = mock.Mock()
    cuda.is_current_stream_capturing.return_value = True
    replay.update_priorities(replay.sample(4).id, torch.ones(4))
    assert not capturing.mock_calls


@pytest.mark.usefixtures("cuda")
def test_the_host_path_serves_folders_mixtures_and_the_dense_codec(tmp_path):
    with rk.ReplayBuffer(9, path=tmp_path) as writer:
        fill(writer, 12).flush()
        for buffer in (writer, rk.follow(tmp_path), fill(rk.ReplayBuffer(9, codec="dense"), 12)):
            assert_follows(buffer.on("cpu", resident=False), buffer)
        mixture = rk.Mixture([writer, fill(rk.ReplayBuffer(5), 5)])
        batch = mixture.on("cpu").sample(6)
        assert (batch.obs.numpy() == mixture.get(batch.id).obs).all()


@pytest.mark.parametrize("free", [10**9, 0])
def test_a_rollout_goes_through_pinned_memory_and_is_held_if_it_fits(free, cuda, monkeypatch):
    screen = Screen(np.random.default_rng(0), size=(84, 84))
    steps = rk.RolloutBuffer(6, 1, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4))
    for time in range(6):
        steps.add(screen.step()[None], [1], [1], False, value=[time], next_value=[0], log_prob=[0])
    steps.compute_advantages(0.9, 0.9)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 10**10))
    there = steps.to("cpu")
    with mock.patch.object(there._connection, "device", mock.Mock(type="cuda")):
        assert there._should_hold() == bool(free)
    if free:
        there._held = there._upload()
    for found, batch in zip(*(x.minibatches(4, seed=0) for x in (there, steps)), strict=True):
        assert same_batches(on_host(found), batch)
