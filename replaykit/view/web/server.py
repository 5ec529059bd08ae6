"""Serving the web page from a background thread, to this machine only."""

import os
import socket
import threading
import webbrowser
from typing import Self

from replaykit.buffers.replay import Replay
from replaykit.schema import integer
from replaykit.view.sources import refusal
from replaykit.view.web.site import Site


class Viewer:
    """A running web page, as `serve` returns it. It ends with `close`, or with the program."""

    def __init__(self, site: Site, port: int) -> None:
        import uvicorn

        from replaykit.view.web.app import make_app

        config = uvicorn.Config(
            make_app(site),
            log_config=None,  # the program's own logging stays as it is
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=2,
        )
        config.load()  # so that a failure is raised here, not in the thread
        self._socket = _listen(integer("port", port, 0, 65535))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/"
        self._site, self._server = site, uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), name="replaykit-view", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        """Block until it is closed, or until Ctrl-C."""
        while self._thread.is_alive():
            self._thread.join(0.5)  # Windows cannot interrupt an endless join

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._site.closing.set()
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Viewer at {self.url}>"


def serve(
    buffer: Replay,
    *,
    port: int = 0,
    open_browser: bool = False,
    title: str | None = None,
    live: bool = True,
) -> Viewer:
    """Show `buffer` in a local web page, and return at once. The address is the result's `url`.

    Args:
        buffer: Any `Replay` whose steps are on this machine. The page shows the stored steps of
            one buffer under it at a time.
        port: 0 takes a free one.
        open_browser: Whether to open the page in the default browser.
        title: A name for the page's heading.
        live: Whether the page keeps up with a buffer that is still being filled and trained on.
    """
    if not isinstance(buffer, Replay):
        raise refusal(buffer)
    viewer = Viewer(Site(buffer, None if title is None else str(title), bool(live)), port)
    if open_browser:
        webbrowser.open(viewer.url)
    return viewer


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise OSError(f"cannot listen on port {port}: {cause}") from None
    # Connections inherit this. Without it, each answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
