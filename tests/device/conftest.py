import contextlib
import functools
from unittest import mock

import pytest
import torch

from replaykit.device.connection import Connection

_CUDA_CALLS = (
    "device",
    "current_stream",
    "is_current_stream_capturing",
    "synchronize",
    "mem_get_info",
)


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch, pytestconfig):
    """Spare Triton's interpreter some chores that take most of its time and change no result."""
    pytest.importorskip("triton", minversion="3.3")
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if pytestconfig.getoption("gpu"):
        return
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once_a_launch(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once_a_launch)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    options = interpreter.InterpreterOptions(sanitize_overflow=False)  # its verdict is never read
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    monkeypatch.setattr(interpreter, "_validate_np_data_size", lambda *_: True, raising=False)
    numpy_type = functools.cache(interpreter._get_np_dtype)
    monkeypatch.setattr(
        interpreter,
        "_get_np_dtype",
        lambda dtype: numpy_type(interpreter.tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar),
    )


@pytest.fixture
def unchecked(device, monkeypatch):
    """For tests that compare steps themselves: the interpreter need not do so at the start too."""
    if device == "cpu":
        for name in ("_check", "_check_draws"):
            monkeypatch.setattr(f"replaykit.device.resident.ResidentPath.{name}", lambda self: None)


@pytest.fixture
def cuda(monkeypatch):
    """Every connection takes its CPU for a GPU. Returns the stand-in for `torch.cuda`."""
    cuda, start = mock.Mock(), Connection.__init__
    cuda.device.return_value = contextlib.nullcontext()
    cuda.is_current_stream_capturing.return_value = False

    def start_as_cuda(connection, device):
        start(connection, device)
        connection.is_cuda = True

    cuda.mem_get_info.return_value = 2**34, 2**34
    for name in _CUDA_CALLS:
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda x, stream: stream.uses(x.data_ptr()), raising=False
    )
    monkeypatch.setattr(Connection, "__init__", start_as_cuda)
    monkeypatch.setattr(
        Connection, "pinned", lambda _, n, dtype=torch.uint8: torch.empty(n, dtype=dtype)
    )
    monkeypatch.setattr("replaykit.device.support.triton_obstacle", lambda device: None)
    return cuda
