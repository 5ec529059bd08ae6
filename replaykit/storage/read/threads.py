"""Decoding the dense codec's frames, on several cores where a batch is large enough."""

import numpy as np

from replaykit._threads import share, thread_count
from replaykit.snapshot import FormatError
from replaykit.storage.codecs.dense import workspace
from replaykit.storage.codecs.dense.read import KERNELS
from replaykit.storage.plan import Plan
from replaykit.storage.read import decode as shared
from replaykit.storage.rows import NBYTES

_PART_BYTES = 2**19  # of stacks: about a millisecond's work, which is worth waking a thread for
_PARTS = 8  # for each thread, so that all finish at about the same time


def decode(
    plan: Plan, log: np.ndarray, channel: int, places: np.ndarray, sides: int, out: np.ndarray
) -> None:
    """As the shared `decode`. Raises `FormatError` for a record that does not unpack."""
    run, nbytes = shared.decode.run, int(plan.table[channel, NBYTES])
    workspace.prepare(
        plan.work_bytes, nbytes, KERNELS
    )  # any compiling happens here, before threads start

    def decode_part(items: range) -> None:
        work, cells = workspace.prepare(plan.work_bytes, nbytes, KERNELS)
        cells[workspace.FIRST_ITEM // 8], cells[workspace.END_ITEM // 8] = items.start, items.stop
        run(log, plan.table, plan.layouts, channel, places, sides, out, work)
        if cells[workspace.FAILED // 8]:
            raise FormatError("a stored frame is damaged: its record does not unpack")

    items = range(len(places) // 2)
    size = max(1, _PART_BYTES // nbytes, len(items) // (_PARTS * thread_count()))
    share(decode_part, [items[start : start + size] for start in items[::size]])
