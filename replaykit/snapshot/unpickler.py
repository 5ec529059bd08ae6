"""Unpickling that runs nothing but an exact allow-list, in time and memory bounded by the input.

It builds on Python's own unpickler rather than the C one, which allocates whatever a length or a
memo index asks for and offers no way to look at an opcode first.
"""

import collections
import pickle
import struct
import types
from collections.abc import Callable, Mapping
from pickle import _Unpickler  # the unpickler that is written in Python has no public name
from typing import IO, Any, ClassVar, NoReturn

from replaykit.snapshot.errors import FormatError

Allowed = Mapping[tuple[str, str], object]
Opcode = Callable[["SafeUnpickler"], None]

_Base: Any = _Unpickler  # its stubs leave out the stack and the handlers
_MAX_KEY_PARTS = 10_000
_MAX_KEY_DEPTH = 32


class _Bounded:
    """A file that refuses a read past `size` before anything is allocated for it."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self.left = file, size

    def read(self, size: int) -> bytes:
        if size > self.left:
            raise FormatError("the data is cut short")
        self.left -= size
        return self._file.read(size)

    def readline(self) -> bytes:
        line = self._file.readline(self.left)
        self.left -= len(line)
        return line


def _check_keys(keys: list[object]) -> None:
    """Hashing a tuple recurses in C with no limit, and visits a shared part every time."""
    for key in keys:
        level, parts = [key], 0
        for _ in range(_MAX_KEY_DEPTH):
            level = [part for x in level if isinstance(x, tuple) for part in x[:_MAX_KEY_PARTS]]
            parts += len(level)
            if not level or parts > _MAX_KEY_PARTS:
                break
        if level:
            raise FormatError("a dict key or set member is too large or too deeply nested")


def _guarded(opcode: bytes, guard: Opcode) -> tuple[int, Opcode]:
    run = _Base.dispatch[opcode[0]]

    def load(self: "SafeUnpickler") -> None:
        guard(self)
        run(self)

    return opcode[0], load


def _check_target(target: object) -> None:
    if isinstance(target, type | types.FunctionType | types.BuiltinFunctionType):
        raise FormatError("the data tries to change a class or a function")


def _check_item_target(target: object, keys: list[object]) -> None:
    if not isinstance(target, dict):
        raise FormatError(f"the data sets items on a {type(target).__name__}")
    _check_keys(keys)


def _check_call(self: "SafeUnpickler") -> None:
    if self.stack[-2] is collections.OrderedDict and self.stack[-1]:
        self.stack[-1] = (pairs := [tuple(pair) for pair in self.stack[-1][0]],)
        _check_keys([pair[0] for pair in pairs])


def _load_bytearray(self: "SafeUnpickler") -> None:
    (size,) = struct.unpack("<Q", self.read(8))
    self.append(bytearray(self.read(size)))


def _refuse(self: "SafeUnpickler") -> None:
    raise FormatError("the data uses a pickle feature that replaykit does not read")


class _Dispatch(dict[int, Opcode]):
    def __missing__(self, opcode: int) -> NoReturn:
        raise FormatError(f"it is not a pickle (byte {opcode:#04x} is no opcode)")


class SafeUnpickler(_Base):
    """Reads at most `size` bytes of `file`. `allowed` maps (module, name) to what stands for it."""

    dispatch: ClassVar[_Dispatch] = _Dispatch(_Base.dispatch)
    dispatch.update(
        [
            _guarded(pickle.BUILD, lambda u: _check_target(u.stack[-2])),
            _guarded(pickle.REDUCE, _check_call),
            _guarded(pickle.DICT, lambda u: _check_keys(u.stack[::2])),
            _guarded(pickle.SETITEM, lambda u: _check_item_target(u.stack[-3], u.stack[-2:-1])),
            _guarded(
                pickle.SETITEMS, lambda u: _check_item_target(u.metastack[-1][-1], u.stack[::2])
            ),
            _guarded(pickle.ADDITEMS, lambda u: _check_keys(u.stack)),
            _guarded(pickle.FROZENSET, lambda u: _check_keys(u.stack)),
            (pickle.BYTEARRAY8[0], _load_bytearray),
        ]
    )
    dispatch.update(dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse))

    def __init__(
        self, file: IO[bytes], size: int, allowed: Allowed, encoding: str = "ASCII"
    ) -> None:
        self.source = _Bounded(file, size)
        self.allowed = allowed
        super().__init__(self.source, encoding=encoding)

    def find_class(self, module: str, name: str) -> object:
        if (module, name) not in self.allowed:
            self.refuse(f"{module}.{name}"[:200])
        return self.allowed[module, name]

    def refuse(self, name: str) -> None:
        raise FormatError(f"it names {name}, which replaykit does not load")

    def _instantiate(self, klass: object, args: object) -> None:
        # The old INST and OBJ opcodes would call a class without passing `_check_call`.
        _refuse(self)


def _check_shared(value: object) -> None:
    small = isinstance(value, str | bytes) and len(value) <= 1024
    if not small and not callable(value):
        raise FormatError("the data refers twice to one part")


def _unshared(opcode: bytes) -> tuple[int, Opcode]:
    def load(self: "SafeUnpickler") -> None:
        _Base.dispatch[opcode[0]](self)
        _check_shared(self.stack[-1])

    return opcode[0], load


class TreeUnpickler(SafeUnpickler):
    """Unpickles replaykit's own state. No container may be shared, so a walk takes linear time."""

    dispatch: ClassVar[_Dispatch] = _Dispatch(SafeUnpickler.dispatch)
    dispatch.update(map(_unshared, [pickle.GET, pickle.BINGET, pickle.LONG_BINGET, pickle.DUP]))
