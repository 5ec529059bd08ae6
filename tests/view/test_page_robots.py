"""Dense rewards, depth, several cameras and long numbers, in headless Chromium."""

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit import view
from tests.view import buffers
from tests.view.chromium import every_window, opened, pixels, shows

expect = pytest.importorskip("playwright.sync_api").expect


def scene(near, far, background=None, dtype="f4"):
    """Depth of a slope from `near` to `far` in its last 12 rows, under a `background`."""
    depth = np.random.default_rng(0).uniform(near, far, (4, 40, 40))
    depth.sort(axis=2)
    if background is not None:
        depth[:, :28] = background
    return depth.astype(dtype)


DEPTHS = {
    "metres": scene(1, 20),
    "z-buffer": scene(0.975, 0.997),
    "far plane": scene(1, 3, 50),
    "holes": scene(600, 900, 0, "u2"),
    "negative": scene(-2.2, -2.1),
    "dark bytes": scene(2, 40, dtype="u1"),
    "bright bytes": scene(190, 230, dtype="u1"),
    "bytes and a far plane": scene(3, 43, 255, "u1"),
    "horizon": scene(1, 1.5, np.geomspace(80, 2, 28)[:, None]),
}


def is_readable(greys, depth, where):
    """The greys rise with the depth, and the part `where` has many, far apart."""
    rises = (np.diff(greys[depth.ravel().argsort()]) >= 0).all()
    low, high = np.percentile(greys[where.ravel()], [5, 95])
    return rises and high - low > 50 and len(np.unique(greys[where.ravel()])) > 30


@every_window
def test_depth_is_readable_and_its_range_is_stated(page):
    buffer = buffers.of([{name: d[t] for name, d in DEPTHS.items()} for t in range(4)])
    slope = np.indices((40, 40))[0] >= 28
    with opened(page, buffer):
        for name, depth in DEPTHS.items():
            part = page.locator(".part", has_text=f"['{name}']")
            assert is_readable(pixels(part.locator(".obs canvas"))[:, 0], depth[0], slope), name
            black, _, white = map(float, part.locator(".ramp span").all_text_contents())
            assert (black, white) == pytest.approx((depth.min(), depth.max()), rel=1e-3)


@pytest.mark.parametrize("name", DEPTHS)
def test_a_picture_of_a_step_draws_depth_as_well(name):
    strip = view.step_image(buffers.of(DEPTHS[name]), 0)[170:215, 12:172, 0]
    assert np.ptp(np.percentile(strip, [5, 95])) > 50


@every_window
def test_a_rendered_robot_shows_its_cameras_side_by_side_and_its_depth(page):
    if (buffer := buffers.rendered()) is None:
        pytest.skip("MuJoCo cannot render here")
    obs = buffer[0].obs
    with opened(page, buffer):
        shows(page, 0)
        names = [text.split("'")[1] for text in page.locator(".part h3").all_text_contents()[:4]]
        assert names == ["depth", "front", "wrist", "arm"]
        depth, front, _ = page.locator(".obs canvas").all()
        assert depth.bounding_box()["y"] == front.bounding_box()["y"]
        np.testing.assert_array_equal(pixels(front), obs["front"].reshape(-1, 3))
        near = obs["depth"] < obs["depth"].max()
        assert obs["depth"].max() > 10 * obs["depth"][near].max()  # a far plane
        assert is_readable(pixels(depth)[:, 0], obs["depth"], near)
        side = depth.bounding_box()["width"] / 64
        depth.click(position={"x": 20.5 * side, "y": 40.5 * side})
        cells = page.locator(".row.spot").first.locator("span")
        expect(cells.first).to_have_text("obs['depth'][40, 20]")
        assert np.float32(cells.last.text_content()) == obs["depth"][40, 20]


@every_window
def test_two_cameras_are_in_view_before_a_long_state(page):
    left, right = buffers.noise(2, 5, 48, 64, 3)
    steps = [{"a": left[t], "state": np.full(30, t / 3), "z": right[t]} for t in range(5)]
    with opened(page, buffers.of(steps)):
        expect(page.locator("canvas")).to_have_count(6)
        for canvas in page.locator("canvas").all():
            expect(canvas).to_be_in_viewport(ratio=1)
        first, second = (canvas.bounding_box() for canvas in page.locator(".obs canvas").all())
        assert first["y"] == second["y"] and first["width"] >= 150


@every_window
def test_the_highest_and_lowest_of_dense_rewards(page):
    buffer, t = rk.ReplayBuffer(3000), np.arange(3000)
    reward = np.random.default_rng(0).uniform(-1.2, -1.1, 3000)
    reward[[1234, 2500]], reward[1700] = -1.05, -1.25
    buffer.extend(t, t % 2, reward, t + 1, t % 1000 == 999)
    with opened(page, buffer):
        expect(page.locator("#reward-range")).to_have_text("-1.25 to -1.05")
        for button, step in [("highest", 1234), ("highest", 2500), ("lowest", 1700)]:
            page.click(f"#jump-{button}")
            shows(page, step)
        expect(page.locator("#reward")).to_have_text("-1.25")
        expect(page.locator("#reward-scale span")).to_have_text(["-1.05", "-1.25"])


@every_window
def test_every_value_and_digit_is_within_reach(page):
    t = np.arange(40)
    values = np.stack([1700000604.85 + t, 1.4 + 0.002 * np.sin(t * np.pi / 4)], axis=1)
    buffer = buffers.of(values, extras={"plan": np.arange(64) / 8, "time": 1700000604.85})
    with opened(page, buffer):
        expect(page.locator("#details")).to_contain_text("1700000604.85")
        table = page.locator(".values").first
        expect(table.locator("td:nth-child(3)")).to_have_text(["1700000604.85", "1.4"])
        ends = ["1,700,000,644", "1,700,000,605", "1.402", "1.398"]
        expect(table.locator(".axis span")).to_have_text(ends)
        page.click("text=64 values")
        cells = page.locator(".part.spot td:nth-child(3)")
        expect(cells).to_have_text([f"{k / 8:g}" for k in range(64)])
        expect(cells.first).to_be_in_viewport()


@every_window
def test_a_nan_in_a_large_graph_is_shown(page):
    nodes = np.random.default_rng(0).random((6, 400, 3))
    nodes[3, 333, 1] = np.nan
    with opened(page, buffers.of([spaces.GraphInstance(x, None, None) for x in nodes])):
        expect(page.locator("#warnings")).to_contain_text("first in obs.nodes[333]")
        page.click("#warnings a")
        shows(page, 2)
        row, (x, _, z) = page.locator(".row.bad"), nodes[3, 333]
        expect(row).to_have_text(f"next_obs.nodes[333][{x}, nan, {z}]")
        expect(row).to_be_in_viewport()
