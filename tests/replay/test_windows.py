import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import chisquare

import replaykit as rk
from replaykit.schema.tree import leaves, map_leaves, take_rows
from replaykit.storage.read.reader import Reader
from tests.buffers.test_mixture import counting
from tests.scenario import Scenario
from tests.twin import fill, identical


def test_an_episode_of_five_steps():
    windows = rk.Windows(counting(0, 5), {"obs": [-1, 0], "reward": range(4)})
    batch = windows.get([0, 3])
    assert batch.obs.tolist() == [[0, 0], [2, 3]]
    assert batch.reward.tolist() == [[0, 1, 2, 3], [3, 4, 4, 4]]
    assert batch.mask["obs"].tolist() == [[False, True], [True, True]]
    assert batch.mask["reward"].tolist() == [[True] * 4, [True, True, False, False]]
    assert batch.action is batch.extras is None and batch.id.tolist() == [0, 3]
    joined = rk.concatenate([batch[1], batch])
    assert joined.reward[0].tolist() == [3, 4, 4, 4] and joined.action is None


@pytest.mark.parametrize("seed", range(20))
def test_any_offsets_give_what_the_twin_has(seed, tmp_path):
    """Spaces, streams, evictions and edits are random, and far offsets go through the index."""
    scenario, rng = Scenario(seed, tmp_path / "a"), np.random.default_rng(seed)
    for _ in range(6):
        scenario.extend(), scenario.add_batch(), scenario.update()
    names = "obs", "action", "reward", "next_obs", "terminated", "truncated", "extras"
    offsets = {name: rng.integers(-4, 5, rng.integers(1, 4)).tolist() for name in names}
    offsets["reward"] += [1000 * (seed % 3 - 1)]
    pad = "zero" if seed % 2 else "edge"
    batch = rk.Windows(scenario.buffer, offsets, pad=pad).sample(12)
    for row, step in enumerate(batch.id):
        run = next(x for x in scenario.twin.episodes() if step in [y.id for y in x])
        for name, own in offsets.items():
            for column, offset in enumerate(own):
                place = [x.id for x in run].index(step) + offset
                found = take_rows(getattr(batch, name), (row, column))
                assert batch.mask[name][row, column] == (0 <= place < len(run))
                if pad == "zero" and not batch.mask[name][row, column]:
                    assert not any(np.any(leaf) for leaf in leaves(found))
                    continue
                expected = getattr(run[np.clip(place, 0, len(run) - 1)], name)
                is_number = name in ("reward", "terminated", "truncated")
                assert found == np.float32(expected) if is_number else identical(found, expected)


def test_parts_have_offsets_of_their_own_and_the_longest_name_wins():
    buffer, t = rk.ReplayBuffer(9, extras={"a": 0, "b": 0}), np.arange(5)
    obs, after = ({"arm": (x, 10 + x), "cam/left": 20 + x, "z": 30 + x} for x in (t, t + 1))
    buffer.extend(obs, t, t, after, False, extras={"a": t, "b": t})
    offsets = {
        "obs/arm/1": [1],
        "obs/cam/left": [-1],
        "next_obs": [0],
        "next_obs/z": [1, 2],
        "extras/b": [2],
    }
    batch = map_leaves(
        lambda x: x if x is None else x.tolist(), rk.Windows(buffer, offsets).get(1).as_dict()
    )
    assert batch["obs"] == {"arm": (None, [12]), "cam/left": [20]} and batch["extras"] == {"b": [3]}
    assert batch["next_obs"] == {"arm": ([2], [12]), "cam/left": [22], "z": [33, 34]}


def test_only_the_named_pictures_are_decoded(monkeypatch):
    buffer, decoded, decode = fill(rk.ReplayBuffer(50), 50), [], Reader._decode

    def counted(*arguments):
        decoded.append(stacks := decode(*arguments))
        return stacks

    monkeypatch.setattr(Reader, "_decode", counted)
    rk.Windows(buffer, {"obs": [-1, 0], "action": range(16)}).sample(8)
    assert [len(side) for stacks in decoded for side in stacks] == [16]


def episodes(start, lengths):
    buffer = rk.ReplayBuffer(999, spaces.Discrete(9999), spaces.Discrete(2), seed=start)
    for length in lengths:
        obs = np.arange(start, start := start + length)
        buffer.extend(obs, 0 * obs, obs, obs + 1, obs == obs[-1])
    return buffer


@pytest.mark.parametrize("shares", [None, [1, 1]])
def test_whole_windows_keep_a_mixtures_law(shares):
    rare, common = episodes(0, [1] * 300 + [4]), episodes(1000, [8])
    whole = rk.Windows(rk.Mixture([rare, common], shares, seed=0), {"obs": [0, 2]}, partial=False)
    batch = whole.sample(2400)
    counts = np.unique(batch.obs[:, 0], return_counts=True)[1]
    expected = [600] * 2 + [200] * 6 if shares else [300] * 8
    assert batch.mask["obs"].all() and chisquare(counts, expected).pvalue > 1e-4
    assert shares is None or counts[:2].sum() == 1200


def test_an_epoch_leaves_out_windows_that_have_lost_their_start():
    buffer = counting(0, 11)
    buffer.merge(counting(100, 9))
    batches = rk.Windows(buffer, {"obs": [-2, 0]}, partial=False).epoch(99)
    buffer.merge(counting(200, 2))
    assert sorted(next(batches).obs[:, 1])[:2] == [4, 5]


def test_it_is_ready_once_a_whole_window_is_stored():
    buffer = episodes(0, [2] * 200)
    whole = rk.Windows(buffer, {"action": range(3)}, partial=False)
    assert not whole.is_ready(1)
    with pytest.raises(ValueError, match="no episode holds a full window of 3"):
        whole.sample(1)
    buffer.merge(episodes(5000, [3]))
    assert whole.is_ready(1) and whole.sample(2).id.tolist() == [400, 400]


@pytest.mark.parametrize(
    ("offsets", "options", "cause"),
    [
        ({}, {}, "must be a dict"),
        ([0, 1], {}, "must be a dict"),
        ({"actions": [0]}, {}, "'actions', which is none of"),
        ({"obs/wrist": [0]}, {}, "'obs/wrist', which is none of"),
        ({"reward/0": [0]}, {}, "'reward/0', which is none of"),
        ({"obs": []}, {}, "list of integers"),
        ({"obs": 3}, {}, "list of integers"),
        ({"obs": [0.5]}, {}, "list of integers"),
        ({"obs": range(10**12)}, {}, "may hold"),
        ({"obs": [2**40]}, {}, "may hold"),
        ({"obs": [0]}, {"pad": "wrap"}, "pad"),
        ({"obs": [0]}, {"partial": "no"}, "partial"),
    ],
)
def test_bad_input_is_named(offsets, options, cause):
    with pytest.raises(ValueError, match=cause):
        rk.Windows(counting(0, 3), offsets, **options)


def test_a_name_is_checked_when_the_buffer_gets_its_spaces():
    windows = rk.Windows(buffer := rk.ReplayBuffer(3), {"obs/x": [0]})
    with pytest.raises(ValueError, match="empty"):
        windows.sample(1)
    buffer.add({"y": 1}, 0, 0, {"y": 2}, False)
    with pytest.raises(ValueError, match=r"'obs/x'.*'obs/y'"):
        windows.sample(1)
