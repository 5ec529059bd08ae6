"""The reference agents, and what trains, scores and feeds them."""

from replaykit.agents.agent import from_sb3, load_agent
from replaykit.agents.collector import RolloutCollector
from replaykit.agents.config import DQNConfig, PPOConfig
from replaykit.agents.dqn import DQN
from replaykit.agents.evaluate import evaluate
from replaykit.agents.ppo import PPO
from replaykit.agents.runs.progress import Progress
from replaykit.agents.runs.train import train, train_and_score

__all__ = [
    "DQN",
    "PPO",
    "DQNConfig",
    "PPOConfig",
    "Progress",
    "RolloutCollector",
    "evaluate",
    "from_sb3",
    "load_agent",
    "train",
    "train_and_score",
]
