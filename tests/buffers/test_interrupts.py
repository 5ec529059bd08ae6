"""After Ctrl-C or a lack of memory at any moment of a writing call, what is stored is true."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from tests.interrupts import Interrupter
from tests.twin import identical

FRAMES = np.zeros((1004, 12, 12), np.uint8)
FRAMES[:, 3:5] = np.random.default_rng(0).integers(256, size=(1004, 2, 12))
STACKS = np.lib.stride_tricks.sliding_window_view(FRAMES, 4, axis=0).transpose(0, 3, 1, 2)


def steps(numbers, text):
    """Every field is a function of the action, and so is the priority that is given."""
    numbers = np.asarray(numbers) % 1000
    obs, next_obs = (
        {"image": STACKS[n], "text": n.astype(str).tolist()} if text else STACKS[n]
        for n in (numbers, numbers + 1)
    )
    return obs, numbers, numbers * 1.0, next_obs, np.zeros(numbers.shape, bool)


def given(numbers):
    return np.asarray(numbers) % 1000 / 1000


def check(buffer, text):
    batch = buffer[:]
    assert identical(batch.obs, steps(batch.action, text)[0])
    assert identical(batch.next_obs, steps(batch.action, text)[3])
    assert (batch.reward == batch.action + batch.extras["edits"]).all()
    wanted = np.where(batch.extras["plain"], 5.0, given(batch.action))
    assert buffer.priorities(batch.id).tolist() == wanted.tolist()
    assert not len(batch) or batch.probability.sum() == pytest.approx(1)


def writing_calls(buffer, text):
    other = rk.PrioritizedReplayBuffer(9, extras=buffer.extras)
    other.extend(*steps(range(9), text), priority=given(range(9)))

    def edit(n):
        batch = buffer[-5:]
        edits = batch.extras["edits"] + 1
        buffer.update(batch.id, reward=batch.action + edits, extras={"edits": edits})

    def plain_add(n):
        buffer.add(*steps(n, text), extras={"plain": True})

    def plain_batch(n):
        buffer.add_batch(*steps([n, n + 7], text), extras={"plain": [True, True]})

    return [
        plain_add,
        plain_batch,
        edit,
        lambda n: buffer.add(*steps(n, text), stream=n // 20, priority=given(n)),
        lambda n: buffer.add_batch(*steps([n, n + 7], text), priority=given([n, n + 7])),
        lambda n: buffer.extend(*steps(range(n, n + 9), text), priority=given(range(n, n + 9))),
        lambda n: buffer.merge(other),
        lambda n: buffer.sample(2),
        lambda n: buffer.clear(),
    ]


@pytest.mark.parametrize(("text", "codec"), [(False, "fast"), (True, "fast"), (False, "dense")])
def test_a_signal_in_any_call_leaves_whole_steps_with_their_priorities(text, codec, tmp_path):
    buffer = rk.PrioritizedReplayBuffer(40, extras={"plain": False, "edits": 0}, codec=codec)
    calls, rng = writing_calls(buffer, text), np.random.default_rng(0)
    interrupters = [Interrupter(seed) for seed in range(len(calls))]
    for n in range(900):
        # The largest priority is 5, so that is what a step gets which is given none.
        newest = buffer.add(*steps(n, text), priority=5.0)
        buffer.update_priorities([newest], [given(n)])
        kind = rng.integers(len(calls))
        interrupters[kind].run(calls[kind], n)
        if len(buffer) and n % 2:  # this step must not inherit what the last call announced
            calls[0](n)
        check(buffer, text)
    assert all(interrupter.hits >= 5 for interrupter in interrupters)
    buffer.save(tmp_path / "buffer.pkl")
    check(rk.load(tmp_path / "buffer.pkl"), text)


def test_a_signal_leaves_objects_with_their_priorities():
    buffer, interrupter = rk.PrioritizedObjectBuffer(20), Interrupter(0)
    for n in range(300):
        items = range(n, n + 9)
        interrupter.run(buffer.extend, items, priority=given(items))
        ids = buffer.sample(30).id if len(buffer) else []
        assert buffer.priorities(ids).tolist() == given(buffer.get(ids).items).tolist()
    assert interrupter.hits > 30


def test_a_signal_leaves_a_rollout_step_whole_or_absent():
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    rollout, interrupter = rk.RolloutBuffer(6, 16, space, spaces.Discrete(256)), Interrupter(0)
    zeros = np.zeros(16)
    for n in range(120):
        action = (n + np.arange(16)) % 256
        obs = np.broadcast_to(action.astype(np.uint8)[:, None, None, None], (16, 4, 84, 84))
        interrupter.run(rollout.add, obs, action, zeros, False, value=zeros, log_prob=zeros)
        if rollout.full:
            (batch,) = rollout.minibatches()
            assert len(batch) == 96 and (batch.obs[:, -1, 0, 0] == batch.action).all()
            rollout.clear()
    assert interrupter.hits > 20


OUT_OF_MEMORY = """
import resource, numpy as np, replaykit as rk
frames = np.random.default_rng(0).integers(256, size=(201, 4, 84, 84), dtype=np.uint8)
zeros, buffer = np.zeros(200, int), rk.PrioritizedReplayBuffer(100_000)
def extend(priority):
    buffer.extend(frames[:-1], zeros, zeros, frames[1:], False, priority=priority)
extend(7.0)
buffer.sample(1), buffer.column("id"), buffer.priorities([0])
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**24, resource.RLIM_INFINITY))
try:
    for _ in range(100):
        extend(0.5)
except MemoryError:
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert set(buffer.priorities(np.arange(200, len(buffer)))) == {0.5}
    assert (buffer[-1].next_obs == frames[(len(buffer) - 1) % 200 + 1]).all()
    extend(0.5)
    print("whole")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_lack_of_memory_is_a_memory_error_and_keeps_the_priorities():
    command = [sys.executable, "-c", OUT_OF_MEMORY]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2]).strip() == b"whole"
