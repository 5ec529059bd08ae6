"""zstd for kernels, from the `zstandard` package.

Kernels call the library's C functions themselves. So they hold no GIL, and a step is still stored
by one call that no interrupt can split. The functions' addresses differ from process to process:
they reach a kernel as data, in a `Context`, and never enter its cached machine code.
"""

import numpy as np

from replaykit._jit import helper
from replaykit._jit.calls import address_of, call_five, call_three, call_two
from replaykit._jit.memory import Span, read_i64

_FUNCTIONS = (
    "ZSTD_CCtx_reset", "ZSTD_CCtx_setParameter", "ZSTD_CCtx_refPrefix", "ZSTD_compress2",
    "ZSTD_DCtx_refPrefix", "ZSTD_decompressDCtx",
)  # fmt: skip
# A context's cells, by byte offset: those functions, the library's two states, and two constants.
_RESET, _SET, _PACK_PREFIX, _PACK, _UNPACK_PREFIX, _UNPACK = range(0, 48, 8)
_PACKER, _UNPACKER, _SESSION_ONLY, _MIN_MATCH = range(48, 80, 8)
CONTEXT_BYTES = 80


class Context:
    """The library's working memory, for one thread at a time. Kernels take `cells`."""

    def __init__(self) -> None:
        from zstandard.backend_cffi import ffi, lib

        packer, unpacker = lib.ZSTD_createCCtx(), lib.ZSTD_createDCtx()
        self._owned = ffi.gc(packer, lib.ZSTD_freeCCtx), ffi.gc(unpacker, lib.ZSTD_freeDCtx)
        if not (packer and unpacker):
            raise MemoryError("there is no memory left for zstd")
        # A record's header says all that zstd's own would, and small records are many.
        lib.ZSTD_DCtx_setFormat(unpacker, lib.ZSTD_f_zstd1_magicless)
        settings: dict[int, int] = {
            lib.ZSTD_c_experimentalParam2: lib.ZSTD_f_zstd1_magicless,  # ZSTD_c_format
            lib.ZSTD_c_contentSizeFlag: 0,
            lib.ZSTD_c_compressionLevel: 6,
            lib.ZSTD_c_strategy: lib.ZSTD_lazy,
            lib.ZSTD_c_searchLog: 2,
        }
        for setting, value in settings.items():
            lib.ZSTD_CCtx_setParameter(packer, setting, value)
        pointers = [*(ffi.addressof(lib, name) for name in _FUNCTIONS), packer, unpacker]
        addresses = [int(ffi.cast("intptr_t", pointer)) for pointer in pointers]
        constants = lib.ZSTD_reset_session_only, lib.ZSTD_c_minMatch
        self.cells = np.array([*addresses, *constants], np.int64)


# In both directions, `prefix` is bytes that the data may repeat parts of. The library's error
# codes are negative as signed numbers.


@helper
def compress(
    context: Span,
    out: Span,
    room: int,
    data: Span,
    size: int,
    prefix: Span,
    prefix_size: int,
    min_match: int,
) -> int:
    """The bytes written, or a negative number if they need more than `room`."""
    packer = read_i64(context, _PACKER)
    call_two(read_i64(context, _RESET), packer, read_i64(context, _SESSION_ONLY))
    call_three(read_i64(context, _SET), packer, read_i64(context, _MIN_MATCH), min_match)
    start = address_of(prefix, prefix_size)
    call_three(read_i64(context, _PACK_PREFIX), packer, start, prefix_size)
    target, source = address_of(out, room), address_of(data, size)
    return call_five(read_i64(context, _PACK), packer, target, room, source, size)


@helper
def decompress(
    context: Span, out: Span, room: int, data: Span, size: int, prefix: Span, prefix_size: int
) -> int:
    """The bytes written, or a negative number if `data` is damaged or holds more than `room`."""
    unpacker, start = read_i64(context, _UNPACKER), address_of(prefix, prefix_size)
    if call_three(read_i64(context, _UNPACK_PREFIX), unpacker, start, prefix_size) < 0:
        return -1
    target, source = address_of(out, room), address_of(data, size)
    return call_five(read_i64(context, _UNPACK), unpacker, target, room, source, size)
