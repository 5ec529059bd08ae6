"""The web application: a fixed set of files, and read-only questions about buffers."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from replaykit.view.labels import Json
from replaykit.view.web.answers import Answers
from replaykit.view.web.finder import EvictedError
from replaykit.view.web.site import ChangedError, Site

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
_TEXT_PARAMETERS = ("buffer", "epoch", "sort", "jump", "fault")
_PAGE_PARAMETERS = ("buffer", "epoch", "version")  # what the page shows; they go with any question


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
            arguments, shown = _arguments(question, dict(request.query_params))
            status, data = 200, site.answer(question, arguments, **shown)
        except ChangedError as error:
            status, data = 409, {"error": str(error), "overview": error.overview}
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


def _arguments(question: str, given: Json) -> tuple[Json, Json]:
    """The question's own arguments, and the `_PAGE_PARAMETERS`."""
    for name in given.keys() - _TEXT_PARAMETERS:
        try:
            given[name] = int(given[name])
        except ValueError:
            raise ValueError(f"{name} must be an integer") from None
    shown = {name: given.pop(name) for name in _PAGE_PARAMETERS if name in given}
    try:
        inspect.signature(getattr(Answers, question)).bind(None, **given)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return given, shown
