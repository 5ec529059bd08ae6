"""SB3's DQN, SAC and TD3, trained from prioritized replay."""

import collections
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from stable_baselines3 import DQN, SAC, TD3, her
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.utils import polyak_update

from replaykit.sb3.her import HerReplayBuffer, PrioritizedHerReplayBuffer
from replaykit.sb3.replay import PrioritizedReplayBuffer, PrioritizedSamples, ReplayBuffer

Logs = dict[str, list[float]]


class _Prioritized(OffPolicyAlgorithm):
    """The buffer, the beta schedule and the training loop. Subclasses make one update."""

    def __init__(self, *args: Any, alpha: float = 0.6, beta: float = 0.4, **kwargs: Any) -> None:
        kind = kwargs.get("replay_buffer_class")
        if kind not in (None, HerReplayBuffer) and not _is_prioritized(kind):
            raise ValueError(
                f"{type(self).__name__} needs a prioritized buffer, not {kind}: leave "
                "replay_buffer_class out, or pass replaykit.sb3.HerReplayBuffer for hindsight"
            )
        self.alpha, self.beta = alpha, beta
        super().__init__(*args, **kwargs)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        buffer = self.replay_buffer
        if not isinstance(buffer, PrioritizedReplayBuffer):
            raise ValueError(f"replay_buffer must be prioritized, not a {type(buffer).__name__}")
        first_beta = self._buffer_options()["beta"]
        buffer.buffer.beta = 1 - (1 - first_beta) * np.clip(self._current_progress_remaining, 0, 1)
        self.policy.set_training_mode(True)
        self._update_learning_rate(self._optimizers())
        logs: Logs = collections.defaultdict(list)
        for step in range(gradient_steps):
            batch = buffer.sample(batch_size or self.batch_size, env=self._vec_normalize_env)
            self._n_updates += 1
            buffer.update_priorities(batch.ids, self._update(batch, step, logs))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/beta", buffer.buffer.beta)
        for name, values in logs.items():
            self.logger.record(f"train/{name}", np.mean(values))

    def load_replay_buffer(
        self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Load a saved replaykit buffer, prioritized or not, under this model's settings."""
        before = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            self.replay_buffer = self._fitted(self.replay_buffer)
        except BaseException:
            self.replay_buffer = before
            raise

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None and isinstance(self.replay_buffer, ReplayBuffer):
            self.replay_buffer.reseed(seed)

    def _excluded_save_params(self) -> list[str]:
        # Left out, so that a stock algorithm can load the file and train with its own buffer.
        # That would not take our buffer's options, so with any of those the class stays.
        ours = self.replay_buffer_kwargs.keys() - {"handle_timeout_termination"}
        is_default = self.replay_buffer_class is PrioritizedReplayBuffer and not ours
        return super()._excluded_save_params() + ["replay_buffer_class"] * is_default

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        raise NotImplementedError

    def _update(self, batch: PrioritizedSamples, step: int, logs: Logs) -> torch.Tensor:
        """Make gradient step number `step` of this call, and return the absolute TD errors."""
        raise NotImplementedError

    def _setup_model(self) -> None:
        kind = self._buffer_class()
        if not issubclass(kind, HerReplayBuffer):  # a file may name a stock algorithm's class
            self.replay_buffer_class = kind
        given, names = (self.n_steps, self.replay_buffer_class), set(self.replay_buffer_kwargs)
        # SB3 would warn that a custom buffer does not get n_steps. This one does.
        self.replay_buffer_kwargs = self._buffer_options()
        self.n_steps, self.replay_buffer_class = 1, kind
        try:
            super()._setup_model()
        finally:
            self.n_steps, self.replay_buffer_class = given
            options = self.replay_buffer_kwargs  # in which the buffer has made `path` absolute
            self.replay_buffer_kwargs = {name: options[name] for name in names & options.keys()}
        if isinstance(self.replay_buffer, PrioritizedReplayBuffer):
            self.replay_buffer.has_learner = True

    def _buffer_class(self) -> Any:
        kind = self.replay_buffer_class
        if _is_prioritized(kind):
            return kind
        is_hindsight = isinstance(kind, type) and issubclass(kind, her.HerReplayBuffer)
        return PrioritizedHerReplayBuffer if is_hindsight else PrioritizedReplayBuffer

    def _buffer_options(self) -> dict[str, Any]:
        names = "alpha", "beta", "n_steps", "gamma"
        return {name: getattr(self, name) for name in names} | self.replay_buffer_kwargs

    def _fitted(self, loaded: object) -> PrioritizedReplayBuffer:
        if not isinstance(loaded, ReplayBuffer):
            raise ValueError(
                f"the file holds SB3's own {type(loaded).__name__}: run replaykit convert on it, "
                "and give the result to model.replay_buffer.merge"
            )
        options, kind = self._buffer_options(), self._buffer_class()
        buffer: Any = loaded
        is_hindsight = issubclass(kind, HerReplayBuffer)
        is_same_kind = isinstance(loaded, HerReplayBuffer) == is_hindsight
        if getattr(loaded.buffer, "alpha", None) != options["alpha"] or not is_same_kind:
            spaces = self.observation_space, self.action_space
            options |= {"env": self.env} if is_hindsight else {}
            options.pop("path", None)  # as with SB3's algorithms, what is loaded is in memory
            buffer = kind(
                self.buffer_size, *spaces, device=self.device, n_envs=self.n_envs, **options
            )
            buffer.merge(loaded)
        buffer.n_steps, buffer.gamma = options["n_steps"], options["gamma"]
        buffer.has_learner = True
        return buffer

    def _target(self, batch: PrioritizedSamples, next_value: torch.Tensor) -> torch.Tensor:
        discounts = self.gamma if batch.discounts is None else batch.discounts
        return batch.rewards + (1 - batch.dones) * discounts * next_value


class PrioritizedDQN(_Prioritized, DQN):
    """SB3's `DQN`, with its arguments, drawing each transition by its last TD error.

    Args:
        alpha: How much priorities count; 0 is uniform replay.
        beta: How far the loss's weights undo the uneven draws. It rises to 1 during `learn`.
        double_q: Let the online network choose the next action and the target network value it.
    """

    def __init__(self, *args: Any, double_q: bool = False, **kwargs: Any) -> None:
        self.double_q = double_q
        super().__init__(*args, **kwargs)

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.policy.optimizer]

    def _update(self, batch: PrioritizedSamples, step: int, logs: Logs) -> torch.Tensor:
        with torch.no_grad():
            next_q = self.q_net_target(batch.next_observations)
            chooser = self.q_net(batch.next_observations) if self.double_q else next_q
            target = self._target(batch, next_q.gather(1, chooser.argmax(1, keepdim=True)))
        q = self.q_net(batch.observations).gather(1, batch.actions.long())
        loss = (batch.weights * F.smooth_l1_loss(q, target, reduction="none")).mean()
        logs["loss"].append(_descend(self.policy.optimizer, loss, self.max_grad_norm))
        return (q.detach() - target).abs()


class PrioritizedSAC(_Prioritized, SAC):
    """SB3's `SAC`, with its arguments and the `alpha` and `beta` of `PrioritizedDQN`.

    The weights apply to the critics' loss. A priority is the critics' mean absolute TD error.
    """

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        optimizers = self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer
        return [optimizer for optimizer in optimizers if optimizer is not None]

    def _update(self, batch: PrioritizedSamples, step: int, logs: Logs) -> torch.Tensor:
        if self.use_sde:
            self.actor.reset_noise()
        action, log_prob = self.actor.action_log_prob(batch.observations)
        temperature = self._tune_temperature(log_prob.detach(), logs)
        with torch.no_grad():
            next_action, next_log_prob = self.actor.action_log_prob(batch.next_observations)
            next_q = _lowest(self.critic_target(batch.next_observations, next_action))
            target = self._target(batch, next_q - temperature * next_log_prob[:, None])
        errors = _fit_critics(self.critic, batch, target, 0.5, logs)
        loss = temperature * log_prob[:, None] - _lowest(self.critic(batch.observations, action))
        logs["actor_loss"].append(_descend(self.actor.optimizer, loss.mean()))
        if step % self.target_update_interval == 0:
            polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        return errors

    def _tune_temperature(self, log_prob: torch.Tensor, logs: Logs) -> torch.Tensor:
        """The entropy coefficient for this update; a learnt one then takes its own step."""
        if self.ent_coef_optimizer is None or self.log_ent_coef is None:
            temperature = self.ent_coef_tensor
        else:
            temperature = self.log_ent_coef.detach().exp()
            loss = -(self.log_ent_coef * (log_prob + float(self.target_entropy))).mean()
            logs["ent_coef_loss"].append(_descend(self.ent_coef_optimizer, loss))
        logs["ent_coef"].append(temperature.item())
        return temperature


class PrioritizedTD3(_Prioritized, TD3):
    """SB3's `TD3`, with its arguments, prioritized as `PrioritizedSAC` is."""

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.actor.optimizer, self.critic.optimizer]

    def _update(self, batch: PrioritizedSamples, step: int, logs: Logs) -> torch.Tensor:
        with torch.no_grad():
            noise = torch.empty_like(batch.actions).normal_(0, self.target_policy_noise)
            noise.clamp_(-self.target_noise_clip, self.target_noise_clip)
            next_action = (self.actor_target(batch.next_observations) + noise).clamp(-1, 1)
            next_q = _lowest(self.critic_target(batch.next_observations, next_action))
        errors = _fit_critics(self.critic, batch, self._target(batch, next_q), 1.0, logs)
        if self._n_updates % self.policy_delay == 0:
            q = self.critic.q1_forward(batch.observations, self.actor(batch.observations))
            logs["actor_loss"].append(_descend(self.actor.optimizer, -q.mean()))
            self._follow_online_networks()
        return errors

    def _follow_online_networks(self) -> None:
        for online, target in ((self.critic, self.critic_target), (self.actor, self.actor_target)):
            polyak_update(online.parameters(), target.parameters(), self.tau)
        polyak_update(
            self.critic_batch_norm_stats + self.actor_batch_norm_stats,
            self.critic_batch_norm_stats_target + self.actor_batch_norm_stats_target,
            1.0,
        )


def _is_prioritized(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, PrioritizedReplayBuffer)


def _lowest(values: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat(tuple(values), dim=1).min(dim=1, keepdim=True).values


def _fit_critics(
    critic: ContinuousCritic,
    batch: PrioritizedSamples,
    target: torch.Tensor,
    scale: float,
    logs: Logs,
) -> torch.Tensor:
    """One step on the critics' weighted squared errors. Returns their mean absolute error."""
    errors = torch.cat(critic(batch.observations, batch.actions), dim=1) - target
    loss = scale * (batch.weights * errors.square()).mean(dim=0).sum()
    logs["critic_loss"].append(_descend(critic.optimizer, loss))
    return errors.detach().abs().mean(dim=1)


def _descend(
    optimizer: torch.optim.Optimizer, loss: torch.Tensor, max_norm: float | None = None
) -> float:
    optimizer.zero_grad()
    loss.backward()
    if max_norm is not None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)
    optimizer.step()
    return loss.item()
