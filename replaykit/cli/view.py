"""`replaykit view`: browse a buffer in a local web page."""

import contextlib
import os
import sys
import webbrowser
from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from replaykit.cli import paths
from replaykit.cli._parse import parse
from replaykit.view import Viewer
from replaykit.view.web.site import Site


@dataclass
class Options:
    """Browse a buffer in a web page that only this machine can reach."""

    file: tyro.conf.Positional[paths.Existing]
    """A saved buffer of transitions. Or a folder with one or many, which may still be written."""
    port: int = 0
    """0 takes a free one."""
    browser: bool = True
    """Open the page in the default browser, if there is a display."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "view")
    site = Site(options.file, options.file.absolute().name)
    viewer = Viewer(site, options.port)
    with viewer, contextlib.suppress(KeyboardInterrupt):
        print(f"The viewer is at {viewer.url} (Ctrl-C ends it)", flush=True)
        if not site.members:
            print(f"{options.file} holds no buffer yet: the page waits for one", flush=True)
        if options.browser and _has_display():
            webbrowser.open(viewer.url)
        viewer.wait()


def _has_display() -> bool:
    """Whether there is a display. Without one, `webbrowser` would start a text browser here."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
