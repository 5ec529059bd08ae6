"""What is wrong in the data can be seen, in headless Chromium."""

import functools
import re

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit import view
from replaykit.view.summary import checks
from tests.view import buffers
from tests.view.chromium import every_window, opened, shows

expect = pytest.importorskip("playwright.sync_api").expect


@functools.cache
def camera_and_state():
    """10,000 steps, and one NaN, in the `obs` of id 5555."""
    buffer, state = rk.ReplayBuffer(10_000), np.random.default_rng(0).random((10_001, 5), "f4")
    state[5555, 3] = np.nan
    for start in range(0, 10_000, 500):
        camera = np.zeros((501, 84, 84, 3), np.uint8)
        camera[:, 0, 0, 0] = np.arange(start, start + 501) % 256
        both = {"camera": camera, "state": state[start : start + 501]}
        obs, next_obs = ({k: v[part] for k, v in both.items()} for part in np.s_[:-1, 1:])
        buffer.extend(obs, np.zeros(500, int), np.ones(500), next_obs, np.zeros(500, bool))
    return buffer


@every_window
def test_one_nan_beside_pictures_is_found_and_the_sample_is_declared(page, monkeypatch):
    monkeypatch.setattr(checks, "SCAN_BYTES", 2**20)
    buffer = camera_and_state()
    (warning,) = view.summary(buffer, thorough=True).data["warnings"]  # as `replaykit info` asks
    assert (warning["first_id"], warning["count"], warning["component"]) == (5554, 2, 3)
    with opened(page, buffer):
        expect(page.locator("#warnings")).to_contain_text(warning["message"])
        expect(page.locator("#warnings a")).to_have_text("id 5554")
        expect(page.locator("#sample")).to_be_in_viewport()
        expect(page.locator("#sample")).to_contain_text("obs['camera'] was checked on a sample")
        expect(page.locator("#check-all")).to_be_hidden()  # bytes cannot be NaN


def test_a_nan_in_a_sampled_picture_is_found_on_request(page, monkeypatch):
    monkeypatch.setattr(checks, "SCAN_BYTES", 1)
    depth = np.random.default_rng(0).random((60, 32, 32), "f4")
    depth[33, 4, 7] = np.inf
    with opened(page, buffers.of(depth)):
        expect(page.locator("#verdict")).to_have_text("nothing looks wrong in a sample")
        page.click("#check-all")
        expect(page.locator("#warnings")).to_contain_text("component [4, 7]")
        expect(page.locator("#sample")).to_be_hidden()
        page.click("#warnings a")
        shows(page, 32)
        expect(page.locator(".row.spot.bad")).to_have_text("next_obs[4, 7]inf")
        expect(page.locator(".next_obs canvas")).to_be_in_viewport()


def points(path):
    """(command, x, y) for each point of a line, with y from 0 at the top to 100."""
    found = re.findall(r"([ML])([-\d.e]+),([-\d.e]+)", path.get_attribute("d"))
    return [(command, float(x), float(y)) for command, x, y in found]


@every_window
def test_a_plot_keeps_a_spike_a_gap_and_the_last_next_obs(page):
    values = np.sin(np.arange(1001.0) / 30)[:, None].repeat(2, 1)
    values[333, 0], values[777, 0], values[1000, 1] = 500, np.nan, -9
    with opened(page, buffers.of(values)):
        expect(page.locator(".values .axis span")).to_have_text(["500", "-1", "1", "-9"])
        spiked, falling = map(points, page.locator(".values path.line").all())
        assert [x for _, x, y in spiked if y == 0] == [pytest.approx(33.3, abs=0.5)]
        breaks = [x for command, x, _ in spiked[1:] if command == "M"]
        assert breaks and breaks == pytest.approx([77.7] * len(breaks), abs=1)
        expect(page.locator(".values path.gap")).to_have_count(1)
        assert falling[-1] == ("L", 100, 100)


def test_the_curve_of_returns_keeps_its_extremes(page):
    buffer, t = rk.ReplayBuffer(5000), np.arange(5000)
    buffer.extend(t, t % 2, (t == 1234) * 500.0 - (t == 4321) * 70, t + 1, t >= 0)
    with opened(page, buffer):
        expect(page.locator("#returns .axis span")).to_have_text(["500", "-70"])


def wide(where):
    """One leaf has 200 values, and NaN as its component 150 at id 5."""
    values = {name: np.arange(12.0)[:, None] for name in ("obs", "action", "q")}
    values[where] = np.random.default_rng(0).random((12, 200))
    values[where][5 + (where == "obs"), 150] = np.nan
    buffer, obs = rk.ReplayBuffer(20, extras={"q": values["q"][0]}), values["obs"]
    flags, extras = np.zeros(11, bool), {"q": values["q"][:11]}
    buffer.extend(obs[:-1], values["action"][:11], np.ones(11), obs[1:], flags, extras=extras)
    return buffer


@pytest.mark.parametrize(
    ("page", "where"), [("phone", "obs"), ("phone", "action"), ("desktop", "q")], indirect=["page"]
)
def test_a_warning_leads_to_its_component(page, where):
    with opened(page, wide(where)):
        expect(page.locator("#warnings")).to_contain_text(
            re.compile(rf"{where}.*component \[150\]")
        )
        page.click("#warnings a")
        shows(page, 5)
        row = page.locator("tr.spot")
        expect(row.locator("td").first).to_have_text("150")
        expect(row.locator(".bad").first).to_have_text("nan")
        expect(row.locator("path.gap")).to_have_count(1)
        expect(row).to_be_in_viewport(ratio=0.9)
        page.keyboard.press("ArrowRight")
        shows(page, 6)
        expect(row).to_be_in_viewport(ratio=0.9)
        if where == "obs":
            page.reload()
            expect(row).to_be_in_viewport(ratio=0.9)
            page.click("text=earlier values")
            expect(row.locator("td").first).to_have_text("0")


# Returns a description of each plot that is too small, and of all text that is cut or overprinted.
FLAWS = """() => {
  const flaws = [];
  const root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) flaws.push("the page scrolls sideways");
  for (const plot of document.querySelectorAll(".values .plot, #returns .plot")) {
    const { width, height } = plot.getBoundingClientRect();
    if (width < 80 || height < 20) flaws.push(`a plot of ${width} x ${height}`);
  }
  const texts = `#parts :is(th, td, .axis span), #list :is(th, td), .figure, dd, #position, .tag,
    #controls button, #track span`;
  for (const element of document.querySelectorAll(texts)) {
    if (!element.textContent || !element.checkVisibility()) continue;
    if (element.querySelector("svg")) continue;
    const range = document.createRange();
    range.selectNodeContents(element);
    const text = range.getBoundingClientRect();
    for (const frame of [element.closest(".axis") ?? element, element.closest("#parts, .card")]) {
      const box = (frame ?? root).getBoundingClientRect();
      if (text.left < box.left - 1 || text.right > box.right + 1) flaws.push(`cut: ${range}`);
    }
    if (element.matches("th, td") && text.height > 24) flaws.push(`broken in two: ${range}`);
  }
  return flaws;
}"""


def long_numbers(dtype=np.float32):
    values = np.random.default_rng(0).normal(size=(30, 3)) * [1e-7, 1e6, 1e30]
    buffer = rk.PrioritizedReplayBuffer(
        10**7, spaces.Box(-np.inf, np.inf, (3,), dtype), spaces.Discrete(2)
    )
    flags = np.arange(29) % 9 == 8
    buffer.extend(values[:-1], np.zeros(29, int), np.full(29, -987654), values[1:], flags)
    return buffer


@pytest.mark.parametrize("make", [buffers.cartpole, long_numbers, lambda: long_numbers(np.float64)])
def test_plots_and_numbers_are_whole_at_every_width(page, make):
    with opened(page, make()):
        expect(page.locator(".values path.line").first).to_be_attached()
        expect(page.locator("#episodes tr").first).to_be_attached()
        for width in [360, 390, 520, 640, 641, 650, 720, 768, 920, 1100, 1101, 1280, 1440, 1920]:
            page.set_viewport_size({"width": width, "height": 800})
            assert (width, page.evaluate(FLAWS)) == (width, [])
