"""A store as plain data, and back with every offset checked before a kernel sees it."""

from collections.abc import Iterable

import numpy as np

from replaykit._jit.memory import PAD
from replaykit.schema import ArrayLeaf, Schema, integer
from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.plain import expect, pack_bytes, unpack_bytes
from replaykit.snapshot.versions import State
from replaykit.storage import rows as r
from replaykit.storage import soundness
from replaykit.storage.audit import SOUND, audit
from replaykit.storage.codecs import Codec, stacks
from replaykit.storage.log.blocks import MAX_POSITION, MAX_SHIFT, Log
from replaykit.storage.log.records import MAX_DEPTH
from replaykit.storage.plan import Plan
from replaykit.storage.ring import Ring
from replaykit.storage.store import Store


def pack_store(store: Store, detached: bool) -> State:
    ring = store.ring
    rows = store.saved_rows()
    store.log.trim(ring.first)
    kept = []
    if blobs := store.blobs:
        kept = [blob for step in range(ring.first, ring.end) for blob in blobs.steps[step]]
    return {
        "stackings": store.plan.saved_stackings(),
        "rows": pack_bytes(rows.copy() if detached else rows),
        "block_shift": store.log.shift,
        "first_block": store.log.oldest,
        "blocks": [pack_bytes(block) for block in store.log.blocks()],
        "blob_sizes": pack_bytes(np.fromiter(map(len, kept), np.int64, len(kept))),
        "blobs": b"".join(kept),
        "open_steps": pack_bytes(np.array(store.open_steps(), np.int64)),
    }


def unpack_store(state: State, schema: Schema, stored: Ring, ring: Ring, codec: Codec) -> Store:
    plan = unpack_plan(state, schema, codec)
    rows = unpack_bytes("the rows", state["rows"])
    if rows.size != len(stored) * plan.row_bytes:
        raise FormatError(f"it should hold {len(stored)} steps of {plan.row_bytes} bytes")
    if ring is not stored:
        rows = rows.reshape(-1, plan.row_bytes)[stored.slots(ring.ids())].reshape(-1)
    store = Store(
        plan, ring, _log(state, plan), r.Rows(plan.row_bytes, np.require(rows, None, "W"))
    )
    if soundness.first_bad_link(store, ring.first, ring.end, np.zeros(0, np.int64)) != SOUND:
        raise FormatError("the links between the steps of an episode are damaged")
    budget = 4 * sum(memoryview(block).nbytes for block in state["blocks"])
    bad = audit.run(ring.state, store.rows.table, store.log.table, plan.table, plan.layouts, budget)
    if bad != SOUND:
        raise FormatError(f"the frames of step {bad} are damaged")
    store.log.trim(ring.first)
    if store.blobs:
        store.blobs.steps = _blobs(state, plan, stored, ring.first)
    soundness.check_rows(store, ring.ids())
    soundness.check_observations(store, ring.ids())
    open_steps = unpack_bytes("a list", state["open_steps"], np.int64)
    store.streams.dormant = _open_streams(store, open_steps)
    return store


def unpack_plan(state: State, schema: Schema, codec: Codec) -> Plan:
    return Plan(schema, _stackings(state["stackings"], schema), codec)


def _stackings(
    saved: Iterable[Iterable[tuple[object, object]]], schema: Schema
) -> list[list[stacks.Stacking]]:
    """Rows number their layouts, so the list comes from the file, not from today's candidates."""
    result = []
    for options, leaf in zip(saved, schema.obs.leaves, strict=True):
        stackings = [
            (
                integer("a stack's axis", axis, 0, 63),
                integer("its depth", depth, 1, MAX_DEPTH),
            )
            for axis, depth in options
        ]
        if stackings and not (
            isinstance(leaf, ArrayLeaf)
            and len(stackings) <= stacks.MAX_LAYOUTS
            and (len(stackings) == 1 or stackings[0] == stacks.WHOLE)
            and all(stacks.fits(leaf.shape, option) for option in stackings)
            and all(leaf.nbytes // depth >= stacks.MIN_FRAME for _, depth in stackings)
        ):
            raise FormatError(f"the frame layout does not fit {leaf.name}")
        result.append(stackings)
    return result


def _log(state: State, plan: Plan) -> Log:
    shift = integer("the block size", state["block_shift"], plan.smallest_shift, MAX_SHIFT)
    blocks = [unpack_bytes("a block", block) for block in expect("the log", state["blocks"], list)]
    last = (MAX_POSITION >> shift) - len(blocks)
    if not all(PAD <= block.size <= 1 << shift for block in blocks):
        raise FormatError("a block of frames has the wrong size")
    return Log(shift, integer("the first block", state["first_block"], 0, last), blocks)


def _blobs(state: State, plan: Plan, stored: Ring, first: int) -> dict[int, tuple[bytes, ...]]:
    data = expect("the variable-size values", state["blobs"], bytes)
    sizes = unpack_bytes("their sizes", state["blob_sizes"], np.int64)
    if sizes.size != len(stored) * len(plan.blobs) or sum(map(abs, sizes.tolist())) != len(data):
        raise FormatError("the variable-size values do not match their sizes")
    ends = np.cumsum(np.abs(sizes)).tolist()
    cuts = zip([0, *ends], ends, strict=False)
    shared: dict[bytes, bytes] = {}  # so that a `next_obs` and the next `obs` are one object again
    found = {}
    for step in range(stored.first, stored.end):
        blobs = [data[slice(*next(cuts))] for _ in plan.blobs]
        if step >= first:
            found[step] = tuple(shared.setdefault(blob, blob) for blob in blobs)
            for leaf, blob in zip(plan.blobs.values(), blobs, strict=True):
                leaf.decode(blob)
    return found


def _open_streams(store: Store, ids: np.ndarray) -> dict[int, int]:
    ids = ids[ids >= store.ring.first]
    streams = store.field("stream")
    newest = np.full(r.MAX_STREAMS, -1)
    np.maximum.at(newest, streams, store.ring.ids())
    if not np.isin(ids, newest).all():
        raise FormatError("an open episode does not end on its stream's newest step")
    if (store.field("flags", ids) & (r.TERMINATED | r.TRUNCATED)).any():
        raise FormatError("an episode is both open and ended")
    return dict(zip(store.field("stream", ids).tolist(), ids.tolist(), strict=True))
