"""Ctrl-C at seeded moments, delivered as a real signal."""

import gc
import itertools
import signal
import sys
import time

import numpy as np

STATEFUL = "replaykit.buffers", "replaykit.storage", "replaykit.sampling"


class Interrupter:
    """Learns how long a call takes, and aims at a seeded share of that time."""

    def __init__(self, seed):
        self.rng, self.seconds, self.hits, self.armed = np.random.default_rng(seed), None, 0, False

    def run(self, call, *arguments, **options):
        """Returns whether the call was interrupted. The first one, which compiles, never is."""
        if self.seconds is None:
            call(*arguments, **options)
            self.seconds = 1e-4
            return False
        previous, start = signal.signal(signal.SIGALRM, self._raise), time.thread_time()
        try:
            self.armed = True
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + self.rng.random() * 1.2 * self.seconds)
            call(*arguments, **options)
            self.armed = False
            self.seconds = min(time.thread_time() - start, 2 * self.seconds)
            return False
        except KeyboardInterrupt:
            self.hits += 1
            self.seconds *= 1.05  # so that the end of a long call is reached too
            return True
        finally:
            self.armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)

    def _raise(self, *_):
        if self.armed:
            raise KeyboardInterrupt


def interrupted_at(moment, call):
    """Raise KeyboardInterrupt as the `moment`th function starts or built-in returns, which is
    where Python raises it. Returns whether `call` got that far.

    Only the calls made by the packages that keep a buffer's state count. An interrupt deeper in
    other code reaches them at one of those.
    """
    count = itertools.count()

    def profile(frame, event, _):
        caller = frame.f_back if event == "call" else frame
        is_ours = caller.f_globals.get("__name__", "").startswith(STATEFUL)
        if event in ("call", "c_return") and is_ours and next(count) == moment:
            raise KeyboardInterrupt

    try:
        gc.disable()  # a finalizer would swallow it
        sys.setprofile(profile)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(count) > moment
