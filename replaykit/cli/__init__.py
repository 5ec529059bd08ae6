"""The `replaykit` command. Each subcommand is a module here with `main(argv)`."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib import metadata

__all__ = ["main"]

_COMMANDS = {
    "train": "train DQN, PPO or an algorithm of your own",
    "eval": "score a trained agent",
    "compare": "a table and a chart of several runs",
    "record": "play an environment into a buffer file",
    "info": "summarise a buffer file and report what looks wrong",
    "show": "draw one stored step",
    "view": "browse a buffer file in a local web page",
    "convert": "merge and convert buffers and other libraries' data",
    "tune": "search for hyperparameters",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = list(sys.argv[1:] if argv is None else argv)
    if not args or args[0] in ("-h", "--help"):
        print("usage: replaykit COMMAND [--help]\n")
        print("\n".join(f"  {name:9}{summary}" for name, summary in _COMMANDS.items()))
        return 0
    if args[0] == "--version":
        print(metadata.version("replaykit-rl"))
        return 0
    if args[0] not in _COMMANDS:
        return _fail(f"unknown command {args[0]!r}; choose from {', '.join(_COMMANDS)}", 2)
    try:
        importlib.import_module(f"replaykit.cli.{args[0]}").main(args[1:])
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:
        # The reader left, as `head` does; silence the flush at exit too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, MemoryError) as error:
        return _fail(str(error) or type(error).__name__, 1)
    except RuntimeError as error:  # torch has no MemoryError, on the CPU or on a GPU
        if not any(words in str(error) for words in ("out of memory", "allocate memory")):
            raise
        return _fail(str(error), 1)
    return 0


def _fail(message: str, status: int) -> int:
    line = "".join(c if c.isprintable() else "?" for c in " ".join(message.split()))
    print(f"replaykit: {line}", file=sys.stderr)
    return status
