"""The buffers that one page can show: one in memory, a mixture's, or those under a folder."""

import threading
from pathlib import Path
from typing import Any

from replaykit.buffers import Mixture, ReplayBuffer, load
from replaykit.buffers.base import Prioritized
from replaykit.buffers.follow import FollowedFolders, buffer_folders, follow
from replaykit.buffers.inside.reader import Reader
from replaykit.snapshot.errors import FormatError
from replaykit.view.parts import require_transitions
from replaykit.view.web.answers import Answers


def buffers_at(path: Path) -> dict[str, Path]:
    """The buffers under a folder, by name. Any other path stands for itself."""
    found = {folder.relative_to(path).as_posix(): folder for folder in buffer_folders(path)}
    return found or {".": path}


class Site:
    """Opens each buffer when the page first asks for it. A folder is followed as it is written."""

    def __init__(
        self, source: ReplayBuffer | Mixture | Path, title: str | None, live: bool
    ) -> None:
        self._source, self._title, self._live = source, title, live
        self._browsers: dict[str, Answers] = {}
        self._turn = threading.Lock()
        self.closing = threading.Event()  # ends checks, which can take minutes
        self._default: str | None = None
        if self._members():
            self._open(
                self._first()
            )  # so that a mistake is raised here, and the first answer is quick

    def answer(self, question: str, name: str | None, arguments: dict[str, Any]) -> Any:
        """What the method `question` of the named buffer's `Answers` says."""
        with self._turn:
            name = name or self._first()
            browser = self._open(name)
            if question == "overview":
                return self._overview(name)
            if question != "checks":
                return getattr(browser, question)(**arguments)
        return browser.checks(**arguments)  # they take long, and need not hold up the others

    def _members(self) -> dict[str, Any]:
        if isinstance(self._source, Path):
            return buffers_at(self._source)
        if isinstance(self._source, FollowedFolders):
            root, buffers = self._source.path, self._source.buffers
            return {buffer.path.relative_to(root).as_posix(): buffer for buffer in buffers}
        if isinstance(self._source, Mixture):
            return {str(place): buffer for place, buffer in enumerate(self._source.buffers)}
        return {".": self._source}

    def _first(self) -> str:
        """The buffer of an address that names none. It stays the same when others appear."""
        self._default = self._default or next(iter(self._members()), None)
        if self._default is None:
            raise LookupError("there is no buffer yet")
        return self._default

    def _open(self, name: str) -> Answers:
        if name not in self._browsers:
            member = self._members().get(name)
            if member is None:
                raise LookupError(f"there is no buffer {name!r}")
            if isinstance(member, Path):
                member = follow(member, prioritized=isinstance(load(member), Prioritized))
            require_transitions(member, filled=False)
            self._browsers[name] = Answers(member, self._title, self._live, self.closing)
        return self._browsers[name]

    def _overview(self, name: str) -> dict[str, Any]:
        browser = self._browsers[name]
        try:
            if isinstance(self._source, Path) and isinstance(browser.buffer, Prioritized):
                _take_priorities(browser.buffer)
            return browser.overview() | {"buffers": list(self._members()), "buffer": name}
        except (FormatError, OSError):
            del self._browsers[name]  # a run that starts afresh puts another buffer in its folder
            raise


def _take_priorities(follower: Any) -> None:
    """A follower has priorities of its own, but the page should show the writer's."""
    saved = Reader(load(follower.path))
    if (priorities := saved.priorities()) is not None:
        ids = saved.ids()
        known = ids < Reader(follower).end
        follower.update_priorities(ids[known], priorities[known])
