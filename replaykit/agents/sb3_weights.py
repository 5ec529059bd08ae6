"""The name under which saved Stable-Baselines3 models find an agent's encoder. It never moves."""

from replaykit.agents.swap.weights import AgentFeatures

__all__ = ["AgentFeatures"]
