import io
import json
import zipfile

import numpy as np
import pytest

from replaykit.io import convert
from tests.io.helpers import (
    FILES,
    SPACES,
    assert_refused,
    assert_same,
    assert_same_episodes,
    d4rl,
    noted,
    played,
)


def saved(folder, arrays, save=np.savez):
    with open(folder / "data", "wb") as file:
        save(file, **arrays)
    return folder / "data"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_foreign_arrays_round_trip(tmp_path, chunking, save):
    arrays = d4rl(**{"infos/qpos": np.random.default_rng(0).random((7, 40))})
    arrays["observations"][0, 0] = np.nan
    assert convert(saved(tmp_path, arrays, save), tmp_path / "buffer").notes == []
    assert convert(tmp_path / "buffer", tmp_path / "out.npz").notes == []
    back = dict(np.load(tmp_path / "out.npz"))
    del back["metadata/replaykit"]
    assert_same(back, arrays)


@pytest.mark.parametrize(
    "changes",
    [
        {"observations": np.asfortranarray(d4rl()["observations"])},
        {"observations": d4rl()["observations"].astype(">f4")},
        {"rewards": np.arange(7)[:, None]},
        {"terminals": None, "dones": d4rl()["terminals"].astype(float)},
        {"timeouts": None, "truncations": d4rl()["timeouts"].astype("u1")[:, None]},
    ],
)
def test_other_spellings(tmp_path, chunking, changes):
    expected = convert(saved(tmp_path, d4rl())).buffer
    assert_same_episodes(convert(saved(tmp_path, d4rl(**changes))).buffer, expected)


def test_without_next_observations(tmp_path, chunking):
    result = convert(saved(tmp_path, d4rl(next_observations=None)))
    got = result.buffer[:]
    assert got.obs[:, 0].tolist() == [0, 1, 10, 11, 20]
    assert got.next_obs[:, 0].tolist() == [1, 1, 11, 12, 21]
    assert got.reward.tolist() == [0, 1, 2, 3, 5]
    assert list(map(len, result.buffer.episodes())) == [2, 2, 1]
    assert noted(result, "2 steps left out") and noted(result, "1 last step")


def test_it_says_what_it_changes(tmp_path):
    more = {"metadata/policy": np.array([{}]), "infos/short": np.zeros(2)}
    result = convert(saved(tmp_path, d4rl(rewards=np.arange(7) / 10, timeouts=None, **more)))
    assert noted(result, "5 rewards rounded") and noted(result, "no timeouts")
    assert noted(result, "left out: metadata/policy") and noted(result, "irregular: short")


def test_every_episode_but_the_last_ends_in_a_flag(tmp_path):
    buffer = played(*SPACES["vector"], streams=2)
    convert(buffer, tmp_path / "out.npz")
    arrays = np.load(tmp_path / "out.npz")
    ends = np.flatnonzero((arrays["terminals"] | arrays["timeouts"])[:-1]) + 1
    pieces = np.split(arrays["observations"], ends)
    assert_same(tuple(pieces), tuple(episode.obs for episode in buffer.episodes()))


def test_an_export_that_was_edited(tmp_path):
    buffer = played(*SPACES["nested"])
    convert(buffer, tmp_path / "out.npz")
    arrays = {k: v[:3] if v.ndim else v for k, v in np.load(tmp_path / "out.npz").items()}
    result = convert(saved(tmp_path, arrays))
    assert noted(result, "arrays changed")
    assert_same(result.buffer[:].obs["pair"]["1"], buffer[:3].obs["pair"][1])
    assert result.buffer[:].next_obs["words"] == buffer[:3].next_obs["words"]


def test_a_file_of_format_version_1(tmp_path):
    buffer = convert(FILES / "version-1.npz").buffer
    assert buffer[:].next_obs.tolist() == [2, 11] and not buffer[:].truncated.any()
    assert (buffer.observation_space.n, buffer.extras["lives"], buffer.n_step) == (20, 3, 2)
    arrays = dict(np.load(FILES / "version-1.npz"))
    newer = json.loads(arrays["metadata/replaykit"].item()) | {"version": 2}
    arrays["metadata/replaykit"] = np.array(json.dumps(newer).encode())
    assert_refused(saved(tmp_path, arrays), "upgrade replaykit")


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"actions": None, "terminals": None}, "lacks action"),
        ({"actions": np.zeros(6)}, r"has shape \(7,\), but actions has 6 rows"),
        ({"actions": np.array([{}] * 7)}, "actions is an array of pickled Python objects"),
        ({"actions": np.zeros(7, complex)}, "complex128 values"),
        ({"next_observations": np.zeros((7, 3))}, "next_obs has shape"),
        ({"rewards": np.zeros((7, 2))}, "not one value a step"),
        ({"rewards": np.full(7, np.inf)}, "not finite"),
        ({name: x[:0] for name, x in d4rl().items()}, "no steps"),
        ({"timeouts": np.full(7, 0.5)}, "holds 0.5"),
    ],
)
def test_refusals(tmp_path, changes, cause):
    assert_refused(saved(tmp_path, d4rl(**changes)), cause)


def test_a_header_is_not_believed(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (7, 2**40)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(saved(tmp_path, d4rl(actions=None)), "a") as archive:
        archive.writestr("actions.npy", header.getvalue())
    assert_refused(tmp_path / "data", "actions does not hold .* it claims")


def test_damage_is_noticed(tmp_path):
    data = saved(tmp_path, d4rl()).read_bytes()
    rewards = d4rl()["rewards"].tobytes()
    for damaged in (data[:-30], data.replace(rewards, rewards[::-1])):
        (tmp_path / "data").write_bytes(damaged)
        assert_refused(tmp_path / "data", "damaged or cut short")


def test_next_observations_of_a_wider_dtype_keep_every_bit(tmp_path):
    arrays = d4rl(next_observations=np.full((7, 2), 0.1))
    batch = convert(saved(tmp_path, arrays)).buffer[:]
    assert_same(batch.next_obs, arrays["next_observations"])
    assert_same(batch.obs, arrays["observations"].astype(np.float64))
