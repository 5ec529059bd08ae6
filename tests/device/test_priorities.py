"""Draws on the device follow the host's law, and both sides see each other's priorities."""

import copy

import numpy as np
import pytest
import torch

import replaykit as rk
from replaykit.device import sampler
from tests.device.helpers import add_vectors, assert_follows, assert_same, finish, vectors

pytestmark = pytest.mark.usefixtures("unchecked")


def draws(replay, count, monkeypatch):
    """Ids alone, since reading so many steps would take the interpreter long."""
    if replay.device.type == "cpu":
        monkeypatch.setattr(sampler, "_ITEMS", 4096)
    replay.sync()
    return replay._paths.current._sampler.draw(count).cpu().numpy()


@pytest.mark.parametrize(
    ("kind", "capacity", "added"),
    [
        (rk.ReplayBuffer, 40, 57),
        (rk.PrioritizedReplayBuffer, 40, 57),
        (rk.PrioritizedReplayBuffer, 1030, 1500),
        (rk.PrioritizedReplayBuffer, 5000, 70),
    ],
)
def test_draws_match_their_probabilities(kind, capacity, added, device, monkeypatch):
    prioritized, count = kind is rk.PrioritizedReplayBuffer, 16384
    buffer = vectors(added, capacity, kind, **({"eps": 0} if prioritized else {}))
    replay, ids = buffer.on(device, resident=True), buffer.column("id")
    if prioritized:
        rng = np.random.default_rng(0)
        priorities = rng.uniform(1, 30, len(ids)) * (rng.random(len(ids)) < 30 / len(ids))
        replay.update_priorities(ids, torch.as_tensor(priorities, device=device))
    seen = np.bincount(draws(replay, count, monkeypatch) - ids[0], minlength=len(ids))
    expected = count * buffer.get(ids).probability
    possible = expected > 0
    assert len(seen) == len(ids) and not seen[~possible].any()
    chi_square = ((seen - expected)[possible] ** 2 / expected[possible]).sum()
    assert abs(chi_square - possible.sum()) < 4 * np.sqrt(2 * possible.sum())


def test_one_seed_gives_one_result_and_leaves_the_hosts_draws_alone(device):
    buffers = [vectors(50, kind=rk.ReplayBuffer) for _ in range(2)]
    first, second = (buffer.on(device, resident=True) for buffer in buffers)
    drawn = [first.sample(9).id.tolist() for _ in range(2)]
    assert drawn[0] != drawn[1] and drawn[0] == second.sample(9).id.tolist()
    assert buffers[0].on(device, resident=True).sample(9).id.tolist() not in drawn
    assert (buffers[0].sample(9).id == vectors(50, kind=rk.ReplayBuffer).sample(9).id).all()
    for buffer in buffers:
        buffer.reseed(5)
    assert first.sample(9).id.tolist() == second.sample(9).id.tolist() not in drawn


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_writers_gives_the_priorities_of_a_buffer_alone(seed, device, tmp_path):
    rng = np.random.default_rng(seed)
    options = {"alpha": [0.6, 0, 1, 2][seed], "eps": [1e-6, 0, 0.5, 1e-6][seed], "beta_steps": 20}
    buffer, alone = (vectors(1, [9, 40, 1, 33][seed], **options) for _ in range(2))
    replays = [buffer.on(device, resident=True) for _ in range(1 + seed % 2)]
    for _ in range(32):
        replay, writer = replays[rng.integers(len(replays))], rng.integers(3)
        match rng.choice(["add", "add", "update", "update", "sample", "look", "clear"]):
            case "add":
                count, priority = rng.integers(1, 9), rng.random() * 4 if writer == 0 else None
                for each in (buffer, alone):
                    add_vectors(each, count, priority=priority)
            case "update":
                ids = rng.integers(buffer.core.ring.first - 1, buffer.core.ring.end, 6).clip(-1)
                values = rng.integers(0, 30, 6) / 4
                alone.update_priorities(ids, values)
                tensors = (torch.as_tensor(x, device=device) for x in (ids, values))
                (replay if writer else buffer).update_priorities(*tensors)
            case "sample":
                batch = (replay if writer else buffer).sample(5)
                assert_same(batch, alone.get(batch.id))
                alone.sample(1)
            case "look":
                ids = alone.column("id")
                assert (copy.copy(buffer).priorities(ids) == alone.priorities(ids)).all()
            case "clear" if writer == 0:
                for each in (buffer, alone):
                    each.clear(), add_vectors(each, 1)
    buffer.save(tmp_path / "buffer.pkl")
    loaded, ids = rk.load(tmp_path / "buffer.pkl"), alone.column("id")
    assert (loaded.priorities(ids) == alone.priorities(ids)).all()
    assert loaded.beta == alone.beta
    for replay in replays:
        assert_follows(replay, alone)


def test_a_fixed_beta_and_draws_without_replacement_are_honoured(device):
    buffer = vectors(12)
    replay = buffer.on(device, resident=True)
    replay.update_priorities(range(12), torch.arange(12, device=device).bfloat16())
    buffer.beta = 0.25
    batch = replay.sample(12, replace=False)
    assert sorted(batch.id.tolist()) == list(range(12))
    assert_same(batch, buffer.get(batch.id))


def test_strided_tensors_gradients_and_one_priority_for_all_are_taken(device):
    buffer = vectors(6)
    replay, ids = buffer.on(device, resident=True), torch.arange(6, device=device)
    errors = torch.arange(6.0, device=device, requires_grad=True) * 2
    replay.update_priorities(ids[::2], errors[::2, None])
    replay.update_priorities(ids[1:4:2].int(), errors.sum())
    replay.update_priorities([], [])
    assert buffer.priorities(range(6)).tolist() == [0, 30, 4, 30, 8, 1]


@pytest.mark.parametrize(
    ("step", "priority", "error", "message"),
    [
        (2, float("nan"), ValueError, "nan"),
        (2, float("inf"), ValueError, "inf"),
        (2, -3.0, ValueError, "-3"),
        (4, 1.0, KeyError, "id 4"),
        (-2, 1.0, KeyError, "id -2"),
    ],
)
def test_a_bad_update_changes_nothing_and_is_raised_once(step, priority, error, message, device):
    buffer = vectors(4)
    replay, arguments = buffer.on(device, resident=True), ([0, step], [7.0, priority])
    with pytest.raises(error, match=message):  # on the host it can be seen at once
        replay.update_priorities(*arguments)
    replay.update_priorities(*(torch.tensor(x, device=device) for x in arguments))
    finish(device)
    with pytest.raises(error, match=f"earlier update_priorities had .*{message}"):
        replay.sync()
    replay.sync()
    assert add_vectors(buffer, 1).priorities(range(1, 5)).tolist() == [1] * 4


def test_with_no_priority_above_zero_the_batch_weighs_nothing_and_raises_next(device):
    replay = vectors(4, eps=0).on(device, resident=True)
    replay.update_priorities(range(4), 0)
    batch = replay.sample(2)
    assert (batch.id.tolist(), batch.weight.tolist()) == ([-1, -1], [0, 0])
    with pytest.raises(ValueError, match="no priority above zero"):
        replay.sync()
