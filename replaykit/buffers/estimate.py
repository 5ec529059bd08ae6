"""How much the dense codec would save, found by storing a small sample of a buffer with each."""

import numpy as np

from replaykit.buffers.inside.filler import Filler
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import Codec
from replaykit.buffers.inside.transfer import make
from replaykit.buffers.transitions import ReplayBuffer

_RUNS = 4  # the sample is this many runs of consecutive steps, from all over the buffer
_RUN_STEPS = 40
_RUN_BYTES = 2**24  # of decoded steps, so a run of large pictures is shorter
_SMALL_STEP = 1024  # bytes; for less, the estimate is not worth compiling the dense codec


def dense_gain(buffer: ReplayBuffer) -> float | None:
    """About how many times smaller a transition buffer would be with `codec="dense"`.

    None if it is dense already, has no pictures, or takes under a kilobyte a step as it is.
    """
    reader = Reader(buffer)
    with reader.held():
        if buffer.codec == "dense" or not len(buffer) or not reader.pictures:
            return None
        length = max(2, min(_RUN_STEPS, _RUN_BYTES // reader.step_bytes))
        starts = np.unique(np.linspace(reader.first, reader.end, _RUNS, False, dtype=np.int64))
        runs = [run[run >= 0] for run in reader.walk(starts, 0, length - 1)]
        fast = _bytes_a_step(reader, runs, "fast")
        return fast / _bytes_a_step(reader, runs, "dense") if fast >= _SMALL_STEP else None


def _bytes_a_step(source: Reader, runs: list[np.ndarray], codec: Codec) -> float:
    """A run's first step stores whole frames, which is rare in a real buffer: it is left out."""
    sample = Reader(make(source.spec.but(codec=codec, metadata={}), _RUNS * _RUN_STEPS))
    total = count = 0
    for run in runs:
        for position, step in enumerate(run):
            (steps,) = source.steps([step])
            steps.priority, steps.restart = None, np.array([position == 0])
            before = sample.mark()
            Filler(sample.buffer).append(steps)
            if position or len(run) == 1:
                total += sum(len(part) for _, part in sample.changes(before).log)
                count += 1
    return total / count + source.row_bytes
