"""One position of a game with its training targets. Saved buffers name this module."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from replaykit.snapshot import storable

Player = TypeVar("Player", bound=Hashable)


@storable
@dataclass(eq=False)  # `==` on arrays has no truth value
class Experience:
    """A position, the search's policy there, and the outcome for the player to move."""

    state: Any
    policy: Any
    value: float
    metadata: dict[str, Any] = field(default_factory=dict)


def game_experiences(
    states: Sequence[object],
    policies: Sequence[object],
    players: Sequence[Hashable],
    returns: Sequence[float] | Mapping[Player, float],
    *,
    metadata: Mapping[str, object] | None = None,
) -> list[Experience]:
    """Turn a finished game into experiences, each valued from its own player's side.

    Args:
        states: The position before each move. Copied, like the policies.
        policies: The search's policy in each position.
        players: Who was to move in each position. Turns need not alternate.
        returns: Each player's outcome: a sequence for players 0, 1, ..., or a mapping.
        metadata: Given to every experience, beside its `"move"` number and `"player"`.
    """
    if not len(states) == len(policies) == len(players):
        raise ValueError(
            f"got {len(states)} states, {len(policies)} policies and {len(players)} players: "
            "give one of each per move, and leave out the final position"
        )
    outcomes = _outcomes(returns)
    experiences = []
    for move, (state, policy, player) in enumerate(zip(states, policies, players, strict=True)):
        player = player.item() if hasattr(player, "item") else player
        if player not in outcomes:
            raise ValueError(f"returns has no outcome for player {player!r}, only {list(outcomes)}")
        notes = {**copy.deepcopy(dict(metadata or {})), "move": move, "player": player}
        experiences.append(Experience(_copy(state), _copy(policy), outcomes[player], notes))
    return experiences


def _outcomes(returns: Sequence[float] | Mapping[Player, float]) -> dict[Hashable, float]:
    try:
        pairs = returns.items() if isinstance(returns, Mapping) else enumerate(returns)
        outcomes: dict[Hashable, float] = {player: float(value) for player, value in pairs}
    except TypeError:
        raise ValueError(f"returns must hold one number per player, not {returns!r}") from None
    if not all(map(math.isfinite, outcomes.values())):
        raise ValueError(f"returns must be finite, not {returns!r}")
    return outcomes


def _copy(value: object) -> object:
    # A network's output would otherwise keep its whole autograd graph alive.
    return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)
