"""Calls from a kernel to code at an address, which differs from process to process."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from replaykit._jit import Function
from replaykit._jit.memory import I64, INT, SPAN, Code, Value, operation


@operation(INT, SPAN, INT)
def address_of(code: Code, span: Value, size: Value) -> Value:
    """Where the span starts, for a C function that will use `size` bytes of it."""
    return code.builder.ptrtoint(code.pointer(span, I64(0), size), I64)


def _c_caller(count: int) -> Function:
    """`call(address, *values)`: run a C function of `count` pointers, sizes and integers."""

    def call(code: Code, address: Value, *values: Value) -> Value:
        kind = ir.FunctionType(I64, [I64] * count).as_pointer()
        return code.builder.call(code.builder.inttoptr(address, kind), values)

    return operation(INT, INT, *[INT] * count)(call)


call_two, call_three, call_five = _c_caller(2), _c_caller(3), _c_caller(5)


def kernel_caller(*arguments: types.Type) -> Function:
    """`call(address, *values)`: run the kernel of these argument types at a `Kernel.address`.

    Numba optimizes a helper again in every function above it, which for a large one takes
    minutes. A kernel that is called in this way is compiled once.
    """

    def call(code: Code, address: Value, *values: Value) -> Value:
        b, convention = code.builder, code.context.call_conv
        function = b.inttoptr(address, convention.get_function_type(INT, arguments).as_pointer())
        status, result = convention.call_function(b, function, INT, arguments, values)
        with cgutils.if_unlikely(b, status.is_error):  # only a failed bounds check
            convention.return_status_propagate(b, status)
        return result

    return operation(INT, INT, *arguments)(call)
