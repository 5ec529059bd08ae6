"""The kernel cache gives the code that is in memory, or compiles it; it never gives other code."""

import importlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numba
import numpy as np
import pytest

import replaykit
from replaykit._jit.fingerprint import fingerprint

KERNEL = """
from replaykit._jit import INT, kernel
from toy import numbers
from toy.deep.parts import scaled

@kernel(INT)
def answer(x):
    return scaled(x) + numbers.OFFSET
"""
PARTS = """
import numpy as np
from numba import types
from numba.extending import intrinsic
from replaykit._jit import helper, inline

TABLE = np.array([2, 3])

class Emitter:
    def join(self, builder, x):
        return builder.add(x, x)

@intrinsic
def doubled(context, x):
    return types.int64(x), lambda context, builder, signature, a: Emitter().join(builder, a[0])

@helper
def scaled(x, extra=0):
    return doubled(x) * TABLE[0] + extra

def unrelated():
    return 1
"""


class Toy:
    """A package with one kernel, which each `start` imports afresh as a new process would."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "deep").mkdir(parents=True)
        files = {"main.py": KERNEL, "deep/parts.py": PARTS, "numbers.py": "OFFSET = 1\n"}
        for name, text in files.items():
            (folder / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def forget(self):
        for name in [name for name in sys.modules if name.split(".")[0] == "toy"]:
            del sys.modules[name]

    def start(self):
        self.forget()
        importlib.invalidate_caches()
        return importlib.import_module("toy.main").answer

    def run(self):
        """The kernel's answer for 5, and whether it had to be compiled."""
        answer = self.start()
        with numba.core.event.install_recorder("numba:compile") as events:
            return answer.run(5), bool(events.buffer)

    def files(self):
        return sorted((self.folder / "__pycache__").iterdir())


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    toy = Toy(tmp_path / "toy")
    yield toy
    toy.forget()


@pytest.mark.parametrize(
    ("name", "old", "new", "value"),
    [
        ("main.py", "+ numbers", "- numbers", 19),
        ("numbers.py", "1", "2", 22),
        ("deep/parts.py", "[2, 3]", "[3, 3]", 31),
        ("deep/parts.py", "extra=0", "extra=7", 28),
        ("deep/parts.py", "builder.add", "builder.mul", 51),
        ("deep/parts.py", "@helper", "@inline", 21),
    ],
)
def test_a_change_to_anything_that_a_kernel_uses_replaces_its_file(toy, name, old, new, value):
    assert toy.run() == (21, True)
    toy.edit(name, old, new)
    assert [toy.run(), toy.run()] == [(value, True), (value, False)]
    assert len(toy.files()) == 1


def test_other_changes_compile_nothing(toy):
    toy.run()
    toy.edit("deep/parts.py", "return 1", "return 2")
    toy.edit("main.py", "@kernel", "# A comment that moves every line.\n@kernel")
    assert toy.run() == (21, False)


def test_an_upgrade_under_a_running_program_does_not_reach_later_ones(toy):
    running = toy.start()
    toy.edit("numbers.py", "1", "2")
    assert running.run(5) == 21
    assert toy.run() == (22, True)


def test_a_damaged_file_is_compiled_again(toy):
    toy.run()
    (path,) = toy.files()
    whole = path.read_bytes()
    damaged = [b"", whole[:20], whole[:-1], bytes(len(whole))]
    for place in np.random.default_rng(0).integers(len(whole), size=4):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    for data in damaged:
        path.write_bytes(data)
        assert [toy.run(), toy.run()] == [(21, True), (21, False)]


def test_a_file_that_can_be_neither_read_nor_replaced_only_costs_time(toy):
    toy.run()
    (path,) = toy.files()
    path.unlink()
    path.mkdir()
    assert toy.run() == (21, True)


def test_a_new_numba_compiles_again(toy, monkeypatch):
    toy.run()
    monkeypatch.setattr(numba, "__version__", "9.9")
    assert toy.run() == (21, True) and len(toy.files()) == 1


def test_two_kinds_of_machine_keep_a_file_each(toy, monkeypatch):
    toy.run()
    with monkeypatch.context() as other:
        other.setattr(sys, "abiflags", "x", raising=False)
        assert toy.run() == (21, True)
    assert toy.run() == (21, False) and len(toy.files()) == 2


def test_only_unused_kernel_files_are_cleared_away(toy):
    folder = toy.folder / "__pycache__"
    folder.mkdir()
    stale = ["main.gone-0.kernel"]
    kept = ["main.cpython-311.pyc", "main.theirs-9.py311.nbi"]
    for name in stale + kept:
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    toy.run()
    assert [path.name for path in toy.files() if "answer-" not in path.name] == kept


def test_a_fingerprint_tells_values_apart():
    values = [1, 1.0, True, "1", (1,), [1], (1, 2), ((1,), 2), (1, (2,)), np.int8(1), np.ones(1)]
    assert len({fingerprint(value) for value in values}) == len(values)


def test_every_kernel_has_the_same_fingerprint_in_every_process():
    package = Path(replaykit.__file__).parent
    sources = {path: path.read_text("utf-8") for path in package.rglob("*.py")}
    assert not [path for path, text in sources.items() if "extending.overload" in text]
    assert not [path for path, text in sources.items() if "extending import overload" in text]
    modules = [
        ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for path, text in sorted(sources.items())
        if "@kernel(" in text and "import torch" not in text
    ]
    script = """if True:
        import importlib, sys
        from replaykit._jit import Kernel
        from replaykit._jit.fingerprint import fingerprint
        for name in sys.argv[1:]:
            for value in vars(importlib.import_module(name)).values():
                if isinstance(value, Kernel):
                    print(fingerprint(value._function).hex())
    """
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script, *modules],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=package.parent,
        )
        for seed in "12"
    )
    assert first == second and len(first.split()) >= len(modules) > 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_a_thread_compiles_can_compile(toy):
    answer, compiling = toy.start(), threading.Event()

    class Slow(numba.core.event.Listener):
        def on_start(self, event):
            compiling.set()
            time.sleep(0.05)

        def on_end(self, event):
            pass

    thread = threading.Thread(target=lambda: answer.run)
    with numba.core.event.install_listener("numba:compile", Slow()):
        thread.start()
        assert compiling.wait(60)
        child = multiprocessing.get_context("fork").Process(target=lambda: toy.start().run(5))
        child.start()
        thread.join()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
