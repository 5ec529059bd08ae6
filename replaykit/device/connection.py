"""Moving bytes to a device without waiting for it, and keeping that work in order."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from replaykit.schema.batch import Device

Shape = int | tuple[int, ...]

_PIECE = 2**22  # bytes pinned at a time, since torch keeps pinned memory for good


def device_of(name: Device) -> torch.device:
    """The device with its index filled in, so that it stays the same one later."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{name!r} does not name a torch device: {error}") from None
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"the device {device} cannot be used here: {error}") from None


@functools.cache
def dtype_of(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class Connection:
    """The way to one device. On any but a CUDA device, its copies are plain ones.

    Every copy goes through pinned memory of its own, fresh from torch's pinned allocator. That
    allocator notes the copy, and hands the memory out again only once the copy has finished.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_cuda = device, device.type == "cuda"
        self._held: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._last: torch.cuda.Stream | None = None
        self.leaves_room = False  # whether `keep` refuses to take what a network may need
        self.has_captured = False  # whether a CUDA graph may hold addresses of what is kept
        self._allowed = 0  # so many bytes have been found to leave room

    @property
    def nbytes(self) -> int:
        """The device memory that came from `keep` and is still in use."""
        return sum(tensor.nbytes for tensor in list(self._held.values()))

    def is_capturing(self) -> bool:
        """Whether work is being recorded into a CUDA graph, instead of being run."""
        return self.is_cuda and torch.cuda.is_current_stream_capturing()

    def refuse_capture(self, what: str) -> None:
        if self.is_capturing():
            raise RuntimeError(f"{what} cannot be captured in a CUDA graph")

    def wait(self) -> None:
        """Wait for all work on the device, on any stream."""
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Work queued inside runs on this device, and after all that was queued here before."""
        if not self.is_cuda:
            yield
            return
        with torch.cuda.device(self.device):
            # A capture may not depend on work outside it; torch waits for that beforehand.
            if self.is_capturing():
                self.has_captured = True
            else:
                self._join(torch.cuda.current_stream())
            yield

    def _join(self, stream: torch.cuda.Stream) -> None:
        if self._last is not None and self._last.cuda_stream != stream.cuda_stream:
            stream.wait_stream(self._last)
        if stream.cuda_stream not in self._streams:
            for tensor in list(self._held.values()):
                tensor.record_stream(stream)
            self._streams[stream.cuda_stream] = stream
        self._last = stream

    def keep(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """Zeros for long use. Once dropped, they are reused only after every stream is done."""
        if self.leaves_room and not self.has_captured:
            self._check_room(int(np.prod(shape)) * dtype.itemsize)
        with torch.inference_mode(False):  # or they could not be written outside that mode
            tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        for stream in self._streams.values():
            tensor.record_stream(stream)
        self._held[id(tensor)] = tensor
        return tensor

    def _check_room(self, size: int) -> None:
        """Take at most half of what the device would have free without us.

        What torch has cached does not count as free: a network's next update needs it again.
        """
        if (wanted := self.nbytes + size) > self._allowed:
            free = torch.cuda.mem_get_info(self.device)[0] - size
            if wanted > free:
                raise torch.OutOfMemoryError(
                    f"the buffer needs {wanted >> 20:,} MiB of the device, which would leave only "
                    f"{max(free, 0) >> 20:,} MiB for everything else"
                )
            self._allowed = wanted

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> torch.Tensor:
        array = np.array(values, dtype)
        return self.write(self.keep(array.shape, dtype_of(array.dtype)), array)

    def pinned(self, shape: Shape, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.is_cuda)

    def send(self, array: np.ndarray) -> torch.Tensor:
        """A new tensor on the device. The caller may change `array` as soon as this returns."""
        dtype = dtype_of(array.dtype)
        if array.nbytes > _PIECE:
            return self.write(torch.empty(array.shape, dtype=dtype, device=self.device), array)
        staged = self.pinned(array.shape, dtype)
        staged.numpy()[...] = array
        return staged.to(self.device, non_blocking=self.is_cuda)

    def write(self, target: torch.Tensor, array: np.ndarray) -> torch.Tensor:
        """Copy the bytes of `array` over the start of the contiguous `target`."""
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        into = target.view(-1).view(torch.uint8)
        for start in range(0, len(source), _PIECE):
            piece = source[start : start + _PIECE]
            staged = self.pinned(len(piece))
            staged.numpy()[:] = piece
            into[start : start + len(piece)].copy_(staged, non_blocking=self.is_cuda)
        return target
