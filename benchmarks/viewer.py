"""How fast `replaykit view` opens, checks and shows a million transitions.

One buffer holds 10,000 real Pong steps, added over and over, with random priorities. Another has
17 floats beside each of those stacks, and one NaN among them that the checks must find. The third
is the first in a folder, which the viewer follows. Times are taken inside headless Chromium, from
the request for the page to the frame that is drawn.
"""

import contextlib
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
import tyro

import replaykit as rk
from benchmarks import recordings
from benchmarks.measure import print_table
from tests.view import chromium

FIRST_STEP, CHECKS = 1.0, 10.0  # the targets, in seconds

# Every new step resolves `shown` with the page's clock once it has been painted.
WATCH = """
const arm = () => (window.shown = new Promise((resolve) => (window.resolveShown = resolve)));
arm();
new MutationObserver(() => {
  requestAnimationFrame(() => setTimeout(() => window.resolveShown(performance.now())));
}).observe(document, { subtree: true, attributeFilter: ["data-step"] });
window.checked = new Promise((resolve) => {
  new MutationObserver(() => {
    if (document.querySelector("#verdict.good, #verdict.warn")) resolve(performance.now());
  }).observe(document, { subtree: true, attributeFilter: ["class"] });
});
window.timed = async (action) => {
  arm();
  const start = performance.now();
  action();
  return (await window.shown) - start;
};
"""
PRESS = "(key) => timed(() => document.dispatchEvent(new KeyboardEvent('keydown', { key })))"
FOLLOW = "(id) => timed(() => (location.hash = `step=${id}`))"


@dataclass
class Options:
    transitions: int = 1_000_000
    steps: int = 50
    """How many of each kind of move to time."""


def pong(count):
    return recordings.atari("pong").loop(count)


def pong_and_floats(count):
    state = np.random.default_rng(0).standard_normal((count + 1, 17), np.float32)
    state[count // 2 + 55, 11] = np.nan
    for t, (obs, action, reward, next_obs, done) in enumerate(pong(count)):
        before, after = (
            {"camera": obs, "state": state[t]},
            {"camera": next_obs, "state": state[t + 1]},
        )
        yield before, action, reward, after, done


def in_folder(file):
    path = file.with_suffix("")
    if not path.exists():
        source = rk.load(file)
        with rk.PrioritizedReplayBuffer(len(source), path=path) as buffer:
            buffer.merge(source)
    return path


def saved(steps, count):
    path = recordings.CACHE / f"viewer-{steps.__name__}-{count}.pkl"
    if not path.exists():
        buffer = rk.PrioritizedReplayBuffer(count)
        for step in steps(count):
            buffer.add(*step)
        buffer.update_priorities(np.arange(count), np.random.default_rng(0).lognormal(-3, 1, count))
        buffer.save(path)
    return path


@contextlib.contextmanager
def viewing(path):
    command = [sys.executable, "-m", "replaykit", "view", str(path), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(word for word in process.stdout.readline().split() if "://" in word)
        finally:
            process.terminate()


def time_moves(page, options):
    ids = np.random.default_rng(0).choice(options.transitions, options.steps, replace=False)
    moves = {
        "next step": (PRESS, ["ArrowRight"] * options.steps),
        "next reward": (PRESS, ["r"] * options.steps),
        "link to a random step": (FOLLOW, ids.tolist()),
        "highest reward": (PRESS, ["h"] * 10),
        "highest priority": (PRESS, ["p"] * 10),
    }
    page.evaluate(FOLLOW, 1)  # a folder opens near its end, where the rewards run out
    for name, (script, arguments) in moves.items():
        times = [page.evaluate(script, argument) for argument in arguments]
        yield name, *np.percentile(times, [50, 95, 100]).tolist()


def measure(browser, name, path, warnings, options):
    """A row of the first table, and the rows of the second."""
    start = time.perf_counter()
    with viewing(path) as url:
        loaded = time.perf_counter() - start
        with browser.new_page(viewport={"width": 1440, "height": 900}) as page:
            page.add_init_script(WATCH)
            page.goto(url)
            shown, checked = page.evaluate("shown") / 1000, page.evaluate("checked") / 1000
            found = page.locator("#warnings li").count()
            moves = [(name, *row) for row in time_moves(page, options)]
    met = shown <= FIRST_STEP and checked <= CHECKS and found == warnings
    return (name, loaded, shown, checked, found, "met" if met else "MISSED"), moves


def main(options):
    if not chromium.find():
        sys.exit("this benchmark needs Chromium on PATH")
    plain, mixed = (saved(steps, options.transitions) for steps in (pong, pong_and_floats))
    cases = [("pong", plain, 0), ("pong and floats", mixed, 1), ("folder", in_folder(plain), 0)]
    with chromium.launch() as browser:
        rows, moves = zip(*(measure(browser, *case, options) for case in cases), strict=True)
    print_table(
        f"{options.transitions:,} transitions, in seconds. "
        f"Targets: the first step within {FIRST_STEP:g}, and the checks within {CHECKS:g}.",
        ["Buffer", "Command loads", "First step", "Checks done", "Warnings", "Targets"],
        rows,
    )
    header = ["Buffer", "Move", "Median", "95%", "Worst"]
    print_table("Moves, in milliseconds", header, [row for each in moves for row in each])


if __name__ == "__main__":
    main(tyro.cli(Options))
