"""How fast `replaykit view` opens, and shows a step, with a million Atari transitions.

The buffer holds 10,000 real Pong steps, added over and over, with random priorities. Times are
taken inside headless Chromium, up to the first frame drawn with the step's images in it.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

import replaykit as rk
from benchmarks import recordings
from tests.view import chromium

# Every new step resolves `shown` with the page's clock once it has been painted.
WATCH = """
const arm = () => (window.shown = new Promise((resolve) => (window.resolveShown = resolve)));
arm();
new MutationObserver(() => {
  requestAnimationFrame(() => setTimeout(() => window.resolveShown(performance.now())));
}).observe(document, { subtree: true, attributeFilter: ["data-step"] });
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
    steps: int = 100
    """How many of each kind of move to time."""


def fill(count):
    pong = recordings.atari("pong")
    buffer = rk.PrioritizedReplayBuffer(count, pong.observation_space, pong.action_space)
    for step in pong.loop(count):
        buffer.add(*step)
    buffer.update_priorities(np.arange(count), np.random.default_rng(0).lognormal(-3, 1, count))
    return buffer


@contextlib.contextmanager
def viewing(path):
    command = [sys.executable, "-m", "replaykit", "view", str(path), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(word for word in process.stdout.readline().split() if "://" in word)
        finally:
            process.terminate()


def measure(page, url, options):
    page.add_init_script(WATCH)
    page.goto(url)
    print(f"page opens, first step shown   {page.evaluate('shown') / 1000:.2f} s")
    page.wait_for_selector("#verdict.good, #verdict.warn")
    ids = np.random.default_rng(0).choice(options.transitions, options.steps, replace=False)
    moves = {
        "next step": (PRESS, ["ArrowRight"] * options.steps),
        "next reward": (PRESS, ["r"] * options.steps),
        "link to a random step": (FOLLOW, ids.tolist()),
        "highest priority": (PRESS, ["p"] * 10),
    }
    for name, (script, arguments) in moves.items():
        times = [page.evaluate(script, argument) for argument in arguments]
        median, high, worst = np.percentile(times, [50, 95, 100])
        print(f"{name:31}median {median:.0f} ms, 95% under {high:.0f} ms, worst {worst:.0f} ms")


def main(options):
    if not chromium.find():
        sys.exit("this benchmark needs Chromium on PATH")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pong.pkl")
        fill(options.transitions).save(path)
        print(f"{options.transitions:,} transitions, {path.stat().st_size / 1e6:.0f} MB on disk")
        start = time.perf_counter()
        with viewing(path) as url:
            print(f"command starts, file loads     {time.perf_counter() - start:.2f} s")
            with chromium.launch() as browser:
                measure(browser.new_page(viewport={"width": 1440, "height": 900}), url, options)


if __name__ == "__main__":
    main(tyro.cli(Options))
