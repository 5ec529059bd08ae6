"""Looking at buffers that are kept in folders, while they are written."""

import shutil

import httpx
import numpy as np
import pytest

import replaykit as rk
from replaykit import view
from replaykit.view.web.site import Site
from tests.view.buffers import train
from tests.view.chromium import poll, shows, visiting

expect = pytest.importorskip("playwright.sync_api").expect


def test_the_page_follows_a_run_and_its_other_buffers(page, tmp_path):
    with rk.PrioritizedReplayBuffer(100, path=tmp_path / "b") as writer:
        train(writer, range(8)).flush()
        with view.Viewer(Site(tmp_path, "run", True), 0) as viewer, visiting(page, viewer.url):
            shows(page, 5)
            expect(page.locator("#buffers")).to_be_hidden()
            train(writer, range(8, 12))
            writer.update([5], reward=[-7])
            writer.update_priorities([5], [42.0])
            writer.flush()
            with rk.ReplayBuffer(100, path=tmp_path / "a & co") as other:
                train(other, range(3))
            poll(page)
            expect(page.locator("#size")).to_have_text("12")
            expect(page.locator("#reward")).to_have_text("-7")
            expect(page.locator("#priority")).to_have_text("42")
            expect(page.locator("#buffers")).to_have_value("b")
            page.select_option("#buffers", "a & co")
            expect(page.locator("#size")).to_have_text("3")
            shows(page, 0)


def test_a_run_that_starts_afresh_is_followed_again(tmp_path):
    def record(count):
        with rk.ReplayBuffer(100, path=tmp_path / "run") as writer:
            train(writer, range(count))

    record(8)
    with (
        view.Viewer(Site(tmp_path / "run", None, True), 0) as viewer,
        httpx.Client(base_url=viewer.url, trust_env=False) as client,
    ):
        before = client.get("api/overview").json()
        assert client.get("api/overview?buffer=..").json() == {"error": "there is no buffer '..'"}
        shutil.rmtree(tmp_path / "run")
        while "error" not in (answer := client.get("api/overview").json()):
            pass  # a follower looks at its folder four times a second
        assert "run" in answer["error"]
        record(3)
        after = client.get("api/overview").json()
    assert (before["size"], after["size"]) == (8, 3) and before["epoch"] != after["epoch"]


def test_what_follow_returns_can_be_served(tmp_path):
    with (
        view.serve(rk.follow(tmp_path)) as viewer,
        httpx.Client(base_url=viewer.url, trust_env=False) as client,
    ):
        assert client.get("api/overview").json() == {"error": "there is no buffer yet"}
        with rk.ReplayBuffer(100, path=tmp_path / "a") as writer:
            train(writer, range(8)).add(8.0, 0, 0, np.nan, True)
        assert client.get("api/overview").json()["size"] == 9
        assert client.get("api/checks?buffer=a").json()["warnings"][0]["first_id"] == 8


def test_a_mixture_is_shown_one_buffer_at_a_time():
    mixture = rk.Mixture([train(rk.ReplayBuffer(9), range(count)) for count in (3, 7)])
    data = Site(mixture, None, False).answer("overview", "1", {})
    assert (data["buffers"], data["size"]) == (["0", "1"], 7)
