"""Running the `decode` kernel, on several cores where a batch is large enough."""

import numpy as np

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


def decode(
    plan: Plan,
    log: np.ndarray,
    channel: int,
    places: np.ndarray,
    sides: int,
    out: np.ndarray,
    work: np.ndarray,
) -> None:
    """Decode as the kernel does. `work` is the calling thread's scratch memory.

    Raises:
        FormatError: A record of the dense codec does not unpack.
    """
    run, taken = kernel.decode.run, np.zeros(1, np.int64)
    arguments = log, plan.table, plan.layouts, channel, places, sides, out
    if plan.is_dense:
        nbytes = int(plan.table[channel, NBYTES])
        workspace.prepare(plan.work_bytes, nbytes, KERNELS)  # compiles before any thread starts
        threads = max(min(len(out) // _DENSE_SHARE, thread_count()), 1)

        def take_part(number: int) -> None:
            memory, cells = workspace.prepare(plan.work_bytes, nbytes, KERNELS)
            run(*arguments, memory, taken, group)
            if cells[workspace.FAILED // 8]:
                raise FormatError("a stored frame is damaged: its record does not unpack")

    else:
        # This codec mostly waits for memory, so a core that has other work is better left to it.
        threads = len(out) // _FAST_SHARE
        if threads < 2 or (threads := min(threads, 1 + idle_cores())) < 2:
            run(*arguments, work, taken, GROUP)
            return

        def take_part(number: int) -> None:
            run(*arguments, np.empty_like(work) if number else work, taken, group)

    group = min(max(len(places) // (2 * _TURNS * threads), 1), GROUP)
    share(take_part, range(threads))
