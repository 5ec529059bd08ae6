"""What a class of agents is called in checkpoints and run folders, and finding it by that name."""

import pkgutil
import sys
from pathlib import Path

_NO_MODULE = "__main__"  # of a class from a notebook


def name_of(kind: type) -> str:
    """`module:Class`. A class in a script has the name under which the script would be imported."""
    module = kind.__module__
    if module.startswith(("__", "<")):
        script = sys.modules.get(module)
        spec, file = getattr(script, "__spec__", None), getattr(script, "__file__", None)
        module = spec.name if spec else Path(file).stem if file else _NO_MODULE
    return f"{module}:{kind.__name__}"


def is_same(first: str, second: str) -> bool:
    """Whether two names mean one class, which may have been imported from another folder."""
    (one, name), (other, other_name) = (x.rpartition(":")[::2] for x in (first, second))
    if name != other_name or not (one and other):
        return first == second
    is_inside = f".{one}".endswith(f".{other}") or f".{other}".endswith(f".{one}")
    return is_inside or _NO_MODULE in (one, other)


def short(algorithm: str) -> str:
    """The name for a label or a title, such as DQN or CQL."""
    module, _, name = algorithm.rpartition(":")
    return name if module else name.upper()


def imported(name: str, example: str) -> object:
    """What a user has named as `MODULE:NAME`. The module may lie in the current folder."""
    if (module := name.partition(":")[0]).endswith(".py"):
        raise ValueError(f"{module} is a file: name its module, as in {example}")
    if "" not in sys.path:  # last, so that no file there hides an installed package
        sys.path.append("")
    try:
        return pkgutil.resolve_name(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}: install it, or put its folder on PYTHONPATH") from error
    except (AttributeError, ValueError) as error:
        raise ValueError(f"cannot find {name}, written like {example}: {error}") from None
