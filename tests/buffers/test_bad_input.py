import numpy as np
import pytest
import torch
from gymnasium import spaces

import replaykit as rk
from tests.twin import identical, same_batches

OBS = spaces.Dict(
    image=spaces.Box(0, 255, (2,), np.uint8),
    speed=spaces.Box(-1, 1, (2,), np.float32),
    keys=spaces.MultiBinary(2),
)
GOOD = {"image": [1, 2], "speed": [0, 0], "keys": [0, 1]}
STEP = {"obs": GOOD, "action": 1, "reward": 0.0, "next_obs": GOOD, "terminated": False}


def full_buffer():
    buffer = rk.PrioritizedReplayBuffer(2, OBS, spaces.Discrete(3, start=1), extras={"n": 0})
    for reward in (1, 2):
        buffer.add(**STEP | {"reward": reward})
    return buffer


BAD = [
    ({"next_obs": GOOD | {"image": [1, 2, 3]}}, r"next_obs\['image'\] has shape \(3,\)"),
    ({"obs": GOOD | {"image": [1, 300]}}, "300.*uint8"),
    ({"obs": GOOD | {"image": [1, 1.5]}}, "1.5.*uint8"),
    ({"obs": GOOD | {"image": [1, -1]}}, "-1.*uint8"),
    ({"obs": GOOD | {"image": [1, np.nan]}}, "nan.*uint8"),
    ({"obs": GOOD | {"speed": [1, 1e300]}}, "float32"),
    ({"obs": GOOD | {"speed": [1j, 0]}}, "real numbers"),
    ({"obs": GOOD | {"speed": ["1", "2"]}}, "real numbers"),
    ({"obs": GOOD | {"speed": [1, [2]]}}, "speed"),
    ({"obs": GOOD | {"keys": [0, 2]}}, "outside 0 to 1"),
    ({"obs": {"image": [1, 2]}}, "keys"),
    ({"obs": GOOD | {"more": 1}}, "keys"),
    ({"action": 0}, "action.*outside 1 to 3"),
    ({"action": 4}, "action.*outside 1 to 3"),
    ({"action": 1.5}, "action"),
    ({"action": 2**70}, "action"),
    ({"action": 2.0**63}, "action"),
    ({"action": None}, "action"),
    ({"reward": np.nan}, "reward"),
    ({"reward": -np.inf}, "reward"),
    ({"reward": 1e39}, "reward"),
    ({"reward": [1, 2]}, "reward"),
    ({"terminated": 2}, "terminated"),
    ({"truncated": {}}, "truncated"),
    ({"extras": {"m": 1}}, "'m'"),
    ({"extras": {"n": 0.5}}, r"extras\['n'\]"),
    ({"priority": -1}, "priority"),
    ({"priority": np.inf}, "priority"),
]


def as_rows(good, bad):
    if isinstance(bad, dict) and bad:
        return {key: [(good or {}).get(key, 0), value] for key, value in bad.items()}
    return [good or 0, bad]


@pytest.mark.parametrize("method", ["add", "add_batch", "extend"])
@pytest.mark.parametrize(("change", "message"), BAD)
def test_a_bad_step_names_its_field_and_changes_nothing(method, change, message):
    buffer, step = full_buffer(), STEP | change
    before = buffer[:]
    if method != "add":
        step = {name: as_rows(STEP.get(name), value) for name, value in step.items()}
        message = next(iter(change)) if "extras" not in change else "extras"
    with pytest.raises(ValueError, match=message):
        getattr(buffer, method)(**step)
    assert same_batches(buffer[:], before)
    buffer.add(**STEP)
    assert [len(episode) for episode in buffer.episodes()] == [2]


@pytest.mark.parametrize(
    "speed",
    [
        np.array([0.1, np.nan]),
        [0.1, 55],
        torch.tensor([0.1, 2], requires_grad=True),
        torch.tensor([0.5, 2], dtype=torch.bfloat16),
        np.arange(4, dtype=np.float32)[::-2],
        np.array([1, 2], ">f4"),
    ],
)
@pytest.mark.parametrize("action", [np.array(2), torch.tensor(2), 2.0, np.uint8(2)])
def test_what_ordinary_environments_do_is_accepted(speed, action):
    buffer = full_buffer()
    buffer.add(GOOD | {"speed": speed}, action, torch.tensor([3.0]), GOOD, np.array(1), 0)
    expected = speed.detach().float() if isinstance(speed, torch.Tensor) else speed
    assert identical(buffer[-1].obs["speed"], np.asarray(expected).astype(np.float32))
    assert (buffer[-1].action, buffer[-1].reward, buffer[-1].terminated) == (2, 3, True)


def test_a_failed_first_step_fixes_no_shapes():
    buffer = rk.ReplayBuffer(3)
    with pytest.raises(ValueError, match="next_obs"):
        buffer.add([1, 2], 0, 0, [1], False)
    buffer.add([1], 0, 0, [2], False)
    assert buffer.observation_space.shape == (1,)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("capacity", 0),
        ("capacity", 2**31),
        ("capacity", 1.5),
        ("n_step", 0),
        ("gamma", 1.1),
        ("gamma", np.nan),
        ("alpha", -1),
        ("beta", 2),
        ("eps", -1),
        ("seed", -1),
        ("frames", "yes"),
        ("frames", (0, 3)),
        ("frames", (5, 2)),
        ("extras", ["a"]),
    ],
)
def test_a_bad_option_is_named(name, value):
    options = {"capacity": 5, "observation_space": OBS, "action_space": spaces.Discrete(2)}
    with pytest.raises(ValueError, match=name):
        rk.PrioritizedReplayBuffer(**options | {name: value})


def test_bad_calls_are_named():
    buffer = full_buffer()
    rows = {name: [value, value] for name, value in STEP.items()}
    for call, message in [
        (lambda: buffer.sample(3, replace=False), "3 distinct items from 2"),
        (lambda: buffer.sample(0), "batch_size"),
        (lambda: buffer.sample(10**12), "batch_size"),
        (lambda: buffer.sample_sequences(2, 10**12), "length"),
        (lambda: buffer.get([0.5]), "integers"),
        (lambda: buffer.add(**STEP, stream=-1), "stream"),
        (lambda: buffer.add(**STEP, stream=2**16), "stream"),
        (lambda: buffer.add_batch(**rows, streams=[1, 1]), "repeats"),
        (lambda: buffer.add_batch(**rows | {"action": [1]}), "action has 1 rows"),
        (lambda: rk.ReplayBuffer(1).sample(1), "empty"),
        (lambda: rk.ReplayBuffer(1).add(0, 0, 0, 0, False, priority=1), "prioritized"),
        (lambda: rk.ReplayBuffer(1, "image"), "spaces"),
        (lambda: rk.ReplayBuffer(1, spaces.Tuple([spaces.Discrete(2)] * 2000), OBS), "limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(IndexError, match="outside a buffer of 2"):
        buffer[2]


def test_a_vast_capacity_costs_nothing_until_it_is_used():
    buffer = rk.PrioritizedReplayBuffer(2e9, OBS, spaces.Discrete(2))
    buffer.add(**STEP)
    assert len(buffer.sample(2)) == 2 and buffer.nbytes < 3_000_000


def test_columns_of_rewards_and_flags_and_one_number_for_a_flag_are_accepted():
    buffer = rk.ReplayBuffer(4)
    buffer.extend([0, 1], [0, 0], np.array([[1.0], [2.0]]), [1, 2], torch.tensor([[0], [1]]), 0)
    assert buffer[:].reward.tolist() == [1, 2]
    assert buffer[:].terminated.tolist() == [False, True] and not buffer[:].truncated.any()
    with pytest.raises(ValueError, match="truncated"):
        buffer.extend([0], [0], [1.0], [1], False, 2)


def test_rows_in_a_tuple_get_advice():
    rows = (np.zeros(4),) * 3
    with pytest.raises(ValueError, match="rows go in a list"):
        rk.ReplayBuffer(4).extend(rows, (0, 0, 0), (0, 0, 0), rows, False)


def test_the_padding_of_a_sequence_takes_no_priority():
    buffer = rk.PrioritizedReplayBuffer(4)
    buffer.add(0, 0, 0, 1, True)
    windows = buffer.sample_sequences(1, 2)
    buffer.update_priorities(windows.id, [[3, 9]])
    assert buffer.priorities([0, buffer.add(5, 0, 0, 6, True)]).tolist() == [3, 3]
    with pytest.raises(KeyError, match="never issued"):
        buffer.update_priorities([-2], [1])
