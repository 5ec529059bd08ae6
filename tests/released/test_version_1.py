"""Files of version 1 open whole, and work goes on with them. The numbers are their writer's."""

import pickle

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import replaykit as rk
from replaykit.agents.networks.layers import Precision
from replaykit.envs.corridor import Corridor
from replaykit.sb3 import PrioritizedDQN
from replaykit.snapshot import file
from tests.released import scenes
from tests.released.scenes import CAPACITY, FILES, STEPS
from tests.twin import Twin

WRAPPED = [
    ("wrapped-plain-v1.pkl", scenes.STACK, [943, 705, 784, 765, 954, 779]),
    ("wrapped-prioritized-v1.pkl", scenes.MIXED, [933, 695, 773, 754, 945, 769]),
]


@pytest.mark.parametrize(("name", "space", "draws"), WRAPPED)
@pytest.mark.parametrize("load", [rk.load, lambda path: pickle.loads(path.read_bytes())])
def test_a_wrapped_ring_opens_whole_and_goes_on(name, space, draws, load, tmp_path):
    buffer, twin = load(FILES / name), scenes.play(Twin(CAPACITY), space, range(STEPS))
    assert (buffer.observation_space, buffer.metadata) == (space, {"env_id": "Sprites-v0"})
    assert (buffer.capacity, buffer.n_step, buffer.gamma) == (CAPACITY, 3, 0.5)
    twin.check_all(buffer)
    assert buffer.sample(6).id.tolist() == draws
    if "prioritized" in name:
        ids = np.arange(STEPS - CAPACITY, STEPS)
        assert buffer.priorities(ids).tolist() == scenes.priority(ids).tolist()
    # First new steps join the open episodes; then they evict every block of the file.
    for numbers in (range(STEPS, STEPS + 30), range(STEPS + 30, STEPS + 2 * CAPACITY)):
        scenes.play(twin, space, numbers).check_all(scenes.play(buffer, space, numbers))
        buffer.save(tmp_path / name)
        twin.check_all(rk.load(tmp_path / name))


@pytest.mark.parametrize(("name", "space", "draws"), WRAPPED)
def test_a_wrapped_ring_opens_into_another_capacity(name, space, draws):
    twin = scenes.play(Twin(50), space, range(STEPS))
    twin.check_all(rk.load(FILES / name, capacity=50))
    assert len(rk.load(FILES / name, capacity=5000)) == CAPACITY


@pytest.mark.parametrize("name", [name for name, *_ in WRAPPED])
def test_the_files_have_several_blocks_freed_ones_and_a_wrapped_ring(name):
    state = file.read(FILES / name)
    assert (state["version"], state["window"]) == (1, [STEPS - CAPACITY, CAPACITY, 10])
    assert (state["store"]["first_block"], len(state["store"]["blocks"])) == (4, 3)


def test_an_sb3_model_and_its_buffer_open_and_learn_on():
    model = PrioritizedDQN.load(FILES / "sb3-dqn-v1.zip", make_vec_env(Corridor, 2, seed=0))
    values = model.q_net(model.policy.obs_to_tensor(np.eye(4, dtype=np.float32))[0])
    assert values[0].tolist() == pytest.approx([-0.0146047473, -0.2093920112], abs=1e-6)
    model.load_replay_buffer(FILES / "sb3-dqn-buffer-v1.pkl")
    for buffer in (model.replay_buffer.buffer, rk.load(FILES / "sb3-dqn-buffer-v1.pkl")):
        stored = buffer[:]
        assert (stored.id.tolist(), stored.action.sum()) == (list(range(44, 104)), 4)
        assert buffer.priorities(stored.id).sum() == pytest.approx(0.8926414102315903)
    model.learn(16, reset_num_timesteps=False)
    assert model.replay_buffer.buffer[-1:].id.tolist() == [119]


def test_an_agent_that_was_swapped_into_sb3_opens_and_learns_on(monkeypatch):
    # The file's precision is `auto`, and the CPU that wrote the number below had no bfloat16.
    monkeypatch.setattr(Precision, "is_half", lambda self, device: False)
    model = PPO.load(FILES / "sb3-swapped-v1.zip", Corridor(pixels=True), force_reset=True)
    obs = model.policy.obs_to_tensor(Corridor(pixels=True).reset()[0])[0]
    assert model.policy.predict_values(obs).item() == pytest.approx(-0.0513696149, abs=1e-5)
    model.learn(48)  # three rollouts, since the learning rate is zero in the last
    assert model.policy.predict_values(obs).item() != pytest.approx(-0.0513696149, abs=1e-5)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_the_buffer_of_a_run_folder_opens(algorithm):
    stored = rk.load(scenes.RUNS / algorithm / "buffer.pkl")[:]
    moved = np.maximum(stored.obs.argmax(1) + 2 * stored.action - 1, 0)
    assert len(stored) == 100 and np.array_equal(stored.next_obs, np.eye(5, 4)[moved])
