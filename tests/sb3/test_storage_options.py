"""The adapters with their steps in a folder, and with the dense codec."""

import itertools
import pickle
import shutil

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

import replaykit as rk
from replaykit.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer, RolloutBuffer
from tests.sb3 import helpers as h


def small(kind, env, buffer_class, **options):
    return kind(
        h.policy_for(env), env, buffer_size=40, learning_starts=30, batch_size=8, seed=3,
        replay_buffer_class=buffer_class, replay_buffer_kwargs=options, policy_kwargs=dict(h.SMALL),
    )  # fmt: skip


def test_a_folder_gives_the_weights_of_sb3_and_goes_on(tmp_path):
    folder = tmp_path / "replay"
    ours = small(SAC, h.pendulum(), ReplayBuffer, path=folder).learn(56)
    theirs = small(SAC, h.pendulum(), None).learn(56)
    h.assert_same(ours.policy.state_dict(), theirs.policy.state_dict())
    for model in (ours, theirs):
        model.replay_buffer.rewards[3] = 7
    ours.save(tmp_path / "model")
    assert SAC.load(tmp_path / "model", replay_buffer_kwargs={}).replay_buffer.buffer.path is None
    ours.replay_buffer.buffer.close()
    assert rk.load(folder).action_scale == "unit"

    again = SAC.load(tmp_path / "model", h.pendulum())
    assert again.replay_buffer.pos == theirs.replay_buffer.pos
    for name in ("observations", "actions", "rewards", "dones", "timeouts"):
        assert np.array_equal(*(getattr(x.replay_buffer, name) for x in (again, theirs)))
    again.learn(4, reset_num_timesteps=False).replay_buffer.buffer.close()
    assert rk.load(folder).column("id")[-1] == 59


@pytest.mark.parametrize("buffer_class", [None, HerReplayBuffer])
def test_priorities_and_hindsight_in_a_folder(buffer_class, tmp_path):
    env, folder = make_vec_env(lambda: BitFlippingEnv(4), 2), str(tmp_path / "replay")
    model = small(PrioritizedDQN, env, buffer_class, path=folder).learn(48)
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    ids, buffer = np.arange(8, 48), model.replay_buffer.buffer
    priorities = buffer.priorities(ids)
    buffer.close()
    again = PrioritizedDQN.load(tmp_path / "model", env)
    assert np.array_equal(again.replay_buffer.buffer.priorities(ids), priorities)
    assert len(set(priorities)) > 1
    again.learn(8, reset_num_timesteps=False)
    again.alpha = 0.1
    again.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    with pytest.warns(UserWarning, match="no more steps go to"):
        again.learn(8, reset_num_timesteps=False)


MODELS = [(DQN, ReplayBuffer), (DQN, HerReplayBuffer), (PrioritizedDQN, None)]


def bits():
    return make_vec_env(lambda: BitFlippingEnv(4), 2)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("kind", "buffer_class"), MODELS)
def test_a_model_plays_without_its_folder_and_finds_it_from_anywhere(
    kind, buffer_class, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    training = small(kind, bits(), buffer_class, path="replay").learn(16)
    training.save("model")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    player = kind.load("../model", env := bits())
    player.set_random_seed(1), player.predict(env.reset()), player.save("again")
    assert "not open" in repr(player.replay_buffer)
    with pytest.raises(OSError, match="writer"):
        player.learn(2)
    training.replay_buffer.buffer.close()
    later = kind.load("again", bits()).learn(16, reset_num_timesteps=False)
    assert len(later.replay_buffer.buffer) == 32 and later._n_updates
    assert [path.name for path in (tmp_path / "elsewhere").iterdir()] == ["again.zip"]


@pytest.mark.parametrize(("kind", "buffer_class"), MODELS)
def test_a_model_gets_no_other_runs_steps_unless_it_asks(kind, buffer_class, tmp_path):
    folder, saved = tmp_path / "replay", tmp_path / "model"

    def run(steps, **options):
        model = small(kind, bits(), buffer_class, path=folder, **options).learn(steps)
        model.replay_buffer.buffer.close()
        return model

    def steps_of_loaded(**options):
        given = {"replay_buffer_kwargs": options} if options else {}
        with kind.load(saved, bits(), **given).replay_buffer.buffer as buffer:
            return len(buffer)

    run(8, resume=True).save(saved)  # which is not saved, since it would skip the checks below
    before = files(folder)
    with pytest.raises(FileExistsError, match=r'already holds 8 steps.*"resume": True'):
        run(8)
    assert files(folder) == before
    assert len(run(8, resume=True).replay_buffer.buffer) == 16

    shutil.move(folder, tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="is missing"):
        steps_of_loaded()
    assert not folder.exists() and steps_of_loaded(path=tmp_path / "moved") == 16
    run(8)
    with pytest.raises(FileExistsError, match="not this model's"):
        steps_of_loaded()
    assert steps_of_loaded(path=folder, resume=True) == 8
    assert steps_of_loaded(path=tmp_path / "new", resume=False) == 0


def test_a_model_does_not_return_to_a_folder_that_it_left_empty_for_the_next(tmp_path):
    for seed in range(2):
        model = small(DQN, h.cartpole(), ReplayBuffer, path=tmp_path / "replay").learn(8)
        model.save(tmp_path / f"{seed}.zip")
        if not seed:
            model.replay_buffer.reset()
        model.replay_buffer.buffer.close()
    with pytest.raises(FileExistsError, match="not this model's"):
        DQN.load(tmp_path / "0.zip").replay_buffer.size()
    with DQN.load(tmp_path / "1.zip").replay_buffer.buffer as buffer:
        assert len(buffer) == 8


def test_a_folder_keeps_the_scale_of_its_actions(tmp_path):
    env = h.pendulum(1)
    for count in (1, 2):
        rb = ReplayBuffer(40, env.observation_space, env.action_space, path=tmp_path / "replay")
        rb.add(np.zeros(3), np.ones(3), [1.5], 0.0, False, {})
        assert (len(rb.buffer), rb.buffer.action_scale) == (count, "env")
        rb.buffer.close()
    with pytest.raises(ValueError, match="merge"):
        small(SAC, env, ReplayBuffer, path=tmp_path / "replay", resume=True)
    model = small(SAC, env, ReplayBuffer)
    model.replay_buffer.merge(tmp_path / "replay")
    assert model.replay_buffer.actions[:2].ravel().tolist() == [0.75, 0.75]


def test_the_dense_codec_changes_only_the_size():
    space, actions = gym.spaces.Box(0, 255, (3, 40, 40), np.uint8), gym.spaces.Discrete(2)
    world = np.random.default_rng(0).integers(3, size=(1, 1, 40, 80)).cumsum(3).repeat(3, 1)
    frames = [world[..., x : x + 40].astype(np.uint8) for x in range(21)]  # the camera pans
    codecs = "dense", "fast"
    replays = [ReplayBuffer(20, space, actions, "cpu", codec=codec) for codec in codecs]
    rollouts = [RolloutBuffer(20, space, actions, "cpu", codec=codec) for codec in codecs]
    theirs = stock.ReplayBuffer(20, space, actions, "cpu")
    for obs, next_obs in itertools.pairwise(frames):
        for buffer in (*replays, theirs):
            buffer.add(obs, next_obs, np.zeros(1), 0.0, False, [{}])
        for buffer in rollouts:
            buffer.add(obs, [0], [0], [False], [0], [0])
    dense, fast = map(pickle.dumps, replays)
    assert len(dense) < len(fast) / 2 and pickle.loads(dense).buffer.codec == "dense"
    assert np.array_equal(pickle.loads(dense).next_observations, theirs.next_observations)
    assert np.array_equal(pickle.loads(pickle.dumps(rollouts[0])).observations, theirs.observations)
    assert rollouts[0].buffer.nbytes < rollouts[1].buffer.nbytes
    with pytest.raises(ValueError, match="codec"):
        small(DQN, h.cartpole(), ReplayBuffer, codec="zip")
