"""The twin scenario on a folder: it is reopened, loaded and followed, and meets with mishaps.

`python -m benchmarks.upkeep --parts mishaps` is the long form of the test.
"""

import collections
import contextlib
import copy
import pickle
import shutil
from types import MappingProxyType
from unittest import mock

import filelock
import pytest

import replaykit as rk
from tests.interrupts import interrupted_at
from tests.scenario import Scenario
from tests.test_lock import FLOCKS
from tests.twin import fill, identical, same_batches

MISHAPS = "rename", "delete", "copy_live", "second_writer", "take_over", "interrupt"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class InFolder(Scenario):
    odds = MappingProxyType(Scenario.odds | {"follow": 2, "look": 1} | dict.fromkeys(MISHAPS, 0.4))

    def __init__(self, seed, folder, codec):
        self.folder, self.aside, self.reader = folder / "buffer", folder / "aside", None
        self.met = collections.Counter()

        def factory(kind, capacity, *spaces, **options):
            def reopen(capacity, path=self.folder):
                return kind(capacity, *spaces, **options, path=path, codec=codec)

            self.open = reopen
            return reopen(capacity)

        super().__init__(seed, folder / "buffer.pkl", factory)

    def play_out(self, operations):
        self.run(operations)
        self.follow()
        self.buffer.close()
        self.twin.check_all(rk.load(self.folder))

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

    # Mishaps

    def rename(self):
        self.folder.rename(self.aside)
        self.extend(), self.buffer.flush()
        self.twin.check_all(rk.load(self.aside))
        self.add()
        self.lose_the_name()

    def delete(self):
        self.buffer.flush()
        shutil.copytree(self.folder, self.aside)
        shutil.rmtree(self.folder)
        self.lose_the_name()

    def lose_the_name(self):
        """Another buffer is finished under the name; ours, with all its steps, lies aside."""
        fill(rk.ReplayBuffer(30, path=self.folder), 40).close()
        finished = contents(self.folder)
        with pytest.raises(OSError, match="no longer this buffer's folder"):
            self.pick(self.buffer.close, self.buffer.flush)()
        with pytest.raises(OSError, match="no longer this buffer's folder"):
            self.buffer.clear()
        self.buffer.close()
        self.twin.check_all(self.buffer)
        assert contents(self.folder) == finished and len(rk.load(self.folder)[:]) == 30
        shutil.rmtree(self.folder)
        self.aside.rename(self.folder)
        self.buffer, self.reader = self.open(self.twin.capacity), None
        self.twin.check_all(self.buffer)
        self.met["names lost"] += 1

    def copy_live(self):
        """As `cp -r` does it: a list of the files, then each in pieces, while steps are added."""
        self.buffer.flush()
        steps, end = {step.id: step for step in self.twin.steps}, self.twin.count
        self.aside.mkdir()
        paths, busy = sorted(self.folder.iterdir()), self.pick(1, 3, 9)
        for path in self.rng.permutation(paths):
            with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as source:
                pieces = []
                while not pieces or pieces[-1]:
                    if len(pieces) < 3 and self.rng.random() < busy / (3 * len(paths)):
                        for _ in range(self.pick(1, 1, 5)):
                            self.add()
                            steps[self.twin.count - 1] = self.twin.steps[-1]
                        self.buffer.flush()
                    pieces.append(source.read(self.rng.integers(1, 900) if len(pieces) < 2 else -1))
                (self.aside / path.name).write_bytes(b"".join(pieces))
        copied = self.pick(rk.load, rk.follow)(self.aside)
        ids = copied.column("id").tolist()
        if self.twin.steps[0].id < end:  # some were stored throughout, and are not lost for nothing
            assert len(ids) >= end - self.twin.steps[0].id
        twin = copy.copy(self.twin)
        twin.steps = [steps[step] for step in ids]
        if ids:
            twin.check_all(copied)
        with self.open(self.twin.capacity, self.aside) as writer:
            step = self.buffer[-1]
            writer.add(step.obs, step.action, 0, step.next_obs, False, stream=9)
        reopened = rk.load(self.aside)
        assert identical(reopened[-1].next_obs, step.next_obs)
        assert len(reopened) == min(len(ids) + 1, self.twin.capacity)
        if len(reopened) > 1:
            twin.check(reopened[:-1], 1, 0.5)
        shutil.rmtree(self.aside)
        self.met["copies"] += 1

    def second_writer(self):
        with mock.patch.object(filelock, "lock_descriptor", self.pick(*FLOCKS.values())):
            self.reload()
            with mock.patch("time.sleep"), pytest.raises(OSError, match="already has a writer"):
                self.open(self.twin.capacity)
        self.met["second writers"] += 1

    def take_over(self):
        """The writer passes for dead, as a suspended one on another machine does, and wakes."""
        old, step = self.buffer, self.buffer[-1]
        with old.core.lock:  # so that its thread notices nothing
            old.flush()
            (self.folder / "writer.lock").unlink()
            self.buffer = self.open(self.twin.capacity)
            self.extend(), self.buffer.flush()
            with pytest.raises(OSError, match="no longer this buffer's folder"):
                for stream in [*range(len(self.envs))] * 3:
                    old.add(step.next_obs, 1, 77, step.obs, False, stream=stream)
                old.close()
        self.twin.check_all(rk.load(self.folder))
        self.reload(), self.follow()
        old.core.store._sizes_due = 0  # the next writer has cut off room that it had reserved
        old.save(self.path)
        self.met["takeovers"] += 1

    def interrupt(self):
        self.follow()
        self.pick(self.extend, self.clear)(), self.buffer.flush()
        moment = int(self.rng.integers(40))
        while interrupted_at(moment, self.reader.__len__):
            moment += int(self.rng.integers(1, 80))
            self.met["interrupts"] += 1
        self.follow()
