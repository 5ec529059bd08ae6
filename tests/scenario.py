"""Seeded random operations on a buffer and on its twin, for every backend and codec to run."""

import copy
import pickle
from types import MappingProxyType

import numpy as np
from gymnasium import spaces

import replaykit as rk
from tests.twin import LAYOUTS, Screen, Twin, identical, row, same_batches

DTYPES = [np.uint8, np.uint8, np.uint8, np.float32, np.int16, np.float64, bool]


class Nested:
    """A Dict and Tuple of two images, a vector and a text, any one of which may jump."""

    def __init__(self, rng, **options):
        self.rng, self.screens = rng, [Screen(rng, **options), Screen(rng, "last", (9, 11))]
        self.reset()

    def _observe(self):
        left, right = (screen.obs for screen in self.screens)
        self.obs = {"eyes": (left, right), "joints": self.rng.normal(size=3), "note": self.note}
        return self.obs

    def reset(self):
        self.note = f"é{self.rng.integers(1000)}"
        if hasattr(self, "obs") and self.rng.random() < 0.5:
            self.obs = self.obs | {"note": self.note}
            return self.obs
        self.screens[self.rng.integers(2)].reset()
        return self._observe()

    def step(self):
        for screen in self.screens:
            screen.step()
        return self._observe()


class Vector:
    def __init__(self, rng, **_):
        self.rng = rng
        self.reset()

    def reset(self):
        self.obs = self.rng.integers(2, size=2).astype(np.float32)  # so that repeats happen
        return self.obs

    step = reset


def stacked(values):
    if isinstance(values[0], dict):
        return {key: stacked([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(stacked(parts) for parts in zip(*values, strict=True))
    return list(values) if isinstance(values[0], str) else np.stack(values)


def in_memory(kind, *arguments, **options):
    return kind(*arguments, **options)


class Scenario:
    """`factory(kind, capacity, *spaces, **options)` makes the buffer under test.

    A subclass adds an operation by giving it a method and a share in `odds`.
    """

    odds = MappingProxyType(
        {"add": 70, "add_batch": 8, "extend": 6, "end_episode": 2, "sample": 5, "sequences": 2}
        | {"update": 2, "column": 1.5, "reload": 1.5, "resize": 0.3, "clear": 0.2}
    )

    def __init__(self, seed, path, factory=in_memory):
        self.rng = rng = np.random.default_rng(seed)
        self.path = path
        options = {
            "layout": list(LAYOUTS)[seed % len(LAYOUTS)],
            "size": tuple(rng.integers([3, 3], [45, 45])),
            "dtype": self.pick(*DTYPES),
            "depth": self.pick(2, 3, 4, 4, 4, 5),
            "noise": self.pick(0, 0, 0.1, 1),
            "blank": self.pick(0, 0.1),
            "still": self.pick(0, 0.3, 0.9),
            "skip": self.pick(0, 0, 0.1, 1),
            "zero_pad": self.pick(0, 1),
        }
        source = self.pick(Screen, Screen, Screen, Screen, Nested, Vector)
        self.envs = [source(rng, **options) for _ in range(self.pick(1, 1, 3))]
        self.activity = rng.dirichlet([0.3] * len(self.envs))  # some streams are mostly idle
        self.ending = self.pick(0.003, 0.03, 0.2)
        capacity = self.pick(1, 2, 7, 40, 150)
        self.twin = Twin(capacity)
        self.buffer = factory(
            self.pick(rk.ReplayBuffer, rk.PrioritizedReplayBuffer),
            capacity,
            None,
            spaces.Discrete(5),
            n_step=self.pick(1, 3, 12),
            gamma=0.5,
            extras={"mark": np.zeros(2, np.int16)},
            frames=self.pick("auto", "auto", "auto", None),
            seed=seed,
        )

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def play(self, stream):
        env, rng = self.envs[stream], self.rng
        terminated, truncated, unflagged = rng.random(3) < self.ending
        step = env.obs, rng.integers(5), float(rng.integers(-2, 3)), env.step()
        extras = {"mark": rng.integers(99, size=2).astype(np.int16)}
        if terminated or truncated or unflagged:
            env.reset()
        self.twin.add(*step, terminated, truncated, stream, extras)
        return *step, terminated, truncated, extras

    def some_stream(self):
        return int(self.rng.choice(len(self.envs), p=self.activity))

    def add(self):
        *step, extras = self.play(stream := self.some_stream())
        assert self.buffer.add(*step, stream=stream, extras=extras) == self.twin.count - 1

    def add_batch(self):
        streams = self.rng.permutation(len(self.envs))[: self.rng.integers(1, 4)].tolist()
        *step, extras = stacked([self.play(stream) for stream in streams])
        self.buffer.add_batch(*step, streams=streams, extras=extras)

    def extend(self):
        stream = self.some_stream()
        *step, extras = stacked([self.play(stream) for _ in range(self.rng.integers(1, 30))])
        self.buffer.extend(*step, stream=stream, extras=extras)

    def end_episode(self):
        stream = self.pick(None, self.some_stream())
        self.buffer.end_episode(stream)
        self.twin.end_episode(stream)

    def sample(self):
        replace = self.pick(True, False)
        batch = self.buffer.sample(min(20, len(self.buffer)), replace=replace)
        self.twin.check(batch, self.buffer.n_step, 0.5)
        assert replace or len(set(batch.id)) == len(batch)
        if self.buffer.prioritized:
            self.buffer.update_priorities(batch.id, self.rng.random(len(batch)))

    def sequences(self):
        batch = self.buffer.sample_sequences(3, 4, burn_in=2)
        for index, ids in enumerate(batch.id.tolist()):
            episode = next(e for e in self.twin.episodes() if any(s.id == ids[2] for s in e))
            padded = [None] * 2 + episode + [None] * 3
            start = [step.id for step in episode].index(ids[2])
            for time, step in enumerate(padded[start : start + 6]):
                assert (ids[time], batch.mask[index, time]) == (
                    (step.id, True) if step else (-1, False)
                )
                if step:
                    assert identical(row(row(batch.obs, index), time), step.obs)
                    assert identical(row(row(batch.next_obs, index), time), step.next_obs)
                    assert batch.reward[index, time] == step.reward

    def update(self):
        ids = self.rng.integers(-1, self.twin.count, size=self.pick((4,), (2, 3)))
        reward = self.rng.integers(-2, 3, ids.shape).astype(float)
        marks = self.rng.integers(99, size=(*ids.shape, 2)).astype(np.int16)
        self.buffer.update(ids, reward=reward, extras={"mark": marks})
        stored = {step.id: step for step in self.twin.steps}
        for place in np.ndindex(ids.shape):
            if step := stored.get(ids[place]):
                step.reward, step.extras = reward[place], {"mark": marks[place]}

    def column(self):
        steps = self.twin.steps
        if self.pick(True, False):
            steps = [self.pick(*steps) for _ in range(5)]
        ids = None if steps is self.twin.steps else [step.id for step in steps]
        for name in ("obs", "next_obs", "action", "extras", "terminated", "truncated", "id"):
            values = self.buffer.column(name, ids)
            assert all(identical(row(values, i), getattr(s, name)) for i, s in enumerate(steps))
        assert self.buffer.column("reward", ids).tolist() == [step.reward for step in steps]
        pairs = {*zip(self.buffer.column("episode", ids), (s.episode for s in steps), strict=True)}
        assert len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})

    def reload(self):
        old = self.buffer
        old.save(self.path)
        self.buffer = self.pick(
            lambda: rk.load(self.path),
            lambda: pickle.loads(self.path.read_bytes()),
            lambda: pickle.loads(pickle.dumps(old, self.pick(2, 4, 5))),
            lambda: copy.deepcopy(old),
        )()
        assert same_batches(self.buffer.sample(5), old.sample(5))

    def resize(self):
        self.buffer.save(self.path)
        self.twin.capacity = self.pick(1, 9, 100)
        self.twin.steps = self.twin.steps[-self.twin.capacity :]
        self.buffer = rk.load(self.path, capacity=self.twin.capacity)

    def clear(self):
        self.buffer.clear()
        self.twin.steps = []
        self.twin.end_episode()
        self.add()

    def run(self, operations):
        odds = self.odds
        self.add()
        shares = np.array([*odds.values()]) / sum(odds.values())
        for name in self.rng.choice([*odds], operations, p=shares):
            getattr(self, name)()
        self.twin.check_all(self.buffer)
