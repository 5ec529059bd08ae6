"""Running the `decode` kernel, on several cores where a batch is large enough."""

import functools

import numpy as np

from replaykit._jit import Bytes, Ints
from replaykit._threads import idle_cores, share, thread_count
from replaykit.snapshot import FormatError
from replaykit.storage.codecs.dense import workspace
from replaykit.storage.codecs.dense.read import KERNELS
from replaykit.storage.log.records import GROUP
from replaykit.storage.plan import Plan
from replaykit.storage.read import decode as kernel
from replaykit.storage.rows import NBYTES

# The bytes of output that are worth waking a thread for.
_FAST_SHARE, _DENSE_SHARE = 2**21, 2**20
_TURNS = 8  # for each thread, so that all finish at about the same time
_UNUSED = np.zeros(1, np.int64)


def decode(
    plan: Plan, log: Ints, channel: int, places: Ints, sides: int, out: Bytes, work: Bytes
) -> None:
    """Decode as the kernel does. `work` is the calling thread's scratch memory.

    Raises:
        FormatError: A record of the dense codec does not unpack.
    """
    if plan.is_dense:
        threads = max(min(len(out) // _DENSE_SHARE, thread_count()), 1)
    # The fast codec mostly waits for memory, so a core that has other work is better left to it.
    elif len(out) >= 2 * _FAST_SHARE and (idle := idle_cores()):
        threads = min(len(out) // _FAST_SHARE, 1 + idle)
    else:
        run = kernel.decode.run
        return run(log, plan.table, plan.layouts, channel, places, sides, out, work, _UNUSED, 0)
    _on_threads(threads, plan, log, channel, places, sides, out)


def _on_threads(
    threads: int, plan: Plan, log: Ints, channel: int, places: Ints, sides: int, out: Bytes
) -> None:
    run = functools.partial(
        kernel.decode.run, log, plan.table, plan.layouts, channel, places, sides, out
    )
    group = min(max(len(places) // (2 * _TURNS * threads), 1), GROUP)
    taken, nbytes = np.zeros(1, np.int64), int(plan.table[channel, NBYTES])

    def fast(_: int) -> None:
        run(np.empty(plan.work_bytes, np.uint8), taken, group)

    def dense(_: int) -> None:
        work, cells = workspace.prepare(plan.work_bytes, nbytes, KERNELS)
        run(work, taken, group)
        if cells[workspace.FAILED // 8]:
            raise FormatError("a stored frame is damaged: its record does not unpack")

    if plan.is_dense:
        workspace.prepare(plan.work_bytes, nbytes, KERNELS)  # compiles before any thread starts
    share(dense if plan.is_dense else fast, range(threads))
