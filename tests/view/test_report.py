import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit import view
from replaykit.envs.factory import make_env
from replaykit.flags import stored
from replaykit.view.summary import checks, report
from tests.view import buffers


def warnings(buffer, **options):
    found = view.summary(buffer, **options).data["warnings"]
    return [(warning["kind"], warning["count"], warning["first_id"]) for warning in found]


@pytest.mark.parametrize("make", [buffers.pong, buffers.cartpole])
def test_real_recordings_are_summed_up_as_by_hand(make):
    buffer = make()
    data, episodes = view.summary(buffer).data, list(buffer.episodes())
    whole = [e for e in episodes[make is buffers.cartpole :] if e.terminated[-1]]
    assert data["warnings"] == []
    assert (data["episodes"], data["whole_episodes"]) == (len(episodes), len(whole))
    assert data["returns"]["mean"] == pytest.approx(np.mean([e.reward.sum() for e in whole]))
    assert data["lengths"]["max"] == max(map(len, whole))
    actions = np.bincount(np.concatenate([e.action for e in episodes])).tolist()
    assert [action["count"] for action in data["actions"]["counts"]] == actions


def test_unflagged_resets_and_nans():
    assert warnings(buffers.hostile()) == [("unflagged_resets", 1, 6), ("not_finite", 2, 2)]


def test_infinity_in_actions_and_extras():
    buffer = rk.ReplayBuffer(9, spaces.Discrete(9), spaces.Box(-1, 1, (2,)), extras={"q": 0.0})
    buffer.add(0, [0, np.inf], 1, 1, False)
    buffer.add(1, [0, 0.5], 1, 2, False, extras={"q": np.nan})
    assert warnings(buffer) == [("not_finite", 1, 0), ("not_finite", 1, 1)]
    assert view.summary(buffer).data["actions"]["values"]["max"] == 0.5


def graphs(values):
    return [spaces.GraphInstance(nodes[:2], None, None) for nodes in values]


@pytest.mark.parametrize("form", [list, graphs])
def test_a_sample_is_declared_and_a_thorough_check_reads_everything(monkeypatch, form):
    monkeypatch.setattr(checks, "SCAN_BYTES", 1)
    values = np.random.default_rng(0).random((50, 32, 32))
    values[21, 1, 2] = np.nan
    buffer = buffers.of(form(values))
    assert "obs was checked on a sample of 2 steps" in repr(view.summary(buffer))
    assert "thorough=True" in view.summary(buffer)._repr_html_()
    assert warnings(buffer, thorough=True) == [("not_finite", 2, 20)]
    assert "sample" not in repr(view.summary(buffer, thorough=True))


@pytest.mark.parametrize("shape", [(), (5,), (3000,), (4, 20), (2, 2, 3)])
def test_small_leaves_are_read_in_full_and_frames_are_not(monkeypatch, shape):
    monkeypatch.setattr(checks, "SCAN_BYTES", 1)
    monkeypatch.setattr(stored, "MAX_BYTES", 1)
    state, camera = np.random.default_rng(0).random((400, *shape)), buffers.noise(400, 16, 16)
    state.reshape(400, -1)[201, -1] = np.inf
    buffer = buffers.of([{"camera": c, "state": s} for c, s in zip(camera, state, strict=True)])
    decoded = buffers.count_decoding(monkeypatch)
    (found,) = [w for w in view.summary(buffer).data["warnings"] if w["kind"] == "not_finite"]
    assert (found["count"], found["first_id"], found["component"]) == (2, 200, state[0].size - 1)
    assert decoded["obs['camera']"] < 150 and decoded["obs['state']"] >= 399


@pytest.mark.parametrize("shape", [(16, 16), (3,)])
def test_one_broken_stack(shape):
    stacks = buffers.stacks(buffers.noise(40, *shape))
    stacks[20] = stacks[20][::-1]
    assert warnings(buffers.of(stacks)) == [("stacks_do_not_overlap", 2, 19)]


def test_a_broken_stack_outside_the_sample_is_found(monkeypatch):
    monkeypatch.setattr(checks, "SCAN_BYTES", 1)
    stacks = buffers.stacks(buffers.noise(40, 16, 16))
    stacks[9] = stacks[9][::-1]
    assert warnings(buffers.of(stacks)) == [("stacks_do_not_overlap", 2, 8)]


def test_stacks_that_never_overlap_unless_they_are_channels():
    newest_first = [stack[::-1] for stack in buffers.stacks(buffers.noise(20, 16, 16))]
    assert warnings(buffers.of(newest_first)) == [("stacks_do_not_overlap", 16, 0)]
    assert warnings(buffers.of(newest_first, frames=None)) == []
    assert warnings(buffers.of(buffers.noise(20, 16, 16, 3))) == []


@pytest.mark.parametrize("shape", [(16, 16, 4), (4, 16, 16), (2, 16, 16, 3)])
def test_channels_and_cameras_in_one_array_are_no_broken_stack(shape):
    pictures = buffers.noise(20, *shape)
    assert warnings(buffers.of(pictures)) == []
    pictures[..., -1] = 255  # as an alpha channel
    assert warnings(buffers.of(pictures)) == []


def test_a_stack_that_rarely_moves_is_sound():
    frames = np.zeros((3000, 8, 8), np.uint8)
    frames[-1] = 200
    assert warnings(buffers.of(buffers.stacks(frames))) == []


def test_constant_observations():
    assert warnings(buffers.of(np.zeros((21, 4, 16, 16), "u1"))) == [
        ("constant_observations", 20, 0)
    ]
    reused = rk.ReplayBuffer(20)
    for t in range(20):
        reused.add([t, 0], 0, 1, [t, 0], True)
    assert "is one array being reused" in repr(view.summary(reused))


def test_missing_rewards_and_a_runaway_priority():
    buffer = rk.PrioritizedReplayBuffer(200)
    for t in range(200):  # those after the runaway inherit it
        buffer.add(t, 0, 0, t + 1, False, priority=0.1 if t < 50 else 1e6 if t == 50 else None)
    assert warnings(buffer) == [("no_rewards", 200, 0), ("runaway_priority", 150, 50)]


def test_games_that_have_just_begun_need_no_reward():
    buffer = rk.ReplayBuffer(999)
    env = rk.record(make_env("PongNoFrameskip-v4", 8), buffer)
    env.reset(seed=0)
    for _ in range(40):
        env.step(env.action_space.sample())
    assert warnings(buffer) == []
    env.reset()  # which ends them all
    env.close()
    assert len(buffer) == 320 and not buffer.column("reward").any() and warnings(buffer) == []


@pytest.mark.parametrize(("flag", "steps"), [("terminated", 100), ("truncated", 1000)])
def test_short_episodes_without_rewards_are_noticed(flag, steps):
    buffer, t = rk.ReplayBuffer(steps), np.arange(steps)
    ends = {"terminated": t < 0, "truncated": t < 0} | {flag: t % 10 == 9}
    buffer.extend(t % 10, t % 2, t * 0, t % 10 + 1, *ends.values())
    assert warnings(buffer) == [("no_rewards", steps, 0)]


def test_steps_that_only_reset_are_found():
    buffer, envs = rk.ReplayBuffer(999), gym.make_vec("CartPole-v1", 2, "sync")
    obs, resets, ended = envs.reset(seed=0)[0], 0, np.zeros(2, bool)
    for t in range(200):
        next_obs, reward, terminated, truncated, _ = envs.step(action := np.array([t % 3 > 0, 1]))
        buffer.add_batch(obs, action, reward, next_obs, terminated, truncated)
        obs, resets, ended = next_obs, resets + ended.sum(), terminated
    assert [found[:2] for found in warnings(buffer)] == [("reset_steps", resets)]


@pytest.mark.parametrize(
    "form", [lambda t: f"{t:4} " * 200, lambda t: graphs([np.full((2, 125), t, "f4")])[0]]
)
def test_compression_counts_values_of_variable_size(form):
    buffer = buffers.of([form(t) for t in range(2001)])
    plain = 2000 * 2 * 1000
    assert view.summary(buffer).data["compression"] == pytest.approx(
        plain / buffer.nbytes, rel=0.05
    )


def test_the_extreme_rewards_are_named_with_their_digits():
    buffer, t = rk.ReplayBuffer(9), np.arange(4)
    buffer.extend(t, t % 2, [1.4, 1.4002, 1.3998, 1.4], t + 1, t == 3)
    assert "from 1.3998 at id 2 to 1.4002 at id 1" in repr(view.summary(buffer))


def test_objects():
    buffer = rk.PrioritizedObjectBuffer(9)
    buffer.extend(["a", "b", {}], priority=[1, 1e9, 0])
    found = view.summary(buffer)
    assert found.data["item_types"] == {"str": 2, "dict": 1}
    assert warnings(buffer) == [("runaway_priority", 1, 1)]
    assert "3 of 9" in found._repr_html_()


@pytest.mark.parametrize(
    "buffer",
    [
        rk.ReplayBuffer(3),
        rk.PrioritizedReplayBuffer(3, spaces.Discrete(2), spaces.Discrete(2)),
        rk.PrioritizedObjectBuffer(3),
    ],
)
def test_empty_buffers(buffer):
    found = view.summary(buffer)
    assert json.loads(json.dumps(found.data, allow_nan=False))["size"] == 0
    assert "0 of 3" in repr(found) and "0 of 3" in found._repr_html_()


@pytest.mark.parametrize("junk", [7, "ab", [1, None], ["one"], {"0": "a", "1": "b"}, [[], {}]])
def test_metadata_of_the_wrong_type_is_ignored(junk):
    buffer = buffers.cartpole()
    buffer.metadata |= {"env_id": [junk], "action_names": junk}
    data = view.summary(buffer).data
    assert data["env_id"] is None
    assert [action["name"] for action in data["actions"]["counts"]] == ["0", "1"]


def test_text_stays_text_in_a_notebook():
    page = view.summary(buffers.hostile())._repr_html_()
    assert page.count("<img") == 1 and "&lt;img src=x" in page and "data:image/png" in page


def test_a_buffer_displays_as_its_summary(monkeypatch):
    ipython = pytest.importorskip("IPython")
    from IPython.core.formatters import DisplayFormatter

    shell = type("Shell", (), {"display_formatter": DisplayFormatter()})
    monkeypatch.setattr(ipython, "get_ipython", lambda: shell)
    report.show_in_notebooks()
    assert "PongNoFrameskip-v4" in shell.display_formatter.format(buffers.pong())[0]["text/html"]


def test_looking_changes_nothing():
    buffer = buffers.pong()
    before = pickle.dumps(buffer)
    view.summary(buffer)._repr_html_()
    view.contact_sheet(buffer)
    view.step_image(buffer)
    assert pickle.dumps(buffer) == before
