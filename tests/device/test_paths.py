"""Choosing a path, the host path, rollouts, and tensors as input."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

import replaykit as rk
from replaykit.device import host_path, rollout
from replaykit.device.connection import Connection, device_of
from tests.device.helpers import add_vectors, assert_follows, assert_same, on_host, vectors
from tests.scenario import Scenario
from tests.twin import Screen, fill, identical, same_batches


def with_text():
    buffer = rk.ReplayBuffer(3, extras={"note": ""})
    return add_vectors(buffer, 2, extras={"note": "é"})


def test_by_default_a_gpu_is_resident_where_it_can_be(device):
    assert fill(rk.ReplayBuffer(2), 2, size=(40, 40)).on(device).resident == (device == "cuda")
    replay = (buffer := with_text()).on(device)
    assert (replay.resident, replay.nbytes) == (False, 0)
    assert_follows(replay, buffer)


def test_the_dense_codec_takes_the_host_path(device):
    buffer = fill(rk.ReplayBuffer(9, codec="dense"), 12)
    with pytest.raises(ValueError, match="dense codec"):
        buffer.on(device, resident=True)
    replay = buffer.on(device)
    assert not replay.resident
    assert_follows(replay, buffer)


def test_resident_says_why_it_cannot_be(device, monkeypatch):
    with pytest.raises(ValueError, match=r"extras\['note'\] is a Text"):
        with_text().on(device, resident=True)
    with pytest.raises(ValueError, match="need a CUDA device"):
        vectors(2).on("meta", resident=True)
    with pytest.raises(ValueError, match="a mixture is drawn on the host"):
        rk.Mixture([vectors(2)]).on(device, resident=True)
    monkeypatch.setattr("triton.__version__", "3.2.0")
    with pytest.raises(ValueError, match=r"need Triton 3\.3"):
        vectors(2).on(device, resident=True)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ValueError, match="Triton is not installed"):
        vectors(2).on(device, resident=True)
    assert not vectors(2).on(device).resident


@pytest.mark.parametrize("resident", [True, False])
def test_bad_input_is_named(resident, device, unchecked):
    buffer = vectors(6, capacity=4)
    replay, ids = buffer.on(device, resident=resident), torch.tensor([2, 3], device=device)
    uniform = vectors(1, kind=rk.ReplayBuffer).on(device, resident=resident)
    for error, message, call in [
        (ValueError, "does not name a torch device", lambda: buffer.on("gpu")),
        (ValueError, "cuda:99 cannot be used", lambda: buffer.on("cuda:99")),
        (ValueError, "True, False or None", lambda: buffer.on(device, resident="yes")),
        (ValueError, "batch_size", lambda: replay.sample(0)),
        (ValueError, "5 distinct", lambda: replay.sample(5, replace=False)),
        (KeyError, "id 1 has been evicted", lambda: replay.get(ids - 1)),
        (ValueError, "must be integers", lambda: replay.update_priorities(ids / 2, 1.0)),
        (ValueError, "1 values for 2", lambda: replay.update_priorities(ids, ids[:1])),
        (ValueError, "needs a prioritized", lambda: uniform.update_priorities([0], [1])),
        (TypeError, "save its buffer", lambda: copy.deepcopy(replay)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_host_path_gives_the_buffers_own_batches(device):
    buffer, alone = vectors(20), vectors(20)
    replay = buffer.on(device, resident=False)
    for replace in (True, False):
        batch = replay.sample(6, replace=replace)
        assert batch.obs.device == replay.device
        assert same_batches(on_host(batch), alone.sample(6, replace=replace))
        replay.update_priorities(batch.id, batch.reward)
        alone.update_priorities(batch.id, batch.reward)


def test_a_mixture_takes_the_host_path(device):
    mixture = rk.Mixture([vectors(3), vectors(30)], (0.5, 0.5))
    replay = mixture.on(device)
    batch = replay.sample(8)
    assert not replay.resident and batch.obs.device == replay.device
    assert_same(replay.get(batch.id), mixture.get(batch.id))
    replay.update_priorities(batch.id, 3.0)
    assert all(buffer.priorities(buffer.column("id")).max() == 3 for buffer in mixture.buffers)


@pytest.mark.parametrize("seed", range(14))
def test_batches_through_pinned_memory_are_exact(seed, device, tmp_path):
    (scenario := Scenario(seed, tmp_path / "buffer.pkl")).run(20)
    buffer, connection = scenario.buffer, Connection(device_of(device))
    for ids in (buffer.column("id"), buffer.column("id")[0], []):
        batch = host_path._through_pinned_memory(
            connection, buffer.core.store, lambda i=ids: buffer.get(i)
        )
        assert same_batches(on_host(batch), buffer.get(ids))


def test_frames_are_decoded_right_into_pinned_memory(device, monkeypatch):
    buffer, connection, sizes = fill(rk.ReplayBuffer(9), 9), Connection(device_of(device)), []
    monkeypatch.setattr(connection, "send", lambda array: sizes.append(array.nbytes))
    host_path._through_pinned_memory(connection, buffer.core.store, lambda: buffer.sample(8))
    assert max(sizes) == 8 * 8
    assert buffer.core.store.reader.allocator is None


def test_large_arrays_cross_in_pieces(device):
    array = np.random.default_rng(0).random((1100, 1000))[::-1]
    assert identical(Connection(device_of(device)).send(array).cpu().numpy(), array)


@pytest.mark.parametrize("held", [True, False])
def test_a_rollout_crosses_once_and_gives_the_same_minibatches(held, device, monkeypatch):
    rng = np.random.default_rng(0)
    picture = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    space = spaces.Dict(screen=picture, ticks=spaces.Box(0, 99, (), np.uint16))
    steps = rk.RolloutBuffer(30, 3, space, spaces.Discrete(4))
    screens = [Screen(rng, size=(84, 84)) for _ in range(3)]
    for time in range(30):
        obs = {"screen": np.stack([screen.step() for screen in screens]), "ticks": [time] * 3}
        values = dict(zip(("value", "next_value", "log_prob"), rng.random((3, 3)), strict=True))
        steps.add(obs, rng.integers(4, size=3), [1] * 3, False, **values, mask=rng.random(3) < 0.9)
    steps.compute_advantages(0.9, 0.9)
    wanted = [list(steps.minibatches(32, seed=seed)) for seed in range(2)]
    last = steps.observations([89])

    monkeypatch.setattr(rollout.DeviceRollout, "_should_hold", lambda self: held)
    there = steps.to(device)
    if held:
        monkeypatch.setattr(rollout, "fetch", None)
    for seed in range(2):
        for found, batch in zip(there.minibatches(32, seed=seed), wanted[seed], strict=True):
            assert found.value.device.type == device
            assert same_batches(on_host(found), batch)
    assert identical({k: v.cpu().numpy() for k, v in there.observations([89]).items()}, last)
    with pytest.raises(IndexError, match="from 0 to 89"):
        there.batch([90])


@pytest.mark.parametrize("form", ["tensors", "masked", "lists"])
def test_add_batch_copies_each_field_from_the_device_once(form, device, monkeypatch):
    count, rng = 2000, np.random.default_rng(0)
    space = spaces.Dict(a=spaces.Box(-9, 9, (5,)), b=spaces.Box(-9, 9, (2,)))
    made = [rk.PrioritizedReplayBuffer(count, space, space["b"], extras={"x": 0.0}) for _ in "ab"]
    a, b, numbers, flags = (rng.random(shape) for shape in ((count, 5), (count, 2), count, count))
    mask = numbers < (0.9 if form == "masked" else 1)

    def add(buffer, convert):
        return buffer.add_batch(
            {"a": convert(a), "b": convert(b)}, convert(b), convert(numbers),
            {"a": convert(-a), "b": convert(-b)}, convert(flags < 0.1), convert(flags > 0.9),
            streams=convert(np.arange(count)), mask=convert(mask),
            extras={"x": convert(flags)}, priority=convert(numbers),
        )  # fmt: skip

    def tensor(array):
        whole = torch.as_tensor(array, device=device)
        return list(whole) if form == "lists" else whole

    ids, copies = add(made[0], np.asarray), []
    with monkeypatch.context() as patch:
        for name in ("cpu", "tolist", "item", "__array__", "__getitem__"):
            method = getattr(torch.Tensor, name)
            patch.setattr(torch.Tensor, name, lambda *a, m=method: copies.append(m) or m(*a))
        add(made[1], tensor)
    assert len(copies) == 12
    assert same_batches(made[1].get(ids), made[0].get(ids))


def test_the_host_path_needs_no_triton():
    script = "import sys, replaykit as rk; rk.ReplayBuffer(1).on('cpu'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "torch" in loaded and "triton" not in loaded
