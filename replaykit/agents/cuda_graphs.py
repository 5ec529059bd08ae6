"""Running a function of tensors compiled, and as a CUDA graph, as far as either will work.

A graph is a recording of a function's kernels. Playing it back costs one launch and runs no
Python, so the function must do the same work each time, on tensors that stay where they are.
"""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator

import torch

from replaykit.schema.tree import Tree, leaves, map_leaves

Function = Callable[[Tree], Tree]

_WARM_UP = 4  # real calls before the recording, in which torch compiles and allocates
# Compiled bfloat16 rounds differently. A faulty graph misses by the whole change, or more.
_TOLERANCE = 0.5

_log = logging.getLogger("replaykit.agents")


def queues_work(device: torch.device) -> bool:
    """Whether the device works on while Python goes ahead, so that reading a result must wait."""
    return device.type == "cuda"


class Notices:
    """Tells the user of each kind of fallback once, with its cause."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, what: str, cause: str) -> None:
        if what not in self._said:
            self._said.add(what)
            _log.warning("Training goes on %s, which is slower: %s", what, cause)


class Accelerated:
    """A function of tensors that is compiled, and then replayed as a graph.

    Each call does the work exactly once. Where compiling or recording fails, for want of a
    compiler or of memory or for any other cause, it goes on without.

    Args:
        plain: The function. Inputs and results are tensors in dicts and tuples.
        compile: Makes its compiled form.
        rows: The size of batch to accelerate. A graph has one size, so others run plain.
        records: Whether the function does the same work at each call.
        changes: If the graph is to be checked once against `plain`: gives the weights that the
            function changes, and all other tensors that it changes.
    """

    def __init__(
        self,
        plain: Function,
        compile: Callable[[], Function],
        device: torch.device,
        notices: Notices,
        *,
        rows: int,
        records: bool,
        changes: Callable[[], tuple[list[torch.Tensor], list[torch.Tensor]]] | None = None,
    ) -> None:
        self.plain, self.compile, self.notices = plain, compile, notices
        self.rows, self.changes = rows, changes
        self.recorder = Recorder(device) if records else None
        self.function: Function | None = None  # compiled, or after a failure `plain`
        self.calls = 0
        self.inputs: Tree = None
        self.results: Tree = None
        self.play: Callable[[], None] | None = None

    def __call__(self, inputs: Tree) -> Tree:
        found = leaves(inputs)
        if len(found[0]) != self.rows:
            return self.plain(inputs)
        self.calls += 1
        if not (self.recorder and all(isinstance(leaf, torch.Tensor) for leaf in found)):
            return self._run(inputs)
        if self.inputs is None:
            self.inputs = map_leaves(torch.empty_like, inputs)
        map_leaves(torch.Tensor.copy_, self.inputs, inputs)
        if self.play:
            self.play()
        elif self.calls > _WARM_UP:
            self._record(self.recorder)
        else:
            with self.recorder.aside():
                self.results = self._run(self.inputs)
        # The next call overwrites them.
        return map_leaves(lambda x: x if x is None else x.clone(), self.results)

    def _run(self, inputs: Tree) -> Tree:
        # The first call is plain, so that what a module sets up on first use is not traced.
        if self.calls == 1 or self.function is self.plain:
            return self.plain(inputs)
        try:
            self.function = self.function or self.compile()
            return self.function(inputs)
        except Exception as error:  # a compiler fails in many ways
            cause = _summary(error)
        results = self.plain(inputs)  # a mistake in the function itself gets its own error here
        self.function = self.plain
        self.notices.say("uncompiled", cause)
        return results

    def _record(self, recorder: "Recorder") -> None:
        """Record the graph and play it for this call, or else do this call's work without."""
        trial = _Trial(*self.changes(), self.plain, self.inputs) if self.changes else None
        try:
            with recorder.recording() as play:
                self.results = (self.function or self.plain)(self.inputs)
        except RuntimeError as error:
            cause = _summary(error)
        else:
            play()
            if trial is None or trial.agrees(self.results):
                self.play = play
                return
            cause = "its result differs from that of the plain update"
            self.function = self.plain
        self.recorder = self.results = None
        torch.cuda.empty_cache()
        if trial:
            trial.undo()
        self.results = self._run(self.inputs)
        self.notices.say("without CUDA graphs", cause)


class _Trial:
    """What the plain function makes of one call, which is then undone."""

    def __init__(
        self, weights: list[torch.Tensor], others: list[torch.Tensor], plain: Function, inputs: Tree
    ) -> None:
        self.weights, self.tensors = weights, weights + others
        self.before = [tensor.detach().clone() for tensor in self.tensors]
        self.expected = self._outcome(plain(inputs))
        self.undo()

    def agrees(self, results: Tree) -> bool:
        pairs = zip(self._outcome(results), self.expected, strict=True)
        # A loss that is not finite is for the learner to report.
        return not all(x.isfinite().all() for x in self.expected) or all(
            (found - expected).norm() <= _TOLERANCE * expected.norm() + 1e-6
            for found, expected in pairs
        )

    @torch.no_grad()
    def undo(self) -> None:
        for tensor, before in zip(self.tensors, self.before, strict=True):
            tensor.copy_(before)

    @torch.no_grad()
    def _outcome(self, results: Tree) -> list[torch.Tensor]:
        """The results, and how all the weights have moved."""
        moves = [(now - was).flatten() for now, was in zip(self.weights, self.before, strict=False)]
        return [*(x.float().clone() for x in leaves(results) if x is not None), torch.cat(moves)]


class Recorder:
    """All that `Accelerated` needs from CUDA."""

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


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
