"""The follower stays like its buffer, whatever is done to either."""

import gc
from types import MappingProxyType

import numpy as np
import pytest
import torch

import replaykit as rk
from replaykit.device import device_copy
from tests.device.helpers import (
    add_vectors,
    assert_follows,
    assert_same,
    capture,
    finish,
    no_waiting,
    on_host,
    vectors,
)
from tests.scenario import Nested, Scenario, Vector
from tests.twin import fill


class Pictures(Nested):
    """`Nested` without its text, which a device cannot hold."""

    def _observe(self):
        self.obs = {key: part for key, part in super()._observe().items() if key != "note"}
        return self.obs

    def reset(self):
        self.note = ""
        self.screens[self.rng.integers(2)].reset()
        return self._observe()


class Followed(Scenario):
    """The interpreter decodes few pictures. It compares the bytes that they come from instead."""

    odds = MappingProxyType(
        Scenario.odds | {"sync": 12, "learn": 5, "clear": 1.5, "reload": 0.7, "resize": 0.7}
    )

    def __init__(self, seed, path, device, source=None):
        super().__init__(seed, path)
        if source or isinstance(self.envs[0], Nested):
            self.envs = [(source or Pictures)(self.rng, depth=2) for _ in self.envs]
        self.device, self.late = device, None
        self.is_quick = device != "cpu" or source is Vector
        self.followed = self._replay = None

    @property
    def replay(self):
        if self.followed is not self.buffer:
            self.followed, self._replay = self.buffer, self.buffer.on(self.device, resident=True)
        return self._replay

    def sync(self):
        self.replay.sync()
        held, store = self.replay._paths.current._copy, self.buffer.core.store
        ids = self.buffer.column("id")
        assert (held.rows.cpu().numpy()[ids % self.buffer.capacity] == store.raw_rows(ids)).all()
        blocks = {position >> held.shift: data for position, data in store.log.since(0)}
        assert blocks.keys() == held._blocks.keys()
        for number, block in held._blocks.items():
            assert (block.cpu().numpy()[: len(blocks[number])] == blocks[number]).all()
            entry = held.table[number % len(held.table)].item()
            assert entry + (number << held.shift) == block.data_ptr()

    def learn(self, count=20):
        if not (self.is_quick or count == 1):
            return
        batch = self.replay.sample(count)
        self.twin.check(on_host(batch), self.buffer.n_step, 0.5)
        if self.buffer.prioritized:
            if self.late is not None:  # many of these ids have been evicted since
                self.replay.update_priorities(self.late, self.late % 5 + 0.5)
                stored = [step for step in self.late.tolist() if step >= self.twin.steps[0].id]
                assert self.buffer.priorities(stored).tolist() == [x % 5 + 0.5 for x in stored]
            self.late = batch.id

    def run(self, operations):
        super().run(operations)
        self.sync()
        self.learn(1)
        if self.is_quick:
            assert_follows(self.replay, self.buffer)


@pytest.mark.parametrize("seed", range(4))
def test_no_vector_differs_from_a_list_of_copies(seed, tmp_path, device, unchecked):
    Followed(seed, tmp_path / "buffer.pkl", device, Vector).run(100)


@pytest.mark.parametrize("seed", range(5))
def test_no_picture_differs_from_a_list_of_copies(seed, tmp_path, device, unchecked):
    source = Pictures if seed == 0 else None
    Followed(seed + 7, tmp_path / "buffer.pkl", device, source).run(100)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(70))
def test_no_byte_differs_in_long_scenarios(seed, tmp_path, device):
    Followed(seed, tmp_path / "buffer.pkl", device).run(200)


def test_only_what_is_new_is_sent_and_what_is_evicted_is_freed(device, unchecked, monkeypatch):
    buffer = fill(rk.ReplayBuffer(300), 400, noise=1)
    replay, sent, send = buffer.on(device, resident=True), [], device_copy.Connection.pinned
    full = replay.nbytes
    monkeypatch.setattr(
        device_copy.Connection, "pinned", lambda *a: sent.append(x := send(*a)) or x
    )
    replay.sync()
    assert not sent
    fill(buffer, 1, noise=1), replay.sync()
    assert 2 * 400 < sum(tensor.nbytes for tensor in sent) < 3 * 400  # two frames of noise
    for _ in range(10):
        fill(buffer, 150, noise=1), replay.sync()
    assert replay.nbytes < 1.5 * full
    buffer.clear(), replay.sync()
    assert replay.nbytes < full / 5


def test_a_buffer_without_spaces_is_followed_once_it_has_them(device):
    buffer = rk.PrioritizedReplayBuffer(5)
    replay = buffer.on(device, resident=True)
    with pytest.raises(ValueError, match="empty buffer"):
        replay.sample(1)
    add_vectors(buffer, 8)
    assert (replay.resident, len(replay), replay.device.type) == (True, 5, device)
    assert_follows(replay, buffer)
    assert_follows(replay, buffer, 4)  # no batch axis
    assert_follows(replay, buffer, [])
    assert_follows(replay, buffer, torch.tensor([[3, 7], [5, 5]], device=device).int().T)


def test_windows_follow_n_step_and_gamma_to_the_last_bit(device):
    buffer = vectors(30, kind=rk.ReplayBuffer)
    replay = buffer.on(device, resident=True)
    buffer.update(range(30), reward=np.random.default_rng(0).normal(size=30))
    for buffer.n_step, buffer.gamma in ((3, 0.99), (2**31 - 1, 0.7), (2, 0)):
        assert_follows(replay, buffer)


def test_a_graph_stays_valid_as_the_buffer_grows_wraps_and_is_cleared(device, unchecked):
    buffer = rk.PrioritizedReplayBuffer(60, n_step=3, beta_steps=10, seed=0)
    replay = add_vectors(buffer, 1, width=60).on(device, resident=True)
    errors = torch.zeros(8, device=device)

    def step():
        replay.update_priorities((batch := replay.sample(8)).id, errors)
        return batch

    run, batch = capture(device, step)
    seen = set()
    for round_, count in enumerate([5, 100, 0, 200, 3, 90], 1):
        if round_ == 5:
            buffer.clear()
            buffer.n_step = 2
        add_vectors(buffer, count, width=60)
        errors.fill_(round_)
        before = buffer.__copy__()
        replay.sync()
        run()
        assert_same(batch, before.get(batch.id))
        assert (buffer.priorities(batch.id.cpu()) == round_).all()
        assert buffer.beta == pytest.approx(0.4 + 0.06 * round_)
        seen.add(tuple(batch.id.tolist()))
    assert len(seen) == 6


def test_a_graph_decodes_frames_from_blocks_that_came_after_it(device, unchecked):
    buffer = fill(rk.ReplayBuffer(100), 1, depth=2, noise=1)
    replay, ids = buffer.on(device, resident=True), torch.zeros(1, dtype=int, device=device)
    run, batch = capture(device, lambda: replay.get(ids))
    fill(buffer, 400, depth=2, noise=1), replay.sync()
    ids.fill_(390), run()
    assert_same(batch, buffer.get([390]))
    ids.fill_(0), run(), finish(device)
    assert not batch.obs.any() and not batch.next_obs.any() and not batch.weight.any()
    with pytest.raises(KeyError, match="not stored"):
        replay.sync()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("resident", "call"),
    [
        (True, lambda replay: replay.sync()),
        (True, lambda replay: replay.get([0])),
        (True, lambda replay: replay.sample(2, replace=False)),
        (False, lambda replay: replay.sample(2)),
    ],
)
def test_what_a_graph_would_silently_freeze_is_refused(resident, call, device, unchecked):
    replay = vectors(3, kind=rk.ReplayBuffer).on(device, resident=resident)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        capture(device, lambda: call(replay))


def test_a_training_loop_never_waits_for_the_device(device):
    buffer = vectors(2, capacity=30)
    replay = buffer.on(device, resident=True)
    with no_waiting(device):
        for _ in range(4):  # long enough to wrap, and for steps to be compared again
            add_vectors(buffer, 12)
            batch = replay.sample(4)
            replay.update_priorities(batch.id, batch.reward.abs())
            replay.get(buffer.column("id")[-2:])
    buffer.priorities([])
    with no_waiting(device):
        for _ in range(2):
            add_vectors(buffer, 2, priority=0.5)
            replay.update_priorities(replay.sample(4).id, 2.0)
    assert_follows(replay, buffer)


def test_a_wrong_step_raises_at_the_start_and_ever_after(device, monkeypatch):
    apply = device_copy.DeviceCopy.apply

    def damage(self, store, changes):
        apply(self, store, changes)
        for block in self._blocks.values():
            block[20] = 201

    buffer = fill(rk.ReplayBuffer(100), 1, layout="single")
    sound = vectors(1, capacity=100)
    replay = sound.on(device, resident=True)
    monkeypatch.setattr(device_copy.DeviceCopy, "apply", damage)
    with pytest.raises(RuntimeError, match="other values than the host's"):
        buffer.on(device, resident=True)
    add_vectors(sound, 40)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="cannot be trusted"):
            replay.sync(), finish(device), replay.sample(1)


def test_an_interrupted_sync_is_done_again(device, unchecked, monkeypatch):
    buffer = vectors(5, capacity=12, n_step=3)
    replay, pinned = buffer.on(device, resident=True), device_copy.Connection.pinned
    for allowed in range(6):
        add_vectors(buffer, 3), add_vectors(buffer, 1, priority=allowed)
        budget = iter(range(allowed))

        def interrupt(*arguments, budget=budget):
            if next(budget, None) is None:
                raise KeyboardInterrupt
            return pinned(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(device_copy.Connection, "pinned", interrupt)
            replay.sync()
        assert_follows(replay, buffer)


def test_a_follower_made_in_inference_mode_works_outside_it(device):
    with torch.inference_mode():
        replay = (buffer := vectors(3, capacity=50)).on(device, resident=True)
    assert_follows(replay, add_vectors(buffer, 60))


def test_a_dropped_follower_leaves_its_priorities_and_frees_its_memory(device, unchecked):
    buffer = vectors(4)
    replay = buffer.on(device, resident=True)
    replay.update_priorities([1], [5.0])
    connection = replay._connection
    del replay
    gc.collect()
    assert buffer.priorities(range(4)).tolist() == [1, 5, 1, 1]
    assert connection.nbytes == 0


@pytest.mark.gpu
def test_calls_on_other_streams_and_behind_a_long_queue_are_exact(device):
    buffer = fill(rk.ReplayBuffer(200, n_step=3), 1, noise=0.5)
    replays = buffer.on(device, resident=True), buffer.on(device, resident=False)
    streams, pairs = [torch.cuda.Stream() for _ in range(3)], []
    work = torch.ones(4096, 4096, device=device)
    torch.cuda.synchronize()
    for round_ in range(60):
        ids = fill(buffer, 50, seed=round_, noise=0.5).column("id")
        with torch.cuda.stream(streams[round_ % 3]):
            work @ work  # the host runs ahead, and would overwrite what is yet to be copied
            pairs += [(replay.get(ids), buffer.get(ids)) for replay in replays]
    torch.cuda.synchronize()
    for found, wanted in pairs:
        assert_same(found, wanted)
