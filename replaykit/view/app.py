"""The web application: a fixed set of files, and read-only questions about one buffer."""

import contextlib
import inspect
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from replaykit.view.browse import Browser
from replaykit.view.finder import EvictedError

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_TEXT_PARAMETERS = ("sort", "jump")


def make_app(browser: Browser) -> Starlette:
    turn = threading.Lock()
    routes = [
        Route("/", _file(_STATIC / "index.html")),
        *(Route(f"/{p.name}", _file(p)) for p in _STATIC.iterdir() if p.suffix in _TYPES),
        Route("/api/overview", _question(browser.overview, turn)),
        Route("/api/episodes", _question(browser.episodes, turn)),
        Route("/api/step", _question(browser.step, turn)),
        Route("/api/timeline", _question(browser.timeline, turn)),
        Route("/api/checks", _question(browser.checks, contextlib.nullcontext())),
    ]
    # Another site can point its own name at this machine; its requests then carry that name.
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=routes, middleware=[hosts])


def _file(path: Path) -> Callable[[Request], Response]:
    content = path.read_bytes()
    return lambda request: Response(content, 200, _HEADERS, _TYPES[path.suffix])


def _question(answer: Callable[..., Any], turn: Any) -> Callable[[Request], Response]:
    def endpoint(request: Request) -> Response:
        try:
            arguments = _arguments(answer, request)
            with turn:
                status, data = 200, answer(**arguments)
        except EvictedError as error:
            status, data = 404, {"error": str(error), "evicted": True}
        except LookupError as error:
            status, data = 404, {"error": str(error.args[0])}
        except ValueError as error:
            status, data = 400, {"error": str(error)}
        return Response(json.dumps(data, allow_nan=False), status, _HEADERS, "application/json")

    return endpoint


def _arguments(answer: Callable[..., Any], request: Request) -> dict[str, Any]:
    arguments: dict[str, Any] = dict(request.query_params)
    try:
        inspect.signature(answer).bind(**arguments)
    except TypeError as error:
        raise ValueError(str(error)) from None
    for name in arguments.keys() - _TEXT_PARAMETERS:
        try:
            arguments[name] = int(arguments[name])
        except ValueError:
            raise ValueError(f"{name} must be an integer") from None
    return arguments
