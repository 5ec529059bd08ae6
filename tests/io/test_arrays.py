"""What holds for arrays under any names, in an .npz, an HDF5 file, a dict or a pickled dict."""

import pickle

import h5py
import numpy as np
import pytest
import torch

import replaykit as rk
from replaykit.io import convert
from tests.io.helpers import (
    SPACES,
    assert_refused,
    assert_same,
    assert_same_episodes,
    d4rl,
    noted,
    played,
)


@pytest.fixture(params=["npz", "hdf5", "dict", "pickle"])
def keep(request, tmp_path):
    """Puts arrays in one kind of source."""

    def keep(arrays):
        path = tmp_path / "data"
        if request.param == "dict":
            return arrays
        if request.param == "hdf5":
            with h5py.File(path, "w") as file:
                for name, array in arrays.items():
                    file.create_dataset(name, data=array, chunks=(3, *array.shape[1:]))
            return path
        with open(path, "wb") as file:
            np.savez(file, **arrays) if request.param == "npz" else pickle.dump(arrays, file)
        return path

    return keep


def flags(*rows):
    return np.isin(np.arange(7), rows)


def test_every_value_is_kept(keep, chunking):
    arrays = d4rl(**{"infos/qpos": np.random.default_rng(0).random((7, 40))})
    result = convert(keep(arrays))
    got = result.buffer[:]
    found = got.obs, got.action, got.reward, got.next_obs, got.terminated, got.truncated
    assert_same((*found, got.extras["qpos"]), tuple(arrays.values()))
    assert result.notes == []


@pytest.mark.parametrize(
    "given, terminated, truncated",
    [
        ({"dones": flags(1, 4), "timeouts": flags(4)}, [1], [4]),
        ({"done": flags(1, 4), "truncated": flags(4)}, [1], [4]),
        ({"dones": flags(1), "timeouts": flags(4)}, [1], [4]),
        ({"dones": flags(1, 4), "terminals": flags(1)}, [1], [4]),
        ({"episode_terminals": flags(1, 4), "terminals": flags(1)}, [1], [4]),
        ({"dones": flags(1, 4)}, [1, 4], []),
        ({"terminated": flags(1, 4), "truncated": flags(4)}, [1, 4], [4]),
        ({"terminations": flags(1), "truncations": flags(4)}, [1], [4]),
    ],
)
def test_done_includes_time_limits(keep, given, terminated, truncated):
    got = convert(keep(d4rl(terminals=None, timeouts=None) | given)).buffer[:]
    assert_same((got.terminated, got.truncated), (flags(*terminated), flags(*truncated)))


def test_keys_can_say_that_done_means_terminated():
    arrays = d4rl(terminals=None, dones=flags(1, 4))
    assert noted(convert(arrays), "dones includes time limits")
    assert convert(arrays, keys={"terminated": "dones"}).buffer[4].terminated


def test_other_names(keep):
    arrays = dict(zip(["s", "a", "r", "s2", "end", "limit"], d4rl().values(), strict=True))
    with pytest.raises(rk.FormatError, match=r"lacks obs and action.*--keys obs=NAME.*holds.* s2"):
        convert(keep(arrays))
    fields = "obs", "actions", "reward", "next_observations", "terminated", "timeouts"
    result = convert([keep(arrays), d4rl()], keys=dict(zip(fields, arrays, strict=True)))
    assert_same_episodes(result.buffer, convert([d4rl(), d4rl()]).buffer)


def test_keys_make_dict_observations_and_extras():
    arrays = d4rl(observations=None, next_observations=None, timeouts=None, terminals=flags(6))
    arrays |= {"camera": np.eye(7, dtype="u1"), "arm": {"angle": np.arange(7.0)}, "t": range(7)}
    got = convert(arrays, keys={"obs/image": "camera", "obs/arm": "arm", "extras/t": "t"}).buffer[:]
    assert_same(got.obs, {"image": arrays["camera"], "arm": arrays["arm"]})
    assert got.extras["t"].tolist() == list(range(7))


@pytest.mark.parametrize(
    "changes, options, cause",
    [
        ({"terminals": None, "terminated": flags(), "terminal": flags()}, {}, "both.*--keys"),
        ({}, {"keys": {"truncated": "limit"}}, "no source has an array of that name"),
        ({}, {"keys": {"states": "obs"}}, "'states' where it needs a field: obs, action"),
        ({}, {"keys": {"obs": "a", "observations": "b"}}, "names obs twice"),
        ({}, {"keys": ["obs"]}, "keys must map"),
        ({}, {"order": "obs,action,reward,done"}, "no source is one"),
        ({"actions": [[0]] * 6 + [[0, 1]]}, {}, "actions is an array of.*different shapes"),
        ({"rewards": np.zeros((7, 2))}, {}, "one after another"),
    ],
)
def test_nothing_is_guessed_or_dropped(changes, options, cause):
    with pytest.raises(ValueError, match=cause):
        convert(d4rl(**changes), **options)


@pytest.mark.parametrize("change", [list, np.ndarray.tolist, torch.tensor])
def test_lists_and_tensors_serve_as_arrays(tmp_path, change):
    arrays = {name: change(array) for name, array in d4rl().items()}
    (tmp_path / "data").write_bytes(pickle.dumps(arrays))
    for source in (arrays, tmp_path / "data"):
        assert convert(source).buffer[:].next_obs.tolist() == d4rl()["next_observations"].tolist()


def test_an_open_export_is_a_dict_of_arrays(tmp_path):
    buffer = played(*SPACES["image"])
    for name, opener in (("a.npz", np.load), ("a.h5", h5py.File)):
        convert(buffer, tmp_path / name)
        with opener(tmp_path / name) as arrays:
            back = convert(arrays).buffer
        assert back.action_space == buffer.action_space
        assert_same_episodes(back, buffer)


@pytest.mark.parametrize("name, opener", [("out.npz", np.load), ("out.hdf5", h5py.File)])
@pytest.mark.parametrize(
    "terminated, truncated, timeouts", [([0, 1], [0, 1], [0, 0]), ([0, 0], [0, 0], [0, 1])]
)
def test_some_row_has_a_flag_and_none_has_both(
    tmp_path, name, opener, terminated, truncated, timeouts
):
    buffer = rk.ReplayBuffer(2)
    buffer.extend([0, 1], [0, 0], [1, 1], [1, 2], terminated, truncated)
    assert len(convert(buffer, tmp_path / name).notes) == 1
    with opener(tmp_path / name) as arrays:
        assert arrays["terminals"][:].tolist() == terminated
        assert arrays["timeouts"][:].tolist() == timeouts


def write_as_d4rl(path):
    with h5py.File(path, "w") as file:
        for name, array in d4rl(rewards=np.arange(7.0)[:, None]).items():
            file.create_dataset(name, data=array, compression="gzip")
        file["metadata/algorithm"] = np.bytes_("SAC")
        file["metadata/iteration"] = 400
        file["metadata/policy/fc0/weight"] = np.ones((7, 2))
        file["infos/phase"] = list("abcdéfg")


def test_hdf5_with_the_metadata_of_d4rl(tmp_path, chunking):
    write_as_d4rl(tmp_path / "data")
    result = convert(tmp_path / "data")
    assert result.buffer[:].extras == {"phase": list("abcdéfg")}
    assert_same(result.buffer[:].reward, d4rl()["rewards"])
    assert noted(result, "left out: metadata/algorithm, metadata/iteration, metadata/policy/fc0")


def test_hdf5_that_is_damaged(tmp_path):
    write_as_d4rl(path := tmp_path / "data")
    with h5py.File(path) as file:
        offset = file["actions"].id.get_chunk_info(0).byte_offset
    data = path.read_bytes()
    for damaged in (data[:2000], data[:offset] + bytes(8) + data[offset + 8 :]):
        path.write_bytes(damaged)
        assert_refused(path, "data is damaged")


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda file: file.update(x=h5py.ExternalLink("other.hdf5", "x")), "is a link"),
        (lambda file: file.create_dataset("x", (7, 2**40), "f4", chunks=True), "far more"),
    ],
)
def test_hdf5_that_holds_less_than_it_says(tmp_path, make, cause):
    write_as_d4rl(tmp_path / "data")
    with h5py.File(tmp_path / "data", "a") as file:
        make(file)
    assert_refused(tmp_path / "data", cause)
