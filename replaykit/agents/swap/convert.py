"""Turning an agent into a Stable-Baselines3 model, and back.

SB3 has no public name for a model's counters, its place in its schedules, or its late setup.
"""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from gymnasium.vector import VectorEnv
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    is_vecenv_wrapped,
)

from replaykit.agents.config import AnyEnv
from replaykit.agents.networks.cnn import CNN
from replaykit.agents.networks.models import ActorCritic, QNetwork
from replaykit.agents.seeding import derive_seed
from replaykit.agents.swap import weights
from replaykit.agents.swap.env import ClipRewards, EndAtLifeLoss, VecEnvAsVector, VectorAsVecEnv
from replaykit.agents.swap.steps import stored_steps
from replaykit.buffers import ReplayBuffer
from replaykit.envs.factory import call_maker, make_env, spaces_of
from replaykit.envs.identity import plain_id, shared_id
from replaykit.sb3 import PrioritizedDQN, RolloutBuffer
from replaykit.sb3 import ReplayBuffer as Adapter
from replaykit.sb3.recorder import VecRecordTransitions

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from replaykit.agents.agent import Agent
    from replaykit.agents.dqn import DQN
    from replaykit.agents.ppo import PPO, PPOConfig

# Settings that mean the same in both libraries: ours, and SB3's name.
_SHARED = {"gamma": "gamma", "batch_size": "batch_size"}
_DQN = _SHARED | {
    "buffer_size": "buffer_size",
    "exploration_fraction": "exploration_fraction",
    "final_epsilon": "exploration_final_eps",
}
_PPO = _SHARED | {
    "horizon": "n_steps",
    "epochs": "n_epochs",
    "gae_lambda": "gae_lambda",
    "entropy_weight": "ent_coef",
    "value_weight": "vf_coef",
}


def to_sb3(agent: Agent, env: gym.Env | VectorEnv | VecEnv | None = None) -> BaseAlgorithm:
    """The SB3 model of an agent. See `Agent.to_sb3`."""
    if not _has_known_network(agent):
        raise ValueError(f"only DQN and PPO become SB3 models, not {agent.algorithm}")
    _check_spaces(agent.observation_space, agent.action_space)
    own, config = agent.environments, agent.config
    if env is None:
        env = own.given or (own.fresh(config, config.num_envs) if own.can_copy(config) else None)
    if isinstance(env, VectorEnv):
        agent.check_env(env)
        env = as_vec_env(agent, env)
    model = _build(agent, env)
    weights.copy_to_policy(agent, model.policy)
    model.num_timesteps = agent.num_timesteps
    model._current_progress_remaining = 1 - agent.progress  # noqa: SLF001
    if _is_dqn(agent) and isinstance(model, sb3.DQN):
        model.exploration_rate, model._n_updates = agent.epsilon, agent.updates  # noqa: SLF001
        model._n_calls = agent.num_timesteps // model.n_envs  # noqa: SLF001
        if not agent.config.offline and isinstance(model.replay_buffer, Adapter):
            model.replay_buffer.merge(agent.buffer)
    return model


def algorithm_of(model: object) -> str:
    """The name of the built-in agent that `model` can become."""
    if not isinstance(model, sb3.DQN | sb3.PPO):
        raise ValueError(f"from_sb3 takes an SB3 DQN or PPO model, not a {type(model).__name__}")
    return "dqn" if isinstance(model, sb3.DQN) else "ppo"


def from_sb3(model: BaseAlgorithm, env: AnyEnv | None, kind: Any) -> Any:
    """An agent of the class `kind`. See `replaykit.agents.from_sb3`."""
    settings = _common_settings(model) | weights.network_settings(model.policy)
    settings |= _dqn_settings(model) if isinstance(model, sb3.DQN) else _ppo_settings(model)
    extractor, normalizer = weights.extractors(model.policy)[0], model.get_vec_normalize_env()
    if env is None and model.env is not None:
        env = _own_environment(model)
    if keeps_wrappers := isinstance(env, VecEnvAsVector):  # they do the work of these settings
        settings |= {x: False for x in ("scale_rewards", "terminal_on_life_loss") if x in settings}
    elif normalizer and normalizer.norm_obs:
        warnings.warn(
            "the model learnt from observations that VecNormalize had scaled; the agent does not "
            "scale them, so give it scaled ones too",
            stacklevel=4,
        )
    space, encoder = _observation_space(model, env), None
    if isinstance(extractor, weights.AgentFeatures):
        space, encoder = extractor.encoder.space, extractor.own
    spaces = copy.deepcopy((space, model.action_space))
    steps = stored_steps(model, normalizer if keeps_wrappers else None)
    config = kind.config_class().replace(**settings)
    agent = kind(env, config, spaces=spaces, encoder=encoder, buffer=steps)
    take_state(model, agent)
    # Weights that were trained need the pixels scaled as they are now.
    if model._n_updates:  # noqa: SLF001
        for part in agent.network.encoder.parts:
            if isinstance(part, CNN):
                part.calibrated.fill_(True)
    agent.updates = max((int(held["step"]) for held in agent.optimizer.state.values()), default=0)
    return agent


def take_state(model: BaseAlgorithm, agent: DQN | PPO) -> None:
    """Give `agent` what `model` has learnt."""
    weights.copy_from_policy(model.policy, agent)
    agent.num_timesteps = model.num_timesteps
    if not _is_dqn(agent) and (normalizer := model.get_vec_normalize_env()):
        vars(agent.return_spread).update(copy.deepcopy(vars(normalizer.ret_rms)))


def as_vec_env(
    agent: DQN | PPO, env: VectorEnv, *, record: ReplayBuffer | None = None, transpose: bool = True
) -> VecEnv:
    """`env` with the rewards that the agent learns from. SB3's reports keep the true ones."""
    wrapped: VecEnv = VectorAsVecEnv(env, watch_lives=agent.config.terminal_on_life_loss)
    if record is not None:
        wrapped = VecRecordTransitions(wrapped, record)
    wrapped = VecMonitor(wrapped)
    if agent.config.terminal_on_life_loss:
        wrapped = EndAtLifeLoss(wrapped)
    if _as_sb3_sees(wrapped.observation_space) != wrapped.observation_space:
        wrapped = VecTransposeImage(wrapped, skip=not transpose)  # else SB3 adds one outermost
    if agent.config.clip_rewards:
        wrapped = ClipRewards(wrapped)
    if not _is_dqn(agent) and agent.config.scale_rewards:
        wrapped = VecNormalize(wrapped, norm_obs=False, gamma=agent.config.gamma)
        vars(wrapped.ret_rms).update(copy.deepcopy(vars(agent.return_spread)))
    return wrapped


def _check_spaces(observation_space: gym.Space, action_space: gym.Space) -> None:
    seen = observation_space
    for space in (*(seen.values() if isinstance(seen, gym.spaces.Dict) else [seen]), action_space):
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            raise ValueError(f"SB3 takes no Tuple or nested space, such as {space}")
        if np.any(getattr(space, "start", 0)):
            raise ValueError(f"SB3 needs discrete spaces that start at 0, unlike {space}")


def _check_alike(model: BaseAlgorithm, space: gym.Space, actions: gym.Space, *owners: str) -> None:
    if model.action_space != actions or model.observation_space not in (space, _as_sb3_sees(space)):
        raise ValueError(
            f"the {owners[0]} has the spaces {model.observation_space} and {model.action_space}, "
            f"the {owners[1]} {space} and {actions}"
        )


def _build(agent: DQN | PPO, env: gym.Env | VecEnv | None) -> BaseAlgorithm:
    config, space = agent.config, _as_sb3_sees(agent.observation_space)
    kind, options = _dqn_options(agent) if _is_dqn(agent) else _ppo_options(agent.config)
    rate = config.learning_rate
    options |= {
        "learning_rate": LinearSchedule(rate, rate * config.final_learning_fraction, 1.0),
        "max_grad_norm": config.max_grad_norm or math.inf,
        "seed": derive_seed(config.seed, agent.num_timesteps),
        "device": agent.device,
    }
    try:
        model = kind(weights.policy_class(agent), env, **options, _init_setup_model=False)
    except AssertionError as error:
        raise ValueError(f"SB3 refuses this agent: {error}") from None
    if env is None:
        model.observation_space, model.action_space = copy.deepcopy((space, agent.action_space))
        model.n_envs = config.num_envs
    _check_alike(model, agent.observation_space, agent.action_space, "environment", "agent")
    model.policy_kwargs |= weights.policy_arguments(agent, model.observation_space == space)
    if _is_dqn(agent):
        updates = Fraction(model.n_envs / agent.config.train_every)
        updates = updates.limit_denominator(max(8, math.ceil(1 / updates)))
        model.gradient_steps, model.train_freq = updates.numerator, updates.denominator
    model._setup_model()  # noqa: SLF001
    if isinstance(model, PrioritizedDQN) and model.replay_buffer_kwargs:
        # The class that is saved. SB3's own DQN needs one that takes these options, and a
        # PrioritizedDQN adds the priorities as it loads.
        model.replay_buffer_class = Adapter
    return model


def _dqn_options(agent: DQN) -> tuple[type, dict[str, object]]:
    config, held = agent.config, 0 if agent.config.offline else len(agent.buffer)
    options = {theirs: getattr(config, ours) for ours, theirs in _DQN.items()}
    options |= {
        "exploration_fraction": max(config.exploration_fraction, 1e-9),  # SB3 divides by it
        "learning_starts": max(min(config.learning_starts, config.buffer_size) - held, 0),
        "target_update_interval": max(round(config.target_every * config.train_every), 1),
    }
    buffer_options: dict[str, object] = (
        {} if config.resident is None else {"resident": config.resident}
    )
    # Only what is unusual, so that SB3's own DQN can load most models with its own buffer.
    if not config.offline and (agent.buffer.extras or agent.buffer.codec != "fast"):
        buffer_options |= {"extras": agent.buffer.extras, "codec": agent.buffer.codec}
    if config.prioritized:
        options["replay_buffer_kwargs"] = buffer_options
        options |= {"alpha": config.alpha, "beta": config.beta, "double_q": config.double}
        return PrioritizedDQN, options | {"n_steps": config.n_step}
    buffer_options |= {"n_steps": config.n_step, "gamma": config.gamma}
    return sb3.DQN, options | {
        "replay_buffer_class": Adapter,
        "replay_buffer_kwargs": buffer_options,
    }


def _ppo_options(config: PPOConfig) -> tuple[type, dict[str, object]]:
    options = {theirs: getattr(config, ours) for ours, theirs in _PPO.items()}
    return sb3.PPO, options | {
        "clip_range": config.clip_range,
        "rollout_buffer_class": RolloutBuffer,
        "policy_kwargs": {"ortho_init": False},  # it fails on channels-last weights
    }


def _common_settings(model: Any) -> dict[str, object]:
    first, last = float(model.lr_schedule(1.0)), float(model.lr_schedule(0.0))
    settings = {
        "num_envs": model.n_envs,
        "seed": model.seed or 0,
        "device": str(model.device),
        "learning_rate": first,
        "final_learning_fraction": min(last / first, 1.0) if first else 1.0,
        "adam_eps": model.policy.optimizer.defaults.get("eps", 1e-8),
        "max_grad_norm": model.max_grad_norm if math.isfinite(model.max_grad_norm) else 0.0,
        "clip_rewards": bool(model.env) and _clips_rewards(model.env),
        "terminal_on_life_loss": bool(model.env) and is_vecenv_wrapped(model.env, EndAtLifeLoss),
    }
    steps = max(model._total_timesteps, model.num_timesteps)  # noqa: SLF001
    return settings | ({"steps": steps} if steps else {})


def _clips_rewards(env: VecEnv) -> bool:
    return is_vecenv_wrapped(env, ClipRewards) or env.env_is_wrapped(ClipRewardEnv, indices=0)[0]


def _dqn_settings(model: Any) -> dict[str, object]:
    settings = {ours: getattr(model, theirs) for ours, theirs in _DQN.items()}
    frequency, updates = model.train_freq, model.gradient_steps
    by_steps = frequency.unit.value == "step" and updates > 0
    train_every = frequency.frequency * model.n_envs / updates if by_steps else 1.0
    # A target that follows softly, at the rate tau, lags by about 1 / tau of its updates.
    lag = model.target_update_interval / max(model.tau, 1e-9) / train_every
    if isinstance(model, PrioritizedDQN):
        options = {"alpha": model.alpha, "beta": model.beta} | model.replay_buffer_kwargs
        settings |= {"prioritized": True, "alpha": options["alpha"], "beta": options["beta"]}
    return settings | {
        "exploration_fraction": min(model.exploration_fraction, 1.0),
        "learning_starts": model.learning_starts,
        "train_every": train_every,
        "target_every": max(round(lag), 1),
        "n_step": getattr(model.replay_buffer, "n_steps", 1),
        "double": getattr(model, "double_q", False),
        "dueling": False,
    }


def _ppo_settings(model: Any) -> dict[str, object]:
    normalizer = model.get_vec_normalize_env()
    return {ours: getattr(model, theirs) for ours, theirs in _PPO.items()} | {
        "clip_range": float(model.clip_range(1.0)),
        "scale_rewards": bool(normalizer and normalizer.norm_reward),
    }


def _own_environment(model: Any) -> AnyEnv:
    """The model's environment: its id if that builds the same task, else the very same objects."""
    layers = [model.env]
    while isinstance(layers[-1], VecEnvWrapper):
        layers.append(layers[-1].venv)
    *wrappers, base = layers
    kinds = set(map(type, wrappers)) - {VecMonitor, VecTransposeImage}
    normalizer = model.get_vec_normalize_env()
    if isinstance(model, sb3.PPO) and normalizer and not normalizer.norm_obs:
        kinds -= {VecNormalize}  # the setting scale_rewards stands for it
    if isinstance(base, VectorAsVecEnv) and kinds <= {ClipRewards, EndAtLifeLoss}:
        return plain_id(base.env) or base.env
    is_single = isinstance(base, DummyVecEnv | SubprocVecEnv)
    if is_single and not kinds and (env_id := shared_id(base.get_attr("spec"))):
        return env_id

    def forget_episodes() -> None:
        model._last_obs = None  # noqa: SLF001

    venv = model.env.venv if isinstance(model.env, VecTransposeImage) else model.env
    return VecEnvAsVector(venv, forget_episodes)


def _observation_space(model: Any, env: AnyEnv | None) -> gym.Space:
    """The observation space of `env`, which must suit the model, or without one the model's."""
    if env is None:
        return model.observation_space
    if isinstance(env, gym.Env | VectorEnv):
        space, actions = spaces_of(env)
    else:
        with contextlib.closing(make_env(env) if isinstance(env, str) else call_maker(env)) as made:
            space, actions = spaces_of(made)
    _check_alike(model, space, actions, "model", "environment")
    if isinstance(space, gym.spaces.Dict):  # features follow the model's order of keys
        space = gym.spaces.Dict([(key, space[key]) for key in model.observation_space])
    return space


def _has_known_network(agent: Agent) -> TypeIs[DQN | PPO]:
    return isinstance(getattr(agent, "network", None), QNetwork | ActorCritic)


def _is_dqn(agent: DQN | PPO) -> TypeIs[DQN]:
    return isinstance(agent.network, QNetwork)


def _as_sb3_sees(space: Any) -> gym.Space:
    """`space` after the `VecTransposeImage` that SB3 adds for channel-last pictures."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, _as_sb3_sees(part)) for key, part in space.items()])
    if is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return space
