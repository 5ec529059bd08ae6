"""A shard as a source of steps, so that every call of a `Replay` works on a cluster."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np
from ray.actor import ActorHandle

from replaykit.buffers.inside.source import SourceLost
from replaykit.distributed.calls import AWAY, answer, require_connection
from replaykit.distributed.parcels import Drawn, whole
from replaykit.schema.batch import Batch
from replaykit.schema.tree import Tree


class RemoteShard:
    """One life of a shard. Each primitive of `Source` is a message to the shard's buffer."""

    def __init__(self, shard: ActorHandle, life: str) -> None:
        self.lock, self._shard, self._life, self._is_held = threading.RLock(), shard, life, False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self.lock:
            if self._is_held:
                yield
                return
            require_connection()
            try:
                self._is_held = True
                self._shard.hold.remote()  # Ray runs one caller's messages in order
                yield
            finally:
                self._is_held = False
                self._shard.release.remote()

    def draw(self, ids: np.ndarray, probability: np.ndarray, weight: np.ndarray) -> bool:
        if not self._call("window")[1]:
            return False
        if len(ids):
            ids[:], probability[:], weight[:] = self._call("drawn", len(ids), True)
        return True

    def read(self, ids: np.ndarray, n_step: int, gamma: float) -> Batch:
        drawn: Drawn = self._call("read", ids, n_step, gamma)
        return drawn.unpack()

    def __getattr__(self, name: str) -> Callable[..., Tree]:
        return functools.partial(self._call, name)

    def _call(self, name: str, *arguments: Tree) -> Tree:
        result = answer(self._shard.call.remote(self._life, name, whole(arguments)))
        if result is AWAY or result is None:
            raise SourceLost("a shard has restarted, and the ids that it gave are no longer stored")
        return result[0]
