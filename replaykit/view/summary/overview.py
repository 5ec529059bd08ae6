"""A buffer in figures, as JSON data: what `info`, the notebook and the web page all show."""

from collections import Counter
from typing import Any

import numpy as np
from gymnasium import spaces

from replaykit.buffers import ObjectBuffer, ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.summaries import format_bytes
from replaykit.schema import ArrayLeaf
from replaykit.view import labels
from replaykit.view.catalog import Catalog

_MAX_ACTIONS = 32
_BINS = 24
_WORTHWHILE_GAIN = 1.5


def overview(buffer: ReplayBuffer | ObjectBuffer, catalog: Catalog | None) -> dict[str, Any]:
    """`catalog` is None for objects."""
    common = {
        "kind": type(buffer).__name__,
        "size": len(buffer if catalog is None else catalog),
        "capacity": buffer.capacity,
        "nbytes": buffer.nbytes,
    }
    if isinstance(buffer, ObjectBuffer):
        types = Counter(type(item).__name__ for item in buffer)
        return common | {
            "item_types": dict(types.most_common(20)),
            "priorities": _priorities(buffer, Reader(buffer).priorities()),
        }
    assert catalog is not None
    return common | {
        "compression": buffer.compression,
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
        "reward_counts": buffer.reward_counts()._asdict(),
        "actions": _actions(buffer),
        "priorities": _priorities(buffer, catalog.priorities),
    }


def facts(data: dict[str, Any]) -> list[tuple[str, str]]:
    """The overview as rows of a table."""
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
            ("actions", _range(data["actions"]["values"]) or _counts(actions)),
        ]
    rows.append(("priorities", _range(data["priorities"] and data["priorities"]["values"])))
    return [(name, text) for name, text in rows if text]


def _codec(name: str, dense_gain: float | None) -> str:
    if dense_gain is None or dense_gain < _WORTHWHILE_GAIN:
        return name
    return (
        f'{name}; judging by a small sample, codec="dense" would be about {dense_gain:.1f}x '
        "smaller (replaykit convert FILE --out NEW --codec dense)"
    )


def _counts(pairs: Any) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in pairs)


def _range(spread: dict[str, float] | None) -> str:
    form = "mean {mean:.4g}, median {median:.4g}, from {min:.4g} to {max:.4g}"
    return form.format_map(spread) if spread else ""


def _space(space: Any) -> str | None:
    if isinstance(space, spaces.Box) and len(str(space)) > 50:  # the bounds drown the rest
        return f"Box({space.shape}, {space.dtype})"
    return None if space is None else labels.shorten(" ".join(str(space).split()), 400)


def _spread(values: np.ndarray) -> dict[str, float] | None:
    if not values.size:
        return None
    found = {"mean": values.mean(), "median": np.median(values)}
    return {k: float(v) for k, v in (found | {"min": values.min(), "max": values.max()}).items()}


def _actions(buffer: ReplayBuffer) -> dict[str, Any]:
    """Counts of discrete actions; for other spaces, a histogram of all components together."""
    access = Reader(buffer)
    with access.held():
        if not len(buffer):
            return {"counts": [], "values": None}
        schema = access.schema
        numbers = schema.numbers(schema.action)
        columns = access.leaves(n for n in numbers if isinstance(schema.leaves[n], ArrayLeaf))
    space = buffer.action_space
    if len(columns) == 1 and columns[0].ndim == 1 and columns[0].dtype.kind in "iu":
        return {"counts": _action_counts(buffer, space, columns[0]), "values": None}
    flat = [labels.played(buffer, column).ravel() for column in columns]
    values = np.concatenate([np.zeros(0), *flat])
    values = values[np.abs(values) < 1e290]  # NaN, and what would overflow a sum
    return {"counts": _histogram(values), "values": _spread(values)}


def _action_counts(buffer: ReplayBuffer, space: Any, column: np.ndarray) -> list[dict[str, Any]]:
    values, counts = np.unique(column, return_counts=True)
    found = Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    shown = sorted(value for value, _ in found.most_common(_MAX_ACTIONS))
    if isinstance(space, spaces.Discrete) and space.n <= _MAX_ACTIONS:
        shown = list(range(int(space.start), int(space.start) + int(space.n)))  # unused ones too
    rows = [{"name": labels.action_name(buffer, v) or str(v), "count": found[v]} for v in shown]
    rest = len(column) - sum(found[value] for value in shown)
    return rows + [{"name": "others", "count": rest}] * (rest > 0)


def _priorities(buffer: Any, values: np.ndarray | None) -> dict[str, Any] | None:
    if values is None:
        return None
    # On a logarithmic axis, where a single runaway stands apart. Zeros join the lowest bin.
    floor = values[values > 0].min(initial=values.max(initial=0) or 1)
    return {
        "alpha": buffer.alpha,
        "beta": buffer.beta,
        "values": _spread(values),
        "counts": _histogram(np.log(np.maximum(values, floor)), np.exp),
    }


def _histogram(values: np.ndarray, restore: Any = float) -> list[dict[str, Any]]:
    """Equal bins, each named by `restore` of its middle."""
    if not values.size:
        return []
    low, width = values.min(), np.ptp(values) / _BINS
    bins = ((values - low) / (width or 1)).astype(np.int64).clip(max=_BINS - 1)
    return [
        {"name": f"{restore(low + (place + 0.5) * width):.3g}", "count": count}
        for place, count in enumerate(np.bincount(bins).tolist())
    ]
