"""A replay buffer too simple to be wrong, and made-up environments to feed both with."""

import copy
import dataclasses

import numpy as np


def identical(left, right):
    """Equal in structure, dtype, shape and every bit."""
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(identical(left[k], right[k]) for k in left)
    if isinstance(left, tuple | list):
        return len(left) == len(right) and all(map(identical, left, right))
    if left is None or isinstance(left, str):
        return left == right
    left, right = np.asarray(left), np.asarray(right)
    return (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes())


def row(value, index):
    if isinstance(value, dict):
        return {key: row(part, index) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(row(part, index) for part in value)
    return value[index]


def same_batches(left, right):
    return identical(dataclasses.astuple(left), dataclasses.astuple(right))


@dataclasses.dataclass
class Step:
    id: int
    obs: object
    action: object
    reward: float
    next_obs: object
    terminated: bool
    truncated: bool
    extras: dict
    episode: int


class Twin:
    """A plain list of copies."""

    def __init__(self, capacity):
        self.capacity, self.steps, self.open, self.count = capacity, [], {}, 0

    def add(self, obs, action, reward, next_obs, terminated, truncated, stream=0, extras=None):
        last = self.open.pop(stream, None)
        episode = last.episode if last and identical(last.next_obs, obs) else self.count
        values = copy.deepcopy((obs, action, reward, next_obs, terminated, truncated, extras or {}))
        step = Step(self.count, *values, episode)
        self.steps = [*self.steps, step][-self.capacity :]
        self.count += 1
        if not (terminated or truncated):
            self.open[stream] = step

    def end_episode(self, stream=None):
        self.open = {k: v for k, v in self.open.items() if stream not in (None, k)}

    def episodes(self):
        found = {}
        for step in self.steps:
            found.setdefault(step.episode, []).append(step)
        return list(found.values())

    def window(self, step_id, length):
        first = self.steps[step_id - self.steps[0].id]
        return [s for s in self.steps if s.episode == first.episode and s.id >= step_id][:length]

    def check(self, batch, n_step, gamma):
        for index, step_id in enumerate(batch.id.tolist()):
            window = self.window(step_id, n_step)
            first, last = window[0], window[-1]
            assert identical(row(batch.obs, index), first.obs)
            assert identical(row(batch.next_obs, index), last.next_obs)
            assert identical(row(batch.action, index), first.action)
            assert identical(row(batch.extras, index), first.extras)
            assert identical(row(batch.next_extras, index), last.extras)
            assert batch.terminated[index] == last.terminated
            assert batch.truncated[index] == last.truncated
            reward = sum(gamma**k * step.reward for k, step in enumerate(window))
            assert batch.reward[index] == np.float32(reward)
            assert batch.discount[index] == (0 if last.terminated else gamma ** len(window))

    def check_all(self, buffer):
        assert buffer[:].id.tolist() == [step.id for step in self.steps]
        self.check(buffer[:], 1, buffer.gamma)
        self.check(buffer.get(buffer[:].id), buffer.n_step, buffer.gamma)
        episodes = [[step.id for step in episode] for episode in self.episodes()]
        assert [episode.id.tolist() for episode in buffer.episodes()] == episodes


LAYOUTS = {
    "first": lambda frames: np.stack([f[..., 0] for f in frames]),
    "last": lambda frames: np.stack([f[..., 0] for f in frames], axis=-1),
    "colour": np.stack,
    "planes": lambda frames: np.concatenate([f.transpose(2, 0, 1) for f in frames]),
    "pixels": lambda frames: np.concatenate(frames, axis=-1),
    "middle": lambda frames: np.stack(frames, axis=2),
    "single": lambda frames: frames[-1],
}


class Screen:
    """Stacked frames of sprites, bars, noise and blanks, with the faults of real pipelines."""

    def __init__(self, rng, layout="first", size=(20, 20), dtype=np.uint8, depth=4, **odds):
        self.rng, self.layout, self.depth, self.dtype = rng, LAYOUTS[layout], depth, dtype
        self.odds = {"noise": 0, "blank": 0, "still": 0, "skip": 0, "zero_pad": 0} | odds
        self.background = self.frame = self._noise((*size, 3))
        self.reset()

    def happens(self, event):
        return self.rng.random() < self.odds[event]

    def _noise(self, shape):
        size = int(np.prod(shape)) * np.dtype(self.dtype).itemsize
        data = self.rng.integers(2 if self.dtype is bool else 256, size=size, dtype=np.uint8)
        return data.view(self.dtype).reshape(shape)

    def _next_frame(self):
        if self.happens("noise"):
            return self._noise(self.frame.shape)
        if self.happens("blank"):
            return np.full_like(self.frame, self.rng.integers(2))
        if not self.happens("still"):
            self.frame = self.background.copy()
            for _ in range(self.rng.integers(4)):
                y, x = self.rng.integers(self.frame.shape[:2])
                patch = self.frame[
                    y : y + self.rng.integers(1, 4), x : x + self.rng.integers(1, 50)
                ]
                patch[:] = self._noise(patch.shape if self.rng.random() < 0.5 else (1,))
        return self.frame

    def reset(self):
        first = self._next_frame()
        padding = np.zeros_like(first) if self.happens("zero_pad") else first
        self.frames = [padding] * (self.depth - 1) + [first]
        return self.obs

    def step(self):
        for _ in range(self.rng.integers(2, 6) if self.happens("skip") else 1):
            self.frames = [*self.frames[1:], self._next_frame()]
        return self.obs

    @property
    def obs(self):
        return self.layout(self.frames)


def fill(buffer, count, seed=0, **options):
    """`count` steps of a `Screen` in episodes of 17."""
    screen = Screen(np.random.default_rng(seed), **options)
    for step in range(count):
        done = step % 17 == 16
        buffer.add(screen.obs, step % 3, float(step % 5 - 1), screen.step(), done, False)
        if done:
            screen.reset()
    return buffer
