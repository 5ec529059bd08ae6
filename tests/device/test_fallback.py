"""By default a GPU's batches are right, or come from the host after one warning with the cause.

The CPU stands in for the GPU, since these tests make the device fail.
"""

import gc

import numpy as np
import pytest
import torch
from gymnasium import spaces

import replaykit as rk
from replaykit.device import device_copy, rollout, support
from tests.device.helpers import add_vectors, assert_follows, assert_same, on_host, vectors
from tests.twin import fill

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.filterwarnings("error::UserWarning")]

KINDS = rk.ReplayBuffer, rk.PrioritizedReplayBuffer
WIDE = 600  # floats: too many for the host path to be the quicker


def wide(count, capacity=None, kind=rk.PrioritizedReplayBuffer):
    buffer = kind(capacity or count, seed=0)
    if buffer.prioritized:
        buffer.beta = 0.5  # fixed, so that a batch can be read again with the same weights
    return add_vectors(buffer, count, WIDE)


def falls_back(cause):
    return pytest.warns(UserWarning, match=f"sampled on the host.*{cause}")


def assert_on_host(replay, buffer):
    """It works, holds nothing, and warns no more."""
    assert_follows(replay, buffer)
    batch = replay.sample(3)
    assert_same(batch, buffer.get(batch.id))
    gc.collect()
    assert (replay.resident, replay.nbytes) == (False, 0)


@pytest.fixture
def draws_of_triton_3_3(monkeypatch):
    """There `randint4x` gives 64-bit words for a 64-bit counter."""
    import triton
    import triton.language as tl

    @triton.jit
    def randint4x(seed, counter):
        return tl.philox(seed, counter, counter * 0, counter * 0, counter * 0)

    monkeypatch.setitem(globals(), "tl", tl)
    monkeypatch.setattr(tl, "randint4x", randint4x)


@pytest.mark.usefixtures("draws_of_triton_3_3", "unchecked")
@pytest.mark.parametrize("kind", KINDS)
def test_draws_do_not_depend_on_the_width_of_tritons_random_words(kind):
    ids = vectors(1000, kind=kind).on("cpu", resident=True).sample(96).id.numpy()
    assert len(set(ids)) > 80 and set(ids // 250) == {0, 1, 2, 3}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "spoil", [lambda x: x * 2.0**32, lambda x: x / 2, lambda x: x * 0 + 0.5, lambda x: x - 1]
)
def test_wrong_draws_are_found_even_in_an_empty_buffer(kind, spoil, monkeypatch):
    from replaykit.device.kernels import sampling

    uniform = sampling._uniform
    monkeypatch.setattr(sampling, "_uniform", lambda *arguments: spoil(uniform(*arguments)))
    buffer = kind(100, spaces.Box(0, 99, (WIDE,)), spaces.Discrete(3))
    with pytest.raises(RuntimeError, match="other chances"):
        buffer.on("cpu", resident=True)
    with falls_back("other chances"):
        replay = buffer.on("cpu")
    assert_on_host(replay, add_vectors(buffer, 5, WIDE))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("capacity", [1, 2, 33, 5000])
def test_sound_draws_pass_the_check_and_it_leaves_no_trace(kind, capacity):
    buffer = wide(2, capacity, kind)
    replay = buffer.on("cpu")
    batch = replay.sample(4)
    assert replay.resident
    assert_same(batch, buffer.get(batch.id))


def test_wrong_steps_at_the_start_lead_to_the_host_but_later_ones_raise(monkeypatch):
    apply = device_copy.DeviceCopy.apply

    def damage(self, store, changes):
        apply(self, store, changes)
        self.rows[:, 0] = 201

    early, late = rk.ReplayBuffer(100), wide(1, 100, rk.ReplayBuffer)
    unstarted, started = early.on("cpu"), late.on("cpu")
    monkeypatch.setattr(device_copy.DeviceCopy, "apply", damage)
    with falls_back("other values"):
        assert_follows(unstarted, add_vectors(early, 3, WIDE))
    assert_on_host(unstarted, early)
    add_vectors(late, 40, WIDE)
    with pytest.raises(RuntimeError, match="cannot be trusted"):
        started.sample(1)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), OSError("no compiler")])
def test_kernels_that_fail_to_start_lead_to_the_host(error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr("replaykit.device.reader.Reader.read", fail)
    with pytest.raises(type(error)):
        wide(2).on("cpu", resident=True)
    with falls_back(str(error)) as caught:
        replay = (buffer := wide(2)).on("cpu")
    assert len(caught) == 1
    caught.list.clear()  # its traceback holds the failed path
    error.__traceback__ = None
    assert_on_host(replay, buffer)


def test_a_missing_triton_is_named_only_where_it_would_have_served(monkeypatch):
    monkeypatch.setattr(support, "triton_obstacle", lambda device: "Triton is not installed")
    with falls_back("Triton is not installed"):
        assert not wide(2).on("cpu").resident
    dense = fill(rk.ReplayBuffer(2, codec="dense"), 2, size=(40, 40))
    assert not any(buffer.on("cpu").resident for buffer in (vectors(2), dense))
    assert not wide(2).on("cpu", resident=False).resident


@pytest.mark.usefixtures("unchecked")
def test_small_vectors_take_the_host_path_unless_asked():
    buffer = rk.ReplayBuffer(9)
    replay = buffer.on("cpu")
    assert_on_host(replay, add_vectors(buffer, 3, 17))
    assert buffer.on("cpu", resident=True).resident


def fill_card(cuda, replay, total):
    cuda.mem_get_info.side_effect = lambda device: (total - replay._connection.nbytes, total)


@pytest.mark.usefixtures("unchecked")
def test_a_growing_buffer_leaves_the_card_half_free_and_keeps_its_priorities(cuda):
    buffer, total, held = wide(4, 2000), 2**22, []
    replay = buffer.on("cpu")
    fill_card(cuda, replay, total)
    replay.update_priorities(torch.tensor([1, 2]), torch.tensor([5.0, 0.25]))
    with falls_back("MiB for everything else") as caught:
        for _ in range(15):
            add_vectors(buffer, 100, WIDE)
            assert_follows(replay, buffer, buffer.column("id")[-1:])
            held.append(replay.nbytes)
    assert len(caught) == 1 and total // 3 < max(held) <= total // 2
    assert buffer.priorities([0, 1, 2, len(buffer) - 1]).tolist() == [1, 5, 0.25, 5]
    assert_on_host(replay, buffer)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("pinned_by", ["the caller", "a graph"])
def test_a_buffer_that_must_stay_takes_what_room_there_is(pinned_by, cuda):
    buffer = wide(4, 2000)
    replay = buffer.on("cpu", resident=True if pinned_by == "the caller" else None)
    if pinned_by == "a graph":
        cuda.is_current_stream_capturing.return_value = True
        replay.sample(1)
        cuda.is_current_stream_capturing.return_value = False
    fill_card(cuda, replay, 2**20)
    assert_follows(replay, add_vectors(buffer, 500, WIDE), [503])
    assert replay.resident


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("call", ["sample", "get", "update_priorities", "sync"])
def test_running_out_of_memory_in_any_call_loses_nothing(call, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    buffer = wide(4, 9)
    replay = buffer.on("cpu")
    replay.update_priorities(torch.tensor([1]), torch.tensor([5.0]))
    add_vectors(buffer, 2, WIDE)
    monkeypatch.setattr(device_copy.DeviceCopy, "_send_rows", fail)
    arguments = {"sample": [2], "get": [[5]], "update_priorities": [[0], [3.0]], "sync": []}[call]
    with falls_back("CUDA out of memory"):
        batch = getattr(replay, call)(*arguments)
    if batch is not None:
        assert_same(batch, buffer.get(batch.id))
    first = 3 if call == "update_priorities" else 1
    assert buffer.priorities(range(6)).tolist() == [first, 5, 1, 1, 5, 5]
    assert_on_host(replay, buffer)


def test_a_rollout_that_does_not_fit_after_all_stays_on_the_host(monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError

    steps = rk.RolloutBuffer(2, 1, spaces.Box(0, 9, (3,)), spaces.Discrete(2))
    for time in range(2):
        steps.add(np.full((1, 3), time), [1], [1], False, value=[0], next_value=[0], log_prob=[0])
    steps.compute_advantages(0.9, 0.9)
    monkeypatch.setattr(rollout.DeviceRollout, "_should_hold", lambda self: True)
    monkeypatch.setattr(rollout.DeviceRollout, "_upload", fail)
    assert on_host(steps.to("cpu").batch([1])).obs.tolist() == [[1, 1, 1]]
    with pytest.raises(torch.OutOfMemoryError):
        steps.to("cpu", resident=True)
