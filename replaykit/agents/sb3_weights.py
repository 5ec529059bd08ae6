"""The names under which saved Stable-Baselines3 models find an agent's layers. They never move."""

from replaykit.agents.swap.weights import AgentFeatures, NormalisedPolicy

__all__ = ["AgentFeatures", "NormalisedPolicy"]
