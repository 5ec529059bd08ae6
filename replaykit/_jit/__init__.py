"""How kernels are compiled: on first use, cached on disk, releasing the GIL."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable
from numpy.typing import NDArray

from replaykit._atomic import lazy
from replaykit._jit.cache import Internal, compiled

BYTES = types.uint8[::1]
INTS = types.int64[::1]
TABLE = types.int64[:, ::1]
FLOATS = types.float64[::1]
INT = types.int64
FLOAT = types.float64

# Numba calls these with values of its own types, which Python's cannot describe.
Function = Callable[..., Any]

# The same arrays, for annotations.
Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

# Kernels never allocate, so Numba's reference counting would be pure overhead.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def helper(function: Function) -> Function:
    """Mark a function that only kernels call."""
    return _register(function, _OPTIONS)


def inline(function: Function) -> Function:
    """Mark a helper so small or so hot that a call would cost more than its body."""
    return _register(function, _OPTIONS | {"forceinline": True})


def _register(function: Function, options: dict[str, object]) -> Function:
    vars(function)["jit_options"] = options  # where the fingerprint sees them
    return register_jitable(**options)(function)


class Kernel:
    """A compiled function. `run` skips Numba's type dispatch, so callers pass exact types."""

    def __init__(self, function: Function, arguments: tuple[types.Type, ...]) -> None:
        self._function = function
        self._arguments = arguments

    @lazy
    def run(self) -> Function:
        return self._compiled.entry_point

    @lazy
    def address(self) -> int:
        """The address of its code.

        For other kernels, which call it through `calls.kernel_caller`. It must return an int.
        """
        result = self._compiled
        assert isinstance(result.signature.return_type, types.Integer)
        return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)

    @lazy
    def _compiled(self) -> Internal:
        return compiled(self._function, self._arguments, _OPTIONS | {"nogil": True})


def kernel(*arguments: types.Type) -> Callable[[Function], Kernel]:
    """Declare a kernel with these argument types."""
    return lambda function: Kernel(function, arguments)
