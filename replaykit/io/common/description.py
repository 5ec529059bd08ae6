"""What an export records beside the arrays, so that it comes back as the buffer it was."""

import base64
import dataclasses
import json
from typing import Any

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.schema import integer
from replaykit.snapshot.plain import Unpacker, expect, pack_array, pack_metadata, pack_space

VERSION = 1


def describe(buffer: ReplayBuffer, unflagged: np.ndarray) -> str:
    """`unflagged` lists the exported rows that were marked truncated only to end an episode."""
    state = {
        "version": VERSION,
        "steps": len(buffer),
        "spaces": [pack_space(space) for space in buffer._spaces],
        "inferred": buffer._inferred,
        "extras": [
            [k, v if isinstance(v, str) else pack_array(v)] for k, v in buffer.extras.items()
        ],
        "n_step": buffer.n_step,
        "gamma": buffer.gamma,
        "unflagged": unflagged.tolist(),
        "metadata": pack_metadata(buffer.metadata),
    }
    return json.dumps(state, default=lambda data: {"base64": base64.b64encode(data).decode()})


@dataclasses.dataclass
class Description:
    """`buffer` is empty. `steps` and `unflagged` are as exported."""

    buffer: ReplayBuffer
    steps: int
    unflagged: np.ndarray

    @classmethod
    def parse(cls, text: Any, capacity: int) -> "Description":
        state = json.loads(expect("its description", text, str), object_hook=_with_bytes)
        if (version := integer("the version of its description", state["version"], 1)) > VERSION:
            raise ValueError(
                f"it has format version {version}, newer than {VERSION}: upgrade replaykit"
            )
        unpack = Unpacker()
        obs_space, action_space = (unpack.space(space) for space in state["spaces"])
        extras = {k: v if isinstance(v, str) else unpack.array(v) for k, v in state["extras"]}
        buffer = ReplayBuffer(
            capacity, obs_space, action_space,
            extras=extras, n_step=state["n_step"], gamma=state["gamma"],
        )  # fmt: skip
        buffer._inferred = [bool(state["inferred"][index]) for index in (0, 1)]
        buffer.metadata = expect("the metadata", json.loads(state["metadata"]), dict)
        unflagged = np.sort(np.array(state["unflagged"], np.int64))
        return cls(buffer, integer("its length", state["steps"], 0), unflagged)

    def truncations(self, marked: np.ndarray, start: int) -> np.ndarray:
        """The flags of the rows from `start` on, without those that the export added."""
        first, end = np.searchsorted(self.unflagged, [start, start + len(marked)])
        flags = marked.copy()
        flags[self.unflagged[first:end] - start] = False
        return flags


def _with_bytes(value: dict[str, Any]) -> Any:
    return base64.b64decode(value["base64"]) if value.keys() == {"base64"} else value
