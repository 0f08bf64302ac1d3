"""Probes and metrics over HTTP."""

import contextlib
import functools
import hmac
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import anyio
import prometheus_client
from aiohttp import web

from gpu_core.runtime.files import read_or_none

Probe = Callable[[], str | None]
"""Returns what is wrong, or None."""


def require_token(given: str, token: str | None, remedy: str) -> None:
    """Refuses the request unless it gave the token. While there is none, every request is refused."""
    if not token or not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
        raise web.HTTPUnauthorized(text=f"{remedy}\n")


def status_app(
    *,
    alive: Probe,
    ready: Probe,
    registry: prometheus_client.CollectorRegistry,
    more_metrics: Callable[[], Awaitable[bytes]] | None = None,
    token_file: Path | None = None,
) -> web.Application:
    """Serves /healthz, /readyz and /metrics.

    `more_metrics` is for those that take too long to collect without a pause. Any pod can reach
    this port, so metrics that name tenants need a `token_file`, with the scraper's bearer token.
    """

    async def answer(probe: Probe, _: web.Request) -> web.Response:
        problem = probe()
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    async def metrics(request: web.Request) -> web.Response:
        if token_file:
            given = request.headers.get("Authorization", "").removeprefix("Bearer ")
            remedy = "send the token in the driver's metrics Secret as a bearer token"
            require_token(given, read_or_none(token_file), remedy)
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        more = await more_metrics() if more_metrics else b""
        return web.Response(
            body=prometheus_client.generate_latest(registry) + more, headers=headers
        )

    app = web.Application()
    app.router.add_get("/healthz", functools.partial(answer, alive))
    app.router.add_get("/readyz", functools.partial(answer, ready))
    app.router.add_get("/metrics", metrics)
    return app


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, address: tuple[str, int] | None, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    try:
        if address:
            await web.TCPSite(runner, address[0] or None, address[1], ssl_context=tls).start()
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()
