"""The reference agents, the base classes of your own, and what trains and scores them."""

from replaykit.agents.agent import Agent, from_sb3, load_agent
from replaykit.agents.collector import RolloutCollector
from replaykit.agents.config import AgentConfig
from replaykit.agents.dqn import DQN, DQNConfig
from replaykit.agents.evaluate import evaluate
from replaykit.agents.networks.augment import random_shift
from replaykit.agents.off_policy import OffPolicyAgent, OffPolicyConfig
from replaykit.agents.ppo import PPO, PPOConfig
from replaykit.agents.runs.progress import Progress
from replaykit.agents.runs.train import train, train_and_score
from replaykit.agents.settings import setting

__all__ = [
    "DQN",
    "PPO",
    "Agent",
    "AgentConfig",
    "DQNConfig",
    "OffPolicyAgent",
    "OffPolicyConfig",
    "PPOConfig",
    "Progress",
    "RolloutCollector",
    "evaluate",
    "from_sb3",
    "load_agent",
    "random_shift",
    "setting",
    "train",
    "train_and_score",
]
