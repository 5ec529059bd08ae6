"""The viewer, the summary and the pictures take any `Replay` whose steps they can reach."""

import shutil
import time

import numpy as np
import pytest

import replaykit as rk
from replaykit import view
from replaykit.view.web.site import Site
from tests.view.buffers import noise, train


def goals(seed, **options):
    buffer, frames = rk.ReplayBuffer(9, **options), noise(9, 8, 8) + seed
    steps = [
        {"achieved_goal": [t or np.nan], "desired_goal": [9.0], "camera": frames[t]}
        for t in range(6)
    ]
    for t in range(5):
        buffer.add(steps[t], t % 2, 1.0, steps[t + 1], t == 4)
    buffer.flush()
    return buffer


def hindsight(replay):
    return rk.Hindsight(replay, lambda achieved, desired, *_: -1.0 * (achieved != desired)[:, 0])


REPLAYS = {
    "hindsight": lambda a, b, root: (hindsight(b), 1),
    "windows": lambda a, b, root: (rk.Windows(b, {"action": range(3)}), 1),
    "device": lambda a, b, root: (b.on("cpu"), 1),
    "one folder": lambda a, b, root: (rk.follow(root / "b"), 1),
    "folders": lambda a, b, root: (rk.follow(root), 2),
    "nested": lambda a, b, root: (rk.Mixture([hindsight(rk.load(root / "a")), rk.Mixture([b])]), 2),
}


@pytest.mark.parametrize("kind", REPLAYS)
def test_the_stored_steps_under_any_replay_show(tmp_path, kind):
    with goals(0, path=tmp_path / "a") as a, goals(1, path=tmp_path / "b") as b:
        replay, count = REPLAYS[kind](a, b, tmp_path)
        found = view.summary(replay)
        assert repr(found).count("5 of 9") == found._repr_html_().count("<img") == count
        assert [w["first_id"] for w in found.data["warnings"]] == [0] * count
        np.testing.assert_array_equal(view.step_image(replay, -2), view.step_image(b, 3))
        np.testing.assert_array_equal(rk.debug_image(replay, 5 * count - 1), rk.debug_image(b, 4))
        assert view.contact_sheet(replay).ndim == 3
        for name, source, episode in [("1.gif", replay, count - 1), ("2.gif", b, 0)]:
            view.write_episode(tmp_path / name, source, episode)
        assert (tmp_path / "1.gif").read_bytes() == (tmp_path / "2.gif").read_bytes()
        site = Site(replay, None)
        names = site.answer("overview", {})["overview"]["buffers"]
        assert len(names) == count and site.answer("step", {"id": 4}, names[-1])["terminated"]


def test_a_sheet_draws_the_batch_of_a_mixture_and_refuses_windows():
    mixture = rk.Mixture([goals(0), goals(1)], seed=0)
    assert view.contact_sheet(mixture, mixture.sample(4), columns=4).shape[1] > 4 * 168
    windows = rk.Windows(mixture, {"action": range(3)})
    with pytest.raises(ValueError, match="one batch axis"):
        view.contact_sheet(windows, windows.sample(4))


def test_the_members_of_a_followed_folder_come_and_go(tmp_path):
    def overview(name=None):
        return site.answer("overview", {}, name)["overview"]

    site = Site(rk.follow(tmp_path), None)
    assert "waits for one" in overview()["problem"]
    for name in "abc":
        with rk.ReplayBuffer(100, path=tmp_path / name) as writer:
            train(writer, range(8)).add(8.0, 0, 0, np.nan, True)
    assert overview()["buffers"] == ["a", "b", "c"]
    assert site.answer("checks", {}, "b")["warnings"][0]["first_id"] == 8
    assert "no buffer '..'" in overview("..")["problem"]
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "c/manifest.json").write_text("{")
    deadline = time.monotonic() + 30
    while "problem" not in overview("c") or "a" in overview()["buffers"]:
        assert time.monotonic() < deadline  # a follower looks a few times a second
    assert (overview()["buffers"], overview()["size"]) == (["b", "c"], 9)
    assert "manifest.json" in overview("c")["problem"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_damaged_member_leaves_the_others_with_the_readers_priorities(tmp_path, nested):
    for name in "ab":
        train(rk.ReplayBuffer(100, path=tmp_path / name), range(8)).close()
    reader = rk.follow(tmp_path, prioritized=True)
    reader.update_priorities(reader.column("id"), np.full(16, 7.0))
    site = Site(rk.Mixture([reader, train(rk.ReplayBuffer(9), [0])]) if nested else reader, None)
    damaged, whole, *_ = site.members
    (tmp_path / "a/manifest.json").write_text("{")
    deadline = time.monotonic() + 30
    while "problem" not in site.answer("overview", {}, damaged)["overview"]:
        assert time.monotonic() < deadline
    assert site.answer("overview", {}, whole)["overview"]["size"] == 8
    assert site.answer("step", {"id": 3}, whole)["priority"] == "7"
    view.serve(reader).close()


def test_two_moments_of_one_folder_both_count(tmp_path):
    with rk.ReplayBuffer(100, path=tmp_path / "a") as writer:
        train(writer, range(5)).flush()
        both = rk.Mixture([rk.load(tmp_path / "a"), train(writer, range(5, 8))])
        assert [one["size"] for one in view.summary(both).data["buffers"].values()] == [5, 8]
        (merged := rk.ReplayBuffer(100)).merge(both)
        assert len(merged) == 13
