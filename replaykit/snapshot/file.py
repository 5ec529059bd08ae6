"""A buffer file: one pickle of `restore(state)`, a marker, and the SHA-256 of the pickle."""

import hashlib
import os
import pickle
import stat
from collections.abc import Callable, Iterator
from typing import IO

from replaykit._files import StrPath
from replaykit._outputs import new_file
from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.plain import unpack_bytes
from replaykit.snapshot.unpickler import TreeUnpickler
from replaykit.snapshot.versions import State

# Every file ever written names one of these, so neither function may move.
ROOT = ("replaykit.buffers.base", "restore")
SB3_ROOT = ("replaykit.sb3.replay", "restore")

_MARKER = b"\nreplaykit:sha256"
_TRAILER = len(_MARKER) + 32
_CHUNK = 2**20
_MAX_DEPTH = 64


class Lazy:
    """Pickles as a list, making each element only when its turn comes."""

    def __init__(self, elements: Callable[[], Iterator[object]]) -> None:
        self._elements = elements

    def __iter__(self) -> Iterator[object]:
        return self._elements()

    def __reduce__(self) -> tuple[object, ...]:
        return list, (), None, iter(self)


class _Call:
    """Pickles as a call of `function`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class _Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.hash = file, hashlib.sha256()

    def write(self, data: bytes | memoryview) -> int:
        self.hash.update(data)
        return self._file.write(data)


def write(path: StrPath, restore: Callable[[State], object], state: State) -> None:
    with new_file(path, overwrite=True) as temporary, open(temporary, "wb") as file:
        hashing = _Hashing(file)
        pickler = pickle.Pickler(hashing, protocol=5)
        pickler.fast = True  # no memo, which would keep every written part alive
        pickler.dump(_Call(restore, state))
        file.write(_MARKER + hashing.hash.digest())


def is_buffer_file(path: StrPath) -> bool:
    """Whether the file starts as a replaykit buffer or an SB3 adapter does; it may be damaged."""
    with _open(path) as file:
        start = file.read(64)
    return start[:1] == pickle.PROTO and any(m.encode() in start for m, _ in (ROOT, SB3_ROOT))


def read(path: StrPath) -> object:
    """The state in a file whose checksum holds. Nothing that the file names is run."""
    with _open(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TRAILER, 0))
        trailer = file.read()
        sealed = len(trailer) == _TRAILER and trailer.startswith(_MARKER)
        file.seek(0)
        if sealed:
            size -= _TRAILER
            if _hash_of(file, size) != trailer[len(_MARKER) :]:
                raise FormatError("it is damaged: the checksum does not match")
        elif SB3_ROOT[0].encode() not in (start := file.read(64)):
            raise FormatError(_why_unsealed(start))
        file.seek(0)
        found: list[object] = []
        allowed: dict[tuple[str, str], Callable[..., object] | None] = {
            ("builtins", "list"): lambda: [],
            ROOT: found.append if sealed else None,
            SB3_ROOT: lambda envelope: found.append(unseal(envelope)["buffer"]),
        }
        unpickler = TreeUnpickler(file, size, {k: v for k, v in allowed.items() if v})
        if unpickler.load() is not None or len(found) != 1 or unpickler.source.left:
            raise FormatError("it does not hold exactly one buffer")
        return found[0]


def seal(contents: State) -> State:
    """Plain `contents` with their checksum, for a file that someone else's `pickle.dump` writes."""
    return {"contents": contents, "sha256": _digest(contents)}


def unseal(envelope: State) -> State:
    if _digest(envelope["contents"]) != envelope["sha256"]:
        raise FormatError("it is damaged: the checksum does not match")
    return envelope["contents"]


def for_protocol(state: object, protocol: int) -> object:
    """`state` for any pickle protocol: only the fifth writes memory without a copy."""
    if protocol >= 5:
        return state
    if isinstance(state, dict):
        return {key: for_protocol(value, protocol) for key, value in state.items()}
    if isinstance(state, list | Lazy):
        return [for_protocol(value, protocol) for value in state]
    return bytes(state.raw()) if isinstance(state, pickle.PickleBuffer) else state


def _open(path: StrPath) -> IO[bytes]:
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # opening a pipe would wait for ever
        raise FormatError("it is not a regular file")
    return open(path, "rb")


def _hash_of(file: IO[bytes], size: int) -> bytes:
    digest = hashlib.sha256()
    for start in range(0, size, _CHUNK):
        digest.update(file.read(min(_CHUNK, size - start)))
    return digest.digest()


def _why_unsealed(start: bytes) -> str:
    if not start:
        return "it is empty"
    if ROOT[0].encode() in start:
        return (
            "its checksum is missing: it is cut short or damaged, "
            "or it was written by pickle.dump rather than by save"
        )
    return "it is not a replaykit buffer (replaykit convert reads other libraries' files)"


def _digest(value: object) -> str:
    digest = hashlib.sha256()

    def feed(value: object, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise FormatError(f"it nests data more than {_MAX_DEPTH} deep")
        if isinstance(value, dict | list):
            digest.update(b"%c%d:" % (ord("d" if isinstance(value, dict) else "l"), len(value)))
            parts = (
                [x for pair in value.items() for x in pair] if isinstance(value, dict) else value
            )
            for part in parts:
                feed(part, depth + 1)
        elif value is None or type(value) in (bool, int, float, str):
            digest.update(ascii(value).encode() + b";")
        else:
            data = unpack_bytes("a part that should be plain data", value)
            digest.update(b"b%d:" % data.size)
            digest.update(data.data)

    feed(value, 0)
    return digest.hexdigest()
