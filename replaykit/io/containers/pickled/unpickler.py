"""Other programs' pickles as inert data.

Every name on the allow-list stands for a `Foreign`, which only remembers what it was given. No
code of NumPy, Gymnasium, torch or SB3 sees the file. Any other name may only be a named tuple, or
an object with attributes.
"""

import collections
import dataclasses
import io
import pickle
import struct
from collections.abc import Callable
from typing import IO, Any, ClassVar

from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.unpickler import Opcode, SafeUnpickler

_MIN_EXTENT = 1024
_MAX_ARGUMENTS = 8
_MAX_UNKNOWN = 64

# torch's classes of storage, and how NumPy spells their values.
STORAGES = {
    "BoolStorage": "?",
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "<i2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
    "HalfStorage": "<f2",
    "BFloat16Storage": "<u2",
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
}


class Foreign:
    """The call that would have made an object, its state, and the items appended to it."""

    __slots__ = "args", "items", "state"
    kind: ClassVar[str]
    args: tuple[object, ...]
    items: list[object] | None
    state: object

    def __new__(cls, *args: object) -> "Foreign":
        if len(args) > _MAX_ARGUMENTS:
            raise FormatError(f"the data gives {cls.kind} too many arguments")
        self = super().__new__(cls)
        self.args, self.items, self.state = args, None, None
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def append(self, item: object) -> None:
        self.extend([item])

    def extend(self, items: list[object]) -> None:
        if self.items is None:
            self.items = []
        self.items += items


class _Unknown(tuple[object, ...]):
    """Stands for a name that is not on the allow-list.

    A pickle makes a named tuple with `__new__` alone, which gives its values, and an ordinary
    object with `__new__` and its attributes. Anything else, such as calling it, is refused.
    """

    origin: ClassVar[str]
    attributes: dict[object, object] | None = None

    def __new__(cls, *values: object) -> "_Unknown":
        return super().__new__(cls, values)

    def _refuse(self, *_: object) -> None:
        raise _refusal(self.origin)

    def __setstate__(self, state: object) -> None:
        match state:
            case dict():
                self.attributes = state
            case (dict() | None as own, dict() as slots):
                self.attributes = (own or {}) | slots
            case _:
                self._refuse()

    __init__ = append = extend = _refuse


def _refusal(name: str) -> FormatError:
    if name.startswith("tensordict."):
        return FormatError("it is a pickled TensorDict: save it with memmap, to_h5 or to_dict")
    return FormatError(
        f"it is a pickle that names {name}, which is no part of a list of steps, "
        "a dict of arrays or an SB3 replay buffer"
    )


def kind_of(value: object) -> str:
    if isinstance(value, _Unknown) and value.attributes is not None:
        return value.origin
    return value.kind if isinstance(value, Foreign) else type(value).__name__


def as_dict(value: object) -> dict[object, object] | None:
    """A dict itself, the attributes of an object of some unknown class, or None."""
    if isinstance(value, _Unknown):
        return value.attributes
    return value if isinstance(value, dict) else None


@dataclasses.dataclass(slots=True)
class Extent:
    """Bytes left in the file until they are needed, since SB3's files can exceed the memory."""

    file: IO[bytes]
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> bytes:
        first, end, _ = part.indices(self.size)
        self.file.seek(self.start + first)
        return self.file.read(end - first)


_SPACES = {
    "box": "Box",
    "dict": "Dict",
    "discrete": "Discrete",
    "multi_binary": "MultiBinary",
    "multi_discrete": "MultiDiscrete",
}
_NAMES = {
    "collections": "deque",
    "numpy": "dtype ndarray",
    **{f"numpy.{core}.multiarray": "_reconstruct scalar" for core in ("core", "_core")},
    **{f"numpy.{core}.numeric": "_frombuffer" for core in ("core", "_core")},
    # Python 3 spells bytes as a call in protocols 0 to 2.
    "_codecs": "encode",
    "__builtin__": "bytes object tuple",
    "builtins": "bytes object tuple",
    "stable_baselines3.common.buffers": "ReplayBuffer NStepReplayBuffer DictReplayBuffer",
    "stable_baselines3.her.her_replay_buffer": "HerReplayBuffer",
    "stable_baselines3.her.goal_selection_strategy": "GoalSelectionStrategy",
    "torch": f"device Size {' '.join(STORAGES)}",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_parameter",
    "torch.storage": "_load_from_bytes",
    **{f"{gym}.spaces.{m}": name for gym in ("gym", "gymnasium") for m, name in _SPACES.items()},
    # A space that has been seeded or sampled holds a generator.
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random._pcg64": "PCG64",
    "numpy.random._mt19937": "MT19937",
    "random": "Random",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
}


def _instance(kind: Any, base: object, state: object) -> object:
    """Stands for `copyreg._reconstructor`, by which protocols 0 and 1 make an object."""
    if _Unknown in getattr(kind, "__bases__", ()):
        if not isinstance(state, tuple | None):
            raise _refusal(kind.origin)
        return kind.__new__(kind, *state or ())
    if not (isinstance(kind, type) and issubclass(kind, Foreign)):
        raise FormatError("the data makes an object of something that is not a class")
    return kind()


_ALLOWED: dict[tuple[str, str], object] = {
    (module, name): type(name, (Foreign,), {"kind": name, "__slots__": ()})
    for module, names in _NAMES.items()
    for name in names.split()
} | {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("copy_reg", "_reconstructor"): _instance,
    ("copyreg", "_reconstructor"): _instance,
}


def _payload(opcode: bytes, length: str) -> tuple[int, Opcode]:
    def load(self: SafeUnpickler) -> None:
        (size,) = struct.unpack(length, self.read(struct.calcsize(length)))
        self.append(self.read(size) if size < _MIN_EXTENT else self.skip(size))

    return opcode[0], load


class _Unpickler(SafeUnpickler):
    dispatch = type(SafeUnpickler.dispatch)(SafeUnpickler.dispatch)
    dispatch.update(
        [
            _payload(pickle.BINSTRING, "<I"),
            _payload(pickle.BINBYTES, "<I"),
            _payload(pickle.BINBYTES8, "<Q"),
            _payload(pickle.BYTEARRAY8, "<Q"),
        ]
    )

    def __init__(self, file: IO[bytes], start: int = 0) -> None:
        size = file.seek(0, io.SEEK_END) - start
        file.seek(start)
        if (first_line := file.readline(64)).isascii() and first_line.endswith(b"\r\n"):
            raise FormatError(
                "it is a pickle that was written as text on Windows: "
                "change its line endings to LF, as dos2unix does"
            )
        file.seek(start)
        # Python 2's strings are bytes, which Latin-1 keeps.
        super().__init__(file, size, _ALLOWED, encoding="latin1")
        self._file = file
        self._unknown: dict[str, type] = {}
        self._file_readline = self._line

    def _line(self) -> bytes:
        line = self.source.readline()
        if not line.endswith(b"\n"):
            raise FormatError("the data is cut short")
        return line

    def skip(self, size: int) -> Extent:
        frame = self._unframer.current_frame
        unread = len(frame.getvalue()) - frame.tell() if frame else 0
        extent = Extent(self._file, self._file.tell() - unread, size)
        if unread or size > self.source.left:
            self.read(size)
        else:
            self._file.seek(size, io.SEEK_CUR)
            self.source.left -= size
        return extent

    def find_class(self, module: str, name: str) -> object:
        if (module, name) in _ALLOWED:
            return _ALLOWED[module, name]
        origin = f"{module}.{name}"[:200]
        if origin not in self._unknown:
            if len(self._unknown) == _MAX_UNKNOWN:
                raise _refusal(origin)
            self._unknown[origin] = type("tuple", (_Unknown,), {"origin": origin})
        return self._unknown[origin]

    def next(self, resolve: Callable[[object], object] | None) -> object:
        if resolve:
            self.persistent_load = resolve
        try:
            return self.load()
        except EOFError:
            raise FormatError("the data is cut short") from None


def unpickle(file: IO[bytes], resolve: Callable[[object], object] | None = None) -> object:
    """The one object in `file`, which must stay open while its arrays are read.

    `resolve` is asked for what the pickle refers to but does not hold.
    """
    value = _Unpickler(file).next(resolve)
    if file.read(64).strip():
        raise FormatError("more data follows the first pickle")
    return value


def unpickle_many(data: bytes, count: int) -> tuple[list[object], int]:
    """The first `count` pickles in `data`, with references left as they are, and where they end."""
    file = io.BytesIO(data)
    values = [_Unpickler(file, file.tell()).next(lambda found: found) for _ in range(count)]
    return values, file.tell()
