"""A folder's priorities: for each file of rows, one of as many float64 values."""

import contextlib

import numpy as np

from replaykit._directory import Directory
from replaykit.sampling import PrioritizedSampler
from replaykit.snapshot.versions import State
from replaykit.storage.mapped.rows import sizes_by_file
from replaykit.storage.mapped.segments import Entry, Job, Series
from replaykit.storage.ring import Ring


class SavedPriorities:
    """Follows a sampler, and writes to the files only what has changed."""

    retired = False

    def __init__(self, directory: Directory, shift: int, writable: bool) -> None:
        self.series, self._shift = Series(directory, "priorities", writable), shift
        self._written = 0  # ids below this have a value in their file
        self._changed: list[np.ndarray] = []

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def read(self, saved: State, stored: Ring, first: int) -> np.ndarray:
        """A manifest's priorities from the id `first` on. If its "files" are None, as in a copy of
        a live folder, they are read as far as they are there."""
        if saved["files"] is None:
            return self._read_unlisted(stored, first, saved["largest"] or 1.0)
        self.series = self.series.adopted(saved["files"])
        listed = {k: segment.listed.size for k, segment in self.series.segments.items()}
        if list(listed.items()) != list(sizes_by_file(stored, self._shift, 8).items()):
            raise ValueError("its segments of priorities do not match its steps")
        parts = [np.zeros(0)]
        for number, segment in self.series.segments.items():
            self.series.verify(number)
            skipped = max(first - (number << self._shift), 0)
            parts.append(segment.array[: listed[number]].view("<f8")[skipped:])
            if not (np.isfinite(parts[-1]) & (parts[-1] >= 0)).all():
                raise segment.damaged("a priority is negative or not finite")
        self._written = stored.end
        return np.concatenate(parts)

    def _read_unlisted(self, stored: Ring, first: int, largest: float) -> np.ndarray:
        """A step whose priority is not in the files counts as new."""
        parts = [np.zeros(0)]
        for number, size in sizes_by_file(stored, self._shift, 8).items():
            data = b""
            with contextlib.suppress(FileNotFoundError):
                data = self.series.directory.read(self.series.new(number).name)
            written = np.trim_zeros(np.frombuffer(data, "<f8", len(data) // 8), "b")[: size // 8]
            values = np.append(written, np.full(size // 8 - len(written), largest))
            parts.append(values[max(first - (number << self._shift), 0) :])
        return np.concatenate(parts)

    def draft(
        self, sampler: PrioritizedSampler, ring: Ring, jobs: list[Job], closing: bool
    ) -> list[Entry]:
        """Write what is new, and return the manifest's entries. It never waits for a device."""
        window, shift = ring.window(), self._shift
        sampler.settle(window)
        sizes = sizes_by_file(ring, shift, 8)
        self.series.drop_before(ring.first >> shift)
        for number, size in sizes.items():
            # Any value may be rewritten at any time, so only a closed folder has their sum.
            self.series.reserve(number, size, 8 << shift).is_edited = True
        ids = np.concatenate([*self._changed, np.arange(max(self._written, ring.first), ring.end)])
        ids = ids[(ring.first <= ids) & (ids < ring.end)]
        values, known = np.full(len(ids), sampler.largest[0] or 1.0), ids < sampler.known
        values[known] = sampler.own_priorities(window, ids[known])
        for number in np.unique(ids >> shift).tolist():
            segment, own = self.series.segments[number], ids >> shift == number
            segment.array[: sizes[number]].view("<f8")[ids[own] - (number << shift)] = values[own]
            segment.writes += 1
        self._changed, self._written = [], ring.end
        return self.series.draft(sizes, jobs, closing)

    # As a follower of the sampler

    def changed(self, ids: np.ndarray) -> None:
        self._changed.append(ids.copy())

    def report(self, window: list[int]) -> None:
        """Do nothing, since only the sampler writes to the files."""

    def cleared(self) -> None:
        self._changed = []
