"""A run in which Stable-Baselines3 does the training, on replaykit's buffers."""

import contextlib
import functools
import math
from collections.abc import Generator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from replaykit._files import StrPath
from replaykit.agents.base import Agent
from replaykit.agents.config import AgentConfig, DQNConfig
from replaykit.agents.dqn import DQN
from replaykit.agents.replay import describe
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.progress import show_progress
from replaykit.agents.sb3 import swap
from replaykit.agents.sb3 import weights as sb3_weights
from replaykit.agents.training import open_agent, supervise
from replaykit.buffers import ReplayBuffer

_STRETCH = 256  # transitions, at most, that SB3's DQN runs before the agent catches up
_STATS = {
    "loss": "train/loss",
    "learning_rate": "train/learning_rate",
    "epsilon": "rollout/exploration_rate",
}


def train(
    config: AgentConfig,
    out: StrPath,
    *,
    resume: bool = False,
    buffer: ReplayBuffer | None = None,
    progress_bar: bool = False,
) -> Agent:
    """`replaykit.agents.train`, with SB3's algorithm in place of the agent's own."""
    if isinstance(config, DQNConfig) and not resume:  # so that config.toml tells what ran
        config = config.replace(dueling=False, double=config.double and config.prioritized)
    folder = RunFolder(out)
    with (
        folder.locked(),
        contextlib.closing(open_agent(config, folder, resume, buffer)) as agent,
        show_progress(quiet=not progress_bar) as show,
    ):
        model = _model_for(agent)
        folder.backend.write_text("sb3\n", encoding="utf-8")
        # The agent keeps its clock, reports and checkpoints, and lends out only its loop.
        vars(agent)["_iterate"] = functools.partial(_iterate, agent, model)
        supervise(agent, agent.learn, folder, [show])
        del vars(agent)["_iterate"]
    return agent


def _model_for(agent: Agent) -> Any:
    is_dqn = isinstance(agent, DQN)
    # Pictures stay as the environment has them, so that either backend can resume from the buffer.
    record = None if is_dqn else agent.buffer
    env = swap.as_vec_env(agent, agent.env, record=record, transpose=False)
    model: Any = swap.to_sb3(agent, env)
    model.set_logger(Logger(None, []))
    if is_dqn:
        agent.buffer = model.replay_buffer.buffer
        if model.learning_starts:
            model.learning_starts += agent.num_timesteps
    if agent.buffer is not None:
        describe(agent.buffer, agent.env)

    def follow_the_run(steps: int, _: int) -> None:  # SB3 would measure by one call of `learn`
        agent.num_timesteps = steps
        model._current_progress_remaining = 1 - agent.progress

    def count_update(*_: Any) -> None:
        agent.updates += 1

    model._update_current_progress_remaining = follow_the_run
    model.policy.optimizer.register_step_post_hook(count_update)
    return model


def _iterate(agent: Agent, model: Any) -> Generator[None, None, None]:
    follower, steps = _Follower(agent), agent.config.steps
    while True:
        stretch = max(1, min(_STRETCH, steps // 200, steps - agent.num_timesteps))
        model.learn(stretch, follower, log_interval=None, reset_num_timesteps=False)
        logged = model.logger.name_to_value
        agent.stats |= {ours: float(logged[key]) for ours, key in _STATS.items() if key in logged}
        if "train/entropy_loss" in logged:
            agent.stats["entropy"] = -float(logged["train/entropy_loss"])
        if not math.isfinite(loss := agent.stats.get("loss", 0.0)):
            raise ValueError(f"SB3's loss is {loss} at step {agent.num_timesteps}")
        swap.take_state(model, agent)
        yield


class _Follower(BaseCallback):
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
        extractors = sb3_weights.extractors(model.policy)
        first = extractors[0]
        if not isinstance(first, sb3_weights.AgentFeatures) or not first.encoder.needs_calibration:
            return
        if not isinstance(self._agent, DQN):
            obs = next(model.rollout_buffer.get(model.batch_size)).observations
        elif model.num_timesteps > model.learning_starts:
            obs = model.replay_buffer.buffer.sample(model.batch_size).to(model.device).obs
        else:
            return
        for extractor in extractors:
            extractor.encoder.calibrate(extractor.as_the_agent_sees(obs))
