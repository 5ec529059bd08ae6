"""The dense codec's methods: the ways in which a frame becomes a record's body through zstd.

    PLAIN   no zstd: the body is the fast codec's
    TOKENS  the fast codec's delta, with the deltas before it in its chain as zstd's prefix
    REPEATS the frame's pixels, with those of its reference as the prefix
    PLANES  the errors of the predicted rows, plane after plane, then each row's mode
    PIXELS  the same, with the planes' errors woven together

A *prefix* is earlier bytes that zstd may refer to. The *reference* is the frame that the record's
kind depends on, and `timed` says whether there is one. Nothing here trusts a body: a damaged one
makes a function report failure, and never makes it read or write outside its memory.
"""

from replaykit._jit import INT, helper, inline, kernel
from replaykit._jit.calls import kernel_caller
from replaykit._jit.memory import SPAN, Span, at, copy, read_i64, write_i64
from replaykit.storage.codecs import delta
from replaykit.storage.codecs.dense import pictures, zstd
from replaykit.storage.codecs.dense.pictures import Picture
from replaykit.storage.codecs.dense.workspace import (
    HELD,
    HISTORY_BYTES,
    PACK,
    UNPACK,
    history_on,
    picture_on,
    slot,
)

PLAIN, TOKENS, REPEATS, PLANES, PIXELS = range(5)

_MAX_WOVEN = 16  # planes
_MODES, _OLD, _NEW, _ERRORS, _WOVEN, FREE_SLOT = range(6)  # slots of the workspace

_PACK_ARGUMENTS = SPAN, SPAN, INT, INT, SPAN, SPAN, INT
_UNPACK_ARGUMENTS = SPAN, SPAN, SPAN, INT, INT, INT
_call_pack, _call_unpack = kernel_caller(*_PACK_ARGUMENTS), kernel_caller(*_UNPACK_ARGUMENTS)


@inline
def _planes_to_weave(picture: Picture, method: int) -> int:
    """How many planes the method weaves together before zstd sees them; 1 for no weaving."""
    size, height, width, pixel, _ = picture
    planes = size // (height * width)
    wanted = method == PIXELS or (method == REPEATS and pixel == 1)
    return planes if wanted and planes <= _MAX_WOVEN else 1


@inline
def is_worth_trying(workspace: Span, method: int) -> bool:
    """Whether the method may suit these frames.

    False for rows too short to predict, and for a method that would only repeat another.
    """
    picture = picture_on(workspace)
    if method == REPEATS:
        return True
    return picture[2] >= 8 and (method == PLANES or _planes_to_weave(picture, method) > 1)


@inline
def _woven(workspace: Span, number: int, data: Span, size: int, planes: int) -> Span:
    if planes == 1 or size == 0:
        return data
    pictures.weave(slot(workspace, number), data, size, planes)
    return slot(workspace, number)


@inline
def forget(workspace: Span) -> None:
    """Start a new chain, with no deltas before it."""
    write_i64(workspace, HELD, 0)


@helper
def recall(workspace: Span, body: Span, method: int, amount: int) -> tuple[Span, int]:
    """Add a PLAIN or TOKENS delta to the history. Returns it, and its count of tokens or -1."""
    history, held, size = history_on(workspace), read_i64(workspace, HELD), picture_on(workspace)[0]
    newest, tokens, length = at(history, held), -1, 0
    if method == TOKENS:
        length = zstd.decompress(workspace, newest, size, body, amount, history, held)
        tokens = delta.count_tokens(newest, length, size)
    else:
        length = delta.length_of(body, amount)
        if length <= size:
            copy(newest, body, length)
            tokens = amount
    write_i64(
        workspace, HELD, held + length if tokens >= 0 and held + length <= HISTORY_BYTES else 0
    )
    return newest, tokens


@inline
def pack_tokens(workspace: Span, out: Span, limit: int, tokens: Span, length: int) -> int:
    """The bytes of a TOKENS body that follows the history, or a negative number past `limit`."""
    history, held = history_on(workspace), read_i64(workspace, HELD)
    copy(at(history, held), tokens, length)
    return zstd.compress(workspace, out, limit, at(history, held), length, history, held, 4)


@kernel(*_PACK_ARGUMENTS)
def packer(
    workspace: Span, out: Span, limit: int, method: int, frame: Span, reference: Span, timed: int
) -> int:
    picture = picture_on(workspace)
    size, height, planes = picture[0], picture[1], _planes_to_weave(picture, method)
    if method == REPEATS:
        data, length, known = _woven(workspace, _NEW, frame, size, planes), size, size * timed
        reference = _woven(workspace, _OLD, reference, known, planes)
    else:
        new, old, errors = slot(workspace, _NEW), slot(workspace, _OLD), slot(workspace, _ERRORS)
        pictures.to_planes(new, frame, picture)
        if timed:
            pictures.to_planes(old, reference, picture)
        modes = slot(workspace, _MODES)
        pictures.predict(errors, modes, new, old, picture, timed)
        data, length, known = _woven(workspace, _WOVEN, errors, size, planes), size + height, 0
        copy(at(data, size), modes, height)
    return zstd.compress(workspace, out, limit, data, length, reference, known, 6)


@inline
def pack_picture(
    workspace: Span, out: Span, limit: int, method: int, frame: Span, reference: Span, timed: bool
) -> int:
    """As `pack_tokens`, for the methods after TOKENS. Only if `timed` is there a reference."""
    return _call_pack(
        read_i64(workspace, PACK), workspace, out, limit, method, frame, reference, timed
    )


@inline
def _unpack_picture(
    workspace: Span, canvas: Span, body: Span, method: int, amount: int, timed: int
) -> bool:
    picture = picture_on(workspace)
    size, height, planes = picture[0], picture[1], _planes_to_weave(picture, method)
    data, new, old = slot(workspace, _WOVEN), slot(workspace, _NEW), slot(workspace, _OLD)
    length, known = (size, size * timed) if method == REPEATS else (size + height, 0)
    prefix = _woven(workspace, _OLD, canvas, known, planes)
    if zstd.decompress(workspace, data, length, body, amount, prefix, known) != length:
        return False
    if method == REPEATS:
        pictures.unweave(canvas, data, size, planes)
        return True
    errors = data if planes == 1 else slot(workspace, _ERRORS)
    if planes > 1:
        pictures.unweave(errors, data, size, planes)
    if timed:
        pictures.to_planes(old, canvas, picture)
    sound = pictures.restore(new, errors, at(data, size), old, picture, timed)
    pictures.from_planes(canvas, new, picture)
    return sound


@kernel(*_UNPACK_ARGUMENTS)
def unpacker(
    workspace: Span, canvas: Span, body: Span, method: int, amount: int, timed: int
) -> int:
    if timed and method <= TOKENS:
        changes, tokens = recall(workspace, body, method, amount)
        reference, size = canvas, picture_on(workspace)[0]
        if delta.wants_copy(tokens, size):
            reference = slot(workspace, _OLD)
            copy(reference, canvas, size)
        delta.apply(canvas, reference, changes, max(tokens, 0))
        return int(tokens >= 0)
    forget(workspace)
    if method == PLAIN:
        copy(canvas, body, picture_on(workspace)[0])
        return 1
    known = REPEATS <= method <= PIXELS
    return int(known and _unpack_picture(workspace, canvas, body, method, amount, timed))


@inline
def unpack(
    workspace: Span, canvas: Span, body: Span, method: int, amount: int, timed: bool
) -> bool:
    """Turn the canvas, which holds the reference if `timed`, into the frame. False if damaged."""
    return (
        _call_unpack(read_i64(workspace, UNPACK), workspace, canvas, body, method, amount, timed)
        != 0
    )
