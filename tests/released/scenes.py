"""What the files in files/ hold. `python -m tests.released.scenes` wrote them, at commit 06a1e67.

Never rewrite a file: a new format version gets new files beside the old ones.
"""

import hashlib
import shutil
from pathlib import Path

import numpy as np
from gymnasium import spaces

import replaykit as rk

FILES = Path(__file__).with_name("files")
RUNS = Path(__file__).parents[1] / "agents/runs-v1"
CORRIDOR = "replaykit/Corridor-v0"
CAPACITY, STEPS, STREAMS, SIDE = 330, 1000, 3, 12
STACK = spaces.Box(0, 255, (4, SIDE, SIDE), np.uint8)
MIXED = spaces.Dict(
    picture=spaces.Box(0, 255, (SIDE, SIDE, 4), np.uint8), place=spaces.Box(-9, 9, (2,))
)


def noise(*key):
    """From a hash, not from a random generator, whose stream NumPy may change."""
    data = hashlib.shake_128(repr(key).encode()).digest(SIDE * SIDE)
    return np.frombuffer(data, np.uint8).reshape(SIDE, SIDE).copy()


def frame(stream, time):
    """A sprite on a background, with blanks and noise, so that each kind of record occurs."""
    if time % 11 == 0:
        return np.zeros((SIDE, SIDE), np.uint8)
    picture = noise(stream, time) if time % 7 < 3 else noise(stream)
    picture[time % SIDE, 2:6] = time % 256
    return picture


def observe(space, stream, time):
    stack = np.stack([frame(stream, moment) for moment in range(time - 3, time + 1)])
    if space is STACK:
        return stack
    return {"picture": np.moveaxis(stack, 0, -1), "place": np.float32([stream, time / 128])}


def step(space, number):
    """The arguments of `add`. Stream 0 terminates, 1 is cut short, and 2 resets unflagged."""
    count, stream = divmod(number, STREAMS)
    length = 23 + 9 * stream
    time, last = count + 5 * (count // length), count % length == length - 1
    values = (
        observe(space, stream, time),
        np.int64(number % 3),
        float(number % 5 - 2),
        observe(space, stream, time + 1),
        last and stream == 0,
        last and stream == 1,
    )
    return values, {"stream": stream, "extras": {"lives": np.int64(number % 4)}}


def priority(number):
    return 1 + number % 13 / 4


def play(buffer, space, numbers):
    for number in numbers:
        values, options = step(space, number)
        if getattr(buffer, "prioritized", False):
            options["priority"] = priority(number)
        buffer.add(*values, **options)
    return buffer


def write_buffers():
    options = {"n_step": 3, "gamma": 0.5, "extras": {"lives": 0}, "seed": 1}
    for name, kind, space in (
        ("plain", rk.ReplayBuffer, STACK),
        ("prioritized", rk.PrioritizedReplayBuffer, MIXED),
    ):
        buffer = play(kind(CAPACITY, space, spaces.Discrete(3), **options), space, range(STEPS))
        buffer.metadata["env_id"] = "Sprites-v0"
        buffer.save(FILES / f"wrapped-{name}-v1.pkl")
        print(name, "draws", buffer.sample(6).id.tolist())


def write_runs():
    from replaykit.agents import DQNConfig, PPOConfig, train

    both = {"env": CORRIDOR, "steps": 256, "num_envs": 2, "hidden": (8,), "buffer_size": 100}
    own = {"batch_size": 8, "learning_starts": 16, "prioritized": True}
    train(DQNConfig(**both, **own), RUNS / "dqn")
    train(PPOConfig(**both, batch_size=16, horizon=16, epochs=1), RUNS / "ppo")
    for run in RUNS.iterdir():  # these are large, and nothing reads them back
        (run / "curve.png").unlink()
        shutil.rmtree(run / "tensorboard")


def write_sb3():
    from stable_baselines3.common.env_util import make_vec_env

    from replaykit.sb3 import PrioritizedDQN

    env = make_vec_env(CORRIDOR, 2, seed=0)
    options = {"buffer_size": 60, "learning_starts": 16, "policy_kwargs": {"net_arch": [8]}}
    model = PrioritizedDQN("MlpPolicy", env, seed=0, **options).learn(100)
    model.save(FILES / "sb3-dqn-v1.zip")
    model.save_replay_buffer(FILES / "sb3-dqn-buffer-v1.pkl")
    print("values", model.q_net(model.policy.obs_to_tensor(np.eye(4, dtype="f"))[0]).tolist()[0])
    stored = model.replay_buffer.buffer[:]
    print("ids", stored.id[[0, -1]], "sums", stored.action.sum(), stored.reward.sum())
    print("priorities", model.replay_buffer.buffer.priorities(stored.id).sum())


def write_swapped():
    from replaykit.agents import PPO
    from replaykit.envs.corridor import Corridor

    agent = PPO(Corridor(pixels=True), network="small", features=4, horizon=16, batch_size=16)
    model = agent.to_sb3()
    model.save(FILES / "sb3-swapped-v1.zip", exclude=["policy.optimizer"])
    obs = model.policy.obs_to_tensor(Corridor(pixels=True).reset()[0])[0]
    print("value", model.policy.predict_values(obs).item())


if __name__ == "__main__":
    assert not any(FILES.glob("*-v1.*")), "the files exist, and are never rewritten"
    write_buffers()
    write_runs()
    write_sb3()
    write_swapped()
