"""Launching a kernel with little work on the host, which otherwise takes longer than the kernel."""

from triton import JITFunction
from triton.compiler import CompiledKernel


class Launcher:
    """Calls one build of a kernel, where Triton would look for the right build on every launch.

    So every call must suit the build that the first one made: the same dtypes and constants, and
    either a fresh tensor, which is aligned, or an argument that is marked `do_not_specialize`.
    """

    def __init__(self, kernel: JITFunction, num_warps: int = 4) -> None:
        self._kernel, self._warps = kernel, num_warps
        self._built: CompiledKernel | None = None  # the interpreter builds nothing

    def __call__(self, programs: int, *arguments: object) -> None:
        if self._built is None:
            # Without fusion each product is rounded before it is added, as it is on the host.
            launch = self._kernel[(programs,)]
            self._built = launch(*arguments, num_warps=self._warps, enable_fp_fusion=False)
        else:
            self._built[programs, 1, 1](*arguments)
