"""The same network, and Adam's state, in an agent and in a Stable-Baselines3 policy."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from torch import nn

from replaykit.agents.adam import ClippedAdam
from replaykit.agents.base import Agent
from replaykit.agents.config import AgentConfig
from replaykit.agents.networks.encoders import CNN, Encoder, Flatten, OneHot, leaves
from replaykit.agents.networks.models import QNetwork

_ENCODER_SETTINGS = ("network", "features", "center_pixels", "precision")
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


class AgentFeatures(BaseFeaturesExtractor):
    """An agent's encoder, where SB3 has none like it. Saved models name it, so it never moves."""

    def __init__(
        self, observation_space: gym.Space, agent_space: gym.Space, settings: dict[str, Any]
    ) -> None:
        encoder = Encoder(agent_space, AgentConfig(**settings))
        super().__init__(observation_space, encoder.width)
        for index, part in enumerate(encoder.parts):
            if isinstance(part, OneHot):  # SB3 has done that already
                encoder.parts[index] = nn.Flatten()
        self.encoder, self.settings = encoder, settings

    def forward(self, observations: Any) -> torch.Tensor:
        return self.encoder(self.as_the_agent_sees(observations))

    def as_the_agent_sees(self, obs: Any) -> Any:
        """Undo `VecTransposeImage`."""

        def undone(x: torch.Tensor, space: gym.Space) -> torch.Tensor:
            return x.movedim(1, 3) if x.ndim == 4 and x.shape[1:] != space.shape else x

        space: Any = self.encoder.space
        if isinstance(obs, dict):
            return {key: undone(x, space[key]) for key, x in obs.items()}
        return undone(obs, space)


def policy_arguments(agent: Agent, channels_first: bool) -> dict[str, Any]:
    """`policy_kwargs` for the agent's network, from SB3's own parts wherever they will do."""
    config, space = agent.config, agent.observation_space
    kind: type
    parts = agent.network.encoder.parts
    if not (channels_first and all(map(_is_standard, parts, leaves(space, space)))):
        settings = {name: getattr(config, name) for name in _ENCODER_SETTINGS}
        kind, options = AgentFeatures, {"agent_space": space, "settings": settings}
    elif isinstance(space, gym.spaces.Dict):
        kind, options = CombinedExtractor, {"cnn_output_dim": config.features}
    elif is_image_space(space):
        kind, options = NatureCNN, {"features_dim": config.features}
    else:
        kind, options = FlattenExtractor, {}
    return {
        "features_extractor_class": kind,
        "features_extractor_kwargs": options,
        "normalize_images": kind is not AgentFeatures,
        "net_arch": list(config.hidden),
        "activation_fn": _ACTIVATIONS[config.activation],
        "optimizer_kwargs": {"eps": config.adam_eps},
    }


def network_settings(policy: Any) -> dict[str, Any]:
    """The settings that give an agent the policy's network. `ValueError` if none do."""
    extractor, widths = extractors(policy)[0], policy.net_arch
    if isinstance(widths, dict):
        if widths.get("pi", []) != widths.get("vf", []):
            raise ValueError(f"an agent's actor and critic have equal layers, unlike {widths}")
        widths = widths.get("pi", [])
    names = {kind: name for name, kind in _ACTIVATIONS.items()}
    if policy.activation_fn not in names:
        raise ValueError(f"an agent's activation is ReLU or Tanh, not {policy.activation_fn}")
    if getattr(policy, "use_sde", False):
        raise ValueError("an agent has no state-dependent exploration (use_sde)")
    if not getattr(policy, "share_features_extractor", True) and list(extractor.parameters()):
        raise ValueError("an agent's actor and critic share one CNN (share_features_extractor)")
    settings = {"hidden": widths, "activation": names[policy.activation_fn]}
    return settings | _encoder_settings(extractor)


def extractors(policy: Any) -> list[Any]:
    """The features extractor, and after it a target network's."""
    networks = [policy.q_net, policy.q_net_target] if hasattr(policy, "q_net") else [policy]
    return [network.features_extractor for network in networks]


@torch.no_grad()
def copy_to_policy(agent: Agent, policy: Any) -> None:
    for ours, theirs in _networks(agent, policy):
        if isinstance(theirs.features_extractor, AgentFeatures):
            theirs.features_extractor.encoder.load_state_dict(ours.encoder.state_dict())
        for mine, other in _pairs(ours, theirs):
            _copy(mine, agent.optimizer, other, policy.optimizer)
        for value, head, other in _dueling_heads(ours, theirs):
            other.copy_(value + head - head.mean(0, keepdim=True))


@torch.no_grad()
def copy_from_policy(policy: Any, agent: Agent) -> None:
    for ours, theirs in _networks(agent, policy):
        for mine, other in _pairs(ours, theirs):
            _copy(other, policy.optimizer, mine, agent.optimizer)
        for value, head, other in _dueling_heads(ours, theirs):
            head.copy_(other)
            value.copy_(other.mean(0, keepdim=True))
        if isinstance(theirs.features_extractor, AgentFeatures):
            ours.encoder.load_state_dict(theirs.features_extractor.encoder.state_dict())
        else:
            _take_inputs_alike(ours, theirs, agent.optimizer)


def _is_standard(part: nn.Module, space: gym.Space) -> bool:
    if not isinstance(part, CNN):
        return not (is_image_space(space) or getattr(part, "is_bytes", False))
    plain = bool(part.calibrated and part.scale == 1 / 255 and not part.background.any())
    return plain and not part.small and part.precision == "float32" and is_image_space(space)


def _encoder_settings(extractor: nn.Module) -> dict[str, Any]:
    if type(extractor) is AgentFeatures:
        return extractor.settings
    if type(extractor) not in (FlattenExtractor, NatureCNN, CombinedExtractor):
        raise ValueError(f"an agent has nothing like the extractor {type(extractor).__name__}")
    cnns = [module for module in extractor.modules() if isinstance(module, NatureCNN)]
    if not cnns:
        return {"network": "mlp"}
    plain = {"network": "nature", "center_pixels": False, "precision": "float32"}
    return plain | {"features": cnns[0].features_dim}


def _networks(agent: Any, policy: Any) -> list[tuple[Any, Any]]:
    if isinstance(agent.network, QNetwork):
        return [(agent.network, policy.q_net), (agent.target, policy.q_net_target)]
    return [(agent.network, policy)]


def _pairs(ours: Any, theirs: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The parameters that correspond one to one."""
    modules = [(ours.encoder, theirs.features_extractor)]
    pairs = []
    if isinstance(ours, QNetwork):
        modules.append((ours.hidden, theirs.q_net[:-1]))
        if ours.value is None:
            modules.append((ours.head, theirs.q_net[-1]))
    else:
        hidden = theirs.mlp_extractor
        modules += [(ours.actor, hidden.policy_net), (ours.critic, hidden.value_net)]
        modules += [(ours.head.linear, theirs.action_net), (ours.value, theirs.value_net)]
        if hasattr(ours.head, "log_std"):
            pairs.append((ours.head.log_std, theirs.log_std))
    for mine, other in modules:
        if [p.shape for p in mine.parameters()] != [p.shape for p in other.parameters()]:
            raise ValueError(f"the agent has no layers like the policy's {other}")
        pairs += zip(mine.parameters(), other.parameters(), strict=True)
    return pairs


def _dueling_heads(ours: Any, theirs: Any) -> Iterator[tuple[torch.Tensor, ...]]:
    """Two linear heads on the same features add up to SB3's one."""
    if isinstance(ours, QNetwork) and ours.value is not None:
        layers = ours.value, ours.head, theirs.q_net[-1]
        yield from zip(*(layer.parameters() for layer in layers), strict=True)


def _copy(source: torch.Tensor, source_adam: Any, target: torch.Tensor, target_adam: Any) -> None:
    target.copy_(source.reshape(target.shape))
    held = source_adam.state.get(source)
    if held and type(source_adam) in (torch.optim.Adam, ClippedAdam):
        state = {
            name: torch.empty_like(target).copy_(held[name].reshape(target.shape))
            for name in ("exp_avg", "exp_avg_sq")
        }
        device = target.device if target_adam.defaults["fused"] else "cpu"
        target_adam.state[target] = state | {"step": held["step"].to(device, copy=True)}


def _take_inputs_alike(ours: Any, theirs: Any, optimizer: torch.optim.Optimizer) -> None:
    """Make up for where the two libraries scale or order a picture's bytes differently."""
    start, space = 0, ours.encoder.space
    spaces = leaves(space, space), leaves(space, theirs.observation_space)
    for part, mine, other in zip(ours.encoder.parts, *spaces, strict=True):
        scale = 1 / 255 if theirs.normalize_images and is_image_space(other) else 1.0
        if isinstance(part, CNN):
            part.scale.fill_(scale)
        elif isinstance(part, Flatten):
            scale *= 255 if part.is_bytes else 1
            if scale != 1 or mine.shape != other.shape:
                for layer in _first_layers(ours):
                    columns = layer.weight[:, start : start + part.width]
                    seen = columns.reshape(-1, *other.shape) * scale
                    seen = seen if mine.shape == other.shape else seen.movedim(1, 3)
                    columns.copy_(seen.reshape(columns.shape))
                    optimizer.state.pop(layer.weight, None)
        start += part.width


def _first_layers(network: Any) -> list[Any]:
    if isinstance(network, QNetwork):
        heads = [head for head in (network.head, network.value) if head is not None]
        return [network.hidden[0]] if network.hidden else heads
    if network.actor:
        return [network.actor[0], network.critic[0]]
    return [network.head.linear, network.value]
