"""A nested dict of ranges, categories and constants, as a list of dimensions."""

import ast
import copy
import dataclasses
import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replaykit.tune.dimensions import Choice, Dimension, Range, is_number

Keys = tuple[str, ...]

_MAX_LISTED = 1000  # each category is a feature of the model


class Space:
    """A point is a row of codes; its features are what the model sees, each from 0 to 1."""

    def __init__(self, dimensions: Mapping[Keys, Dimension]) -> None:
        self.dimensions = dict(dimensions)
        self.width = sum(dimension.width for dimension in dimensions.values())
        self.size = math.prod(float(dimension.size) for dimension in dimensions.values())
        if not self.width:
            raise ValueError("the space has nothing to search: give a range or some categories")

    @classmethod
    def parse(cls, space: object) -> "Space":
        if isinstance(space, Space):
            return space
        if not isinstance(space, Mapping):
            raise ValueError(f"a search space is a dict, not a {type(space).__name__}")
        dimensions = {}
        for keys, value in leaves(space):
            try:
                dimensions[keys] = _dimension(value)
            except ValueError as error:
                raise ValueError(f"{name_of(keys)}: {error}") from None
        return cls(dimensions)

    def encode(self, points: ArrayLike) -> np.ndarray:
        points = np.reshape(points, (-1, len(self.dimensions)))
        pairs = zip(self.dimensions.values(), points.T, strict=True)
        return np.hstack([dimension.encode(codes) for dimension, codes in pairs])

    def decode(self, features: np.ndarray) -> np.ndarray:
        """The nearest point to each row."""
        ends = np.cumsum([dimension.width for dimension in self.dimensions.values()])
        pairs = zip(self.dimensions.values(), np.hsplit(features, ends[:-1]), strict=True)
        return np.column_stack([dimension.decode(columns) for dimension, columns in pairs])

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Random points. A space of at most `count` points is then listed, so none is missed."""
        points = self.decode(rng.random((count, self.width)))
        if self.size > count:
            return points
        grid = itertools.product(*(dimension.codes() for dimension in self.dimensions.values()))
        return np.vstack([points, rng.permutation(list(grid))])

    def config(self, point: Sequence[float]) -> dict[str, Any]:
        pairs = zip(self.dimensions.items(), point, strict=True)
        return nested({keys: _own(dimension.value(code)) for (keys, dimension), code in pairs})

    def point(self, config: Mapping[str, object], *, strict: bool = True) -> list[float]:
        """Constants may be left out. Unless `strict`, they and unknown names are ignored."""
        point: list[float] = []
        for keys, dimension in self.dimensions.items():
            value = _find(config, keys)
            try:
                if not dimension.width and (value is _MISSING or not strict):
                    point.append(0)
                elif value is _MISSING:
                    raise ValueError("a value is missing")
                else:
                    point.append(dimension.code(value))
            except ValueError as error:
                raise ValueError(f"{name_of(keys)}: {error}") from None
        for keys, _ in leaves(config) if strict else ():
            if not any(keys[: len(known)] == known for known in self.dimensions):
                raise ValueError(f"{name_of(keys)} is not in the space")
        return point

    def describe(self) -> list[dict[str, object]]:
        """JSON data. An option that is not a Python literal is only marked, as None."""
        return [
            {"keys": repr(keys)}
            | (
                dataclasses.asdict(dimension)
                if isinstance(dimension, Range)
                else {"options": [_literal(option) for option in dimension.options]}
            )
            for keys, dimension in self.dimensions.items()
        ]

    @classmethod
    def rebuild(cls, description: list[dict[str, Any]]) -> "Space":
        dimensions: dict[Keys, Dimension] = {}
        for entry in map(dict, description):
            keys = tuple(ast.literal_eval(entry.pop("keys")))
            if "options" not in entry:
                dimensions[keys] = Range(**entry)
            elif None in entry["options"]:
                raise ValueError(f"{name_of(keys)} holds objects, so pass the space as well")
            else:
                dimensions[keys] = Choice([ast.literal_eval(text) for text in entry["options"]])
        return cls(dimensions)


def leaves(tree: Mapping[str, object], keys: Keys = ()) -> Iterator[tuple[Keys, object]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value and "grid_search" not in value:
            yield from leaves(value, (*keys, key))
        else:
            yield (*keys, key), value


def nested(values: Mapping[Keys, object]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for keys, value in values.items():
        branch = tree
        for key in keys[:-1]:
            branch = branch.setdefault(key, {})
        branch[keys[-1]] = value
    return tree


def name_of(keys: Keys) -> str:
    return "/".join(map(str, keys))


def holds_ray_domain(value: object) -> bool:
    if isinstance(value, Mapping):
        return "grid_search" in value or any(map(holds_ray_domain, value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_ray_domain, value))
    ray = sys.modules.get("ray.tune.search.sample")  # whoever made a domain has imported it
    return ray is not None and isinstance(value, ray.Domain)


_MISSING = object()


def _find(config: object, keys: Keys) -> object:
    for key in keys:
        if not isinstance(config, Mapping) or key not in config:
            return _MISSING
        config = config[key]
    return config


def _dimension(value: object) -> Dimension:
    if holds_ray_domain(value):
        return _from_ray(value)
    if isinstance(value, range) and value[_MAX_LISTED:]:
        raise ValueError(f"a range of over {_MAX_LISTED} categories: write (low, high, int)")
    if isinstance(value, list | range):
        return Choice(list(value))
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return Choice(value.tolist())
    if not isinstance(value, tuple):
        return Choice([value])
    marks = value[2:]
    has_ends = len(value) >= 2 and all(map(is_number, value[:2]))
    if not (has_ends and all(mark is int or str(mark) == "log" for mark in marks)):
        raise ValueError(
            f'a tuple is (low, high), then perhaps int or "log", not {value!r:.60}; '
            "categories go in a list"
        )
    low, high, whole = value[0], value[1], int in marks
    return Range(low, high, log="log" in marks, integer=whole, step=int(whole))


def _from_ray(domain: Any) -> Dimension:
    if isinstance(domain, Mapping | list | tuple):
        raise ValueError("a grid, or a domain inside a list, cannot be searched: use choice")
    ray, sampler, step = sys.modules["ray.tune.search.sample"], domain.get_sampler(), 0
    if isinstance(sampler, ray.Quantized):
        sampler, step = sampler.get_sampler(), sampler.q
    if isinstance(domain, ray.Categorical) and not holds_ray_domain(domain.categories):
        return Choice(domain.categories)
    log = isinstance(sampler, ray.LogUniform)
    if log or isinstance(sampler, ray.Uniform):
        if isinstance(domain, ray.Float):
            return Range(domain.lower, domain.upper, log, step=step)
        if isinstance(domain, ray.Integer):
            step = step or 1
            high = domain.upper - (step == 1)  # Ray leaves out the upper end only at a step of 1
            return Range(-(-domain.lower // step) * step, high // step * step, log, True, step)
    raise ValueError("only Ray's bounded ranges and choices of plain values can be searched")


def _own(value: object) -> object:
    """A copy of a list or a dict, so that a trial which edits its config leaves the space alone."""
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _literal(value: object) -> str | None:
    value = value.item() if isinstance(value, np.generic) else value
    try:
        return repr(value) if ast.literal_eval(repr(value)) == value else None
    except (ValueError, SyntaxError, TypeError):
        return None
