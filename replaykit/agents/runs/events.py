"""A run's numbers as TensorBoard's events."""

import io
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class Events:
    """The event files in `folder`, in which what came after step `resume_at` is hidden.

    TensorBoard's own writer has a thread, which dies with a traceback on a full disk. Here, as
    with the run's tables, what cannot be written waits in memory.
    """

    def __init__(self, folder: Path, resume_at: int) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}"
        self._records = io.BytesIO()
        start = SessionLog(status=SessionLog.START)
        self._append(Event(file_version="brain.Event:2"))
        self._append(Event(step=resume_at + 1, session_log=start))

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._append(Event(step=step, summary=Summary(value=values)))

    def flush(self) -> None:
        try:
            self._path.parent.mkdir(exist_ok=True)
            with open(self._path, "ab") as file:
                file.write(self._records.getbuffer()[file.tell() :])
        except OSError:
            pass  # the tables lie beside it, and say what is wrong

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(self._records).write(event.SerializeToString())
        self.flush()
