"""How one frame becomes bytes and back, and how frames form a stack."""

import reprlib
from typing import Literal

Codec = Literal["fast", "dense"]

CODECS: tuple[Codec, ...] = ("fast", "dense")  # the table of layouts names each by its place here
FAST, DENSE = range(len(CODECS))


def check_codec(codec: object) -> Codec:
    if not isinstance(codec, str) or codec not in CODECS:
        raise ValueError(f'codec must be "fast" or "dense", got {reprlib.repr(codec)}')
    return CODECS[CODECS.index(codec)]
