"""What the device tests share. Each runs in Triton's interpreter, or on a GPU if there is one."""

import contextlib
import functools
import gc
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import replaykit as rk
from replaykit.device.connection import Connection
from replaykit.schema.batch import map_batch
from tests.twin import same_batches


def vectors(count, capacity=None, kind=rk.PrioritizedReplayBuffer, **options):
    """A buffer without pictures, which the interpreter reads quickly."""
    return add_vectors(kind(capacity or count, seed=0, **options), count)


def add_vectors(buffer, count, width=3, **options):
    """Step i goes from i to i + 1, with the reward i; every seventh ends its episode."""
    for _ in range(count):
        step = buffer.core.ring.end
        obs = np.full(width, step, np.float32)
        buffer.add(obs, step % 3, step, obs + 1, step % 7 == 6, **options)
    return buffer


def on_host(batch):
    return map_batch(lambda x: x.cpu().numpy().copy() if torch.is_tensor(x) else x, batch)


def assert_same(found, wanted):
    """Bit for bit, but for the two fields that come from sums and powers of priorities."""
    found, wanted = on_host(found), on_host(wanted)
    for name, tolerance in (("probability", 1e-12), ("weight", 1e-6)):
        np.testing.assert_allclose(
            getattr(found, name), getattr(wanted, name), tolerance, strict=True
        )
        setattr(found, name, getattr(wanted, name))
    assert same_batches(found, wanted)


def assert_follows(replay, buffer, ids=None):
    ids = buffer.column("id") if ids is None else ids
    assert_same(replay.get(ids), buffer.get(ids))


def finish(device):
    """Wait until the device has done all that it was told to."""
    if device == "cuda":
        torch.cuda.synchronize()


def capture(device, step):
    """(a function that replays what `step` launched, what `step` returned).

    On the CPU this does what a CUDA graph does: it repeats the work on the very same memory.
    """
    if device == "cuda":
        gc.collect()  # freeing an earlier test's graph would spoil the capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()
        return graph.replay, result

    from triton.runtime.interpreter import InterpretedFunction

    work = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            again = functools.partial(operation, *arguments, **options or {})
            result = again()
            if not (operation.is_view or "empty" in str(operation)):
                work.append(lambda: result.copy_(again()))
            return result

    def record(*arguments, **options):
        work.append(lambda: InterpretedFunction.run(*arguments, **options))

    with (
        mock.patch.object(Connection, "is_capturing", return_value=True),
        mock.patch.object(InterpretedFunction, "run", record),
        Recorder(),
    ):
        result = step()
    return lambda: [piece() for piece in work], result


@contextlib.contextmanager
def no_waiting(device):
    """Inside, whatever makes the host wait for a GPU is an error."""
    with contextlib.ExitStack() as stack:
        error = AssertionError("this would wait for the device")
        stack.enter_context(mock.patch.object(Connection, "wait", side_effect=error))
        for name in ("item", "tolist", "nonzero", "cpu", "__bool__", "__int__", "__float__"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, side_effect=error))
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield
