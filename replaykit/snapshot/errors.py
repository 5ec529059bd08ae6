import contextlib
from collections.abc import Iterator


class FormatError(ValueError):
    """A file is damaged, foreign, or newer than this version of replaykit."""


@contextlib.contextmanager
def reading(prefix: str) -> Iterator[None]:
    """Report whatever untrusted data provokes as a `FormatError` that starts with `prefix`."""
    try:
        yield
    except (OSError, ImportError, MemoryError):  # these are about the machine, not the data
        raise
    except ValueError as error:
        raise FormatError(f"{prefix}: {str(error)[:500]}") from None
    except Exception as error:
        raise FormatError(f"{prefix}: {type(error).__name__}: {str(error)[:500]}") from None
