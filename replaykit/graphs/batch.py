"""One collate function for every graph dataset."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from gymnasium.spaces import GraphInstance

from replaykit.graphs.observations import join, pyg, to_data

if TYPE_CHECKING:
    from torch_geometric.data import Batch, Data

Item = TypeVar("Item", bound=tuple[object, ...])


def collate(
    items: Sequence[Item],
    *,
    per_graph: Collection[str] = ("context", "label"),
    node_indices: Collection[str] = ("nodes",),
) -> Item:
    """Merge named tuples into one of the same type, field by field.

    Graphs become a `Batch` and scalars a (B,) tensor. Arrays are concatenated along their first
    axis, so per-node fields line up with the batch's nodes whatever the graphs' sizes. A field
    that is None throughout stays None; anything else becomes a list.

    Args:
        items: B named tuples of one type.
        per_graph: The fields whose arrays are stacked instead, to (B, ...).
        node_indices: The fields that name nodes. They are shifted to index the batch's nodes.
    """
    if len(items) == 0:
        raise ValueError("cannot collate no items")
    kind: Any = type(items[0])  # no annotation names every named tuple class
    if not hasattr(kind, "_fields"):
        raise TypeError(f"collate takes named tuples, not {kind.__name__}")
    columns = dict(zip(kind._fields, zip(*items, strict=True), strict=True))
    merged = {name: _graphs(column) for name, column in columns.items() if _is_graph(column[0])}
    graph = next(iter(merged.values()), None)
    for name, column in columns.items():
        if name not in merged:
            shift = graph if name in node_indices else None
            merged[name] = _field(name, column, stack=name in per_graph, shift=shift)
    return kind(**merged)


def _is_graph(value: object) -> bool:
    return isinstance(value, pyg.Data | pyg.HeteroData | GraphInstance)


def _graphs(column: Sequence["Data | GraphInstance"]) -> "Batch":
    return join([to_data(one) if isinstance(one, GraphInstance) else one for one in column])


def _field(
    name: str, column: Sequence[object], *, stack: bool, shift: "Batch | None"
) -> torch.Tensor | list[object] | None:
    if all(value is None for value in column):
        return None
    tensors = [tensor for tensor in map(_tensor, column) if tensor is not None]
    if len(tensors) < len(column):
        return list(column)
    if isinstance(shift, pyg.Data):
        tensors = _shifted(name, tensors, shift.ptr.tolist())
    try:
        if stack or all(tensor.ndim == 0 for tensor in tensors):
            return torch.stack(tensors)
        # An empty list has no dtype of its own to contribute.
        filled = [tensor for tensor in tensors if tensor.numel()] or tensors
        return torch.cat(torch.atleast_1d(filled))
    except RuntimeError:
        shapes = sorted({tuple(tensor.shape) for tensor in tensors})
        raise ValueError(f"cannot merge the field {name!r}, which has shapes {shapes}") from None


def _tensor(value: object) -> torch.Tensor | None:
    """`value` as a tensor, if it is numeric. Only arrays and tensors stay float64."""
    if isinstance(value, torch.Tensor):
        return value
    try:
        array = np.array(value, order="C")
    except ValueError:  # ragged
        return None
    if array.dtype.kind not in "biuf":
        return None
    tensor = torch.from_numpy(array)
    loose = array.dtype == np.float64 and not isinstance(value, np.ndarray)
    return tensor.float() if loose else tensor


def _shifted(name: str, tensors: list[torch.Tensor], ptr: list[int]) -> list[torch.Tensor]:
    shifted = []
    for nodes, start, end in zip(tensors, ptr, ptr[1:], strict=False):
        if nodes.numel() and (nodes.is_floating_point() or nodes.dtype == torch.bool):
            raise ValueError(f"the field {name!r} must hold node indices, not {nodes.dtype}")
        nodes = nodes.long()
        if nodes.numel() and not 0 <= int(nodes.min()) <= int(nodes.max()) < end - start:
            raise ValueError(
                f"the field {name!r} names a node outside its graph of {end - start} nodes"
            )
        shifted.append(nodes + start)
    return shifted
