"""A hash of all that a kernel is compiled from: its code, and whatever that code refers to.

It reads the objects in memory, as the compiler does, rather than source files. So it follows a
kernel into any module, ignores code that the kernel does not use, and stays true when the files
change under a running program. The one thing that it cannot follow is an implementation that is
registered with Numba's `overload`, since nothing refers to that: kernels use helpers instead.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType

import numpy as np

# Their code is covered by their versions, which the cache adds.
_COMPILERS = {"numba", "llvmlite"}
_LIBRARIES = _COMPILERS | {"numpy"} | sys.stdlib_module_names
_SIMPLE = (type(None), bool, int, float, complex, str, bytes)


def fingerprint(*values: object) -> bytes:
    """A hash that is equal in any two processes in which `values` mean the same."""
    digest, pending = hashlib.sha256(), list(values)
    seen: dict[int, tuple[int, object]] = {}  # holding each value keeps its id its own
    while pending:
        value = pending.pop()
        if isinstance(value, FunctionType | type | list | dict):  # these can refer to themselves
            if id(value) in seen:
                digest.update(b"again %d;" % seen[id(value)][0])
                continue
            seen[id(value)] = len(seen), value
        label, parts = _split(value)
        digest.update(ascii((type(value).__name__, label, len(parts))).encode())
        pending += parts
    return digest.digest()


def _split(value: object) -> tuple[object, list[object]]:
    """What to hash of the value itself, and the values that it refers to."""
    if type(value) in _SIMPLE or isinstance(value, np.generic | np.dtype):
        return repr(value), []
    if isinstance(value, np.ndarray):
        return (value.dtype.descr, value.shape, value.strides, value.tobytes()), []
    if isinstance(value, tuple | list):
        return getattr(value, "_fields", None), list(value)
    if isinstance(value, dict):
        return None, list(value.items())
    if isinstance(value, set | frozenset):
        return None, sorted(value, key=repr)
    if isinstance(value, ModuleType):
        return value.__name__, []
    if isinstance(value, CodeType):  # without line numbers, so that a new comment changes nothing
        names = value.co_name, value.co_names, value.co_varnames, value.co_freevars
        return (names, value.co_argcount, value.co_code, value.co_exceptiontable), [value.co_consts]
    if isinstance(value, FunctionType | type):
        return _split_definition(value)
    if hasattr(value, "__wrapped__"):  # an intrinsic, or a function with another decorator
        return None, [value.__wrapped__, getattr(value, "targetoptions", None)]
    if isinstance(value, property):
        return None, [value.fget]
    if _package(type(value)) in _COMPILERS:
        return repr(value), []
    try:
        return None, [value.__reduce_ex__(4)]
    except (TypeError, ValueError):  # at worst this names an address, and costs a compilation
        return repr(value), []


def _split_definition(value: FunctionType | type) -> tuple[object, list[object]]:
    if _package(value) in _LIBRARIES:
        return (value.__module__, value.__qualname__), []
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
        return value.__qualname__, [value.__bases__, members]
    names = sorted(set(_names(value.__code__)))
    own = [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), captured(value)]
    return None, [*own, *_named(value.__globals__, names, set())]


def captured(function: Callable[..., object]) -> list[object]:
    """The values that a nested function takes from the function around it."""
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _names(code: CodeType) -> Iterator[str]:
    """The globals and the attributes that the code names, in its nested functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _named(space: dict[str, object], names: list[str], visited: set[str]) -> Iterator[object]:
    """The values of `names` in a namespace, and in the modules among them, as in `rows.FLAGS`."""
    for name in names:
        if name not in space:
            continue
        yield name, (value := space[name])
        if not isinstance(value, ModuleType) or value.__name__.split(".")[0] in _LIBRARIES:
            continue
        if value.__name__ not in visited:
            visited.add(value.__name__)
            yield from _named(vars(value), names, visited)


def _package(definition: FunctionType | type) -> str:
    return (definition.__module__ or "").split(".")[0]
