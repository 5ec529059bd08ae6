import functools

import pytest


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
        monkeypatch.setattr("replaykit.device.resident.Resident._check", lambda self: None)
