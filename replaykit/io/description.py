"""What an export records beside the arrays, so that it comes back as the buffer it was."""

import dataclasses
import json

import numpy as np

from replaykit.buffers.inside.spec import Spec
from replaykit.schema import integer
from replaykit.snapshot.plain import dump_json, expect, load_json
from replaykit.snapshot.versions import Format, State

FORMAT = Format("export")
DESCRIPTION = "metadata/replaykit"  # its name among the arrays
FIELDS = "observations", "next_observations", "actions", "infos"  # D4RL's, for `Schema.fields`

_OPTIONAL: State = {"frames": "auto", "both": []}


@dataclasses.dataclass
class Description:
    """An export changes the truncation flag of some rows, for the sake of other programs.

    It sets the flag on the rows `unflagged`, which end an episode that had no flag. It clears it
    on the rows `both`, which are terminated too. Both lists are sorted.
    """

    spec: Spec
    steps: int
    unflagged: np.ndarray
    both: np.ndarray

    def to_json(self) -> str:
        state = self.spec.pack()
        del state["action_scale"]  # an export has the actions as they were played
        state["extras"] = [[k, json.loads(v) if type(v) is str else v] for k, v in state["extras"]]
        rows = {"unflagged": self.unflagged.tolist(), "both": self.both.tolist()}
        return dump_json(FORMAT.stamp(state | rows | {"steps": self.steps}))

    @classmethod
    def from_json(cls, text: object) -> "Description":
        state = load_json(expect("its description", text, str))
        state = _OPTIONAL | FORMAT.upgrade(state) | {"action_scale": "env"}
        state["extras"] = [[k, json.dumps(v) if type(v) is str else v] for k, v in state["extras"]]
        rows = (np.sort(np.array(state[name], np.int64)) for name in ("unflagged", "both"))
        return cls(Spec.unpack(state), integer("its length", state["steps"], 0), *rows)

    def truncations(self, marked: np.ndarray, terminated: np.ndarray, start: int) -> np.ndarray:
        """The flags of the rows from `start` on, as they were before the export."""
        unflagged, both = (
            rows[slice(*np.searchsorted(rows, [start, start + len(marked)]))] - start
            for rows in (self.unflagged, self.both)
        )
        flags = marked.copy()
        flags[unflagged] = False
        flags[both] |= terminated[both]
        return flags
