"""The buffers that one server shows: one in memory, those under a `Replay`, or those at a path."""

import contextlib
import dataclasses
import hashlib
import secrets
import threading
from collections.abc import Mapping
from pathlib import Path

from replaykit.buffers import ReplayBuffer, load
from replaykit.buffers.followed_many import FollowedFolders
from replaykit.buffers.replay import Replay
from replaykit.view import folders
from replaykit.view.labels import Json
from replaykit.view.sources import ITSELF, buffers_at, buffers_of
from replaykit.view.web.answers import Answers

_KEPT_OPEN = 4  # buffers, since each saved one is read into memory
_PROBLEMS = ValueError, OSError, LookupError, MemoryError


class ChangedError(LookupError):
    """The question was about a buffer that is no longer there. `overview` says what is."""

    def __init__(self, overview: Json) -> None:
        super().__init__(overview.get("problem", "the buffer was cleared or replaced"))
        self.overview = overview


@dataclasses.dataclass
class _Opened:
    """A buffer that has been opened, or a saved one that could not be."""

    origin: object  # it differs once another buffer has taken the name
    answers: Answers | Exception
    token: str  # tells this buffer from all others, also those of the next server on this port


class Site:
    """Opens each buffer when a page first asks for it, and again when it has been replaced.

    A page names the `epoch` and the `version` that it shows. An answer is never from another
    epoch, and one from another version brings that version's overview along.

    Args:
        live: Whether the buffers of a `Replay` may change. At a path, folders do and files do not.
    """

    def __init__(self, source: Replay | Path, title: str | None, live: bool = True) -> None:
        self._source, self._title, self._live = source, title, live
        self._opened: dict[str, _Opened] = {}  # the least recently used first
        self._default: str | None = None
        self._turn = threading.Lock()
        self.closing = threading.Event()  # ends checks, which can take minutes
        self.members: Mapping[str, Path | ReplayBuffer] = {}
        self.members = self._list()
        # Opened here, the first answer is quick, and a mistake in the only buffer is raised.
        with contextlib.suppress(*() if ITSELF in self.members else _PROBLEMS):
            self._open(self._choose(None))

    def answer(
        self,
        question: str,
        arguments: Json,
        buffer: str | None = None,
        epoch: str | None = None,
        version: int | None = None,
    ) -> Json:
        """What the method `question` of that buffer's `Answers` says."""
        with self._turn:
            is_poll, name = question == "overview", buffer
            try:
                if refresh := is_poll or question == "checks":
                    self.members = self._list()
                name = self._choose(buffer)
                answers = self._open(name, refresh)
            except _PROBLEMS as error:
                overview = self._header(name) | {"problem": str(error), "epoch": None}
                if is_poll:
                    return {"overview": overview}
                raise ChangedError(overview) from None
            if is_poll:
                return {"overview": self._overview(name, answers)}
            if epoch not in (None, self._epoch(name, answers)):
                raise ChangedError(self._overview(name, answers))
            found = {} if question == "checks" else getattr(answers, question)(**arguments)
            found["version"] = answers.finder.state.version
            if version not in (None, found["version"]):
                found["overview"] = self._overview(name, answers)
        # The checks take long, and need not hold up the other questions.
        return found | answers.checks(**arguments) if question == "checks" else found

    def _list(self) -> Mapping[str, Path | ReplayBuffer]:
        source = self._source
        if isinstance(source, Path):
            return buffers_at(source)
        try:
            return buffers_of(source)
        except _PROBLEMS:
            # A followed parent with a damaged member lists none. The known ones still show.
            known = {name: folders.checked(member) for name, member in self.members.items()}
            if isinstance(source, FollowedFolders):
                found = buffers_at(source.path).items()
                return {name: known.get(name, path) for name, path in found}
            if not known:
                raise
            return known

    def _choose(self, name: str | None) -> str:
        """The buffer to show. By default it is the first that opens, for as long as it is there."""
        if ITSELF in self.members:
            return ITSELF
        if name is not None:
            return name
        if self._default not in self.members:
            self._default = next(filter(self._opens, self.members), None)
        if not self.members:
            raise LookupError("There is no buffer here. The page waits for one.")
        return self._default or next(iter(self.members))

    def _opens(self, name: str) -> bool:
        try:
            self._open(name)
        except _PROBLEMS:
            return False
        return True

    def _open(self, name: str, refresh: bool = False) -> Answers:
        member = self.members.get(name)
        opened = self._opened.pop(name, None)
        if member is None:
            raise LookupError(f"There is no buffer {name!r} here now.")
        origin = _origin(member)
        if not (opened and opened.origin == origin and self._keeps_up(opened, refresh)):
            opened = None  # its memory is free before the next takes as much
            opened = self._read(member, origin)
        self._opened = dict([*self._opened.items(), (name, opened)][-_KEPT_OPEN:])
        if isinstance(opened.answers, Exception):
            raise opened.answers.with_traceback(None)
        return opened.answers

    def _keeps_up(self, opened: _Opened, refresh: bool) -> bool:
        """False if its folder has been damaged, or if a new run has put another buffer there."""
        if isinstance(answers := opened.answers, Answers):
            try:
                if refresh and answers.live:
                    answers.finder.refresh()
                answers.finder.notice_clear()
            except _PROBLEMS:
                return False
        return True

    def _read(self, member: Path | ReplayBuffer, origin: object) -> _Opened:
        token = secrets.token_hex(8)
        if not isinstance(member, Path):
            return _Opened(origin, Answers(member, self._live, stop=self.closing), token)
        if member.is_dir():
            follower, priorities = folders.watch(member)
            return _Opened(origin, Answers(follower, True, priorities, self.closing), token)
        # The same file gives the same token, so a page keeps its place while the viewer restarts.
        token = hashlib.sha256(ascii(origin).encode()).hexdigest()[:16]
        try:
            (buffer,) = buffers_of(load(member)).values()
        except ValueError as error:  # remembered, so that a large file is not read at every poll
            return _Opened(origin, error, token)
        return _Opened(origin, Answers(buffer, False, stop=self.closing), token)

    def _epoch(self, name: str, answers: Answers) -> str:
        return f"{self._opened[name].token}-{answers.finder.catalog.epoch}"

    def _header(self, name: str | None) -> Json:
        return {"title": self._title, "buffers": list(self.members), "buffer": name}

    def _overview(self, name: str, answers: Answers) -> Json:
        state = {
            "epoch": self._epoch(name, answers),
            "version": answers.finder.state.version,
            "idle_since": folders.idle_since(answers.buffer),
        }
        return answers.overview() | self._header(name) | state


def _origin(member: Path | ReplayBuffer) -> object:
    if not isinstance(member, Path):
        return id(member)
    if member.is_dir():
        return member  # its follower notices another buffer
    found = member.stat()
    return member.absolute(), found.st_ino, found.st_size, found.st_mtime_ns
