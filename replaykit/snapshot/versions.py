"""The one way to check a stored format's version, and to bring old data up to date."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from replaykit.snapshot.errors import FormatError

State = dict[str, Any]  # plain data of a file, which its reader checks entry by entry
Migration = Callable[[State], State]


def unchanged(state: State) -> State:
    """The migration to a version that only allows something new, so that old data is valid."""
    return state


@dataclass(frozen=True)
class Format:
    """A kind of stored data, whose state is a dict with a "version" key.

    `migrations[0]` turns a state of version 1 into one of version 2, and so on up to `version`.
    """

    name: str
    version: int = 1
    migrations: tuple[Migration, ...] = ()

    def __post_init__(self) -> None:
        if len(self.migrations) != self.version - 1:
            raise ValueError(
                f"version {self.version} of the {self.name} format needs {self.version - 1} "
                f"migrations, not {len(self.migrations)}"
            )

    def stamp(self, state: State) -> State:
        """`state` with the current version, ready to write."""
        return {"version": self.version, **state}

    def upgrade(self, state: object) -> State:
        """A state that was read, as the current version has it. `FormatError` if it is newer."""
        version = state.get("version") if isinstance(state, dict) else None
        if not isinstance(state, dict) or type(version) is not int or version < 1:
            raise FormatError(f"it is damaged, or is not a saved {self.name}: it has no version")
        if version > self.version:
            raise FormatError(
                f"it has format version {version}, newer than {self.version}: upgrade replaykit"
            )
        for migrate in self.migrations[version - 1 :]:
            version += 1
            state = {**migrate(state), "version": version}
        return state
