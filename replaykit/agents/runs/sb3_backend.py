"""A run in which Stable-Baselines3 does the training, on replaykit's buffers."""

import contextlib
import functools
import math
from collections.abc import Generator, Iterator
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from replaykit.agents.agent import Agent
from replaykit.agents.config import AgentConfig
from replaykit.agents.data import describe
from replaykit.agents.dqn import DQN, DQNConfig
from replaykit.agents.ppo import PPO
from replaykit.agents.runs.backend import Backend, check_plain_data
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.swap import convert, weights

_STRETCH = 256  # transitions, at most, that SB3's DQN runs before the agent catches up
_NOT_IN_SB3 = ("quantiles", "munchausen", "streams")
_STATS = {
    "loss": "train/loss",
    "learning_rate": "train/learning_rate",
    "epsilon": "rollout/exploration_rate",
}


class SB3Backend(Backend):
    """Lets SB3 play and update for an agent, which keeps its clock, reports and checkpoints."""

    def settings(self, kind: type[Agent], config: AgentConfig, resume: bool) -> AgentConfig:
        if kind not in (DQN, PPO):
            raise ValueError(f"SB3 would train with its own algorithm, not with {kind.algorithm}")
        for name in _NOT_IN_SB3:
            if getattr(config, name, False):
                raise ValueError(
                    f"SB3's algorithms have no {name}: turn it off, or use --preset quick"
                )
        if isinstance(config, DQNConfig) and not resume:  # so that config.toml tells what ran
            return config.replace(dueling=False, double=config.double and config.prioritized)
        return config

    def check(self, agent: Agent) -> None:
        check_plain_data(agent, "--backend sb3")

    @contextlib.contextmanager
    def running(self, agent: Any, folder: RunFolder | None) -> Iterator[None]:
        model = _model_for(agent)
        if folder:
            folder.backend.write_text("sb3\n", encoding="utf-8")
        agent.rounds = functools.partial(_rounds, agent, model)
        try:
            yield
        finally:
            del agent.rounds


def _model_for(agent: DQN | PPO) -> BaseAlgorithm:
    is_dqn = isinstance(agent.config, DQNConfig)
    # Pictures stay as the environment has them, so that either backend can resume from the buffer.
    record = None if is_dqn else agent.buffer
    env = convert.as_vec_env(agent, agent.env, record=record, transpose=False)
    model: Any = convert.to_sb3(agent, env)
    model.set_logger(Logger(None, []))
    if is_dqn:
        agent.buffer = model.replay_buffer.buffer
        if model.learning_starts:
            model.learning_starts += agent.num_timesteps
    if agent.buffer is not None:
        describe(agent.buffer, agent.env)

    def follow_the_run(steps: int, _: int) -> None:  # SB3 would measure by one call of `learn`
        agent.num_timesteps = steps
        model._current_progress_remaining = 1 - agent.progress  # noqa: SLF001

    def count_update(*_: object) -> None:
        agent.updates += 1

    # SB3 has no public way to say where a model stands in its schedules.
    model._update_current_progress_remaining = follow_the_run  # noqa: SLF001
    model.policy.optimizer.register_step_post_hook(count_update)
    return model


def _rounds(agent: DQN | PPO, model: Any) -> Generator[None, None, None]:
    keeper, steps = _Scorekeeper(agent), agent.config.steps
    while True:
        stretch = max(1, min(_STRETCH, steps // 200, steps - agent.num_timesteps))
        model.learn(stretch, keeper, log_interval=None, reset_num_timesteps=False)
        logged = model.logger.name_to_value
        agent.stats |= {ours: float(logged[key]) for ours, key in _STATS.items() if key in logged}
        if "train/entropy_loss" in logged:
            agent.stats["entropy"] = -float(logged["train/entropy_loss"])
        if not math.isfinite(loss := agent.stats.get("loss", 0.0)):
            raise ValueError(f"SB3's loss is {loss} at step {agent.num_timesteps}")
        convert.take_state(model, agent)
        yield


class _Scorekeeper(BaseCallback):
    """Keeps the agent's scores, and measures the background of pictures as the agent would."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._agent = agent

    def _on_step(self) -> bool:
        ended = [info["episode"] for info in self.locals["infos"] if "episode" in info]
        self._agent.scores.extend([float(episode["r"]) for episode in ended])
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        extractors = weights.extractors(model.policy)
        first = extractors[0]
        if not isinstance(first, weights.AgentFeatures) or not first.encoder.needs_calibration:
            return
        if not isinstance(self._agent.config, DQNConfig):
            obs = next(model.rollout_buffer.get(model.batch_size)).observations
        elif model.num_timesteps > model.learning_starts:
            obs = model.replay_buffer.buffer.sample(model.batch_size).to(model.device).obs
        else:
            return
        for extractor in extractors:
            extractor.encoder.calibrate(extractor.as_the_agent_sees(obs))
