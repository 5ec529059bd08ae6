"""Windows of consecutive steps, for recurrent agents and world models."""

import dataclasses
from typing import Any

import numpy as np

from replaykit.buffers.inside.reader import Access
from replaykit.buffers.limits import MAX_BATCH
from replaykit.sampling.stream_index import Span
from replaykit.schema import integer
from replaykit.schema.batch import SequenceBatch, map_batch
from replaykit.schema.tree import in_shape

_ROUNDS = 10  # of drawing and rejecting, each twice as large as the one before
_LARGEST_ROUND = 2**16


def sample(
    access: Access, batch_size: Any, length: Any, burn_in: Any, partial: bool, across: bool
) -> SequenceBatch:
    length, burn_in = integer("length", length, 1), integer("burn_in", burn_in, 0)
    with access.lock:
        count = access.check_sample(batch_size)
        integer("batch_size * (burn_in + length)", count * (burn_in + length), 1, MAX_BATCH)
        if partial and not across:
            ids = access.follow(access.draw(count)[0], burn_in, length - 1)
        else:
            drawn = _draw_with_room(access, count, Span(burn_in, length - 1, bool(across)))
            distances = np.broadcast_to(np.arange(-burn_in, length), (count, burn_in + length))
            ids = access.stream_index().moved(drawn, distances)
        batch = read(access, ids, burn_in)
        access.advance()
        return batch


def read(access: Access, ids: np.ndarray, burn_in: int) -> SequenceBatch:
    """The windows whose ids have axes (window, time), with -1 as padding."""
    mask, is_first = ids >= 0, np.zeros(ids.shape, bool)
    with access.lock:
        flat = access.read_padded(ids.ravel())
        probability, weight = access.weigh(ids[:, burn_in])
        is_first[mask] = access.marks(ids[mask]).starts
    batch = map_batch(lambda values: in_shape(values, ids.shape), flat)
    fields: Any = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    fields |= {"probability": probability, "weight": weight}
    return SequenceBatch(**fields, mask=mask, is_first=is_first)


def _draw_with_room(access: Access, count: int, span: Span) -> np.ndarray:
    """Ids that have a full window around them, each as likely as the sampler makes it."""
    index, found, missing = access.stream_index(), [], count
    # Rejection keeps the sampler's proportions, and costs nothing that grows with the buffer.
    for turn in range(_ROUNDS):
        ids = access.draw(max(count, min(count << turn, _LARGEST_ROUND)))[0]
        found.append(ids[index.has_room(ids, span)][:missing])
        missing -= len(found[-1])
        if not missing:
            return np.concatenate(found)
    # Full windows are so rare here that the list of them all is short.
    candidates = index.all_with_room(span)
    masses = access.masses(candidates)
    if not masses.any():
        size = span.before + 1 + span.after
        if span.across:
            raise ValueError(f"no stream holds a window of {size} steps that can be sampled")
        raise ValueError(
            f"no episode holds a full window of {size} steps that can be sampled; "
            "partial=True pads shorter ones"
        )
    chosen = access.rng().choice(candidates, missing, p=masses / masses.sum())
    return np.concatenate([*found, chosen])
