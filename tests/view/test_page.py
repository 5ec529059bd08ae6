"""The page itself, in headless Chromium."""

import contextlib
import re

import numpy as np
import pytest

import replaykit as rk
from replaykit import view
from tests.view import buffers, chromium

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=20_000)
pytestmark = pytest.mark.skipif(not chromium.find(), reason="Chromium is not on PATH")

PIXELS = "(c) => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.join()"


@pytest.fixture(scope="module")
def browser():
    with chromium.launch() as browser:
        yield browser


@contextlib.contextmanager
def opened(browser, buffer, address="", live=False):
    faults = []
    with view.serve(buffer, live=live) as viewer, browser.new_page() as page:
        page.on("pageerror", faults.append)
        page.on("request", lambda r: r.url.startswith((viewer.url, "data:")) or faults.append(r))
        page.clock.install()
        page.goto(viewer.url + address)
        yield page
    assert faults == []


def shows(page, step):
    expect(page.locator("#player")).to_have_attribute("data-step", str(step))


def rgb(image):
    return np.array(image.evaluate(PIXELS).split(","), int).reshape(-1, 4)[:, :3]


def test_pong(browser):
    buffer = buffers.pong()
    game, following = buffer.episodes()[:2]
    with opened(browser, buffer, f"#step={game.id[30]}") as page:
        shows(page, game.id[30])
        expect(page.locator("#name")).to_have_text("PongNoFrameskip-v4")
        expect(page.locator("#size")).to_have_text(f"{len(buffer):,}")
        expect(page.locator("#verdict")).to_have_text("nothing looks wrong")
        name = buffer.metadata["action_names"][game.action[30]]
        expect(page.locator("#action")).to_have_text(f"{name} ({game.action[30]})")
        expect(page.locator(".strip canvas")).to_have_count(12)
        newest = rgb(page.locator(".next_obs canvas").last)
        np.testing.assert_array_equal(newest[:, 0], game.next_obs[30, -1].ravel())

        for key, time in [("ArrowRight", 31), ("Shift+ArrowLeft", 21), ("Home", 0)]:
            page.keyboard.press(key)
            shows(page, game.id[time])
        page.click("#jump-reward")
        scored = np.flatnonzero(game.reward)[0]
        shows(page, game.id[scored])
        expect(page.locator("#reward")).to_have_text(f"{game.reward[scored]:g}")
        page.locator("#scrubber").fill("400")
        shows(page, game.id[400])
        expect(page).to_have_url(re.compile(f"#step={game.id[400]}$"))
        for key, step in [("e", game.id[-1]), ("]", following.id[0]), ("[", 0), ("p", 777)]:
            page.keyboard.press(key)
            shows(page, step)
        expect(page.locator("#priority")).to_have_text("9")

        page.click("#play")
        expect(page.locator("#player")).not_to_have_attribute("data-step", "777")
        page.keyboard.press("Space")
        expect(page.locator("#play")).to_have_text("Play")


def test_cartpole(browser):
    buffer = buffers.cartpole()
    episodes = list(buffer.episodes())
    best = max(reversed(episodes), key=len)
    with opened(browser, buffer, "#step=5") as page:
        shows(page, 100)
        expect(page.locator("#notice")).to_have_text("id 5 has been evicted")
        expect(page.locator("#jump-priority")).to_be_hidden()
        page.click("#page-on")
        expect(page.locator("#episodes tr")).to_have_count(len(episodes) - 50)
        page.click("th[data-sort=return]")
        top = page.locator("#episodes tr").first
        expect(top.locator("td").nth(3)).to_have_text(str(len(best)))
        top.click()
        shows(page, best.id[0])
        expect(top).to_have_attribute("aria-current", "true")
        expect(page.locator(".values path.line")).to_have_count(4)
        cells = page.locator(".values td:nth-child(3)").all_text_contents()
        assert [float(cell) for cell in cells] == pytest.approx(best.obs[0], rel=1e-4)
        page.fill("#step-id", str(best.id[-1]))
        page.keyboard.press("Enter")
        expect(page.locator("#flags")).to_have_text("terminated")


def test_text_stays_text_and_red_stays_red(browser):
    with opened(browser, buffers.hostile()) as page:
        for place in ("#name", "#action", "#actions", "#details", ".text >> nth=0", "#warnings"):
            expect(page.locator(place)).to_contain_text(buffers.MARKUP)
        expect(page.locator(".part")).to_have_count(3)
        assert page.locator("img[src=x]").count() == 0 and page.title() != "ran"
        assert (rgb(page.locator(".obs canvas")) == (255, 0, 0)).all()
        page.locator("#warnings a").first.click()
        expect(page.locator("#flags")).to_contain_text("unflagged reset")


def test_a_live_buffer_fills_and_wraps(browser):
    buffer = rk.ReplayBuffer(10)

    def train(page, steps):
        t = np.array(steps)
        buffer.extend(t, t % 2, t, t + 1, t % 5 == 4)
        page.clock.fast_forward(3000)

    with opened(browser, buffer, live=True) as page:
        expect(page.locator("#empty")).to_be_visible()
        train(page, range(8))
        shows(page, 5)
        train(page, range(8, 28))
        expect(page.locator("#notice")).to_have_text("id 5 has been evicted")
        expect(page.locator("#size")).to_have_text("10")
        page.keyboard.press("ArrowRight")
        shows(page, 25)
