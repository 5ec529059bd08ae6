"""The page of a buffer that keeps changing, in headless Chromium."""

import itertools

import numpy as np
import pytest

import replaykit as rk
from replaykit import view
from tests.view import buffers
from tests.view.buffers import train
from tests.view.chromium import every_window, opened, poll, shows, step_of, visiting
from tests.view.tunnel import Tunnel

expect = pytest.importorskip("playwright.sync_api").expect


def plays_past(page, step):
    page.evaluate(
        """(step) => new Promise((done, fail) => {
          const player = document.getElementById("player");
          setInterval(() => Number(player.dataset.step) > step && done(), 10);
          setInterval(() => fail(`it stands at ${player.dataset.step}`), 60000);
        })""",
        step,
    )


@every_window
def test_a_small_ring_opens_on_a_recent_step_and_plays_on(page):
    game, buffer = buffers.pong().episodes()[0], rk.ReplayBuffer(200)
    steps = zip(game.obs, game.action, game.reward, game.next_obs, game.terminated, strict=True)

    def play(count):
        for step in itertools.islice(steps, count):
            buffer.add(*step)

    play(300)
    with opened(page, buffer, live=True):
        shows(page, 250)
        play(20)
        page.click("#play")
        plays_past(page, 251)
        play(300)  # the step on screen is evicted
        plays_past(page, 571)
        page.keyboard.press("End")
        shows(page, 619)
        play(3)  # it has waited at the newest step
        shows(page, 622)
        expect(page.locator("#play")).to_have_text("Pause")
        expect(page.locator("#gone")).to_be_hidden()


@every_window
def test_an_evicted_step_stays_marked(page):
    buffer = rk.ReplayBuffer(10)
    with opened(page, buffer, live=True):
        expect(page.locator("#empty")).to_be_visible()
        expect(page.locator("#verdict")).to_have_text("nothing to check")
        train(buffer, range(8))
        poll(page)
        shows(page, 5)
        train(buffer, range(8, 28))
        poll(page)
        expect(page.locator("#notice")).to_have_text("id 5 has been evicted")
        poll(page)
        expect(page.locator("#notice")).to_be_hidden()
        expect(page.locator("#gone")).to_be_visible()
        shows(page, 5)
        page.click("#recent")
        shows(page, 25)
        expect(page.locator("#gone")).to_be_hidden()
        train(buffer, range(28, 48))
        poll(page)
        expect(page.locator("#gone")).to_be_visible()
        page.keyboard.press("ArrowRight")
        shows(page, 45)


@every_window
def test_the_player_comes_back_after_clear(page):
    buffer = train(rk.ReplayBuffer(100), range(8))
    with opened(page, buffer, live=True):
        shows(page, 5)
        buffer.clear()
        poll(page)
        expect(page.locator("#player")).to_be_hidden()
        train(buffer, range(8, 13))
        poll(page)
        shows(page, 10)
        buffer.clear()  # this time the page never sees it empty
        train(buffer, range(13, 18))
        poll(page)
        shows(page, 15)
        expect(page.locator("#gone")).to_be_hidden()


@every_window
def test_it_recovers_from_a_failed_poll_and_from_a_restart(page):
    buffer = train(rk.ReplayBuffer(100), range(8))
    with view.serve(buffer) as viewer, Tunnel(viewer.url) as tunnel, visiting(page, tunnel.url):
        shows(page, 5)
        poll(page)
        tunnel.down = True
        poll(page)
        expect(page.locator("#live")).to_have_text("reconnecting…")
        tunnel.down = False
        train(buffer, range(8, 12))
        poll(page)
        expect(page.locator("#live")).to_have_text("live")
        expect(page.locator("#size")).to_have_text("12")
        viewer.close()
        with view.serve(train(rk.ReplayBuffer(100), range(3)), port=tunnel.target):
            poll(page)
            shows(page, 0)


@pytest.mark.parametrize("question", ["overview", "step", "episodes", "checks"])
def test_a_file_opens_though_a_first_request_fails(page, question):
    failing = f"**/api/{question}?*"
    page.route(failing, lambda route: route.abort())
    with opened(page, train(rk.ReplayBuffer(100), range(8)), "#step=3"):
        poll(page, 1 if question == "overview" else 2)
        page.unroute(failing)
        poll(page, 0)
        shows(page, 3)
        expect(page.locator("#episodes tr")).to_have_count(2)
        expect(page.locator("#verdict")).to_have_text("nothing looks wrong")
        expect(page.locator("#live")).to_be_hidden()


def test_the_focus_outlasts_a_poll(page):
    buffer = train(rk.ReplayBuffer(20), range(20))
    with opened(page, buffer, live=True):
        shows(page, 15)
        page.focus("th[data-sort=ending] button")
        for _ in range(3):
            page.keyboard.press("Tab")
        focused = page.locator(":focus")
        expect(focused).to_have_attribute("href", "#step=14&jump=start")
        train(buffer, range(20, 27))  # the list shifts, and the focus follows its episode
        poll(page)
        expect(page.locator("#episodes a").first).to_have_attribute("href", "#step=9&jump=start")
        expect(focused).to_have_attribute("href", "#step=14&jump=start")
        train(buffer, range(27, 40))  # the episode is gone, and the focus stays in the list
        poll(page)
        expect(focused).to_have_attribute("href", "#step=29&jump=start")
        page.keyboard.press("Enter")
        shows(page, 25)

        buffer.add(np.nan, 0, 0, 0.0, True)
        poll(page)
        page.focus("#warnings a")
        train(buffer, range(41, 43))
        poll(page)
        expect(page.locator("#warnings a")).to_be_focused()
        page.fill("#step-id", "3")
        poll(page)
        expect(page.locator("#step-id")).to_have_value("3")


def test_space_presses_the_button_that_has_the_focus(page):
    with opened(page, train(rk.ReplayBuffer(400), range(400)), "#step=0", live=True):
        shows(page, 0)
        for button, step in [("#on", 1), ("#jump-end", 4), ("#back", 3)]:
            page.focus(button)
            page.keyboard.press("Space")
            shows(page, step)
        page.focus("#page-on")
        page.keyboard.press("Space")
        expect(page.locator("#page")).to_have_text("Page 2 of 2")
        expect(page.locator("#page-on")).to_be_focused()
        expect(page.locator("#play")).to_have_text("Play")
        page.focus("#scrubber")
        page.keyboard.press("Space")
        plays_past(page, 3)
        assert step_of(page) > 3


@every_window
def test_links_in_a_full_buffer_lead_to_steps_that_are_stored(page):
    def run(steps):
        for t in steps:
            old, new = ([u, np.nan if u % 20 == 7 else 0.0] for u in (t, t + 1))
            buffer.add(old, 0, 1.0, new, False)

    buffer = rk.ReplayBuffer(50)
    run(range(70))
    with opened(page, buffer, live=True):
        expect(page.locator("#warnings a")).to_have_text("id 67")
        run(range(70, 200))  # the page has not heard of these
        page.click("#warnings a")
        shows(page, 187)
        expect(page.locator("tr.spot .bad").first).to_have_text("nan")
        expect(page.locator("tr.spot")).to_be_in_viewport()
        expect(page.locator("#episodes a")).to_have_attribute("href", "#step=199&jump=start")
        run(range(200, 210))
        page.click("#episodes a")
        shows(page, 160)


def test_a_link_opens_what_is_left_of_an_episode_that_was_whole(page):
    buffer = train(rk.ReplayBuffer(20), range(20))
    with opened(page, buffer, live=True):
        shows(page, 15)
        expect(page.locator("#episodes tr")).to_have_count(4)
        train(buffer, range(20, 22))  # the page has not heard of these
        page.locator("#episodes a").first.click()
        shows(page, 2)


@every_window
def test_a_step_from_a_newer_moment_brings_its_figures_along(page):
    buffer = train(rk.ReplayBuffer(100), range(10))
    with opened(page, buffer, live=True):
        shows(page, 5)
        train(buffer, range(10, 30))
        page.evaluate("location.hash = 'step=27'")
        expect(page.locator("#position")).to_contain_text("Episode 5")
        expect(page.locator("#size")).to_have_text("30")
        expect(page.locator("#episode-count")).to_contain_text("6 in")
        expect(page.locator("#episodes tr")).to_have_count(6)
        expect(page.locator("#rewards .meters > :nth-child(3n)")).to_have_text(["29", "1", "0"])


def test_edits_show(page):
    buffer = rk.ReplayBuffer(9, extras={"value": 0.0})
    with opened(page, train(buffer, range(5)), "#step=2", live=True):
        expect(page.locator("#reward")).to_have_text("2")
        expect(page.locator("#verdict")).to_have_text("nothing looks wrong")
        buffer.update([2], reward=[-7], extras={"value": [np.nan]})
        poll(page)
        expect(page.locator("#reward")).to_have_text("-7")
        expect(page.locator("#details")).to_contain_text("nan")
        expect(page.locator("#mean-return")).to_have_text("1")
        expect(page.locator("#episodes td:nth-child(4)")).to_have_text("1")
        expect(page.locator("#timeline .bad path")).to_have_attribute("d", "M50,36.36v63.64")
        expect(page.locator("#warnings")).to_contain_text("extras['value'] holds NaN")
