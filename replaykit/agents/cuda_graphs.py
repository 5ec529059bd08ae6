"""Running a function of tensors as a CUDA graph.

A graph is a recording of a function's kernels. Playing it back costs one launch and runs no
Python, so the function must do the same work each time, on tensors that stay where they are.
"""

import contextlib
import gc
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch

from replaykit.schema.tree import map_leaves

_WARM_UP = 4  # real calls before the recording, in which torch compiles and allocates


def queues_work(device: torch.device) -> bool:
    """Whether the device works on while Python goes ahead, so that reading a result must wait."""
    return device.type == "cuda"


class Compiled:
    """`function`, compiled from its second call on.

    The first call is plain, so a mistake in a user's encoder gets its ordinary error, and whatever
    a module sets up on first use is not traced.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.called = function, False
        # Windows has no Triton, which torch compiles with. Graphs still save the launches there.
        can = importlib.util.find_spec("triton") is not None
        self.compiled = torch.compile(function, dynamic=False) if can else function

    def __call__(self, inputs: Any) -> Any:
        function, self.called = self.compiled if self.called else self.function, True
        return function(inputs)


class Graphed:
    """`function(inputs)` as a graph. Inputs and results are tensors in dicts and tuples.

    Each call does the work exactly once, the first few included. The inputs keep their shapes.
    """

    def __init__(self, function: Callable[[Any], Any], device: torch.device) -> None:
        self.function, self.recorder = function, Recorder(device)
        self.calls = 0
        self.inputs: Any = None
        self.results: Any = None
        self.play: Callable[[], None] | None = None

    def __call__(self, inputs: Any) -> Any:
        if self.inputs is None:
            self.inputs = map_leaves(torch.empty_like, inputs)
        _copy_into(self.inputs, inputs)
        if self.calls < _WARM_UP:
            with self.recorder.aside():
                self.results = self.function(self.inputs)
            self.calls += 1
        else:
            self.play = self.play or self._record()
            self.play()
        return map_leaves(torch.clone, self.results)  # the next call overwrites them

    def _record(self) -> Callable[[], None]:
        try:
            with self.recorder.recording() as play:
                self.results = self.function(self.inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(
                "the network cannot run as a CUDA graph, perhaps because it reads a tensor's "
                f"value in Python: set compile=False, or pass --no-compile ({error!s:.200})"
            ) from error
        return play


class Recorder:
    """All that `Graphed` needs from CUDA."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Run on the stream that will record, in order with the work before and after."""
        usual = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            usual.wait_stream(self.stream)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Callable[[], None]]:
        """Record the block's kernels without running them. Yields what plays them."""
        graph = torch.cuda.CUDAGraph()
        # By default, any other thread's use of CUDA would spoil the recording.
        recording = torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local")
        gc.collect()  # freeing an earlier agent's graphs during the recording would spoil it too
        with torch.cuda.stream(self.stream), recording:  # a failed one does not leave its stream
            yield graph.replay


def _copy_into(target: Any, source: Any) -> None:
    if isinstance(target, torch.Tensor):
        target.copy_(source)
        return
    for key in target if isinstance(target, dict) else range(len(target)):
        _copy_into(target[key], source[key])
