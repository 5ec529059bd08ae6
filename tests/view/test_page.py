"""Finding and playing steps, in headless Chromium."""

import re

import numpy as np
import pytest

import replaykit as rk
from replaykit import view
from tests.view import buffers
from tests.view.chromium import every_window, opened, pixels, poll, shows, step_of, visiting
from tests.view.tunnel import Tunnel

expect = pytest.importorskip("playwright.sync_api").expect


def test_pong(page):
    buffer = buffers.pong()
    game, following = buffer.episodes()[:2]
    with opened(page, buffer, f"#step={game.id[30]}"):
        shows(page, game.id[30])
        expect(page.locator("#name")).to_have_text("PongNoFrameskip-v4")
        expect(page.locator("#size")).to_have_text(f"{len(buffer):,}")
        expect(page.locator("#verdict")).to_have_text("nothing looks wrong")
        name = buffer.metadata["action_names"][game.action[30]]
        expect(page.locator("#action")).to_have_text(f"{name} ({game.action[30]})")
        expect(page.locator(".strip canvas")).to_have_count(12)
        newest = pixels(page.locator(".next_obs canvas").last)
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
        for key, step in [("e", game.id[-1]), ("]", following.id[0]), ("[", 0), ("p", 777)]:
            page.keyboard.press(key)
            shows(page, step)
        expect(page.locator("#priority")).to_have_text("9")

        page.click("#play")
        expect(page.locator("#player")).not_to_have_attribute("data-step", "777")
        page.keyboard.press("Space")
        expect(page.locator("#play")).to_have_text("Play")


def test_cartpole(page):
    buffer = buffers.cartpole()
    episodes = list(buffer.episodes())
    best = max(reversed(episodes), key=len)
    with opened(page, buffer, "#step=5"):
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
        np.testing.assert_array_equal(np.float32(cells), best.obs[0])
        page.fill("#step-id", str(best.id[-1]))
        page.keyboard.press("Enter")
        expect(page.locator("#flags")).to_have_text("terminated")


def test_text_stays_text_and_red_stays_red(page):
    with opened(page, buffers.hostile()):
        for place in ("#name", "#action", "#actions", "#details", ".text >> nth=0", "#warnings"):
            expect(page.locator(place)).to_contain_text(buffers.MARKUP)
        expect(page.locator(".part")).to_have_count(3)
        assert page.locator("img[src=x]").count() == 0 and page.title() != "ran"
        assert (pixels(page.locator(".obs canvas")) == (255, 0, 0)).all()
        page.locator("#warnings li", has_text="no flag").locator("a").click()
        expect(page.locator("#flags")).to_contain_text("unflagged reset")


def test_the_address_keeps_up_with_play(page):
    with opened(page, buffers.cartpole()):
        page.click("#play")
        page.evaluate("""() => new Promise((done) => setInterval(() => {
          if (Number(document.getElementById("player").dataset.step) > 104) done();
        }, 10))""")
        expect(page).not_to_have_url(re.compile("#step=10[0-2]$"))
        expect(page.locator("#play")).to_have_text("Pause")
        page.click("#play")
        page.keyboard.press("Home")
        expect(page.locator("#position")).to_contain_text("step 1 of")
        shows(page, step_of(page))


def test_a_bad_id_leaves_the_address_on_the_step_that_shows(page):
    with opened(page, buffers.cartpole(), "#step=200") as viewer:
        shows(page, 200)
        bad = {"5": "evicted", "9999": "never issued", "x": "integer", "200&leaf=9": "leaf"}
        for step, reason in bad.items():
            page.goto(f"{viewer.url}#step={step}")
            expect(page.locator("#notice")).to_contain_text(reason)
            expect(page).to_have_url(f"{viewer.url}#step=200")
        page.fill("#step-id", "7")
        page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_have_text("id 7 has been evicted")
        shows(page, 200)
        page.fill("#step-id", "12")  # and never sent
        page.click("#position")
        shows(page, 200)


def test_back_and_forward_retrace_typed_ids_and_links(page):
    buffer = buffers.cartpole()
    with opened(page, buffer):
        shows(page, 100)
        page.fill("#step-id", "1,200")
        page.keyboard.press("Enter")
        shows(page, 1200)
        opener = page.locator("#episodes a").nth(3)
        linked = buffer.episodes()[int(opener.text_content())].id[0]
        opener.click()
        shows(page, linked)
        page.keyboard.press("ArrowRight")
        shows(page, linked + 1)
        back, forward = page.go_back, page.go_forward
        for go, step in [(back, 1200), (back, 100), (forward, 1200), (forward, linked + 1)]:
            go()
            shows(page, step)


def test_sorting_by_return_puts_parts_of_episodes_last(page):
    buffer, t = rk.ReplayBuffer(9), np.arange(10)
    rewards = [0, 50, 1, 1, -3, 0, 2, 2, -40, 0]  # the first episode has lost its start
    buffer.extend(t, t % 2, rewards, t + 1, (t % 2 == 1) & (t < 9))
    with opened(page, buffer):
        for returns in (["4", "2", "-3", "50*", "-40*"], ["-3", "2", "4", "-40*", "50*"]):
            page.click("th[data-sort=return]")
            expect(page.locator("#episodes td:nth-child(4)")).to_have_text(returns)
        expect(page.locator("#partial-note")).to_be_visible()


@pytest.mark.parametrize(("page", "live"), [("phone", False), ("desktop", True)], indirect=["page"])
def test_a_link_turns_the_list_to_its_episode(page, live):
    with opened(page, buffers.train(rk.ReplayBuffer(999), range(600)), "#step=297", live):
        marked = page.locator("#episodes [aria-current=true]")
        expect(marked.locator("a")).to_have_text("59")
        poll(page)
        page.locator("#list").scroll_into_view_if_needed()
        expect(marked).to_be_in_viewport()
        page.evaluate("location.hash = 'step=497'")
        expect(marked.locator("a")).to_have_text("99")
        page.locator("#list").scroll_into_view_if_needed()
        expect(marked).to_be_in_viewport()
        page.click("#page-back")  # a page that was turned by hand stays
        poll(page)
        expect(page.locator("#page")).to_have_text("Page 1 of 3")


@every_window
def test_a_jump_stops_play_where_it_lands(page):
    buffer, t = rk.ReplayBuffer(9000), np.arange(9000)
    buffer.extend(t, t % 2, (t % 3000 == 2999) * t, t + 1, t == 8999)
    with opened(page, buffer):
        for button, step in [("#jump-reward", 2999), ("#jump-highest", 8999)]:
            page.click("#play")
            page.click(button)
            shows(page, step)
            expect(page.locator("#play")).to_have_text("Play")


@every_window
def test_a_tap_shows_its_result_and_moves_no_button(page):
    buffer, t = rk.PrioritizedReplayBuffer(5000), np.arange(3000)
    obs = buffers.noise(3001, 8, 8)
    buffer.extend(obs[:-1], t % 2, np.isin(t, [5, 1203, 1207]) / 3, obs[1:], np.isin(t, [6, 1206]))
    places = "(buttons) => buttons.map((b) => JSON.stringify(b.getBoundingClientRect()))"
    with opened(page, buffer):
        expect(page.locator("#verdict")).not_to_have_text("checking…")
        page.locator("#overview .card").last.scroll_into_view_if_needed()
        page.locator("#episodes tr").first.click()
        for result in ("#position", "#reward", ".obs canvas"):
            expect(page.locator(result)).to_be_in_viewport(ratio=1)
        before = page.locator("#controls button").evaluate_all(places)
        for step in (5, 1203, 1207):
            page.click("#jump-reward")
            shows(page, step)
            assert page.locator("#controls button").evaluate_all(places) == before
            expect(page.locator("#reward")).to_be_in_viewport(ratio=1)


def test_a_forwarded_port(page):
    with view.serve(buffers.cartpole(), live=False) as viewer, Tunnel(viewer.url) as tunnel:
        assert str(tunnel.port) not in viewer.url
        with visiting(page, tunnel.url, "#step=300"):
            shows(page, 300)
            expect(page.locator("#verdict")).to_have_text("nothing looks wrong")
            expect(page.locator(".values path.line")).to_have_count(4)
            page.click("#on")
            shows(page, 301)
            assert page.locator("#link").evaluate("(a) => a.href") == f"{tunnel.url}#step=301"


PLAY = """async (video) => {
  video.muted = true;
  const ended = new Promise((resolve) => (video.onended = resolve));
  await video.play();
  await ended;
  const canvas = document.createElement("canvas").getContext("2d");
  canvas.drawImage(video, 0, 0);
  return [video.duration, ...canvas.getImageData(100, 100, 1, 1).data.slice(0, 3)];
}"""


def test_an_mp4_plays_as_a_notebook_embeds_it(page, tmp_path):
    display = pytest.importorskip("IPython.display")
    view.write_episode(tmp_path / "a.mp4", buffers.red_then_blue(), 0, fps=20)
    page.set_content(display.Video(tmp_path / "a.mp4", embed=True)._repr_html_())
    seconds, *colour = page.locator("video").evaluate(PLAY)
    assert seconds == pytest.approx(0.2) and colour == pytest.approx([0, 0, 255], abs=20)
