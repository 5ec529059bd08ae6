"""The twin scenario on folders, with reopening, loading and following among the operations."""

import pickle
from types import MappingProxyType

import pytest

import replaykit as rk
from tests.scenario import Scenario
from tests.twin import identical, same_batches


class InFolder(Scenario):
    odds = MappingProxyType(Scenario.odds | {"follow": 2, "look": 1})

    def __init__(self, seed, folder, codec):
        self.folder, self.reader = folder / "buffer", None

        def factory(kind, capacity, *spaces, **options):
            options |= {"path": self.folder, "codec": codec}
            self.open = lambda capacity: kind(capacity, *spaces, **options)
            return self.open(capacity)

        super().__init__(seed, folder / "buffer.pkl", factory)

    def reload(self):
        self.buffer.save(self.path)
        self.buffer.close()
        self.buffer, saved = self.open(self.twin.capacity), rk.load(self.path)
        assert same_batches(self.buffer.sample(5), saved.sample(5))

    def resize(self):
        self.buffer.close()
        self.twin.capacity += 9
        self.buffer, self.reader = self.open(self.twin.capacity), None

    def follow(self):
        self.buffer.flush()
        if self.reader is None:
            self.reader = rk.follow(self.folder, prioritized=self.pick(True, False))
        self.reader = self.pick(self.reader, self.reader, pickle.loads(pickle.dumps(self.reader)))
        self.twin.check(self.reader.sample(9), self.buffer.n_step, 0.5)
        self.twin.check_all(self.reader)

    def look(self):
        self.buffer.flush()
        loaded = rk.load(self.folder)
        assert same_batches(loaded.sample(9), self.buffer.sample(9))
        loaded.update(loaded[-1].id, reward=99)
        assert identical(loaded[:].obs, self.buffer[:].obs) and self.buffer[-1].reward != 99


@pytest.mark.parametrize(
    ("seed", "codec"), [(seed, "dense" if seed % 5 == 4 else "fast") for seed in range(28)]
)
def test_no_byte_differs_from_a_list_of_copies(seed, codec, tmp_path):
    scenario = InFolder(seed, tmp_path, codec)
    scenario.run(200)
    scenario.follow()
    scenario.buffer.close()
    scenario.twin.check_all(rk.load(scenario.folder))
