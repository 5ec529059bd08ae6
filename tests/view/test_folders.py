"""Looking at files and folders that are written, replaced and deleted, in headless Chromium."""

import re
import shutil
import subprocess
import sys
import time
from urllib.parse import urlsplit

import numpy as np
import pytest

import replaykit as rk
from replaykit import view
from replaykit.view.web.site import Site
from tests.view import buffers
from tests.view.buffers import train
from tests.view.chromium import every_window, opened_path, poll, shows, visiting
from tests.view.tunnel import Tunnel

expect = pytest.importorskip("playwright.sync_api").expect


def record(folder, count):
    with rk.ReplayBuffer(100, path=folder) as writer:
        train(writer, range(count))


def polls_until(page, selector, text):
    """A follower takes a moment to notice what no writer announces."""
    deadline = time.monotonic() + 60
    while not re.search(text, page.locator(selector).text_content()):
        assert time.monotonic() < deadline, page.locator(selector).text_content()
        poll(page)


@pytest.mark.parametrize(
    ("page", "action"),
    [("phone", "#on"), ("desktop", "th[data-sort=return]"), ("desktop", None)],
    indirect=["page"],
)
def test_the_page_changes_over_to_the_next_file_on_its_port(page, tmp_path, action):
    train(rk.ReplayBuffer(99), range(20)).save(tmp_path / "good.pkl")
    buffers.of([0.0, 1.0, np.nan, 3.0]).save(tmp_path / "bad.pkl")
    with opened_path(page, tmp_path / "good.pkl", "#step=1") as viewer:
        expect(page.locator("#verdict")).to_have_text("nothing looks wrong")
        expect(page.locator("#episodes tr")).to_have_count(4)
        viewer.close()
        with view.Viewer(Site(tmp_path / "bad.pkl", "bad.pkl"), urlsplit(viewer.url).port):
            page.click(action) if action else poll(page)
            expect(page.locator("#name")).to_have_text("bad.pkl")
            expect(page.locator("#size")).to_have_text("3")
            expect(page.locator("#episodes tr")).to_have_count(1)
            expect(page.locator("#verdict")).to_have_text("1 warning")
            shows(page, 0)


@every_window
def test_a_file_keeps_its_place_through_a_lost_connection_and_a_restart(page, tmp_path):
    train(rk.ReplayBuffer(99), range(20)).save(file := tmp_path / "a.pkl")
    viewer = view.Viewer(Site(file, "a"), 0)
    with viewer, Tunnel(viewer.url) as tunnel, visiting(page, tunnel.url, "#step=7"):
        poll(page)
        tunnel.down = True
        poll(page)
        page.click("#on")
        expect(page.locator("#notice")).to_have_text("the viewer does not answer")
        expect(page.locator("#live")).to_have_text("reconnecting…")
        viewer.close()
        tunnel.down = False
        with view.Viewer(Site(file, "a"), tunnel.target):
            poll(page)
            expect(page.locator("#live")).to_be_hidden()
            expect(page.locator("#verdict")).to_have_text("nothing looks wrong")
            page.click("#on")
            shows(page, 8)


def test_the_page_follows_a_run_and_its_other_buffers(page, tmp_path):
    with rk.ReplayBuffer(100, path=tmp_path / "b") as writer:
        train(writer, range(8)).flush()
        with opened_path(page, tmp_path):
            shows(page, 5)
            expect(page.locator("#buffers")).to_be_hidden()
            train(writer, range(8, 12))
            writer.update([5], reward=[-7])
            writer.flush()
            record(tmp_path / "a & co", 3)
            poll(page)
            expect(page.locator("#size")).to_have_text("12")
            expect(page.locator("#reward")).to_have_text("-7")
            expect(page.locator("#buffers")).to_have_value("b")
            page.select_option("#buffers", "a & co")
            expect(page.locator("#size")).to_have_text("3")
            shows(page, 0)


@every_window
def test_only_priorities_that_the_writer_stored_show(page, tmp_path):
    with rk.PrioritizedReplayBuffer(100, path=tmp_path) as writer:
        train(writer, range(8)).update_priorities([5], [1e5])
        writer.flush()
        with opened_path(page, tmp_path):
            expect(page.locator("#priority")).to_have_text("100000")
            expect(page.locator("#warnings")).to_contain_text("a priority of 1e+05")
            writer.update_priorities([5], [1.0])
            writer.add(8.0, 0, 1.0, 9.0, False, priority=2.0)
            writer.flush()
            page.evaluate("location.hash = 'step=8'")  # before the page has asked for news
            expect(page.locator("#priority")).to_have_text("2")
            poll(page)
            expect(page.locator("#top-priority")).to_have_text("2")
            expect(page.locator("#verdict")).to_have_text("nothing looks wrong")


WRITER = """
import sys, replaykit as rk
buffer = rk.ReplayBuffer(9, path=sys.argv[1])
buffer.add(0.0, 0, 1.0, 1.0, False)
buffer.flush()
print(flush=True)
input()
"""


@every_window
def test_a_killed_writer_is_not_live(page, tmp_path):
    command, pipes = [sys.executable, "-c", WRITER, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipes, stdout=pipes) as writer:
        writer.stdout.readline()
        with opened_path(page, tmp_path):
            expect(page.locator("#live")).to_have_text("live")
            writer.kill()
            writer.wait()
            polls_until(page, "#live", f"no writer since .*{time.localtime().tm_year}")
            expect(page.locator("#live")).to_be_in_viewport(ratio=1)
            assert "none since 20" in repr(view.summary(rk.load(tmp_path)))
            with rk.ReplayBuffer(9, path=tmp_path):
                polls_until(page, "#live", "^live$")
            polls_until(page, "#live", "no writer since")


@every_window
def test_a_deleted_or_damaged_buffer_leaves_the_others(page, tmp_path):
    for name, count in {"a": 3, "b": 4, "c": 6, "d": 7}.items():
        record(tmp_path / name, count)
    (tmp_path / "a/manifest.json").write_text("{")
    with opened_path(page, tmp_path):
        expect(page.locator("#size")).to_have_text("4")
        shutil.rmtree(tmp_path / "b")
        polls_until(page, "#size", "^6$")  # a question on its way may first report the deletion
        page.select_option("#buffers", "a")
        expect(page.locator("#problem")).to_contain_text("manifest.json")
        page.select_option("#buffers", "d")
        expect(page.locator("#size")).to_have_text("7")
        shutil.rmtree(tmp_path / "d")
        polls_until(page, "#problem", "no buffer 'd'")
        for stale in ("#player", "#size", "#verdict"):
            expect(page.locator(stale)).to_be_hidden()
        page.select_option("#buffers", "c")
        shows(page, 5)


@every_window
def test_it_waits_for_a_buffer_and_follows_what_replaces_it(page, tmp_path):
    (tmp_path / "config.toml").touch()
    with opened_path(page, tmp_path):
        expect(page.locator("#problem")).to_contain_text("waits for one")
        for count in (3, 9):  # as a run's checkpoints do
            train(rk.ReplayBuffer(99), range(count)).save(tmp_path / "buffer.pkl")
            poll(page)
            expect(page.locator("#size")).to_have_text(str(count))
            expect(page.locator("#name")).to_contain_text("buffer.pkl")
            shows(page, 0)
        (tmp_path / "buffer.pkl").unlink()
        for count in (8, 2):  # as a run that starts afresh does
            shutil.rmtree(tmp_path / "buffer", ignore_errors=True)
            record(tmp_path / "buffer", count)
            polls_until(page, "#size", f"^{count}$")
        shows(page, 0)
