"""What docs/installing.md promises without torch. `make test-buffers` runs it so."""

import importlib.util
import pickle
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import replaykit as rk


def frames(count):
    world = np.random.default_rng(0).integers(4, size=(40, 40 + count), dtype=np.uint8)
    return np.stack([world[:, x : x + 40] for x in range(count)])


def check(folder):
    with rk.PrioritizedReplayBuffer(100, path=folder / "live", n_step=3) as buffer:
        env = rk.record(gym.make_vec("CartPole-v1", 2), buffer)
        env.reset(seed=0)
        for _ in range(5):
            env.step(np.zeros(2, int))
        buffer.update_priorities(buffer.sample(4).id, np.ones(4))
        buffer.save(folder / "saved.pkl")
    mixture = rk.Mixture([rk.load(folder / "saved.pkl"), rk.follow(folder / "live", n_step=3)])
    assert len(mixture) == 20 and mixture.sample_sequences(2, 3).obs.shape == (2, 3, 4)
    assert rk.Windows(mixture, {"action": range(4)}).sample(2).action.shape == (2, 4)
    assert next(mixture.batches(8)).as_dict()["obs"].shape == (8, 4)

    pictures = frames(9)
    for codec in ("fast", "dense"):
        buffer = rk.ReplayBuffer(8, codec=codec)
        buffer.extend(pictures[:-1], np.arange(8), np.zeros(8), pictures[1:], False)
        assert np.array_equal(pickle.loads(pickle.dumps(buffer))[:].next_obs, pictures[1:])

    rollout = rk.RolloutBuffer(1, 2, buffer.observation_space, buffer.action_space)
    rollout.add(pictures[:2], [0, 1], [1, 1], True, value=[0, 0], log_prob=[0, 0])
    rollout.compute_advantages(0.9, 0.9)
    assert next(rollout.minibatches()).returns.tolist() == [1, 1]


if __name__ == "__main__":
    assert importlib.util.find_spec("torch") is None
    with tempfile.TemporaryDirectory() as folder:
        check(Path(folder))
    print("The buffers work without torch.")
