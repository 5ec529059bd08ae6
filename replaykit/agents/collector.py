"""Filling a rollout buffer from any vector environment and any torch actor-critic."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import nn
from torch.distributions import Categorical, Distribution

from replaykit.agents.networks.distributions import first_action, to_env_action
from replaykit.agents.networks.inputs import to_tensors
from replaykit.agents.player import Player, first_real
from replaykit.agents.seeding import derive_seed, seeded_torch
from replaykit.agents.torch_state import evaluating
from replaykit.buffers import RolloutBuffer
from replaykit.schema.tree import Tree

_ARRAYS = ("reward", "value", "next_value", "log_prob", "terminated", "truncated", "mask")


class RolloutCollector:
    """Plays `horizon` steps of every environment at each call of `collect`.

    `model(obs)` takes tensors in the observation space's dtype and returns a
    `torch.distributions.Distribution` (or logits, for Discrete actions) and each row's value.
    Box actions are stored as sampled, and clipped to their bounds for the environment. The model
    plays in eval mode, and then gets its mode back. With `terminal_on_life_loss`, a step at which
    `info["lives"]` falls is stored as terminated, though the game goes on. `choose(obs, actions)`
    may return other actions than those that were drawn, which are then played and stored.

    Attributes:
        collections: Rollouts completed.
        env_steps: Steps of single environments in them, reset steps included.
        transitions: Those steps that were not resets.
        seed_position: Vector steps in them. With `seed`, it decides the next actions.
    """

    def __init__(
        self,
        env: VectorEnv,
        model: nn.Module,
        horizon: int,
        *,
        seed: int = 0,
        device: str | torch.device = "cpu",
        terminal_on_life_loss: bool = False,
        choose: Callable[[Tree, np.ndarray], np.ndarray] | None = None,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise ValueError(f"env must be a Gymnasium VectorEnv, not {type(env).__name__}")
        if horizon < 1:
            raise ValueError(f"horizon must be at least 1, not {horizon}")
        self.env, self.model, self.horizon, self.seed = env, model, horizon, seed
        self.device = torch.device(device)
        self.collections = self.env_steps = self.transitions = self.seed_position = 0
        self._player = Player(env, terminal_on_life_loss=terminal_on_life_loss)
        self._choose, self._needs_reset = choose, True

    def collect(self, buffer: RolloutBuffer, *, limit: int | None = None) -> list[float]:
        """Replace what `buffer` holds with a rollout; return the returns of episodes that ended.

        `limit` ends it early, at that many transitions. After any error the buffer is empty,
        the counters are as they were, and the next call starts with a reset.
        """
        self._check(buffer)
        if limit is not None and limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        needs_reset, self._needs_reset = self._needs_reset, True
        buffer.clear()
        try:
            with evaluating(self.model):
                if needs_reset:
                    self._player.reset(derive_seed(self.seed, self.seed_position, 1))
                returns = self._play(buffer, limit or self.horizon * self.env.num_envs)
        except BaseException:
            buffer.clear()
            raise
        self._needs_reset = False
        self.collections += 1
        self.seed_position += len(buffer)
        self.env_steps += len(buffer) * self.env.num_envs
        self.transitions += int(buffer.mask[: len(buffer)].sum())
        return returns

    def _play(self, buffer: RolloutBuffer, limit: int) -> list[float]:
        returns: list[float] = []
        for t in range(self.horizon):
            action, log_prob, value = self._act(self.seed_position + t)
            step = self._player.step(to_env_action(action, self.env.single_action_space))
            returns += self._player.returns
            mask = first_real(step, limit).real
            limit -= int(mask.sum())
            # The next step's value serves as this one's next value, unless an episode was cut
            # short or there is no next step: only then is the model asked a second time.
            ask = step.truncated.any() or t == self.horizon - 1 or limit == 0
            next_value = self._evaluate(step.next_obs)[1] if ask else np.zeros_like(value)
            buffer.add(
                *(step.obs, action, step.reward, step.terminated, step.truncated),
                value=value,
                log_prob=log_prob,
                next_value=np.where(step.terminated, 0, next_value),
                mask=mask,
            )
            if t:
                going = ~(buffer.terminated[t - 1] | buffer.truncated[t - 1])
                buffer.next_value[t - 1, going] = value[going]
            if limit == 0:
                break
        return returns

    def _act(self, position: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        space, rows = self.env.single_action_space, self.env.num_envs
        with seeded_torch(derive_seed(self.seed, position)):
            distribution, value = self._evaluate(self._player.obs)
            sample = distribution.sample()
            if sample.shape != (shape := (rows, *(space.shape or ()))):
                raise ValueError(
                    f"the model's actions have shape {tuple(sample.shape)}, but {rows} "
                    f"environments with action space {space} need {shape}"
                )
            action = (sample.cpu().numpy() + first_action(space)).astype(space.dtype)
            if self._choose:
                drawn = to_env_action(action, space)
                chosen = self._choose(self._player.obs, drawn.copy())
                if (changed := chosen != drawn).any():  # the others stay as sampled, unclipped
                    action = np.where(changed, chosen, action).astype(space.dtype)
                    sample = torch.as_tensor(action - first_action(space)).to(sample)
        log_prob = distribution.log_prob(sample).reshape(rows, -1).sum(1).float().cpu().numpy()
        return action, log_prob, value

    def _evaluate(self, obs: Tree) -> tuple[Distribution, np.ndarray]:
        policy, value = self.model(to_tensors(obs, self.device))
        if isinstance(policy, torch.Tensor):
            policy = Categorical(logits=policy)
        choices = getattr(self.env.single_action_space, "n", None)
        if isinstance(policy, Categorical) and policy.param_shape[-1] != (choices or 0) > 0:
            raise ValueError(
                f"the model chooses among {policy.param_shape[-1]} actions, "
                f"but the action space has {choices}"
            )
        if value.numel() != self.env.num_envs:
            raise ValueError(
                f"the model's values have shape {tuple(value.shape)}, not ({self.env.num_envs},)"
            )
        values = value.reshape(-1).float().cpu().numpy()
        if not np.isfinite(values).all():
            raise ValueError("the model's values are not finite: look for NaN in the observations")
        return policy, values

    def _check(self, buffer: RolloutBuffer) -> None:
        env, shape = self.env, (self.horizon, self.env.num_envs)
        for name, held, wanted in (
            ("horizon", buffer.horizon, self.horizon),
            ("number of environments", buffer.num_envs, env.num_envs),
            ("observation space", buffer.observation_space, env.single_observation_space),
            ("action space", buffer.action_space, env.single_action_space),
            *((f"storage shape of {a}", getattr(buffer, a).shape, shape) for a in _ARRAYS),
        ):
            if held != wanted:
                raise ValueError(f"the buffer's {name} is {held}, but the collector's is {wanted}")
        for tensor in itertools.chain(self.model.parameters(), self.model.buffers()):
            held = tensor.device
            if held.type != self.device.type or self.device.index not in (None, held.index or 0):
                raise ValueError(
                    f"the model's device is {held}, but the collector's is {self.device}"
                )
