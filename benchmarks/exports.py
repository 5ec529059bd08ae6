"""Whether exports open in d3rlpy and in Minari: `python -m benchmarks.exports`.

d3rlpy pins its own Gymnasium, so it is no part of any extra. Install it into a folder of its own,
and put that folder on PYTHONPATH:

    pip install --no-deps --target d3rlpy-alone d3rlpy gym gym-notices structlog colorama \\
        dataclasses-json marshmallow typing-inspect mypy-extensions tqdm click
"""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import d3rlpy
import gymnasium as gym
import h5py
import minari
import numpy as np

import replaykit as rk
from benchmarks.measure import print_table
from replaykit.io import convert

D4RL = "observations", "actions", "rewards", "terminals", "timeouts"


def recording(env_id: str, steps: int, **options: int) -> rk.ReplayBuffer:
    env = rk.record(gym.make(env_id, **options), buffer := rk.ReplayBuffer(steps))
    env.action_space.seed(0)
    env.reset(seed=0)
    while len(buffer) < steps:
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return buffer


def in_d3rlpy(buffer: rk.ReplayBuffer, path: Path) -> str:
    """Compares its episodes with ours, and trains on them for a few steps."""
    convert(buffer, path)
    opener = np.load if path.suffix == ".npz" else h5py.File
    with opener(path) as arrays, contextlib.redirect_stdout(io.StringIO()):
        dataset = d3rlpy.dataset.MDPDataset(*(arrays[name][:] for name in D4RL))
        discrete = isinstance(buffer.action_space, gym.spaces.Discrete)
        agent = (d3rlpy.algos.DQNConfig if discrete else d3rlpy.algos.BCConfig)().create()
        quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
        agent.fit(dataset, n_steps=10, n_steps_per_epoch=10, **quiet)
    assert len(buffer.episodes()) - len(dataset.episodes) in (0, 1)  # it drops an unfinished one
    for theirs, ours in zip(dataset.episodes, buffer.episodes(), strict=False):
        assert np.array_equal(theirs.observations, ours.obs)
        assert np.array_equal(theirs.actions.ravel(), ours.action.ravel())
        assert theirs.terminated == ours.terminated[-1]
    return f"{len(dataset.episodes)} episodes, trained"


def in_minari(buffer: rk.ReplayBuffer, name: str) -> str:
    """The recovered environment has to give the first episode again, from its seed."""
    convert(buffer, f"minari:{name}")
    dataset = minari.load_dataset(name)
    env, episode = dataset.recover_environment(), dataset[0]
    replayed = [env.reset(seed=0)[0], *(env.step(action)[0] for action in episode.actions)]
    assert np.array_equal(replayed, episode.observations)
    return f"{dataset.total_episodes} episodes, {env.spec.id} recovered"


def main() -> None:
    buffers = {
        "CartPole, limit 15": recording("CartPole-v1", 1000, max_episode_steps=15),
        "Pendulum": recording("Pendulum-v1", 1000),
        "Pendulum, unfinished": recording("Pendulum-v1", 50),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        rows = [
            [
                name,
                int((buffer.column("terminated") & buffer.column("truncated")).sum()),
                *(in_d3rlpy(buffer, Path(folder, file)) for file in ("a.npz", "a.hdf5")),
                in_minari(buffer, f"data-v{number}"),
            ]
            for number, (name, buffer) in enumerate(buffers.items())
        ]
    header = ["Recording", "Steps with both flags", ".npz in d3rlpy", "HDF5 in d3rlpy", "Minari"]
    print_table(f"d3rlpy {d3rlpy.__version__}, Minari {minari.__version__}", header, rows)


if __name__ == "__main__":
    main()
