"""The web application: a fixed set of files, and read-only questions about buffers."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from replaykit.view.web.answers import Answers
from replaykit.view.web.finder import EvictedError
from replaykit.view.web.site import Site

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
_QUESTIONS = "overview", "episodes", "step", "timeline", "checks"  # methods of `Answers`
_TEXT_PARAMETERS = ("sort", "jump")


def make_app(site: Site) -> Starlette:
    routes = [
        Route("/", _file(_STATIC / "index.html")),
        *(Route(f"/{p.name}", _file(p)) for p in _STATIC.iterdir() if p.suffix in _TYPES),
        *(Route(f"/api/{name}", _question(site, name)) for name in _QUESTIONS),
    ]
    # Another site can point its own name at this machine; its requests then carry that name.
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=routes, middleware=[hosts])


def _file(path: Path) -> Callable[[Request], Response]:
    content = path.read_bytes()
    return lambda request: Response(content, 200, _HEADERS, _TYPES[path.suffix])


def _question(site: Site, question: str) -> Callable[[Request], Response]:
    def endpoint(request: Request) -> Response:
        try:
            given = dict(request.query_params)
            name = given.pop("buffer", None)
            status, data = 200, site.answer(question, name, _arguments(question, given))
        except EvictedError as error:
            status, data = 404, {"error": str(error), "evicted": True}
        except LookupError as error:
            status, data = 404, {"error": str(error.args[0])}
        except ValueError as error:
            status, data = 400, {"error": str(error)}
        except OSError as error:  # a followed folder is gone, or the viewer is closing
            status, data = 503, {"error": str(error)}
        return Response(json.dumps(data, allow_nan=False), status, _HEADERS, "application/json")

    return endpoint


def _arguments(question: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        inspect.signature(getattr(Answers, question)).bind(None, **arguments)
    except TypeError as error:
        raise ValueError(str(error)) from None
    for name in arguments.keys() - _TEXT_PARAMETERS:
        try:
            arguments[name] = int(arguments[name])
        except ValueError:
            raise ValueError(f"{name} must be an integer") from None
    return arguments
