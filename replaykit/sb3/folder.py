"""Which folder a replay adapter may write to: a model goes on only with its own steps."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import cast

from replaykit import buffers
from replaykit._directory import Directory
from replaykit._files import StrPath
from replaykit._outputs import named
from replaykit.buffers.folder import listing, manifest
from replaykit.buffers.folder.writer import FolderWriter
from replaykit.sb3.model import Maker

# The attribute in which a model keeps its folder's identity. SB3 saves it with all the others.
_IDENTITY = "replay_folder_identity"


class Folder:
    """The `path` and `resume` options of an adapter.

    Attributes:
        is_deferred: Whether to open it only on first use, as a loaded model may only play.
    """

    def __init__(self, path: StrPath, resume: bool | None, maker: Maker) -> None:
        self.path = Path(os.path.abspath(named(path)))
        self.is_deferred = maker.is_loading and resume is not False
        self._may_resume = maker.model is None if resume is None else resume
        self._identity = getattr(maker.model, _IDENTITY, None) if resume is None else None

    def open(self, make: Callable[[Path], buffers.ReplayBuffer]) -> buffers.ReplayBuffer:
        """The buffer from `make`. A folder that is refused has not been touched."""
        exists = listing.is_buffer(self.path)
        if self.is_deferred:
            advice = (
                'Load the model with replay_buffer_kwargs={"path": DIR, "resume": True} to go on '
                'with the steps in DIR, or with "resume": False to start a new folder'
            )
            if not exists:
                raise FileNotFoundError(f"the model's buffer {self.path} is missing. {advice}")
            if self._identity not in (None, self._current_identity()):
                raise FileExistsError(f"{self.path} is not this model's buffer any more. {advice}")
        elif exists and not self._may_resume:
            if count := len(buffers.follow(self.path)):
                raise FileExistsError(
                    f"{self.path} already holds {count:,} steps: choose another path, or add "
                    '"resume": True to replay_buffer_kwargs to learn from them'
                )
            buffer = make(self.path)  # the model that left it empty must not come back to it
            cast(FolderWriter, buffer.core.backing).start_anew(buffer.core)
            return buffer
        return make(self.path)

    def note_in(self, maker: Maker) -> None:
        """Make the saved model find this very folder again, from any working directory."""
        if (model := maker.model) is None:
            return
        setattr(model, _IDENTITY, self._identity if self.is_deferred else self._current_identity())
        options = dict(model.replay_buffer_kwargs)  # the user may pass theirs to the next model
        options.pop("resume", None)
        if "path" in options:
            options["path"] = str(self.path)
        model.replay_buffer_kwargs = options

    def _current_identity(self) -> str:
        return manifest.read(Directory(self.path))["identity"]
