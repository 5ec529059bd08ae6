import numpy as np
import pytest

from replaykit.sampling import stream_index
from replaykit.sampling.stream_index import StreamIndex


class History:
    """Every step's stream and start mark in plain arrays, and a count of those that were read."""

    def __init__(self, streams, starts):
        self.streams, self.starts, self.read = streams, starts, 0

    def __call__(self, ids):
        self.read += len(ids)
        return self.streams[ids], self.starts[ids]

    def around(self, step, first, end):
        """The stored steps of its stream, and of its episode."""
        stream = first + np.flatnonzero(self.streams[first:end] == self.streams[step])
        episode = np.cumsum(self.starts[stream])
        return stream.tolist(), stream[episode == episode[stream == step]].tolist()


@pytest.mark.parametrize("seed", range(12))
def test_it_agrees_with_a_search_of_the_steps(seed, monkeypatch):
    monkeypatch.setattr(stream_index, "_CHUNK", 37)
    rng, total = np.random.default_rng(seed), 3000
    capacity, width = rng.choice([1, 7, 100, 700]), rng.choice([1, 3, 40])
    # Streams come and go, and some are far busier than others.
    streams = (width * rng.random(total) ** 3).astype(int) + np.arange(total) // 900 * (seed % 3)
    history = History(streams, rng.random(total) < rng.choice([0, 0.02, 0.5]))
    index, first, end = StreamIndex(), 0, 0
    while end < total:
        end = min(total, end + int(rng.choice([0, 1, 5, 120], p=[0.1, 0.4, 0.4, 0.1])))
        first = end if rng.random() < 0.01 else max(first, end - capacity)
        index.catch_up(first, end, capacity, history)
        if first == end:
            continue
        ids, distances = np.array([first, end - 1, rng.integers(first, end)]), np.arange(-9, 10)
        moved = index.moved(ids, np.tile(distances, (3, 1)))
        for row, step in enumerate(ids):
            stream, episode = history.around(step, first, end)
            for steps, across in (stream, True), (episode, False):
                before, after = (counts[row] for counts in index.reach(ids, across=across))
                assert (before, after) == (steps.index(step), steps[::-1].index(step))
            ranks = stream.index(step) + distances
            assert moved[row].tolist() == [stream[r] if 0 <= r < len(stream) else -1 for r in ranks]


@pytest.mark.parametrize("width", [1, 64, 0], ids=["one", "many", "ever new"])
def test_each_step_is_read_a_few_times_however_long_the_buffer_runs(width):
    steps, capacity = np.arange(60_000), 10_000
    history = History(steps % width if width else steps // 50, steps == 0)
    index = StreamIndex()
    for end in range(20, len(steps), 20):
        index.catch_up(max(0, end - capacity), end, capacity, history)
    assert history.read < 20 * len(steps) if not width else history.read < 2 * len(steps)
    assert index.nbytes < 40 * capacity
