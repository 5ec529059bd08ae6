"""The ways in which flags can contradict the data, each as a function of a `Trace`.

Much that looks odd is sound: a flag for a lost life, a `next_obs` that a reset overwrote, a
shuffled memory, a ball that is served again. So a rule asks for a pattern at most of the places
where it could show, and not for one odd step.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaykit.flags.trace import Trace, earlier, later

_MIN_PERIOD = 10  # steps; shorter periods are more often flicker than a time limit
_LONG_BLANK = 32  # steps
_MAX_ENVIRONMENTS = 1024
_SAMPLE = 64  # steps


class Evidence(NamedTuple):
    """A pattern shows at `hits`, of `chances` places where it could."""

    hits: np.ndarray
    chances: int
    sure: np.ndarray | bool = False  # the hits that need no second one
    steps: np.ndarray | None = None  # those at fault, if they are more than the hits


@dataclasses.dataclass(frozen=True)
class Rule:
    """A sign of one fault. It holds with `least` hits or more, at over `share` of the chances."""

    kind: str
    message: str
    look: Callable[[Trace], Evidence | None]
    least: int = 2
    share: float = 0.6


def _unfilled(trace: Trace) -> Evidence:
    rows = trace.rows
    zero = rows.obs == 0
    blank = zero & (rows.next_obs == 0) & rows.idle & rows.unrewarded
    if blank.all() or (zero & ~blank).any():  # zero may be a state, in which an agent can rest
        tail = np.logical_and.accumulate((blank & ~rows.truncated)[::-1])[::-1]
        return Evidence(tail & (tail.sum() >= _LONG_BLANK), 0)
    return Evidence(blank & (later(blank) | earlier(blank)), 0)


def _joined_elsewhere(trace: Trace) -> np.ndarray | bool:
    """The steps that go on in another row than the next, shuffled or with environments in turn."""
    rows, moves, half = trace.rows, trace.jump & ~trace.still, len(trace.ended) // 2
    if trace.is_varied:
        return moves & np.isin(rows.next_obs, rows.obs)
    if len(sample := np.flatnonzero(moves[:half])[:_SAMPLE, None]) < _SAMPLE:
        return False
    lags = np.arange(2, min(half, _MAX_ENVIRONMENTS))
    shares = (rows.next_obs[sample] == rows.obs[sample + lags]).mean(axis=0)
    return shares.max() > 0.8 and rows.next_obs == later(rows.obs, lags[shares.argmax()])


def _inverted(trace: Trace) -> Evidence | None:
    joined = trace.joined | (trace.mostly_ends and _joined_elsewhere(trace))
    if (~trace.ended & joined).sum() > (~trace.ended & trace.jump & ~joined).sum():
        return None
    return Evidence(trace.ended & joined, trace.followed.sum())


def _inverted_by_distance(nearer: float, trace: Trace) -> Evidence | None:
    """Endings after which the next `obs` is `nearer` times as near as any other usually is."""
    if not trace.mostly_ends:
        return None
    near = trace.followed & ~trace.jump & (trace.change < trace.apart / nearer)
    return Evidence(trace.ended & near, trace.followed.sum())


def _interleaved(trace: Trace) -> Evidence | None:
    """Rows that are like the one a fixed number of rows on, and unlike all those between."""
    count = len(trace.ended)
    if trace.rows.has_next.any() or not trace.is_varied:
        return None
    sample = np.arange(0, count // 2, count // 512 + 1)
    for lag in range(1, min(count // 8, _MAX_ENVIRONMENTS) + 1):
        distance = np.median(trace.distance(sample + lag, sample))
        if distance < trace.apart / 2:
            # Two rows alternate in sound data too: a flicker, or a board seen by either player.
            found = lag > 2 and distance < trace.apart / 3
            return Evidence(trace.followed & found, trace.followed.sum())
    return None


def _swapped(trace: Trace) -> Evidence | None:
    rows = trace.rows
    backwards = trace.followed & rows.has_next & (rows.obs == later(rows.next_obs))
    if 2 * (backwards & trace.ended).sum() > trace.ended.sum():  # the newest step is first
        return None
    moves = trace.followed & ~trace.ended & ~trace.still
    return Evidence(backwards & trace.jump & moves, moves.sum())


def _unmoved(trace: Trace) -> Evidence:
    changes = trace.followed & trace.known & (trace.rows.obs != later(trace.rows.obs))
    return Evidence(changes & trace.still, changes.sum())


def _skipping(trace: Trace) -> Evidence | None:
    rows = trace.rows
    if trace.is_ordered:
        return None
    # With two environments in turn, the row after the next would be the nearer one.
    farther = trace.distance(later(np.arange(len(rows.id)), 2)) > trace.change
    return Evidence(trace.jump & (rows.next_obs == later(rows.obs, 2)) & farther, trace.jump.sum())


def _beside_breaks(trace: Trace, flag: np.ndarray, suspect: np.ndarray, by: int) -> Evidence | None:
    """The `suspect` flags after which the steps go on, though they break `by` rows later."""
    if not trace.is_ordered or trace.mostly_ends:
        return None
    runs = flag & ~earlier(flag) & trace.followed & earlier(trace.followed)
    beside = later(trace.leap, by) | (trace.joined & later(trace.jump, by))
    hits = flag & suspect & trace.goes_on & beside
    return Evidence(hits, runs.sum(), later(trace.jump & ~trace.ended, by))


def _late(name: str, trace: Trace) -> Evidence | None:
    return _beside_breaks(trace, getattr(trace.rows, name), trace.ended, -1)


def _early(name: str, trace: Trace) -> Evidence | None:
    only_resets = trace.joined & trace.rows.unrewarded
    return _beside_breaks(trace, getattr(trace.rows, name), ~later(trace.ended | only_resets), 1)


def _repeated(name: str, trace: Trace) -> Evidence | None:
    # D4RL's mazes are terminal for as long as the goal is held, up to a timeout.
    flag = trace.rows.truncated if name == "truncated" else trace.ended & ~trace.rows.truncated
    return _beside_breaks(trace, getattr(trace.rows, name), flag & later(flag), 1)


def _misplaced(trace: Trace) -> Evidence | None:
    hits, lost = trace.ended & trace.joined & ~trace.leap, (trace.jump & ~trace.ended).sum()
    if not trace.is_ordered or 2 * lost < max(hits.sum(), 4):
        return None
    return Evidence(hits, (trace.ended & trace.followed).sum())


def _late_actions(trace: Trace) -> Evidence | None:
    rows = trace.rows
    first = ~earlier(trace.followed) | earlier(trace.ended)
    if rows.unrewarded.all() or 50 * (rows.idle & ~first).sum() >= (~first).sum():
        return None
    return Evidence(first & rows.idle & rows.unrewarded & ~rows.has_next, first.sum())


def _reset_steps(trace: Trace) -> Evidence:
    rows = trace.rows
    zero, flagged = rows.unrewarded, earlier(trace.ended)
    goes_on = earlier(trace.followed & rows.has_next) & (rows.obs == earlier(rows.next_obs))
    possible = zero & goes_on & ~trace.ended
    endings = (trace.ended & trace.followed).sum()
    if 3 * zero.sum() > len(zero):  # a reward of zero says nothing here
        steps = possible & flagged
        return Evidence(steps & trace.leap, endings, steps=steps)
    gaps = np.diff(np.flatnonzero(possible), prepend=-1)
    regular = np.zeros_like(zero)
    regular[possible] = (gaps > 2 * _MIN_PERIOD) & ((gaps == later(gaps)) | (gaps == earlier(gaps)))
    hits = possible & (regular | trace.leap | (flagged & ~earlier(trace.leap)))
    return Evidence(
        hits, max(zero.sum(), endings), flagged & (trace.leap | (len(zero) > 100)), possible
    )


def _hidden_resets(trace: Trace) -> Evidence | None:
    """Leaps that come a fixed number of steps into an episode, as those of a time limit do."""
    hidden = trace.leap & ~trace.ended & ~trace.jump
    if hidden.sum() < 2:
        return None
    last = trace.rows.terminated | trace.breaks | ~trace.followed
    row = np.arange(len(last))
    start = np.maximum.accumulate(np.where(earlier(last), row, 0))
    age = row - start + 1
    period = int(np.bincount(age[hidden]).argmax())
    hits = hidden & (age == period)
    limits = age[trace.rows.truncated & trace.breaks]
    if 2 * np.count_nonzero(limits % period) > len(limits):  # the real time limit is another
        return None
    # An event within every episode also has its fixed time, but leads to nothing like a start.
    recurs = (hits & later(last & (age == period), period)).any()
    returns = later(trace.distance(earlier(start))) < trace.change / 2
    if period < _MIN_PERIOD or not (recurs or 2 * returns[hits].sum() > hits.sum()):
        return None
    return Evidence(hits, max((age == period).sum(), hidden.sum()))


def _wrong_cuts(trace: Trace) -> Evidence:
    at_ends = trace.change[trace.ended & trace.leap]
    large = trace.leap & (trace.change > (0.8 * np.median(at_ends) if len(at_ends) else 0))
    hits = ((trace.jump & trace.is_ordered) | large) & ~trace.ended
    return Evidence(hits, (trace.ended & trace.breaks).sum(), trace.jump)


def _shifted_offsets(trace: Trace) -> Evidence:
    """Find resets inside a step, where a wrong offset puts them if final observations are kept."""
    seams, gap = trace.ended & trace.jump, trace.gap()
    nearby = np.any([later(trace.leap & ~trace.ended, by) for by in (-3, -2, -1, 1, 2, 3)], axis=0)
    inside = nearby | (trace.leap & (gap < trace.change / 2))
    return Evidence(seams & inside & (gap < trace.large), seams.sum())


def _unflagged(trace: Trace) -> Evidence:
    return Evidence(trace.jump & ~trace.ended, 0)


_INVERTED = (
    "most steps are flagged as endings, yet the next step goes on from them: "
    'the flag looks like a mask that is 1 for "goes on"'
)
UNFLAGGED = Rule(
    "unflagged_resets",
    "obs is not the last next_obs, yet no flag ended the episode: a lost flag, a lost step, "
    "or several environments in one stream",
    _unflagged,
    least=1,
)
# These two are for endings that do not come from flags, and may be wrong as a whole.
WRONG_CUTS = Rule(
    "wrong_cuts",
    "the observations break off inside episodes of the stated length",
    _wrong_cuts,
    share=0.4,
)
SHIFTED_OFFSETS = Rule(
    "shifted_offsets",
    "the observations leap beside where each episode is said to end: it is shifted by a row",
    _shifted_offsets,
)
# A fault can cause the pattern of a later rule, so the first that holds is the one to report.
RULES = (
    Rule(
        "unfilled_rows",
        "obs, action and reward are all zeros: these look like rows that were never filled",
        _unfilled,
    ),
    Rule(
        "swapped_observations",
        "each obs is the next_obs of the step after it: the two are swapped, or the steps reversed",
        _swapped,
        least=3,
    ),
    Rule(
        "constant_observations",
        "next_obs always equals obs, though obs changes: is one array being reused?",
        _unmoved,
        least=3,
        share=0.95,
    ),
    Rule(
        "skipped_observations",
        "each next_obs is the obs two steps on: it is shifted by a row, or spans several steps",
        _skipping,
        least=3,
        share=0.5,
    ),
    Rule(
        "interleaved_rows",
        "the rows take turns among several environments, so the next row is not the next_obs: "
        "put the environments one after another, or add next_obs",
        _interleaved,
        least=100,
    ),
    Rule("inverted_flags", _INVERTED, _inverted, least=3, share=0.5),
    Rule("inverted_flags", _INVERTED, functools.partial(_inverted_by_distance, 2), 8, 0.5),
    Rule("inverted_flags", _INVERTED, functools.partial(_inverted_by_distance, 1), 100, 0.65),
    *(
        Rule(kind, f"the flags are {message}", functools.partial(look, name))
        for kind, look, message in (
            ("late_flags", _late, "one row late: they mark the first step of an episode"),
            ("repeated_flags", _repeated, "set on several last steps of an episode, and split it"),
            ("early_flags", _early, "one row early: the observations break off a row after each"),
        )
        for name in ("terminated", "truncated")
    ),
    Rule(
        "misplaced_flags",
        "the steps go on where a flag is set, and break off where none is",
        _misplaced,
        share=0.9,
    ),
    Rule(
        "late_actions",
        "every episode starts with an action and a reward of zero, as a row for the reset does: "
        "actions and rewards look one row late",
        _late_actions,
        least=3,
        share=0.99,
    ),
    Rule(
        "reset_steps",
        "these steps only reset the environment, and their action was never played: leave out "
        "the step that a vector environment takes after each ending",
        _reset_steps,
    ),
    Rule(
        "hidden_resets",
        "the observations leap at regular intervals, where no flag is set: "
        "these steps look like resets at a time limit",
        _hidden_resets,
        least=3,
    ),
)
