"""Tests that need a running Ray; `test_on_ray.py` runs them."""

import itertools
import os
import runpy
import signal
import socket
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import ray
from scipy.stats import chisquare

import replaykit as rk
from replaykit.agents import evaluate, load_agent
from replaykit.agents.runs.metrics import read_metrics
from replaykit.cli import main
from replaykit.distributed import ShardedReplayBuffer
from replaykit.distributed.apex import ApeX
from replaykit.envs import make_env
from tests.replay import contract
from tests.test_docs import ROOT, code_of

SPACES = gym.spaces.Discrete(10_000), gym.spaces.Discrete(2)
PATIENCE = 300


def walk(buffer, start, stop, episode=5, **options):
    for i in range(start, stop):
        buffer.add(i, i % 2, i, i + 1, i % episode == episode - 1, **options)


def held(buffer):
    """The id of each observation, by drawing until all have been seen."""
    ids = {}
    while len(ids) < len(buffer):
        batch = buffer.sample(5000)
        ids |= dict(zip(batch.obs.tolist(), batch.id.tolist(), strict=True))
    return ids


def kill_shard(buffer, index):
    os.kill(buffer._statuses()[index].pid, signal.SIGKILL)


def wait_for(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.1)


def test_the_private_ray_is_set_to_stay_on_this_machine():
    if os.environ.get("REPLAYKIT_TEST_NAMESPACE"):
        assert "lo" in [name for _, name in socket.if_nameindex()]
        assert not Path("/proc/net/route").read_text().splitlines()[1:]
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    raylet = ray._private.worker._global_node.all_processes["raylet"][0].process.pid
    entries = Path(f"/proc/{raylet}/environ").read_text().split("\0")
    settings = dict(entry.partition("=")[::2] for entry in entries)
    assert (
        settings["RAY_USAGE_STATS_ENABLED"] == settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    )
    assert settings["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")
    assert "local" in Path(settings["HOME"], "ray_bootstrap_config.yaml").read_text()
    assert settings["HOME"] != os.environ["HOME"]
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One buffer for several tests, which each add steps of their own: actors are slow to start."""
    options = {"n_step": 3, "alpha": 0.7, "seed": 0}
    folder = tmp_path_factory.mktemp("shards")
    with ShardedReplayBuffer(
        1000, *SPACES, prioritized=True, checkpoint_dir=folder, checkpoint_seconds=0, **options
    ) as buffer:
        buffer.beta = 0.5
        twin = rk.PrioritizedReplayBuffer(1000, *SPACES, **options)
        twin.beta = 0.5
        with buffer.writer(parcel_size=4) as writer:
            for target in (writer, twin):  # shards of unlike sizes and masses
                walk(target, 0, 30, episode=30, priority=0.5)
                walk(target, 30, 40, episode=10, priority=6.0)
        assert sorted(buffer.shard_sizes) == [10, 30]
        yield buffer, twin


def test_frequencies_probabilities_and_weights_are_one_buffers(shared):
    buffer, twin = shared
    ids = held(buffer)
    priorities = np.random.default_rng(0).uniform(0.1, 9, 20)
    buffer.update_priorities([ids[i] for i in range(0, 40, 2)], priorities)
    twin.update_priorities(np.arange(0, 40, 2), priorities)
    with buffer.writer() as writer:
        for target in (writer, twin):  # with no priority: the largest of any shard
            walk(target, 40, 50)
    for batch in buffer.sample_batches(16, 3):
        expected = twin.get(batch.obs)
        for name in (
            "action",
            "reward",
            "next_obs",
            "terminated",
            "discount",
            "probability",
            "weight",
        ):
            np.testing.assert_allclose(getattr(batch, name), getattr(expected, name), rtol=1e-6)
            assert getattr(batch, name).dtype == getattr(expected, name).dtype
    drawn = np.array([batch.obs for batch in buffer.sample_batches(50, 4000)])
    chances = twin.get(np.arange(50)).probability
    for sample in (drawn.ravel(), drawn[:, 0]):  # a batch's first row is no special shard's
        assert chisquare(np.bincount(sample, minlength=50), chances * len(sample)).pvalue > 1e-5


def test_a_cluster_keeps_the_contract_of_a_replay():
    with ShardedReplayBuffer(
        200, *contract.SPACES, prioritized=True, seed=0, **contract.OPTIONS
    ) as buffer:
        with buffer.writer(parcel_size=8) as writer:
            steps = contract.Steps([writer], 200, 990_000).ranked()
        assert min(buffer.shard_sizes) > 0
        (whole,) = buffer.epoch(200)
        steps.shards = dict(zip(whole.action.tolist(), whole.id >> 44, strict=True))
        case = contract.Case(buffer, steps, frozenset({"ShardedReplayBuffer"}))
        for wrappers in (), *((name,) for name in contract.WRAPPERS), ("Hindsight", "shares"):
            buffer.n_step, buffer.gamma = 1, 0.5
            contract.check(case, *wrappers)


def test_sequences_from_a_cluster_are_whole_while_writers_evict_steps():
    @ray.remote
    def collect(writer):
        with writer:
            walk(writer, 0, 3000)

    with ShardedReplayBuffer(40, *SPACES, samples_per_insert=0.2, slack=50) as buffer:
        task = collect.remote(buffer.writer(parcel_size=10))
        windows = rk.Windows(buffer, {"obs": range(3)}, pad="zero")
        for batch in itertools.islice(windows.batches(20), 30):
            expected = batch.obs[:, :1] + np.arange(3)
            assert (batch.obs == expected * batch.mask["obs"]).all()
        # The learner kept to the writer's pace, and the thread that waited for more has ended.
        assert batch.obs.max() > 2500 and ray.get(task, timeout=PATIENCE) is None


def test_bad_priorities_and_ids_are_refused(shared):
    buffer, _ = shared
    with pytest.raises(ValueError, match="priority"):
        buffer.update_priorities(buffer.sample(2).id, [1, np.nan])
    with pytest.raises(KeyError, match="never issued"):
        buffer.update_priorities([-2], [1.0])


def test_a_checkpoint_dir_serves_one_buffer_and_must_be_a_folder(shared, tmp_path):
    with pytest.raises(BlockingIOError, match="checkpoint_dir of another sharded buffer"):
        ShardedReplayBuffer(9, *SPACES, checkpoint_dir=shared[0]._folder)
    (tmp_path / "file").touch()
    for path, words in ((tmp_path / "file", "is a file"), ("", "is empty")):
        with pytest.raises(OSError, match=words):
            ShardedReplayBuffer(9, *SPACES, checkpoint_dir=path)


def test_a_killed_collector_loses_only_its_unsent_steps(shared):
    buffer, _ = shared
    before = set(held(buffer))

    @ray.remote(max_retries=0)
    def collect(writer):
        for i in range(100, 125):
            writer.add(i, 0, 0, i + 1, False)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(collect.remote(buffer.writer(parcel_size=10)))
    assert set(held(buffer)) - before == set(range(100, 120))


def test_a_killed_shard_returns_from_its_checkpoint(shared):
    buffer, _ = shared
    buffer.checkpoint()
    saved, writer = buffer.shard_sizes, buffer.writer()
    walk(writer, 200, 210)  # an episode for each shard
    writer.flush()
    old = held(buffer)
    kill_shard(buffer, 0)
    assert len(buffer.sample(8, timeout=PATIENCE)) == 8
    walk(writer, 300, 310)
    writer.flush(PATIENCE)
    wait_for(lambda: buffer.shard_sizes == [saved[0] + 5, saved[1] + 10])
    new = held(buffer)
    lost = sorted(set(old) - set(new))
    assert lost in ([*range(200, 205)], [*range(205, 210)])
    # The shard has given the lost steps' places to new ones, which must not take their updates.
    assert not {old[i] for i in lost} & set(new.values())
    buffer.update_priorities([old[i] for i in lost], 0.0)
    batch = buffer.sample(20_000)
    assert set(range(300, 310)) <= set(batch.obs.tolist())
    np.testing.assert_allclose(batch.probability[batch.obs >= 300], batch.probability.max())


def test_back_pressure_holds_the_ratio_and_recorded_frames_come_back_exactly():
    env = make_env("ALE/Pong-v5", 2)
    spaces = env.single_observation_space, env.single_action_space
    twin = rk.ReplayBuffer(1000, *spaces, extras={"lives": -1})
    options = {"min_size": 20, "samples_per_insert": 4, "slack": 10, "extras": {"lives": -1}}
    with ShardedReplayBuffer(1000, *spaces, **options) as buffer:
        writer = buffer.writer(parcel_size=1000)
        env = rk.record(rk.record(env, twin), writer)
        env.reset(seed=0)
        with pytest.raises(TimeoutError, match="writers"):
            buffer.sample(1, timeout=0.1)
        sampled = 0
        for _ in range(12):
            for _ in range(5):
                env.step(env.action_space.sample())
            while True:  # the learner runs only when the writer is held back
                try:
                    writer.flush(timeout=0)
                    break
                except TimeoutError:
                    sampled += len(buffer.sample(8, timeout=PATIENCE))
        assert len(buffer) == 120
        assert 4 * (100 - 10 - 10) <= sampled <= 4 * 100
        steps = {(s.obs.tobytes(), s.next_obs.tobytes(), int(s.action)) for s in twin}
        with pytest.raises(TimeoutError):  # and now only the learner runs
            for _ in range(100):
                batch = buffer.sample(8, timeout=0)
                sampled += 8
                for obs, after, action in zip(batch.obs, batch.next_obs, batch.action, strict=True):
                    assert (obs.tobytes(), after.tobytes(), int(action)) in steps
                assert (batch.extras["lives"] == 0).all() and (batch.weight == 1).all()
                np.testing.assert_allclose(batch.probability, 1 / 120)
        assert sampled == 4 * (100 + 10)
    with pytest.raises(ConnectionError, match="closed"):
        wait_for(lambda: len(buffer) < 0)


def test_dqn_learns_through_a_killed_collector_and_shard_and_resumes(tmp_path, monkeypatch, capsys):
    replay, seen = ApeX._replay, {}

    def sabotaged(apex):
        agent = apex.agent
        if agent.num_timesteps > 3000 and not seen:
            agent.buffer.checkpoint()
            seen.update(saved=rk.load(tmp_path / "shards/shard-1.pkl"), fleet=apex.fleet)
            os.kill(next(iter(apex.fleet.pids.values())), signal.SIGKILL)
            kill_shard(agent.buffer, 1)
        if agent.num_timesteps > 15_000 and seen["fleet"].starts < 3:
            time.sleep(0.5)  # the other collector must not finish the run before this one is back
        else:
            replay(apex)

    monkeypatch.setattr(ApeX, "_replay", sabotaged)
    command = ["train", "dqn", "--out", str(tmp_path), "--quiet"]
    flags = ["--env", "CartPole-v1", "--steps", "16000", "--prioritized", "--target-every", "50"]
    assert main([*command, *flags, "--actors", "2"]) == 0
    agent = load_agent(tmp_path)
    assert agent.num_timesteps == 16_000 and seen["fleet"].starts == 3
    assert agent.updates == pytest.approx(15_000 / agent.config.train_every, rel=0.15)
    best = max(row.get("mean_return", 0) for row in read_metrics(tmp_path / "metrics.csv"))
    assert max(best, np.mean(evaluate(agent))) > 80  # random play scores 22
    shards = [rk.load(path) for path in sorted(tmp_path.glob("shards/*.pkl"))]
    np.testing.assert_array_equal(shards[1][: len(seen["saved"])].obs, seen["saved"][:].obs)
    assert len(shards[1]) > len(seen["saved"]) > 0

    assert main([*command, "--resume"]) == 1
    assert "pass --actors" in capsys.readouterr().err
    assert main([*command, "--resume", "--steps", "16300", "--actors", "1"]) == 0
    assert (
        sum(len(rk.load(p)) for p in tmp_path.glob("shards/*.pkl")) == sum(map(len, shards)) + 300
    )


def test_the_manuals_programs_for_ray_run(tmp_path):
    names = {}
    for page in ("cluster.md", "tuning.md"):
        (tmp_path / "page.py").write_text(code_of(ROOT / "docs" / page, "py"), "utf-8")
        names |= runpy.run_path(str(tmp_path / "page.py"), run_name="__main__")
    assert len(names["batch"]) == 32
    assert len(names["results"]) == 3 and not names["results"].errors
