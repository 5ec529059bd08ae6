"""The one place where the paths that commands take are expanded and checked.

A command gives a path flag one of the four types at the end of this file. The flag then arrives
as a `Path` with `~` expanded, and a mistake is reported before any work starts. A check never
creates anything. Whether an output may replace something depends on other flags, so the command
asks `_outputs` once it has them all. Names that may also be Minari ids go through `source`.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from tyro.constructors import PrimitiveConstructorSpec

from replaykit._files import expanded
from replaykit._outputs import check_file, check_in_folder


def existing(text: str) -> Path:
    """A file or a folder to read."""
    path = _path(text)
    if not path.exists():
        raise FileNotFoundError(f"cannot read {text}: there is no such file or folder")
    if not os.access(path, os.R_OK):
        raise PermissionError(f"cannot read {text}: permission is denied")
    return path


def existing_file(text: str) -> Path:
    if (path := existing(text)).is_dir():
        raise IsADirectoryError(f"cannot read {text}: it is a folder, and a file is needed")
    return path


def new_file(text: str) -> Path:
    """A file to write or to replace. The folders above it need not exist yet."""
    return check_file(text, overwrite=True)


def new_folder(text: str) -> Path:
    """A folder to write in, which need not exist yet."""
    check_in_folder(text, (), overwrite=False)
    return expanded(text)


def source(text: str) -> str:
    """What `convert` reads: a file, a folder or a Minari id. It keeps the name that was typed."""
    from replaykit.io.detect import locate  # most commands convert nothing

    if locate(text) == _path(text):
        existing(text)
    return text


def _path(text: str) -> Path:
    # An unset shell variable gives an empty path, which `Path` would take for the current folder.
    if not text.strip():
        raise FileNotFoundError("a path is empty")
    return expanded(text)


def _flag(shown: str, check: Callable[[str], Path]) -> PrimitiveConstructorSpec[Path]:
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=shown,
        instance_from_str=lambda words: check(words[0]),
        is_instance=lambda value: isinstance(value, Path),
        str_from_instance=lambda path: [str(path)],
    )


Existing = Annotated[Path, _flag("PATH", existing)]
ExistingFile = Annotated[Path, _flag("FILE", existing_file)]
NewFile = Annotated[Path, _flag("FILE", new_file)]
NewFolder = Annotated[Path, _flag("DIR", new_folder)]
