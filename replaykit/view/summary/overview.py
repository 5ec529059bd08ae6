"""A buffer in figures, as JSON data: what `info`, the notebook and the web page all show."""

import time
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from gymnasium import spaces

from replaykit.buffers import ObjectBuffer, ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.summaries import format_bytes
from replaykit.schema import ArrayLeaf
from replaykit.view import labels
from replaykit.view.catalog import Catalog, ReadPriorities
from replaykit.view.labels import Json

_MAX_ACTIONS = 32
_BINS = 24
_WORTHWHILE_GAIN = 1.5


def survey(buffer: ReplayBuffer, priorities: ReadPriorities | None = None) -> tuple[Catalog, Json]:
    """A buffer's catalog and its figures, both of one moment."""
    reader = Reader(buffer)
    with reader.held():
        catalog, actions = Catalog(buffer, priorities), _read_actions(reader, len(buffer))
        figures = _storage(buffer) | {"compression": buffer.compression}
    reward = catalog.reward
    signs = {"positive": reward > 0, "neutral": reward == 0, "negative": reward < 0}
    return catalog, figures | {
        "codec": buffer.codec,
        "env_id": labels.env_id(buffer),
        "observation_space": _space(buffer.observation_space),
        "action_space": _space(buffer.action_space),
        "n_step": buffer.n_step,
        "gamma": buffer.gamma,
        "extras": list(buffer.extras),
        "streams": len(np.unique(catalog.streams)),
        "episodes": len(catalog.starts),
        "whole_episodes": int(catalog.whole.sum()),
        "returns": _spread(catalog.returns[catalog.whole]),
        "lengths": _spread(catalog.lengths[catalog.whole]),
        "rewards": _rewards(catalog),
        "reward_counts": {sign: int(steps.sum()) for sign, steps in signs.items()},
        "actions": _actions(buffer, actions),
        "priorities": _priorities(buffer, catalog.priorities),
    }


def object_figures(buffer: ObjectBuffer, priorities: np.ndarray | None) -> Json:
    types = Counter(type(item).__name__ for item in buffer)
    return _storage(buffer) | {
        "item_types": dict(types.most_common(20)),
        "priorities": _priorities(buffer, priorities),
    }


def facts(data: Json) -> list[tuple[str, str]]:
    """The figures as rows of a table."""
    memory, size = format_bytes(data["nbytes"]), f"{data['size']:,} of {data['capacity']:,}"
    rows = [("buffer", data["kind"])]
    if "item_types" in data:
        rows += [
            ("items", size),
            ("memory", memory),
            ("types", _counts(data["item_types"].items())),
        ]
    else:
        if data["compression"] >= 2:
            memory += f", {data['compression']:.0f}x smaller than plain arrays"
        actions = ((a["name"], a["count"]) for a in data["actions"]["counts"])
        episodes = "{episodes:,}, {whole_episodes:,} of them whole".format_map(data)
        rows += [
            ("environment", data["env_id"]),
            ("transitions", size),
            ("memory", memory),
            ("writer", _writer(data.get("idle_since"))),
            ("codec", _codec(data["codec"], data.get("dense_gain"))),
            ("observations", data["observation_space"]),
            ("action space", data["action_space"]),
            ("extras", ", ".join(data["extras"])),
            ("n-step", "{n_step}, gamma {gamma:g}".format_map(data)),
            ("streams", f"{data['streams']:,}"),
            ("episodes", episodes),
            ("returns", _range(data["returns"])),
            ("lengths", _range(data["lengths"])),
            ("rewards", _counts(data["reward_counts"].items())),
            ("reward range", _reward_range(data["rewards"])),
            ("actions", _range(data["actions"]["values"]) or _counts(actions)),
        ]
    rows.append(("priorities", _range(data["priorities"] and data["priorities"]["values"])))
    return [(name, text) for name, text in rows if text]


def _storage(buffer: ReplayBuffer | ObjectBuffer) -> Json:
    sizes = {"size": len(buffer), "capacity": buffer.capacity, "nbytes": buffer.nbytes}
    return {"kind": type(buffer).__name__} | sizes


def _writer(idle_since: float | None) -> str:
    return (
        time.strftime("none since %Y-%m-%d %H:%M:%S", time.localtime(idle_since))
        if idle_since
        else ""
    )


def _codec(name: str, dense_gain: float | None) -> str:
    if dense_gain is None or dense_gain < _WORTHWHILE_GAIN:
        return name
    return (
        f'{name}; judging by a small sample, codec="dense" would be about {dense_gain:.1f}x '
        "smaller (replaykit convert FILE --out NEW --codec dense)"
    )


def _counts(pairs: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in pairs)


def _range(spread: Json | None) -> str:
    if not spread:
        return ""
    numbers = labels.on_one_scale(*(spread[name] for name in ("mean", "median", "min", "max")))
    return "mean {}, median {}, from {} to {}".format(*numbers)


def _reward_range(rewards: Json | None) -> str:
    if not rewards:
        return ""
    low, high = labels.on_one_scale(rewards["min"], rewards["max"])
    return f"from {low} at id {rewards['min_id']} to {high} at id {rewards['max_id']}"


def _rewards(catalog: Catalog) -> Json | None:
    if not len(catalog):
        return None
    places = {"min": catalog.reward.argmin(), "max": catalog.reward.argmax()}
    ids = {f"{end}_id": int(catalog.ids[place]) for end, place in places.items()}
    return {end: float(catalog.reward[place]) for end, place in places.items()} | ids


def _space(space: spaces.Space | None) -> str | None:
    if isinstance(space, spaces.Box) and len(str(space)) > 50:  # the bounds drown the rest
        return f"Box({space.shape}, {space.dtype})"
    return None if space is None else labels.shorten(" ".join(str(space).split()), 400)


def _spread(values: np.ndarray) -> dict[str, float] | None:
    if not values.size:
        return None
    found = {"mean": values.mean(), "median": np.median(values)}
    return {k: float(v) for k, v in (found | {"min": values.min(), "max": values.max()}).items()}


def _read_actions(reader: Reader, size: int) -> list[np.ndarray]:
    if not size:
        return []
    schema = reader.schema
    numbers = schema.numbers(schema.action)
    return reader.leaves(n for n in numbers if isinstance(schema.leaves[n], ArrayLeaf))


def _actions(buffer: ReplayBuffer, columns: list[np.ndarray]) -> Json:
    """Counts of discrete actions; for other spaces, a histogram of all components together."""
    if len(columns) == 1 and columns[0].ndim == 1 and columns[0].dtype.kind in "iu":
        return {"counts": _action_counts(buffer, columns[0]), "values": None}
    flat = [labels.played(buffer, column).ravel() for column in columns]
    values = np.concatenate([np.zeros(0), *flat])
    values = values[np.abs(values) < 1e290]  # NaN, and what would overflow a sum
    return {"counts": _histogram(values), "values": _spread(values)}


def _action_counts(buffer: ReplayBuffer, column: np.ndarray) -> list[Json]:
    space = buffer.action_space
    values, counts = np.unique(column, return_counts=True)
    found = Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    shown = sorted(value for value, _ in found.most_common(_MAX_ACTIONS))
    if isinstance(space, spaces.Discrete) and space.n <= _MAX_ACTIONS:
        shown = list(range(int(space.start), int(space.start) + int(space.n)))  # unused ones too
    rows = [{"name": labels.action_name(buffer, v) or str(v), "count": found[v]} for v in shown]
    rest = len(column) - sum(found[value] for value in shown)
    return rows + [{"name": "others", "count": rest}] * (rest > 0)


def _priorities(buffer: ReplayBuffer | ObjectBuffer, values: np.ndarray | None) -> Json | None:
    if values is None:
        return None
    # On a logarithmic axis, where a single runaway stands apart. Zeros join the lowest bin.
    floor = values[values > 0].min(initial=values.max(initial=0) or 1)
    return {
        # A follower that shows its writer's priorities has neither of these.
        "alpha": getattr(buffer, "alpha", None),
        "beta": getattr(buffer, "beta", None) if buffer.prioritized else None,
        "values": _spread(values),
        "counts": _histogram(np.log(np.maximum(values, floor)), np.exp),
    }


def _histogram(values: np.ndarray, restore: Callable[[float], float] = float) -> list[Json]:
    """Equal bins, each named by `restore` of its middle."""
    if not values.size:
        return []
    low, width = values.min(), np.ptp(values) / _BINS
    bins = ((values - low) / (width or 1)).astype(np.int64).clip(max=_BINS - 1)
    counts = np.bincount(bins).tolist()
    names = labels.on_one_scale(*(restore(low + (at + 0.5) * width) for at in range(len(counts))))
    return [{"name": name, "count": count} for name, count in zip(names, counts, strict=True)]
