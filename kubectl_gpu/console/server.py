"""Serves the console to this machine's browser, and to nobody else.

Any local program can reach a port on loopback, and so can any web page through a name of its own
that resolves to it. The token keeps out the first, and the check of the Host header the second.
"""

import re
import secrets
from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler

from kubectl_gpu.console import rendering
from kubectl_gpu.console.feed import Feed
from kubectl_gpu.console.query import Query

# Any port will do, as a tunnel may give the console another.
_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_FILES = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}


def _constant(text: str, content_type: str) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type)

    return answer


def application(feed: Feed, token: str) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not _HOST.fullmatch(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text="The console answers only at 127.0.0.1 or localhost.\n")
        given = request.rel_url.raw_path.removeprefix("/").partition("/")[0]
        if not (given.isascii() and secrets.compare_digest(given, token)):
            raise web.HTTPForbidden(text="Open the address that `kubectl gpu ui` has printed.\n")
        return await handler(request)

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def page(request: web.Request) -> web.Response:
        await feed.catch_up()
        html = rendering.render(feed, Query.of(request.query))
        return web.Response(text=html, content_type="text/html")

    async def add_slash(request: web.Request) -> web.Response:
        raise web.HTTPFound(f"/{token}/{Query.of(request.query).encoded()}")

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(add_headers)
    app.router.add_get(f"/{token}", add_slash)
    app.router.add_get(f"/{token}/", page)
    app.router.add_get(f"/{token}/widths.css", _constant(rendering.WIDTHS_CSS, "text/css"))
    for name, content_type in _FILES.items():
        text = (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")
        app.router.add_get(f"/{token}/{name}", _constant(text, content_type))
    return app
