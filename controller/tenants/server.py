"""The two routes for tenants. They take no input but a namespace and its token, and only read."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator

import anyio
from aiohttp import web

from controller.cache import Cache
from controller.tenants.overviews import Overviews
from controller.tenants.tokens import Tokens
from controller.tenants.use import Use
from gpu_core.api import overview
from gpu_core.client.client import Client
from gpu_core.k8s.model import Record
from gpu_core.runtime.pacing import Pacer
from gpu_core.runtime.steps import Steps

# After an answer, the next waits this many times as long as that took. So tenants together get at
# most a fifth of the controller's time.
_REST_FACTOR = 4
_GZIP = 31


def _as_lines(records: Iterable[Record | None]) -> Steps[bytes]:
    """Compressed JSON, with each record on a line, so that no step is long in a large cluster."""
    packer, parts = zlib.compressobj(1, wbits=_GZIP), list[bytes]()
    for record in filter(None, records):
        line = record.model_dump_json(by_alias=True, exclude_none=True) + "\n"
        parts.append(packer.compress(line.encode()))
        yield
    return b"".join([*parts, packer.flush()])


class Tenants:
    """Answers for one term of a leader."""

    def __init__(self, client: Client, cache: Cache) -> None:
        self._cache = cache
        self._use = Use(client, cache)
        self._pacer = Pacer(cache.clock.cpu)
        self._one_answer = anyio.Lock()
        self._rests_until = 0.0
        self._under_way: set[tuple[str, str]] = set()
        self.tokens = Tokens(cache.clock.now)

    @contextlib.contextmanager
    def _admitted(self, request: web.Request) -> Iterator[str]:
        """Gives the caller's namespace. Each may ask one thing at a time, so that all get their turns."""
        namespace, token = request.query.get("namespace", ""), request.query.get("token", "")
        if not (
            self._cache.watches.namespaces.get(namespace) and self.tokens.admits(namespace, token)
        ):
            raise web.HTTPPreconditionRequired(
                text="give the token in the namespace's GpuStanding\n"
            )
        if (asking := (namespace, request.path)) in self._under_way:
            raise web.HTTPTooManyRequests(text="this namespace is being answered already\n")
        self._under_way.add(asking)
        try:
            yield namespace
        finally:
            self._under_way.remove(asking)

    async def _respond(self, steps: Steps[bytes]) -> web.Response:
        clock = self._cache.clock
        async with self._one_answer:
            await anyio.sleep(max(0, self._rests_until - clock.now()))
            began = clock.now()
            body = await self._pacer.run(steps)
            self._rests_until = clock.now() + _REST_FACTOR * (clock.now() - began)
        headers = {"Content-Encoding": "gzip"}
        return web.Response(body=body, content_type="application/jsonl", headers=headers)

    def _overview(self, namespace: str) -> Steps[bytes]:
        yield from self._cache.keeper.refresh()
        parts = Overviews(self._cache, namespace)
        first = yield from parts.without_nodes()
        nodes = map(parts.of_node, sorted(self._cache.watches.gpu_nodes.items))
        return (yield from _as_lines(itertools.chain([first], nodes)))

    async def overview(self, request: web.Request) -> web.Response:
        with self._admitted(request) as namespace:
            return await self._respond(self._overview(namespace))

    async def usage(self, request: web.Request) -> web.Response:
        with self._admitted(request) as namespace:
            nodes = await self._use.refresh(namespace)
            return await self._respond(_as_lines(self._use.told(n, namespace) for n in nodes))


Handler = Callable[[Tenants, web.Request], Awaitable[web.Response]]


def tenant_routes(serving: Callable[[], Tenants | None]) -> list[web.RouteDef]:
    """`serving` gives nothing in a replica that does not lead. The caller then tries again."""

    async def answer(handler: Handler, request: web.Request) -> web.Response:
        if tenants := serving():
            return await handler(tenants, request)
        return web.Response(status=overview.NOT_THE_LEADER, text="this replica does not lead\n")

    return [
        web.get(overview.OVERVIEW_PATH, functools.partial(answer, Tenants.overview)),
        web.get(overview.USAGE_PATH, functools.partial(answer, Tenants.usage)),
    ]
