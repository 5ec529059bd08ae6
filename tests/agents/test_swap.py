import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import replaykit as rk
from replaykit.agents import DQN, PPO, evaluate
from replaykit.agents.agent import from_sb3
from replaykit.agents.networks.inputs import to_tensors
from replaykit.agents.swap.env import VectorAsVecEnv
from replaykit.sb3 import PrioritizedDQN, ReplayBuffer
from tests.agents.helpers import QUICK, Noisy, Sampled, same_weights
from tests.sb3.conftest import one_thread  # noqa: F401
from tests.sb3.helpers import breakout

VECTOR, THREE = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)
FIRST, LAST = (spaces.Box(0, 255, shape, np.uint8) for shape in ((2, 36, 40), (36, 40, 3)))
TINY, BYTES = spaces.Box(0, 255, (5, 4, 3), np.uint8), spaces.Box(0, 255, (6,), np.uint8)
MIXED = spaces.Dict(
    [("view", LAST), ("room", THREE), ("bits", spaces.MultiBinary(2)), ("ram", BYTES)]
)
STRONG = {"quantiles": 4, "munchausen": True, "layer_norm": True, "features": 8}
NORMALISED = {"layer_norm": True, "features": 8}
NATURE = {"network": "nature", "center_pixels": False, "precision": "float32", "features": 8}


def assert_same_outputs(agent, model):
    space = gym.vector.utils.batch_space(agent.observation_space, 6)
    space.seed(0)
    obs = space.sample()
    model.policy.set_training_mode(False)
    with torch.no_grad():
        ours, theirs = to_tensors(obs, agent.device), model.policy.obs_to_tensor(obs)[0]
        if isinstance(agent, DQN):
            got = agent.network(ours), agent.target(ours)
            wanted = model.q_net(theirs), model.q_net_target(theirs)
        else:
            distribution, value = agent.network(ours)
            action = distribution.sample()
            got = value[:, None], distribution.log_prob(action), distribution.entropy()
            flat = action.reshape(6, -1) if action.ndim > 1 else action
            wanted = model.policy.evaluate_actions(theirs, flat)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    actions = [one.predict(obs, deterministic=True)[0] for one in (agent, model)]
    np.testing.assert_allclose(*actions, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "observations", "actions", "settings", "extractor"),
    [
        (DQN, VECTOR, THREE, {}, "FlattenExtractor"),
        (DQN, THREE, THREE, {"prioritized": True, "dueling": False}, "FlattenExtractor"),
        (DQN, LAST, THREE, {"features": 8, "hidden": ()}, "AgentFeatures"),
        (DQN, FIRST, THREE, NATURE, "NatureCNN"),
        (DQN, MIXED, THREE, {"features": 8, "n_step": 1}, "AgentFeatures"),
        (DQN, VECTOR, THREE, {"quantiles": 3, "dueling": False}, "FlattenExtractor"),
        (DQN, VECTOR, THREE, STRONG | {"streams": True, "hidden": (8, 6)}, "AgentFeatures"),
        (DQN, LAST, THREE, STRONG | {"network": "residual", "hidden": ()}, "AgentFeatures"),
        (DQN, VECTOR, THREE, {"encoder": Noisy}, "AgentFeatures"),
        (PPO, THREE, THREE, {"encoder": lambda space: torch.nn.Embedding(3, 4)}, "AgentFeatures"),
        (PPO, VECTOR, spaces.Box(-1, 1, (2, 2)), {}, "FlattenExtractor"),
        (PPO, FIRST, THREE, {"features": 8, "hidden": ()}, "AgentFeatures"),
        (PPO, TINY, spaces.MultiDiscrete([2, 4]), {}, "AgentFeatures"),
        (PPO, LAST, spaces.MultiBinary(2), {**NATURE, "scale_rewards": True}, "NatureCNN"),
        (PPO, spaces.Dict(a=FIRST, b=THREE), THREE, NATURE, "CombinedExtractor"),
        (PPO, VECTOR, spaces.Box(-1, 1, (2,)), {"layer_norm": True}, "AgentFeatures"),
        (PPO, MIXED, THREE, NORMALISED | {"hidden": (8, 6)}, "AgentFeatures"),
        (PPO, FIRST, THREE, NORMALISED | {"network": "residual", "hidden": ()}, "AgentFeatures"),
    ],
)
def test_to_sb3_and_back(kind, observations, actions, settings, extractor, tmp_path):
    options = {**QUICK[kind.algorithm], "num_envs": 1, **settings}
    agent = kind(Sampled(observations, actions), **options).learn(48)
    model = agent.to_sb3()
    assert agent.updates and model.policy.features_extractor_class.__name__ == extractor
    assert_same_outputs(agent, model)

    before = [p.clone() for p in model.policy.parameters()]
    model.learn(32)
    assert not all(map(torch.equal, before, model.policy.parameters()))
    assert agent.num_timesteps == 48
    model.save(tmp_path / "model")
    loaded = getattr(sb3, kind.__name__).load(tmp_path / "model")
    back = kind.from_sb3(loaded, Sampled(observations, actions))
    assert_same_outputs(back, model)
    for name in settings.keys() & {"layer_norm", "hidden"}:
        assert getattr(back.config, name) == settings[name]
    updates = back.updates
    assert back.learn(32).updates > updates > agent.updates


def test_adam_and_the_settings_go_along():
    settings = {"dueling": False, "double": False, "num_envs": 3, "train_every": 2, "n_step": 3}
    agent = DQN("CartPole-v1", **(QUICK["dqn"] | settings), final_learning_fraction=1).learn(60)
    model = agent.to_sb3()
    assert type(model) is sb3.DQN and (model.train_freq.frequency, model.gradient_steps) == (2, 3)
    back = from_sb3(model)
    assert back.config == agent.config.replace(
        learning_starts=0, seed=model.seed, device="cpu", network="mlp"
    )
    assert np.array_equal(back.buffer[:].obs, agent.buffer[:].obs)

    batch = model.replay_buffer._get_samples(np.arange(8))
    model.replay_buffer.sample = lambda *_, **__: batch
    stored = agent.buffer[:].obs
    ids = [np.flatnonzero((stored == row).all(1))[0] for row in batch.observations.numpy()]
    model.learn(0)
    model.train(1, 8)
    for one in (agent, back):
        one.update(one.buffer.get(ids))
    assert same_weights(agent, back)
    torch.testing.assert_close(list(agent.network.parameters()), list(model.q_net.parameters()))


@pytest.mark.parametrize(
    ("kind", "policy", "observations", "policy_kwargs"),
    [
        (sb3.DQN, "MlpPolicy", VECTOR, {}),
        (sb3.DQN, "MlpPolicy", BYTES, {"net_arch": []}),
        (sb3.DQN, "CnnPolicy", LAST, {}),
        (PrioritizedDQN, "MultiInputPolicy", MIXED, {}),
        (sb3.PPO, "MlpPolicy", spaces.MultiDiscrete([3, 2]), {}),
        (sb3.PPO, "MlpPolicy", TINY, {"share_features_extractor": False}),
        (sb3.PPO, "CnnPolicy", FIRST, {"normalize_images": False}),
        (sb3.PPO, "MultiInputPolicy", MIXED, {"net_arch": [5], "activation_fn": torch.nn.ReLU}),
    ],
)
def test_from_sb3_takes_the_standard_policies(kind, policy, observations, policy_kwargs):
    options = {"n_steps": 8, "n_epochs": 1}
    if kind is not sb3.PPO:
        options = {"buffer_size": 99, "learning_starts": 4}
    env = Sampled(observations, THREE)
    model = kind(policy, env, batch_size=4, seed=0, policy_kwargs=policy_kwargs, **options).learn(8)
    for agent in (from_sb3(model), from_sb3(model, env)):
        assert_same_outputs(agent, model)
        assert_same_outputs(agent, agent.to_sb3())
    assert agent.learn(8).num_timesteps == 16


def test_atari_both_ways():
    model = sb3.DQN("CnnPolicy", breakout(), buffer_size=10)
    agent = from_sb3(model)
    assert agent.config.clip_rewards and agent.learn(8).buffer[:].obs.shape == (8, 84, 84, 4)
    obs = model.env.unwrapped.reset().repeat(4, axis=3)  # channel-last, as SB3's wrappers give
    assert np.array_equal(*(one.predict(obs, deterministic=True)[0] for one in (agent, model)))


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_evaluate_policy_takes_an_agent(kind):
    agent = kind("CartPole-v1", **QUICK[kind.algorithm]).learn(64)
    scores = [
        evaluate_policy(one, make_vec_env("CartPole-v1", 2, seed=0), 4, return_episode_rewards=True)
        for one in (agent, agent.to_sb3())
    ]
    assert scores[0] == scores[1] and len(scores[0][0]) == 4


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_steps_as_sb3s_own(mode):
    options = {"max_episode_steps": 12}
    vector = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode}, **options)
    envs = VectorAsVecEnv(vector), make_vec_env("CartPole-v1", 3, env_kwargs=options)
    for env in envs:
        env.seed(5)
    assert np.array_equal(*(env.reset() for env in envs))
    ends = set()
    for actions in np.random.default_rng(0).integers(2, size=(99, 3)):
        ours, theirs = (env.step(actions) for env in envs)
        np.testing.assert_equal(ours[:3], theirs[:3])
        for mine, other in zip(ours[3], theirs[3], strict=True):
            np.testing.assert_equal(mine, {key: other[key] for key in mine})
            ends.add(mine.get("TimeLimit.truncated"))
    assert ends == {None, False, True}


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync"])
def test_an_ending_leaves_the_other_episodes_alone(mode):
    wrappers = gym.wrappers.vector
    counted = wrappers.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 8, mode), 1000)
    env = DQN(wrappers.NormalizeReward(wrappers.NormalizeObservation(counted))).to_sb3().env
    env.reset()
    lengths = [
        info["episode"]["l"]
        for actions in np.random.default_rng(0).integers(2, size=(400, 8))
        for info in env.step(actions)[3]
        if "episode" in info
    ]
    assert 19 < np.mean(lengths) < 26 and lengths == list(counted.length_queue)


def test_what_cannot_be_swapped_is_named():
    def ppo(**options):
        return sb3.PPO("MlpPolicy", "Pendulum-v1", **options)

    for cause, attempt in {
        "not a SAC": lambda: from_sb3(sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=1)),
        "cannot become a DQN": lambda: DQN.from_sb3(ppo()),
        "use_sde": lambda: from_sb3(ppo(use_sde=True)),
        "ELU": lambda: from_sb3(ppo(policy_kwargs={"activation_fn": torch.nn.ELU})),
        "equal layers": lambda: from_sb3(ppo(policy_kwargs={"net_arch": {"pi": [4], "vf": [5]}})),
        "the model has the spaces": lambda: from_sb3(ppo(), "CartPole-v1"),
        "Tuple": lambda: DQN("Blackjack-v1").to_sb3(),
        "start at 0": lambda: DQN(Sampled(VECTOR, spaces.Discrete(2, start=1))).to_sb3(),
        "the environment has the spaces": lambda: DQN("CartPole-v1").to_sb3(
            make_vec_env("Acrobot-v1")
        ),
    }.items():
        with pytest.raises(ValueError, match=cause):
            attempt()
    with pytest.warns(UserWarning, match="VecNormalize"):
        from_sb3(sb3.PPO("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1"))), "Pendulum-v1")


@pytest.mark.parametrize("kind", [sb3.PPO, sb3.DQN])
def test_from_sb3_trains_in_the_models_own_environment(kind):
    env_id = "Pendulum-v1" if kind is sb3.PPO else "CartPole-v1"
    options = {"g": 2.0} if kind is sb3.PPO else {}
    env = gym.make(env_id, max_episode_steps=3, **options)
    model = kind("MlpPolicy", gym.wrappers.TransformReward(env, lambda _: 7.0), seed=0).learn(0)
    agent = from_sb3(model).learn(9)
    assert agent.env.venv.envs[0].unwrapped is env.unwrapped
    assert list(agent.scores.recent) == [21] * 3 and evaluate(agent, 2) == [21, 21]
    assert model._last_obs is None  # so the model begins new episodes too
    if kind is sb3.DQN:
        steps = agent.buffer[:]
        assert steps.truncated.tolist() == [False, False, True] * 3
        assert not np.array_equal(steps.next_obs[2], steps.obs[3])
    assert agent.to_sb3().env.reset().shape == (1, *env.observation_space.shape)
    assert from_sb3(kind("MlpPolicy", make_vec_env(env_id, 2))).config.env == env_id


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_steps": 3},
        {"replay_buffer_class": ReplayBuffer},
        {
            "optimize_memory_usage": True,
            "replay_buffer_kwargs": {"handle_timeout_termination": False},
        },
    ],
)
def test_from_sb3_takes_all_that_the_model_has_stored(options, normalised):
    env = make_vec_env("CartPole-v1", 2, seed=0, env_kwargs={"max_episode_steps": 7})
    env = VecNormalize(env) if normalised else env
    model = sb3.DQN("MlpPolicy", env, buffer_size=40, learning_starts=999, seed=0, **options)
    stored = from_sb3(model.learn(64)).buffer[:]
    held = model.replay_buffer
    if isinstance(held, ReplayBuffer):
        twin = held.buffer[:].obs
        assert len(held.buffer) == 40
    else:
        twin = np.roll(held.observations, -held.pos, 0)[held.optimize_memory_usage :].reshape(-1, 4)
    np.testing.assert_allclose(stored.obs, env.normalize_obs(twin) if normalised else twin, 1e-5)
    going = ~(stored.terminated | stored.truncated)[:-2]
    assert np.array_equal(stored.next_obs[:-2][going], stored.obs[2:][going])
    assert stored.truncated.any() != held.optimize_memory_usage


def test_evaluate_takes_anything_with_predict():
    class Counting:
        def predict(self, observation, state, episode_start, deterministic):
            assert (state is None) == episode_start.all()
            return np.ones(len(observation), int), 0 if state is None else state + 1

    assert evaluate(Counting(), 3, env="replaykit/Corridor-v0") == [1, 1, 1]
    agent = PPO("CartPole-v1", **QUICK["ppo"]).learn(64)
    model = agent.to_sb3()
    assert evaluate(model, 3, env="CartPole-v1") == evaluate(agent, 3)
    assert len(evaluate(model, 3, env=make_vec_env("CartPole-v1", 2))) == 3
    for policy, message in ((model, "pass env="), (len, "needs Stable-Baselines3's predict")):
        with pytest.raises(ValueError, match=message):
            evaluate(policy)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")  # SB3 cannot know that it is not
@pytest.mark.parametrize("options", [{"codec": "dense"}, {"extras": {"cost": 0.0}}])
def test_both_kinds_of_dqn_load_a_prioritized_model_with_its_buffer_options(options, tmp_path):
    buffer = rk.PrioritizedReplayBuffer(50, **options)
    agent = DQN("CartPole-v1", buffer=buffer, prioritized=True, n_step=3, hidden=(8,), num_envs=1)
    agent.to_sb3().save(tmp_path / "model")
    for kind in sb3.DQN, PrioritizedDQN:
        held = kind.load(tmp_path / "model", make_vec_env("CartPole-v1")).replay_buffer.buffer
        assert (held.codec, held.extras, held.n_step) == (buffer.codec, buffer.extras, 3)
        assert held.prioritized == (kind is PrioritizedDQN)
