"""Changing state so that neither Ctrl-C nor a fork can catch it half changed.

Python raises `KeyboardInterrupt` only around calls and at the ends of loops. So one assignment
statement, even to several targets, happens whole, and so does one call of a kernel.
"""

import operator
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def together(*calls: Callable[[], Any]) -> None:
    """Run kernels or built-in functions with no Python code, and so no interrupt, between them."""
    list(map(operator.call, calls))


class lazy(Generic[T]):
    """An attribute that is computed on first use, and again after `forget`.

    `functools.cached_property` holds a lock on Python 3.11, which a forked child can inherit.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self._compute(instance)
        setattr(instance, self._compute.__name__, value)
        return value


def forget(instance: Any, *names: str) -> None:
    for name in names:
        vars(instance).pop(name, None)
