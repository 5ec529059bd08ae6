"""Headless Chromium, for the viewer's tests and its benchmark."""

import contextlib
import re
import shutil

import numpy as np
import pytest

from replaykit import view
from replaykit.view.web.site import Site

WINDOWS = {"phone": (390, 844), "desktop": (1440, 900)}
every_window = pytest.mark.parametrize("page", WINDOWS, indirect=True)

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]

# Timers of three seconds or more wait for `elapse`, so that tests neither sleep nor race.
HELD_TIMERS = """{
  const [set, clear, held] = [setTimeout, clearTimeout, new Map()];
  window.setTimeout = (run, ms) => {
    const id = set(ms >= 3000 ? () => {} : run, ms);
    if (ms >= 3000) held.set(id, { run, isNotice: ms === 4000 });
    return id;
  };
  window.clearTimeout = (id) => held.delete(id) || clear(id);
  const asleep = async (loops) => {
    for (let tries = 0; [...held.values()].filter((t) => !t.isNotice).length < loops; tries++) {
      if (tries > 3000) throw new Error("the page has stopped asking for news");
      await new Promise((resume) => set(resume, 10));
    }
  };
  window.elapse = async (loops) => {
    await asleep(loops);
    for (const [id, { run }] of [...held]) held.delete(id) && run();
    await asleep(loops);
  };
}"""


def find():
    names = "chromium", "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def launch():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find(), args=FLAGS)


@contextlib.contextmanager
def visiting(page, url, address=""):
    """Fails if the page raises an error, or asks anything of another site."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "request": lambda request: request.url.startswith(url) or faults.append(request),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.goto(url + address)
        yield
    finally:
        page.goto("about:blank")
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert faults == []


@contextlib.contextmanager
def opened(page, buffer, address="", live=False):
    with view.serve(buffer, live=live) as viewer, visiting(page, viewer.url, address):
        yield viewer


@contextlib.contextmanager
def opened_path(page, path, address="", port=0):
    """As `replaykit view` shows a file or a folder."""
    with view.Viewer(Site(path, path.name), port) as viewer, visiting(page, viewer.url, address):
        yield viewer


def poll(page, loops=2):
    """Let the page ask for news and repeat its checks once, and wait for both."""
    page.evaluate("(loops) => elapse(loops)", loops)


def shows(page, step):
    """The player, the id box and the address all name `step`."""
    from playwright.sync_api import expect

    expect(page.locator("#player")).to_have_attribute("data-step", str(step))
    expect(page.locator("#player")).to_be_visible()
    expect(page.locator("#step-id")).to_have_value(str(step))
    expect(page).to_have_url(re.compile(f"#step={step}(&|$)"))


def pixels(canvas):
    """(pixels, 3) for what is drawn on it."""
    read = "(c) => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.join()"
    return np.array(canvas.evaluate(read).split(","), int).reshape(-1, 4)[:, :3]


def step_of(page):
    return int(page.locator("#player").get_attribute("data-step"))
