"""The same network, and Adam's state, in an agent and in a Stable-Baselines3 policy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from torch import nn

from replaykit.agents.networks.cnn import CNN
from replaykit.agents.networks.encoders import (
    EncoderMaker,
    Flatten,
    OneHot,
    OwnEncoder,
    make_encoder,
)
from replaykit.agents.networks.layers import Architecture, hidden_layers
from replaykit.agents.networks.models import ActorCritic, QNetwork
from replaykit.agents.settings import Settings
from replaykit.schema.tree import Tree, leaves_in, space_leaves

if TYPE_CHECKING:
    from replaykit.agents.dqn import DQN
    from replaykit.agents.ppo import PPO

_ENCODER_SETTINGS = ("network", "features", "center_pixels", "precision")
# SB3's hidden layers cannot be normalised, so with `layer_norm` a DQN's extractor holds those too.
_HIDDEN_SETTINGS = ("streams", "hidden", "activation")
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


class AgentFeatures(BaseFeaturesExtractor):
    """An agent's encoder, where SB3 has none like it."""

    __module__ = "replaykit.agents.sb3_weights"  # the name that saved models know it by

    def __init__(
        self,
        observation_space: gym.Space,
        agent_space: gym.Space,
        settings: dict[str, Any],
        own: EncoderMaker | None = None,
    ) -> None:
        config = Architecture(**settings)
        encoder: Any = make_encoder(agent_space, config, own)
        hidden, width = hidden_layers(encoder.width, config)
        super().__init__(observation_space, width)
        for index, part in enumerate(encoder.parts):
            if isinstance(part, OneHot):  # SB3 has done that already
                encoder.parts[index] = nn.Flatten()
        self.encoder, self.hidden, self.settings, self.own = encoder, hidden, settings, own

    def forward(self, observations: Tree) -> torch.Tensor:
        return self.hidden(self.encoder(self.as_the_agent_sees(observations)))

    def as_the_agent_sees(self, obs: Tree) -> Tree:
        """Undo `VecTransposeImage` and, for a user's encoder, all of SB3's preprocessing."""

        def undone(x: torch.Tensor, space: gym.Space) -> torch.Tensor:
            x = x.movedim(1, 3) if x.ndim == 4 and x.shape[1:] != space.shape else x
            return _unprocessed(x, space) if isinstance(self.encoder, OwnEncoder) else x

        space: Any = self.encoder.space
        if isinstance(obs, dict):
            return {key: undone(x, space[key]) for key, x in obs.items()}
        return undone(obs, space)


class NormalisedPolicy(ActorCriticPolicy):
    """SB3's actor and critic, with the normalised hidden layers of a PPO that has `layer_norm`."""

    __module__ = AgentFeatures.__module__
    features_extractor: AgentFeatures

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()
        config = Architecture(**self.features_extractor.settings | _layer_settings(self))
        self.mlp_extractor.policy_net, _ = hidden_layers(self.features_dim, config)
        self.mlp_extractor.value_net, _ = hidden_layers(self.features_dim, config)


def _unprocessed(x: torch.Tensor, space: gym.Space) -> torch.Tensor:
    """The space's own values and dtype, from SB3's floats and one-hot rows."""
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
        parts = x.reshape(len(x), -1).split(sizes.tolist(), dim=1)
        x = torch.stack([part.argmax(1) for part in parts], dim=1).view(len(x), *space.shape or ())
    return x.to(torch.from_numpy(np.empty(0, space.dtype)).dtype)


def policy_class(agent: DQN | PPO) -> str | type[BasePolicy]:
    """The `policy` of the agent's model."""
    if agent.config.layer_norm and isinstance(agent.network, ActorCritic):
        return NormalisedPolicy
    is_dict = isinstance(agent.observation_space, gym.spaces.Dict)
    return "MultiInputPolicy" if is_dict else "MlpPolicy"


def policy_arguments(agent: DQN | PPO, channels_first: bool) -> dict[str, object]:
    """`policy_kwargs` for the agent's network, from SB3's own parts wherever they will do."""
    config, space = agent.config.architecture(), agent.observation_space
    normalised = config.layer_norm
    holds_hidden = normalised and isinstance(agent.network, QNetwork)
    standard = map(_is_standard, agent.network.encoder.parts, space_leaves(space))
    kind: type
    options: dict[str, object]
    if normalised or agent.own_encoder or not (channels_first and all(standard)):
        names = _ENCODER_SETTINGS + (_HIDDEN_SETTINGS if holds_hidden else ())
        settings = {name: getattr(config, name) for name in names}
        settings |= {"layer_norm": True} if normalised else {}
        kind, options = AgentFeatures, {"agent_space": space, "settings": settings}
        options |= {"own": agent.own_encoder} if agent.own_encoder else {}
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
        "net_arch": [] if holds_hidden else list(config.hidden),
        "activation_fn": _ACTIVATIONS[config.activation],
        "optimizer_kwargs": {"eps": agent.config.adam_eps},
    }


def network_settings(policy: Any) -> dict[str, object]:
    """The settings that give an agent the policy's network. `ValueError` if none do."""
    extractor, settings = extractors(policy)[0], _layer_settings(policy)
    if getattr(policy, "use_sde", False):
        raise ValueError("an agent has no state-dependent exploration (use_sde)")
    if not getattr(policy, "share_features_extractor", True) and list(extractor.parameters()):
        raise ValueError("an agent's actor and critic share one CNN (share_features_extractor)")
    return settings | _encoder_settings(extractor)


def extractors(policy: Any) -> list[Any]:
    """The features extractor, and after it a target network's."""
    networks = [policy.q_net, policy.q_net_target] if hasattr(policy, "q_net") else [policy]
    return [network.features_extractor for network in networks]


@torch.no_grad()
def copy_to_policy(agent: DQN | PPO, policy: BasePolicy) -> None:
    for ours, theirs in _networks(agent, policy):
        if isinstance(theirs.features_extractor, AgentFeatures):
            theirs.features_extractor.encoder.load_state_dict(ours.encoder.state_dict())
        for mine, other in _pairs(ours, theirs):
            _copy(mine, agent.optimizer, other, policy.optimizer)
        if _is_folded(ours):
            _fold(ours, theirs.q_net[-1])
    policy.set_training_mode(False)


@torch.no_grad()
def copy_from_policy(policy: BasePolicy, agent: DQN | PPO) -> None:
    for ours, theirs in _networks(agent, policy):
        for mine, other in _pairs(ours, theirs):
            _copy(other, policy.optimizer, mine, agent.optimizer)
        if _is_folded(ours):
            _unfold(theirs.q_net[-1], ours)
        if isinstance(theirs.features_extractor, AgentFeatures):
            ours.encoder.load_state_dict(theirs.features_extractor.encoder.state_dict())
        else:
            _take_inputs_alike(ours, theirs, agent.optimizer)


def _is_standard(part: nn.Module, space: gym.Space) -> bool:
    if not isinstance(part, CNN):
        return not (is_image_space(space) or getattr(part, "is_bytes", False))
    plain = bool(part.calibrated and part.scale == 1 / 255 and not part.background.any())
    alike = part.kind == "nature" and part.precision.setting == "float32"
    return plain and alike and is_image_space(space)


def _layer_settings(policy: Any) -> Settings:
    widths = policy.net_arch
    if isinstance(widths, dict):
        if widths.get("pi", []) != widths.get("vf", []):
            raise ValueError(f"an agent's actor and critic have equal layers, unlike {widths}")
        widths = widths.get("pi", [])
    names = {kind: name for name, kind in _ACTIVATIONS.items()}
    if policy.activation_fn not in names:
        raise ValueError(f"an agent's activation is ReLU or Tanh, not {policy.activation_fn}")
    return {"hidden": widths, "activation": names[policy.activation_fn]}


def _encoder_settings(extractor: nn.Module) -> dict[str, object]:
    if type(extractor) is AgentFeatures:
        return extractor.settings
    if type(extractor) not in (FlattenExtractor, NatureCNN, CombinedExtractor):
        raise ValueError(f"an agent has nothing like the extractor {type(extractor).__name__}")
    cnns = [module for module in extractor.modules() if isinstance(module, NatureCNN)]
    if not cnns:
        return {"network": "mlp"}
    plain = {"network": "nature", "center_pixels": False, "precision": "float32"}
    return plain | {"features": cnns[0].features_dim}


def _networks(agent: Any, policy: BasePolicy) -> list[tuple[Any, Any]]:
    if isinstance(agent.network, QNetwork):
        return [(agent.network, policy.q_net), (agent.target, policy.q_net_target)]
    return [(agent.network, policy)]


def _pairs(ours: QNetwork | ActorCritic, theirs: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The parameters that correspond one to one."""
    extractor = theirs.features_extractor
    is_ours = isinstance(extractor, AgentFeatures)
    modules: list[tuple[nn.Module, nn.Module]] = [
        (ours.encoder, extractor.encoder if is_ours else extractor)
    ]
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    if isinstance(ours, QNetwork):
        inside = is_ours and len(extractor.hidden)
        modules.append((ours.hidden, extractor.hidden if inside else theirs.q_net[:-1]))
        if not _is_folded(ours):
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


def _is_folded(network: QNetwork | ActorCritic) -> bool:
    """Whether SB3's one linear layer stands for several: dueling heads, or quantiles."""
    return isinstance(network, QNetwork) and (network.value is not None or network.count > 1)


def _fold(ours: QNetwork, layer: nn.Linear) -> None:
    # The mean of the heads is affine, so its values at zero and at the unit vectors determine it.
    points = torch.cat([torch.zeros(1, ours.width), torch.eye(ours.width)])
    values = ours.heads(points.to(ours.head.weight.device)).mean(1)
    layer.bias.copy_(values[0])
    layer.weight.copy_((values[1:] - values[0]).T)


def _unfold(layer: nn.Linear, ours: QNetwork) -> None:
    """Give dueling heads the values of SB3's one layer. SB3 never trains quantiles or streams."""
    for name, whole in layer.named_parameters():
        getattr(ours.head, name).copy_(whole)
        getattr(ours.value, name).copy_(whole.mean(0, keepdim=True))


def _copy(
    source: torch.Tensor,
    source_adam: torch.optim.Optimizer,
    target: torch.Tensor,
    target_adam: torch.optim.Optimizer,
) -> None:
    target.copy_(source.reshape(target.shape))
    held = source_adam.state.get(source)
    if held and type(source_adam) is torch.optim.Adam:
        state = {
            name: torch.empty_like(target).copy_(held[name].reshape(target.shape))
            for name in ("exp_avg", "exp_avg_sq")
        }
        device = target.device if target_adam.defaults["fused"] else "cpu"
        target_adam.state[target] = state | {"step": held["step"].to(device, copy=True)}


def _take_inputs_alike(ours: Any, theirs: Any, optimizer: torch.optim.Optimizer) -> None:
    """Make up for where the two libraries scale or order a picture's bytes differently."""
    start, space = 0, ours.encoder.space
    spaces = space_leaves(space), leaves_in(space, theirs.observation_space)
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


def _first_layers(network: QNetwork | ActorCritic) -> list[Any]:
    if isinstance(network, QNetwork):
        heads = [head for head in (network.head, network.value) if head is not None]
        return [network.hidden[0]] if network.hidden else heads
    if network.actor:
        return [network.actor[0], network.critic[0]]
    return [network.head.linear, network.value]
