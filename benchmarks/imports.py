"""Whether files of the real libraries convert exactly: `python -m benchmarks.imports [NAME ...]`.

Each library writes the same CartPole episodes with its own calls, and what `convert` reads is
compared with them bit for bit. A library that is not installed is skipped. Those that pin other
versions go into a folder of their own on PYTHONPATH, as benchmarks/exports.py shows for d3rlpy:

    pip install --no-deps --target alone tianshou overrides sensai-utils deepdiff orderly-set \\
        torchrl tensordict orjson pyvers importlib_metadata zipp imitation datasets jsonpickle \\
        dill multiprocess huggingface-hub httpx2 httpcore2 truststore

LeRobot also needs "lerobot<0.5", av, jsonlines, accelerate, safetensors, and a torchvision that was
built for your torch. RLDS needs tensorflow-cpu and tensorflow-datasets with their dependencies.
"""

import contextlib
import importlib
import io
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.measure import print_table
from replaykit.io import convert
from tests.io.helpers import recipe

FIELDS = "obs", "action", "reward", "next_obs", "terminated", "truncated"
Steps = dict[str, np.ndarray]
Cases = Iterator[tuple[str, Any, Steps]]  # what was written, the source, and what it holds


def play() -> list[Steps]:
    """Twenty episodes, of which some fall and some reach the limit."""
    env, episodes = gym.make("CartPole-v1", max_episode_steps=20), []
    env.action_space.seed(0)
    for seed in range(20):
        obs, rows = env.reset(seed=seed)[0], []
        while not rows or not any(rows[-1][4:]):
            seen, reward, fell, limit, _ = env.step(action := env.action_space.sample())
            rows.append((obs, action, np.float32(reward), seen, fell, limit and not fell))
            obs = seen
        episodes.append(dict(zip(FIELDS, map(np.array, zip(*rows, strict=True)), strict=True)))
    return episodes


EPISODES = play()


def joined(episodes: list[Steps], rows: slice = slice(None)) -> Steps:
    return {name: np.concatenate([x[name] for x in episodes])[rows] for name in episodes[0]}


def only(steps: Steps, *names: str) -> Steps:
    return {name: steps[name] for name in names}


def with_final(episode: Steps) -> np.ndarray:
    return np.concatenate([episode["obs"], episode["next_obs"][-1:]])


def tianshou(folder: Path) -> Cases:
    from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer, VectorReplayBuffer

    steps = joined(EPISODES)
    names = "obs", "act", "rew", "obs_next", "terminated", "truncated"
    batch, count = Batch(dict(zip(names, steps.values(), strict=True))), len(steps["obs"])
    buffers = {
        "a ring with room left": (ReplayBuffer(1000), slice(None)),
        "a full ring": (ReplayBuffer(150), slice(-150, None)),
        "a prioritized ring": (PrioritizedReplayBuffer(150, 0.6, 0.4), slice(-150, None)),
    }
    for kind, (buffer, rows) in buffers.items():
        for row in range(count):
            buffer.add(batch[row])
        buffer.save_hdf5(str(folder / kind))
        yield kind, folder / kind, joined(EPISODES, rows)
    vector = VectorReplayBuffer(300, 2)
    for row in range(count):
        vector.add(batch[[row]], buffer_ids=[int(row >= 100)])
    vector.save_hdf5(str(folder / "vector"))
    parts = [joined(EPISODES, slice(100)), joined(EPISODES, slice(-150, None))]
    yield "a vector buffer", folder / "vector", joined(parts)


def torchrl(folder: Path) -> Cases:
    import torch
    from torchrl.data import LazyTensorStorage, ReplayBuffer
    from torchrl.envs import GymWrapper, SerialEnv

    def make() -> GymWrapper:
        return GymWrapper(gym.make("CartPole-v1", max_episode_steps=20))

    def steps_of(rollout: Any) -> Steps:
        after = ("reward", "observation", "terminated", "truncated")
        keys = "observation", "action", *(("next", name) for name in after)
        return {name: rollout[key].numpy() for name, key in zip(FIELDS, keys, strict=True)}

    torch.manual_seed(0)
    (env := make()).set_seed(0)
    rollout = env.rollout(300, break_when_any_done=False)
    rollout.memmap(folder / "memmap")
    rollout.to_h5(folder / "to_h5").close()
    torch.save(rollout.to_dict(), folder / "to_dict")
    for call in ("memmap", "to_h5", "to_dict"):
        yield f"a rollout's {call}", folder / call, steps_of(rollout)
    buffer = ReplayBuffer(storage=LazyTensorStorage(170))
    for part in rollout.split(100):
        buffer.extend(part)
    buffer.dumps(folder / "dumps")
    yield "a full buffer's dumps", folder / "dumps", steps_of(rollout[-170:])
    (envs := SerialEnv(3, make)).set_seed(0)
    batched = envs.rollout(100, break_when_any_done=False)
    yield "a live batched rollout", batched, steps_of(batched.reshape(-1))


def d3rlpy(folder: Path) -> Cases:
    from d3rlpy.dataset import MDPDataset

    steps = joined(EPISODES)
    dataset = MDPDataset(
        *only(steps, "obs", "action", "reward", "terminated", "truncated").values()
    )
    with open(folder / "data", "w+b") as file:
        dataset.dump(file)
    # Its own transitions: it has no final observations either, and leaves out the same steps.
    picked = [
        dataset.transition_picker(episode, index)
        for episode in dataset.episodes
        for index in range(episode.transition_count)
    ]
    names = {"obs": "observation", "action": "action", "reward": "reward", "terminated": "terminal"}
    yield (
        "dump",
        folder / "data",
        {k: np.array([getattr(x, v) for x in picked]) for k, v in names.items()},
    )


def imitation(folder: Path) -> Cases:
    from imitation.data import serialize, types

    paths = [
        types.TrajectoryWithRew(
            with_final(x), x["action"], None, bool(x["terminated"][-1]), x["reward"]
        )
        for x in EPISODES
    ]
    (folder / "paths").write_bytes(pickle.dumps(paths))
    yield "pickled trajectories", folder / "paths", joined(EPISODES)
    serialize.save(folder / "saved", paths)
    yield "save, by the recipe", map(vars, serialize.load(folder / "saved")), joined(EPISODES)


def zarr(folder: Path) -> Cases:
    import zarr

    steps = only(joined(EPISODES), "obs", "action")
    arrays = {f"data/{name}": values for name, values in steps.items()}
    arrays["meta/episode_ends"] = np.cumsum([len(episode["obs"]) for episode in EPISODES])
    for version in (2, 3):
        for kind, store in (("folder", zarr.storage.LocalStore), ("zip", zarr.storage.ZipStore)):
            path = folder / f"{kind}{version}"
            with store(path, **({"mode": "w"} if kind == "zip" else {})) as opened:
                group = zarr.create_group(opened, zarr_format=version)
                for name, values in arrays.items():
                    group.create_array(name, data=values, chunks=(64, *values.shape[1:]))
            yield f"format {version} in a {kind}", path, steps


def lerobot(folder: Path) -> Cases:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    features = {
        "observation.state": {"dtype": "float32", "shape": (4,), "names": None},
        "observation.image": {"dtype": "image", "shape": (8, 8, 3), "names": ["h", "w", "c"]},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }
    dataset = LeRobotDataset.create("local/data", 10, features, folder / "data", use_videos=False)
    steps, rng = joined(EPISODES[:4]), np.random.default_rng(0)
    pictures = rng.integers(0, 256, (len(steps["obs"]), 8, 8, 3), np.uint8)
    actions = np.eye(2, dtype="f4")[steps["action"]]
    for row, values in enumerate(zip(steps["obs"], pictures, actions, strict=True)):
        dataset.add_frame(dict(zip(features, values, strict=True)) | {"task": "balance"})
        if steps["terminated"][row] or steps["truncated"][row]:
            dataset.save_episode()
    dataset.finalize()
    expected = {
        "observation.state": steps["obs"],
        "observation.image": pictures.transpose(0, 3, 1, 2),
    }
    episodes = recipe("lerobot_episodes")(LeRobotDataset("local/data", root=folder / "data"))
    yield "by the recipe", episodes, expected | {"action": actions}


def tensorflow_datasets(folder: Path) -> Cases:
    import tensorflow_datasets as tfds

    def steps_of(episode: Steps) -> list[dict[str, Any]]:
        padded = (np.append(episode[x], episode[x][:1] * 0) for x in ("action", "reward"))
        rows = zip(
            with_final(episode), *padded, np.append(False, episode["terminated"]), strict=True
        )
        return [dict(zip(step, row, strict=True)) for row in rows]

    observation = tfds.features.Tensor(shape=(4,), dtype=np.float32)
    step = {
        "observation": observation,
        "action": np.int64,
        "reward": np.float32,
        "is_terminal": np.bool_,
    }
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "data",
        "1.0.0",
        tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)}),
        {"train": [(key, {"steps": steps_of(x)}) for key, x in enumerate(EPISODES)]},
        data_dir=folder,
        disable_shuffling=True,
    )
    dataset = tfds.builder_from_directory(builder.data_dir).as_dataset(split="train")
    yield "RLDS, by the recipe", recipe("rlds_episodes")(tfds.as_numpy(dataset)), joined(EPISODES)


def compare(source: Any, expected: Steps) -> tuple[int, str]:
    got = convert(source).buffer[:]
    values = {x: getattr(got, x) for x in FIELDS} | (got.obs if isinstance(got.obs, dict) else {})
    wrong = [k for k, x in expected.items() if not np.array_equal(values[k].ravel(), x.ravel())]
    return len(got.reward), f"WRONG: {', '.join(wrong)}" if wrong else "exact"


def main() -> None:
    os.environ.update(HF_HUB_OFFLINE="1", NO_GCE_CHECK="true")  # no library may go online
    writers = tianshou, torchrl, d3rlpy, imitation, zarr, lerobot, tensorflow_datasets
    rows = []
    for write in writers:
        if sys.argv[1:] and write.__name__ not in sys.argv[1:]:
            continue
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            try:
                library = f"{write.__name__} {importlib.import_module(write.__name__).__version__}"
                rows += [[library, kind, *compare(*case)] for kind, *case in write(Path(folder))]
            except ImportError as error:
                rows.append([write.__name__, "", "", f"skipped: {error}"])
    print_table("Files of other libraries", ["Library", "Written as", "Steps", "Result"], rows)
    sys.exit(any(row[-1].startswith("WRONG") for row in rows))


if __name__ == "__main__":
    main()
