"""Writers, parcels and shards, joined directly: what Ray adds is in `on_ray.py`."""

import asyncio
import pickle
import socket
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import replaykit as rk
from replaykit.cli import main
from replaykit.distributed import ShardedReplayBuffer, Writer
from replaykit.distributed import shard as shard_module
from replaykit.distributed.gate import Gate
from replaykit.distributed.parcels import whole
from replaykit.distributed.shard import Shard
from replaykit.distributed.writer import Link
from replaykit.envs import make_env
from replaykit.storage import plan

SPACES = gym.spaces.Discrete(3), gym.spaces.Discrete(2)


def empty(spaces=SPACES, **options):
    return rk.PrioritizedReplayBuffer(1000, *spaces, n_step=4, extras={"tag": 0}, **options)


def new_shard(path=None, place=(0, 1), period=0, **options):
    return Shard(empty(**options), place, 0, path, period)


def new_writer(shards, **options):
    return Writer(Link(empty(**options), shards, None, 10**6))


def carried(value):
    return pickle.loads(pickle.dumps(value))


def deliver(writer):
    if len(writer):
        writer._pack()
    parcels = [writer._outbox.popleft() for _ in range(len(writer._outbox))]
    for index, parcel in parcels:
        writer._link.shards[index].insert(carried(whole(parcel)))
    return [parcel for _, parcel in parcels]


def windows(*buffers):
    """Each step's n-step window and priority, by its tag."""
    found = {}
    for buffer in filter(len, buffers):
        batch = buffer.get(buffer[:].id)
        columns = batch.obs, batch.reward, batch.next_obs, batch.discount, batch.truncated
        found |= {int(t): row for t, *row in zip(batch.extras["tag"], *columns, strict=True)}
    return found


@pytest.mark.parametrize("seed", range(6))
def test_windows_across_parcels_are_those_of_one_buffer(seed):
    rng, twin = np.random.default_rng(seed), empty()
    shards = [new_shard() for _ in range(1 + seed % 3)]
    writers, last, priorities = [new_writer(shards), new_writer(shards)], {}, {}
    for tag in range(400):
        who, stream = rng.integers(2), int(rng.integers(3))
        writer, own = writers[who], 3 * int(who) + stream
        # Few observations, so that a false join would pass the comparison of bytes.
        obs = last.get(own, 0) if rng.random() > 0.05 else rng.integers(3)
        last[own], priorities[tag] = rng.integers(3), rng.random()
        step = obs, 0, rng.normal(), last[own], rng.random() < 0.05, rng.random() < 0.05
        writer.add(*step, stream=stream, extras={"tag": tag}, priority=priorities[tag])
        twin.add(*step, stream=own, extras={"tag": tag})
        if rng.random() < 0.2:
            deliver(writer)
        if rng.random() < 0.1:
            ended = int(rng.integers(3))
            writer.end_episode(ended)
            twin.end_episode(3 * int(who) + ended)
        if rng.random() < 0.02:
            writer.end_episode()
            for ended in range(3):
                twin.end_episode(3 * int(who) + ended)
    for writer in writers:
        deliver(writer)
    assert windows(*(shard.buffer for shard in shards)) == windows(twin)
    for buffer in (shard.buffer for shard in shards):
        assert len(buffer) > 400 / len(shards) / 2
        steps = buffer[:]
        assert buffer.priorities(steps.id).tolist() == [priorities[t] for t in steps.extras["tag"]]


def add(writer, count, **options):
    for _ in range(count):
        writer.add(0, 0, 1, 0, False, **options)
    return deliver(writer)


def lengths(shard):
    return [len(episode) for episode in shard.buffer.episodes()]


def test_no_window_spans_what_a_restart_lost_and_no_parcel_counts_twice(tmp_path):
    shards = [new_shard(tmp_path / "shard.pkl")]
    writer = new_writer(shards)
    (saved,) = add(writer, 3)
    shards[0].checkpoint()
    add(writer, 2)
    life, shards[0] = shards[0].life, new_shard(tmp_path / "shard.pkl")
    shards[0].insert(saved)
    add(writer, 4)
    assert lengths(shards[0]) == [3, 4]
    shards[0].update(life, np.array([3]), np.array([0.0]), 0.0)
    assert shards[0].buffer.priorities([3]) == 1 and shards[0].draw(life, 1, 1, 0.5) is None


def test_a_shard_saves_itself_as_steps_arrive(tmp_path):
    add(new_writer([new_shard(tmp_path / "shard.pkl", period=1e-9)]), 3)
    assert len(rk.load(tmp_path / "shard.pkl")) == 3


def test_a_checkpoint_of_format_1_opens_with_other_priorities_but_not_elsewhere(tmp_path):
    path = Path(__file__).with_name("shard-v1.pkl")
    shard = new_shard(path, alpha=1.0, eps=0.0)
    assert lengths(shard) == [3] and shard.status().mass == 6
    (tmp_path / "cut.pkl").write_bytes(path.read_bytes()[:-9])
    for shard, cause in (
        (new_shard(path, place=(0, 2)), "number of shards"),
        (new_shard(path, spaces=(gym.spaces.Discrete(4), SPACES[1])), "observation space"),
        (new_shard(tmp_path / "cut.pkl"), "cannot load"),
    ):
        with pytest.raises(ValueError, match=cause):
            shard.status()


def test_streams_are_reused_without_joining_episodes(monkeypatch):
    monkeypatch.setattr(shard_module, "MAX_STREAMS", 2)
    shard = new_shard()
    writer = new_writer([shard])
    for stream in (0, 1, 2, 2, 0):
        add(writer, 1, stream=stream)
    assert lengths(shard) == [1, 1, 2, 1]


def test_a_bad_step_changes_nothing_and_a_copy_of_a_writer_is_empty():
    writer = new_writer([])
    writer.add(0, 0, 0, 0, False)
    with pytest.raises(ValueError, match="priority"):
        writer.add(0, 0, 0, 0, False, priority=-1)
    copy = carried(writer)
    assert (len(writer), len(copy)) == (1, 0) and copy._name != writer._name


def test_frames_travel_compressed_both_ways():
    env = make_env("ALE/Pong-v5", 4)
    spaces = env.single_observation_space, env.single_action_space
    shard = new_shard(spaces=spaces)
    writer = new_writer([shard], spaces=spaces)
    env = rk.record(env, writer)
    env.reset(seed=0)
    for _ in range(64):
        env.step(env.action_space.sample())
    step_bytes = 2 * 4 * 84 * 84
    assert len(pickle.dumps(deliver(writer))) < 256 * step_bytes / 150
    reply = pickle.dumps(shard.draw(shard.life, 64, shard.buffer.n_step, shard.buffer.gamma))
    assert len(reply) < 64 * step_bytes / 10
    batch = pickle.loads(reply).unpack()
    expected = shard.buffer.get(batch.id)
    assert np.array_equal(batch.obs, expected.obs)
    assert np.array_equal(batch.next_obs, expected.next_obs)


@pytest.mark.parametrize("prioritized", [True, False])
def test_a_merge_in_many_parcels_keeps_episodes_and_priorities(prioritized, monkeypatch):
    rng, source = np.random.default_rng(0), empty()
    for tag in range(300):  # every step could pass for the one after any other
        stream = int(rng.integers(3))
        source.add(0, 0, rng.normal(), 0, False, stream=stream, extras={"tag": tag}, priority=tag)
        if rng.random() < 0.2:
            source.end_episode(stream)
    kind = rk.PrioritizedReplayBuffer if prioritized else rk.ReplayBuffer
    buffers = [kind(1000, *SPACES, n_step=4, extras={"tag": 0}) for _ in range(3)]
    shards = [Shard(buffer, (0, 1), 0, None, 0) for buffer in buffers[1:]]
    monkeypatch.setattr(plan, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(Writer, "flush", deliver)
    source.metadata = {"env": "made up"}
    with Writer(Link(buffers[0], shards, None, 4)) as writer:
        writer.merge(source)
    assert writer._parcels > 50 and windows(*buffers) == windows(source)
    for buffer in buffers[1:] if prioritized else ():
        assert (buffer.priorities(buffer.column("id")) == buffer.column("extras", key="tag")).all()
        assert buffer.metadata.keys() == {"shard", "parcels"}


def test_the_gate_always_lets_one_side_pass():
    async def play():
        gate, rng, inserted, sampled = Gate(2.5, 10, free=0), np.random.default_rng(0), 0, 0
        for count in rng.integers(1, 50, 200):
            wrote, drew = await gate.insert(count, 0), await gate.sample(count, 0)
            inserted, sampled = inserted + count * wrote, sampled + count * drew
            assert (wrote or drew) and abs(2.5 * inserted - sampled) < 10 + 2.5 * 50
        while await gate.insert(5, 0):
            pass
        waiting = asyncio.create_task(gate.insert(1, 60))
        await gate.starving()
        assert await waiting

    asyncio.run(play())


@pytest.mark.parametrize(
    "options",
    [{"shards": 0}, {"min_size": 11}, {"samples_per_insert": 0}, {"slack": 0}, {"n_step": 0}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ShardedReplayBuffer(10, *SPACES, **options)


def test_ray_is_never_started_by_accident():
    with pytest.raises(ConnectionError, match="connect"):
        ShardedReplayBuffer(10, *SPACES)
    with pytest.raises(ConnectionError, match="connect"):
        new_writer([]).flush()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("dqn --ray local", "need --actors"),
        ("dqn --actors -1", "actors must be"),
        ("dqn --actors 1 --shards 0", "shards must be"),
        ("ppo --actors 1", "only DQN"),
        ("dqn --actors 1 --ray nowhere", "HOST:PORT"),
        ("dqn --actors 1 --ray 127.0.0.1:{port}", "cannot join Ray"),
    ],
)
def test_mistakes_in_train_get_one_line(flags, cause, tmp_path, capsys):
    with socket.socket() as unused:  # bound, so that nothing else can be listening there
        unused.bind(("127.0.0.1", 0))
        flags = flags.format(port=unused.getsockname()[1]).split()
        assert main(["train", *flags, "--env", "CartPole-v1", "--out", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
