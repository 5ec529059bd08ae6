"""The flags with which commands take a user's encoder, and an environment's arguments."""

import ast
import contextlib
import json
import pkgutil
from collections.abc import Sequence
from typing import Annotated, Any

from tyro.constructors import PrimitiveConstructorSpec


def find_encoder(name: str | None) -> Any:
    """The class or function that `MODULE:NAME` names, or None."""
    if name is None:
        return None
    try:
        return pkgutil.resolve_name(name)
    except ModuleNotFoundError as error:
        # Unlike `python`, an installed command does not look in the current folder.
        raise ImportError(f"{error}: install it, or put its folder on PYTHONPATH") from error
    except (AttributeError, ValueError) as error:
        raise ValueError(f"--encoder takes MODULE:NAME, such as nets:MyEncoder: {error}") from None


def keywords(words: Sequence[str]) -> dict[str, Any]:
    """Arguments from `NAME=VALUE` words or JSON objects. A value that is no literal is text."""
    found: list[tuple[str, Any]] = []
    for word in words:
        name, equals, text = word.partition("=")
        if isinstance(table := _value(word), dict):
            found += table.items()
        elif equals and name.isidentifier():
            found.append((name, _value(text)))
        else:
            raise ValueError(f"--env-kwargs takes NAME=VALUE, such as mode=8, not {word!r:.60}")
    if len(dict(found)) < len(found):
        raise ValueError("--env-kwargs names an argument twice")
    return dict(found)


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, TypeError):
        return ast.literal_eval(text)  # Python's spellings: True, .5, 1_000, (2, 5)
    return text


Keywords = Annotated[
    dict[str, Any],
    PrimitiveConstructorSpec(
        nargs="*",
        metavar="NAME=VALUE ...",
        instance_from_str=keywords,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda table: [f"{k}={json.dumps(x)}" for k, x in table.items()],
    ),
]
