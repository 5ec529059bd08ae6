import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from tests.twin import Screen, identical, row


def column(*values):
    return np.array(values)[:, None]


def test_gae_bootstraps_through_a_time_limit_but_carries_across_no_end():
    arrays = column(1, 1), column(0, 0), column(4, np.nan), column(0, 1), column(1, 0)
    assert rk.gae(*arrays, 0.5, 1)[0].tolist() == [[3], [1]]


def test_gae_bootstraps_at_the_tail():
    arrays = column(0, 0), column(1, 2), column(2, 8), column(0, 0), column(0, 0)
    assert np.hstack(rk.gae(*arrays, 0.5, 1)).tolist() == [[1, 2], [2, 4]]


def test_gae_equals_its_definition():
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, 30, 4))
    terminated, truncated = rng.random((2, 30, 4)) < 0.1
    delta = reward + 0.9 * next_value * ~terminated - value
    advantage, _ = rk.gae(reward, value, next_value, terminated, truncated, 0.9, 0.8)
    for t, env in np.ndindex(30, 4):
        end = next((k for k in range(t, 30) if terminated[k, env] or truncated[k, env]), 29)
        expected = sum(0.72 ** (k - t) * delta[k, env] for k in range(t, end + 1))
        assert advantage[t, env] == pytest.approx(expected)
    with pytest.raises(ValueError, match="next_value has shape"):
        rk.gae(reward, value, next_value[0], terminated, truncated, 0.9, 0.8)


@pytest.mark.parametrize("layout", ["first", "last", "single"])
def test_minibatches_hold_every_unmasked_step_once(layout):
    rng = np.random.default_rng(0)
    screens = [Screen(rng, layout) for _ in range(3)]
    image = spaces.Box(0, 255, screens[0].obs.shape, np.uint8)
    rollout = rk.RolloutBuffer(
        20, 3, spaces.Dict(image=image, n=spaces.Discrete(60)), spaces.Discrete(60)
    )
    for _ in range(2):
        rollout.clear()
        seen, mask = [], rng.random((20, 3)) < 0.8
        for time in range(20):
            images = [s.reset() if rng.random() < 0.1 else s.step() for s in screens]
            index = np.arange(3) + 3 * time
            obs = {"image": np.stack(images), "n": index}
            rollout.add(obs, index, index, False, value=index, log_prob=-index, mask=mask[time])
            seen += [{"image": image, "n": n} for image, n in zip(images, index, strict=True)]
    assert rollout.full
    for source in (rollout, copy.deepcopy(rollout), pickle.loads(pickle.dumps(rollout))):
        batches = list(source.minibatches(16))
        order = np.concatenate([batch.action for batch in batches]).tolist()
        assert sorted(order) == np.flatnonzero(mask).tolist() != order
        for batch in batches:
            assert identical(
                [row(batch.obs, i) for i in range(len(batch))], [seen[i] for i in batch.action]
            )
            assert batch.value.tolist() == (-batch.log_prob).tolist() == batch.action.tolist()


def test_no_advantage_crosses_a_reset_step_and_next_values_cannot_be_forgotten():
    rollout = rk.RolloutBuffer(3, 1, spaces.Discrete(2), spaces.Discrete(2))
    for real in (True, False, True):
        rollout.add([0], [0], [1], False, value=[0], log_prob=[0], mask=[real])
    with pytest.raises(ValueError, match="next_value"):
        rollout.compute_advantages(0.5, 1)
    rollout.next_value[[0, 2]] = 4
    rollout.compute_advantages(0.5, 1)
    assert rollout.advantage.tolist() == [[3], [0], [3]]
    with pytest.raises(ValueError, match="clear it first"):
        rollout.add([0], [0], [1], False, value=[0], log_prob=[0])


def test_a_bad_step_is_not_added():
    rollout = rk.RolloutBuffer(3, 1, spaces.Discrete(2), spaces.Discrete(2))
    with pytest.raises(ValueError, match="log_prob"):
        rollout.add([0], [0], [1], False, value=[0], log_prob=[0, 0])
    assert len(rollout) == 0 and not list(rollout.minibatches())


def with_extras():
    extras = {"legal": np.ones(3, bool), "cost": 0.5}
    rollout = rk.RolloutBuffer(4, 2, spaces.Discrete(8), spaces.Discrete(2), extras=extras)
    for time in range(4):
        index = np.arange(2) + 2 * time
        given = {"legal": index[:, None] % 3 == np.arange(3), "cost": index}
        given = given if time else {"legal": given["legal"]}
        rollout.add(index, [0, 1], [0, 0], False, value=index, log_prob=index, extras=given)
    return rollout


@pytest.mark.parametrize("resident", [None, False, True])
def test_extras_stay_with_their_steps(resident):
    rollout = with_extras()
    rollout.extras["cost"][3, 1] = -1
    for source in (rollout, pickle.loads(pickle.dumps(rollout))):
        source = source if resident is None else source.to("cpu", resident=resident)
        (batch,) = source.minibatches()
        order = np.argsort(batch.obs.tolist())
        assert batch.extras["cost"][order].tolist() == [0.5, 0.5, 2, 3, 4, 5, 6, -1]
        assert batch.extras["legal"][order].tolist() == np.eye(3)[np.arange(8) % 3].tolist()


def test_bad_extras_are_named_and_add_nothing():
    rollout = with_extras()
    rollout.clear()
    for extras, cause in [({"costs": [0, 0]}, "costs"), ({"legal": np.ones((2, 4))}, "legal")]:
        with pytest.raises(ValueError, match=cause):
            rollout.add([0, 0], [0, 0], [0, 0], False, value=[0, 0], log_prob=[0, 0], extras=extras)
    assert len(rollout) == 0
    with pytest.raises(ValueError, match=r"note.*fixed size"):
        rk.RolloutBuffer(4, 2, spaces.Discrete(8), spaces.Discrete(2), extras={"note": ""})
