"""Torch datasets over a fixed collection of graphs."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, SupportsIndex

from torch.utils.data import Dataset, get_worker_info

from replaykit.buffers import ObjectBuffer
from replaykit.graphs.observations import to_data
from replaykit.graphs.records import GraphTransition, LabelledGraph

if TYPE_CHECKING:
    from gymnasium.spaces import GraphInstance
    from torch_geometric.data import Data


class GraphDataset(Dataset[LabelledGraph]):
    """A torch dataset of graphs with a label each, for supervised learning.

    Args:
        graphs: `Data` objects or Gymnasium `GraphInstance`s.
        labels: One value per graph.
        node_labels: For each graph, one value per node.
        indices: Each item's `graph_index`, such as its place in a larger collection. By
            default, its position here.
    """

    def __init__(
        self,
        graphs: Sequence["Data | GraphInstance"],
        labels: Sequence[object],
        node_labels: Sequence[Sized | None] | None = None,
        indices: Sequence[object] | None = None,
    ) -> None:
        given = {"labels": labels, "node_labels": node_labels, "indices": indices}
        for name, values in given.items():
            if values is not None and len(values) != len(graphs):
                raise ValueError(f"{name} has {len(values)} entries for {len(graphs)} graphs")
        self.graphs = graphs
        self.labels = labels
        self.node_labels = node_labels
        self.indices = range(len(graphs)) if indices is None else indices

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, index: int) -> LabelledGraph:
        graph = self.graphs[index]
        per_node = None if self.node_labels is None else self.node_labels[index]
        if per_node is not None:
            count = (graph if hasattr(graph, "num_nodes") else to_data(graph)).num_nodes
            if len(per_node) != count:
                raise ValueError(f"graph {index} has {count} nodes but {len(per_node)} node_labels")
        return LabelledGraph(graph, self.labels[index], per_node, self.indices[index])


class ReplayDataset(Dataset[Any]):
    """A torch dataset that draws records from a buffer, and attaches each record's graph.

    Every item is a fresh draw, whatever its index, and each `DataLoader` worker draws its own.

    Args:
        graphs: `Data` objects or Gymnasium `GraphInstance`s.
        buffer: It holds `GraphRecord`s, or any named tuples, dataclasses, dicts or plain tuples
            with the graph's index as `graph_index`, `graph` or their first field.
        replay_size: Draws per graph in an epoch: the length is `len(graphs) * replay_size`.
        record_type: The named tuple that items are made of. Its field `graph`, or else its
            first, takes the graph. The others are filled from the record by name (by position
            from a plain tuple); `id`, `weight` and `probability` can come from the draw.
    """

    def __init__(
        self,
        graphs: Sequence["Data | GraphInstance"],
        buffer: ObjectBuffer,
        replay_size: int = 1,
        record_type: Any = GraphTransition,
    ) -> None:
        if not isinstance(buffer, ObjectBuffer):
            raise TypeError(
                f"buffer must be an ObjectBuffer of records, not {type(buffer).__name__}"
            )
        if operator.index(replay_size) < 1:
            raise ValueError(f"replay_size must be at least 1, not {replay_size}")
        if not getattr(record_type, "_fields", None):
            raise TypeError(f"record_type must be a named tuple class, not {record_type!r}")
        self.graphs = graphs
        self.buffer = buffer
        self.replay_size = replay_size
        self.record_type = record_type
        fields = record_type._fields
        self._graph_field = "graph" if "graph" in fields else fields[0]
        self._other_fields = [name for name in fields if name != self._graph_field]
        self._worker_seed: int | None = None

    def __len__(self) -> int:
        return len(self.graphs) * self.replay_size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """One draw for a loader's whole batch, since weights are relative to a batch."""
        length = len(self)
        for index in indices:
            if not -length <= index < length:
                raise IndexError(f"index {index} is outside a dataset of {length} items")
        self._seed_worker()
        batch = self.buffer.sample(len(indices))
        draws = zip(batch.items, batch.id, batch.weight, batch.probability, strict=True)
        return [
            self._item(record, {"id": id_, "weight": weight, "probability": probability})
            for record, id_, weight, probability in draws
        ]

    def __getstate__(self) -> dict[str, object]:
        # A buffer is pickled without its transform, which a spawned worker still needs.
        return {**vars(self), "transform": self.buffer.transform}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.buffer.transform = vars(self).pop("transform")

    def _seed_worker(self) -> None:
        # Every worker starts each epoch with a copy of the same generator.
        worker = get_worker_info()
        if worker is not None and worker.seed != self._worker_seed:
            self._worker_seed = worker.seed
            self.buffer.reseed(worker.seed)

    def _item(self, record: object, draw: dict[str, object]) -> tuple[object, ...]:
        stored = self._by_name(record)
        first = next(iter(stored.values()), None)
        index = stored.get("graph_index", stored.get("graph", first))
        known = {**self.record_type._field_defaults, **draw, **stored}
        missing = [name for name in self._other_fields if name not in known]
        if missing:
            raise ValueError(
                f"{self.record_type.__name__} needs {missing}, but the record has {list(stored)}"
            )
        fields = {name: known[name] for name in self._other_fields}
        return self.record_type(**fields, **{self._graph_field: self._graph(index)})

    def _graph(self, index: SupportsIndex) -> "Data | GraphInstance":
        try:
            position = operator.index(index)
        except TypeError:
            raise ValueError(f"a record's graph index must be an integer, not {index!r}") from None
        if not 0 <= position < len(self.graphs):
            raise ValueError(f"a record names graph {position}, but there are {len(self.graphs)}")
        return self.graphs[position]

    def _by_name(self, record: object) -> Mapping[str, Any]:
        if isinstance(record, Mapping):
            return record
        if hasattr(record, "_asdict"):
            return record._asdict()
        if dataclasses.is_dataclass(record):
            return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        if not isinstance(record, tuple | list):
            raise TypeError(f"cannot read the fields of a {type(record).__name__} record")
        names = ["graph_index", *(name for name in self._other_fields if name != "graph_index")]
        if len(record) > len(names):
            raise ValueError(f"a record has {len(record)} fields, but only {names} are expected")
        return dict(zip(names, record, strict=False))
