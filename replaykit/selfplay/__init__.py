"""Experiences, board symmetries and batches for AlphaZero-style training."""

from replaykit.selfplay.batch import ExperienceBatch, collate
from replaykit.selfplay.experience import Experience, game_experiences
from replaykit.selfplay.symmetry import apply_symmetry, random_mirror, random_symmetry

__all__ = [
    "Experience",
    "ExperienceBatch",
    "apply_symmetry",
    "collate",
    "game_experiences",
    "random_mirror",
    "random_symmetry",
]
