"""`FlagCheck`, which sees steps a chunk at a time and then says what contradicts itself."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from replaykit.flags.rules import RULES, UNFLAGGED, Evidence, Rule
from replaykit.flags.trace import Leaves, Rows, Trace, features, fingerprints
from replaykit.schema.tree import take_rows

_WINDOW = 2**15  # steps that are looked at together


@dataclasses.dataclass(frozen=True)
class Fault:
    """One way in which flags and data disagree, at `count` of the steps that were looked at."""

    kind: str
    message: str
    count: int
    first_id: int
    last_id: int


@dataclasses.dataclass
class _Tally:
    hits: int = 0
    sure: int = 0
    chances: int = 0
    count: int = 0
    first_id: int = 2**63
    last_id: int = -1

    def add(self, evidence: Evidence, ids: np.ndarray) -> None:
        steps = ids[evidence.hits if evidence.steps is None else evidence.steps]
        self.hits += int(evidence.hits.sum())
        self.sure += int((evidence.hits & evidence.sure).sum())
        self.chances += int(evidence.chances)
        self.count += len(steps)
        if len(steps):
            self.first_id = min(self.first_id, int(steps.min()))
            self.last_id = max(self.last_id, int(steps.max()))


class FlagCheck:
    """Compares flags with the continuity of observations, in a few megabytes of memory.

    Args:
        more: Rules to apply beside those that hold for any steps.
    """

    def __init__(self, more: Iterable[Rule] = ()) -> None:
        self._tallies = {rule: _Tally() for rule in (*RULES, *more, UNFLAGGED)}
        self._held: list[Rows] = []
        self._waiting = 0

    def add(
        self,
        ids: np.ndarray,
        obs: Leaves,
        action: Leaves,
        reward: np.ndarray,
        next_obs: Leaves | None,
        terminated: np.ndarray,
        truncated: np.ndarray,
        stream: np.ndarray | int = 0,
    ) -> None:
        """Look at more steps. Those of one `stream` must follow each other without a gap.

        `obs`, `action` and `next_obs` are lists of leaves, and `next_obs` has the dtypes of `obs`.
        """
        if not (count := len(ids)):
            return
        seen = features(obs, count)
        final, ends = np.zeros_like(seen), np.flatnonzero(terminated | truncated)
        if next_obs and len(ends):
            final[ends] = features([take_rows(leaf, ends) for leaf in next_obs], len(ends))
        rows = Rows(
            ids, np.full(count, stream), fingerprints(obs, count),
            fingerprints(next_obs or [], count), np.full(count, next_obs is not None),
            seen, final, fingerprints(action, count) == 0, reward == 0,
            terminated.copy(), truncated.copy(),
        )  # fmt: skip
        self._held.append(rows)
        self._waiting += count
        if self._waiting >= _WINDOW:
            self._judge()

    def faults(self) -> list[Fault]:
        """What was found. A fault can cause the pattern of another, so the first is the surest."""
        self._judge()
        return [
            Fault(rule.kind, rule.message, tally.count, tally.first_id, tally.last_id)
            for rule, tally in self._tallies.items()
            if (tally.sure or tally.hits >= rule.least) and tally.hits > rule.share * tally.chances
        ]

    def _judge(self) -> None:
        if self._held:
            trace = Trace(Rows.by_stream(self._held))
            for rule, tally in self._tallies.items():
                if evidence := rule.look(trace):
                    tally.add(evidence, trace.rows.id)
        self._held, self._waiting = [], 0
