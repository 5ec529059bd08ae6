import json
import sys

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import replaykit as rk
from replaykit.io import convert
from tests.io.helpers import SPACES, VECTOR, assert_refused, assert_same, noted, played

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

OBS = np.random.default_rng(0).random((4, 4), np.float32) / 10


def create(obs=OBS, infos=None, **options):
    """Two episodes of three steps, written by Minari."""
    episode = EpisodeBuffer(
        observations=obs, actions=np.array([0, 1, 1]), rewards=[1.0, 0.1, -1.0], infos=infos,
        terminations=[False, False, True], truncations=[False] * 3, seed=7,
    )  # fmt: skip
    options = options or {"env": "CartPole-v1", "author": "Tests"}
    return minari.create_dataset_from_buffers("their/data-v0", [episode] * 2, **options)


@pytest.mark.parametrize("shape", [(40, 40), (40, 40, 3), (40, 40, 4), (4, 40, 40)])
def test_minari_reads_our_images_exactly(shape):
    buffer = played(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(3), 10, extras={"t": 0})
    convert(buffer, "minari:ours/images-v0")
    assert list(minari.list_local_datasets()) == ["ours/images-v0"]
    dataset = minari.load_dataset("ours/images-v0")
    assert (dataset.total_steps, dataset.observation_space) == (10, buffer.observation_space)
    for theirs, ours in zip(dataset.iterate_episodes(), buffer.episodes(), strict=True):
        assert_same((theirs.observations[:-1], theirs.observations[1:]), (ours.obs, ours.next_obs))
        assert_same((theirs.actions, theirs.rewards), (ours.action, ours.reward))
        assert_same(theirs.infos["t"][1:], ours.extras["t"])
        assert theirs.terminations[-1] or theirs.truncations[-1]


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_dataset_that_minari_wrote(data_format, chunking):
    create(infos={"xy": OBS * 2}, env="CartPole-v1", author="Tests", data_format=data_format)
    result = convert("their/data-v0", "minari:copy-v0")
    episode = result.buffer.episodes()[1]
    assert_same((episode.obs, episode.next_obs), (OBS[:-1], OBS[1:]))
    assert_same(episode.extras, {"xy": OBS[1:] * 2})
    assert result.buffer.metadata["env_id"] == "CartPole-v1"
    assert noted(result, "2 rewards rounded") and noted(result, "seeds")
    copy = minari.load_dataset("copy-v0")
    assert copy.env_spec.id == "CartPole-v1" and copy.storage.metadata["author"] == {"Tests"}
    assert_same(copy[1].observations, OBS)


def test_infos_of_every_length():
    create(infos={"a": {"b": np.arange(4)}, "late": np.arange(3), "once": 5, "s": list("wxyz")})
    result = convert("minari:their/data-v0")
    expected = {"a/b": np.arange(1, 4), "late": np.arange(3), "s": list("xyz")}
    assert_same(result.buffer[:3].extras, expected)
    assert noted(result, "irregular: once")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_pictures_from_before_minari_said_whether_they_are_jpeg(datasets, data_format, jpeg):
    space = spaces.Box(0, 255, (40, 40, 3), np.uint8, seed=0)
    obs = np.stack([space.sample() for _ in range(4)])
    options = {"data_format": data_format, "jpeg_encoding": jpeg}
    expected = create(obs, observation_space=space, action_space=spaces.Discrete(2), **options)[0]
    path = datasets / "their/data-v0/data/metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["jpeg_encoding"]
    path.write_text(json.dumps(metadata))
    result = convert("minari:their/data-v0")
    assert noted(result, "JPEG") == jpeg
    assert_same(result.buffer[:3].next_obs, (expected.observations if jpeg else obs)[1:])


def test_folders(tmp_path):
    buffer, folder = played(*SPACES["vector"], 5), tmp_path / "my data"
    convert(buffer, folder, format="minari")
    assert minari.MinariDataset(folder / "data").spec.dataset_id == "my-data-v0"
    for path in (folder, folder / "data", folder / "data" / "main_data.hdf5"):
        assert_same(convert(path).buffer[:].obs, buffer[:].obs)
    with pytest.raises(FileExistsError, match="already exists"):
        convert(buffer, folder, format="minari")
    for name in ("minari:../up-v0", "minari:a/short-v0", "minari:unversioned"):
        with pytest.raises(ValueError, match="not a Minari id"):
            convert(buffer, name)
    with pytest.raises(FileNotFoundError, match="nor a dataset"):
        convert("minari:absent-v0")


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"observation_space": None}, "runs no environment"),
        ({"action_space": "Discrete(2)"}, "metadata.json is damaged"),
        ({"total_steps": 5}, "do not hold the 5 steps"),
        ({"total_episodes": 10**12}, "total_episodes must be"),
    ],
)
def test_bad_metadata(datasets, change, cause):
    create()
    path = datasets / "their/data-v0/data/metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert_refused(datasets / "their/data-v0", cause)


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda g: g.create_dataset("observations", data=OBS[:3]), "3 rewards but 3 observations"),
        (lambda g: g.create_dataset("observations", (2**40, 4), "f4", chunks=True), "far more"),
        (lambda g: g.update(observations=h5py.ExternalLink("other.hdf5", "x")), "is a link"),
        (lambda g: g.update(observations=g), "is a link"),
    ],
)
def test_bad_arrays(datasets, make, cause):
    create()
    with h5py.File(datasets / "their/data-v0/data/main_data.hdf5", "a") as file:
        del file["episode_1/observations"]
        make(file["episode_1"])
    assert_refused(datasets / "their/data-v0", cause)


def test_a_file_that_is_cut_short(datasets):
    create()
    path = datasets / "their/data-v0/data/main_data.hdf5"
    path.write_bytes(path.read_bytes()[:2000])
    assert_refused(datasets / "their/data-v0", "damaged")


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match=r"pip install .*\[minari\]"):
        convert(played(*SPACES["vector"], 2), "minari:data-v0")


@pytest.mark.parametrize("offset", [0, 1e-12])
def test_values_wider_than_their_space_are_reported(offset):
    obs = OBS.astype(np.float64) + offset
    obs[1, 1] = np.nan
    create(obs)
    assert bool(noted(convert("their/data-v0"), "dtype of their space: obs")) == bool(offset)


def recorded(env):
    env = rk.record(env, buffer := rk.ReplayBuffer(9))
    env.reset(seed=3)
    for _ in range(5):
        env.step(1)
    return buffer


def recovered(sources, **options):
    result = convert(sources, "minari:data-v0", **options)
    return minari.load_dataset("data-v0").recover_environment(), result


def test_minari_recovers_the_environment_with_its_arguments_and_wrappers():
    env = gym.make("CartPole-v1", sutton_barto_reward=True, max_episode_steps=7)
    buffer = recorded(gym.wrappers.FrameStackObservation(env, 2))
    env, _ = recovered(buffer)
    assert_same((recorded(env)[:].obs, recorded(env)[:].reward), (buffer[:].obs, buffer[:].reward))
    assert env.spec.max_episode_steps == 7
    assert convert("minari:data-v0").buffer.metadata == buffer.metadata


def test_an_id_alone_gives_the_environment_only_if_its_spaces_fit():
    buffer = recorded(gym.make("CartPole-v1"))
    del buffer.metadata["env_spec"]
    env, result = recovered(buffer)
    assert env.spec.id == "CartPole-v1" and noted(result, "only the id CartPole-v1")
    for number, name in enumerate(["MountainCar-v0", "this:CartPole-v1"]):
        buffer.metadata["env_id"] = name
        assert noted(convert(buffer, f"minari:other-v{number}"), "cannot recover")
    assert "this" not in sys.modules


def test_steps_of_two_environments_name_neither():
    buffers = [recorded(gym.make(name)) for name in ("CartPole-v1", "CartPole-v0")]
    with pytest.raises(ValueError, match="cannot be recovered"):
        recovered(buffers)


def test_a_long_episode_is_written_in_pieces(chunking):
    buffer = rk.ReplayBuffer(40, VECTOR, spaces.Discrete(2))
    obs = np.random.default_rng(0).random((41, 3), np.float32)
    buffer.extend(obs[:-1], [0] * 40, [1] * 40, obs[1:], False)
    convert(buffer, "minari:long-v0")
    dataset = minari.load_dataset("long-v0")
    assert_same(dataset[0].observations, obs)
    assert [x["total_steps"] for x in dataset.storage.get_episode_metadata([0])] == [40]
