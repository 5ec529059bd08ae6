"""The check of flags, on the steps that a buffer holds."""

import threading

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.flags.check import Fault, FlagCheck
from replaykit.flags.rules import UNFLAGGED

MAX_BYTES = 2**27  # of decoded steps
MAX_STEPS = 2**18

_AROUND = np.arange(-8, 9)
_VIEWER_CHECKS = "constant_observations"  # there it names the part of the observation


def check_buffer(buffer: ReplayBuffer, *, stop: threading.Event | None = None) -> list[Fault]:
    """Where the flags of `buffer` contradict its data. The buffer may be written to meanwhile.

    Resets without a flag are counted on every step. For the rest, a large buffer is judged by its
    newest steps and by those around a sample of its endings. Setting `stop` raises
    `InterruptedError`.
    """
    reader = Reader(buffer)
    with reader.held():
        if not len(buffer):
            return []
        ids, marks, schema = reader.ids(), reader.marks(), reader.schema
        names = "stream", "reward", "terminated", "truncated"
        stream, reward, terminated, truncated = map(buffer.column, names)
    order, ended = np.argsort(stream, kind="stable"), terminated | truncated
    telling = ended | marks.unflagged | ((reward == 0) & (np.mean(reward == 0) < 0.1))
    places = _chosen(telling[order], min(MAX_STEPS, max(MAX_BYTES // reader.step_bytes, 64)))
    rows = order[places]
    # A gap in the sample, or an episode that was closed by hand, is no break in the data.
    closed = (marks.starts & ~marks.unflagged)[rows[1:]] & ~ended[rows[:-1]]
    parted = (np.diff(places) > 1) | (np.diff(stream[rows]) != 0) | closed
    stretch, check = np.cumsum(np.append(0, parted)), FlagCheck()
    for chunk in reader.chunks(len(rows)):
        if stop and stop.is_set():
            raise InterruptedError("the check was stopped")
        with reader.held():
            live = ids[rows[chunk]] >= reader.first
            at = rows[chunk][live]
            obs, next_obs, action = (
                reader.leaves(schema.numbers(field), ids[at]) for field in schema.fields[:3]
            )
        flags = terminated[at], truncated[at]
        check.add(ids[at], obs, action, reward[at], next_obs, *flags, stretch[chunk][live])
    found = [x for x in check.faults() if x.kind not in (UNFLAGGED.kind, _VIEWER_CHECKS)][:1]
    if len(lost := ids[marks.unflagged]):
        found.append(Fault(UNFLAGGED.kind, UNFLAGGED.message, len(lost), *lost[[0, -1]].tolist()))
    return found


def _chosen(telling: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` places, in order: half at the end, and half around those that tell most."""
    if (total := len(telling)) <= limit:
        return np.arange(total)
    centres = np.flatnonzero(telling)
    centres = centres[:: len(centres) // (limit // 2 // len(_AROUND)) + 1]
    around = (centres[:, None] + _AROUND).clip(0, total - 1)
    return np.union1d(around, np.arange(total - limit // 2, total))
