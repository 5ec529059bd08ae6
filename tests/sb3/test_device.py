"""The adapters on a device. Without a GPU, the same code runs on CPU tensors."""

import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

import replaykit as rk
from replaykit.device.rollout import DeviceRollout
from replaykit.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer, RolloutBuffer, replay
from tests.sb3 import helpers as h


@pytest.fixture
def followers(device, monkeypatch):
    """The followers that adapters make. On the CPU they run the GPU's kernels, interpreted."""
    pytest.importorskip("triton", minversion="3.3")
    made, on = [], rk.ReplayBuffer.on

    def follow(buffer, device, resident):
        is_forced = resident is None and device.type == "cpu"
        made.append(on(buffer, device, resident=True if is_forced else resident))
        return made[-1]

    monkeypatch.setattr(replay, "_DECODING_DEVICES", (device,))
    monkeypatch.setattr(rk.ReplayBuffer, "on", follow)
    return made


def trained(kind, env, device, **options):
    return kind(
        "MlpPolicy", env, buffer_size=24, learning_starts=20, batch_size=4, seed=3, train_freq=2,
        device=device, policy_kwargs=dict(h.SMALL), **options,
    ).learn(32)  # fmt: skip


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(
    ("kind", "make", "n_steps", "resident"),
    [
        (DQN, h.lake, 1, True),
        (SAC, lambda: VecNormalize(h.pendulum(), norm_obs=False), 3, True),
        (SAC, h.normalized, 1, None),
        (SAC, h.pendulum, 1, None),  # small vectors are quicker on the host
    ],
)
def test_the_weights_are_those_of_sb3(kind, make, n_steps, resident, device, followers):
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"resident": resident}}
    ours, theirs = (trained(kind, make(), device, n_steps=n_steps, **x) for x in (options, {}))
    h.assert_same(ours.policy.state_dict(), theirs.policy.state_dict())
    assert [follower.resident for follower in followers] == ([True] if resident else [])
    assert len(pickle.loads(pickle.dumps(ours.replay_buffer)).buffer) == 24


def test_prioritized_draws_are_those_of_the_host(device, followers):
    ours = trained(PrioritizedDQN, h.cartpole(), device, replay_buffer_kwargs={"resident": True})
    on_host = trained(PrioritizedDQN, h.cartpole(), device)
    h.assert_same(ours.policy.state_dict(), on_host.policy.state_dict())
    assert len(followers) == 1


def test_resident_is_honoured_or_refused(device, followers):
    space = gym.spaces.Box(0, 255, (1, 16, 16), np.uint8)
    buffer = ReplayBuffer(3, space, gym.spaces.Discrete(2), device, resident=False)
    buffer.add(space.sample(), space.sample(), 0, 1.0, False, [{}])
    pickle.loads(pickle.dumps(buffer)).sample(1)
    assert [follower.resident for follower in followers] == [False]
    options = {"replay_buffer_kwargs": {"resident": True}}
    with pytest.raises(ValueError, match="VecNormalize"):
        trained(SAC, h.normalized(), device, replay_buffer_class=ReplayBuffer, **options)
    with pytest.raises(ValueError, match="relabelled"):
        DQN("MultiInputPolicy", BitFlippingEnv(4), replay_buffer_class=HerReplayBuffer, **options)


def test_pictures_edits_and_a_reset(device, followers):
    space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (1, 16, 16), np.uint8), seed=0)
    actions = gym.spaces.Box(-1, 1, (1, 2), np.float64, seed=0)
    pair = [kind(3, space, actions, device) for kind in (ReplayBuffer, stock.DictReplayBuffer)]
    for time in range(6):
        step = space.sample(), space.sample(), actions.sample(), 1.0, time == 1, [{}]
        batches = []
        for buffer in pair:
            if time == 4:
                buffer.reset()
            buffer.add(*step)
            buffer.rewards[0] = time
            np.random.seed(time)
            batches.append(buffer.sample(2))
        h.assert_same(*batches)
    assert [follower.resident for follower in followers] == [True]


def test_hindsight_batches_arrive_on_the_device(device):
    model = DQN(
        "MultiInputPolicy", make_vec_env(lambda: BitFlippingEnv(4), 2), buffer_size=24,
        learning_starts=8, replay_buffer_class=HerReplayBuffer, device=device,
    ).learn(24)  # fmt: skip
    batch = model.replay_buffer.sample(4)
    tensors = *batch.observations.values(), batch.actions, batch.rewards, batch.dones
    assert model._n_updates and {x.device.type for x in tensors} == {device}


@pytest.mark.filterwarnings("ignore:You are trying to run PPO on the GPU")
def test_a_rollout_crosses_the_bus_once(device, monkeypatch):
    uploads, upload = [], DeviceRollout._upload
    monkeypatch.setattr(DeviceRollout, "_should_hold", lambda _: True)
    monkeypatch.setattr(DeviceRollout, "_upload", lambda self: uploads.append(1) or upload(self))
    make = functools.partial(PPO, n_steps=8, batch_size=4, n_epochs=3, seed=0, device=device)
    ours, theirs = (
        make("MlpPolicy", h.pendulum(), rollout_buffer_class=kind).learn(32)
        for kind in (RolloutBuffer, None)
    )
    h.assert_same(ours.policy.state_dict(), theirs.policy.state_dict())
    assert len(uploads) == 2
    buffer = ours.rollout_buffer
    buffer.advantages[:] = 2
    buffer.returns = np.ones_like(buffer.returns)
    for batch in (next(buffer.get()), next(pickle.loads(pickle.dumps(buffer)).get())):
        assert (batch.advantages == 2).all() and (batch.returns == 1).all()
