"""Authenticated HTTP to the API server."""

import contextlib
import json
import os
import random
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from http import HTTPStatus

import aiohttp
import anyio
import anyio.to_thread

from gpu_core.client import proxy, tls
from gpu_core.client.access import Account, Context, Identity
from gpu_core.client.errors import (
    DisruptionBudgetError,
    KubeError,
    ThrottledError,
    UnavailableError,
    cause_of,
    error_for,
)

_REQUEST_SECONDS = 15
_THROTTLED_SECONDS = 10
_MAX_PAUSE_SECONDS = 60
_TWO_BUDGETS = "more than one PodDisruptionBudget"
_IDLE_SECONDS = 30
_KEEP_ALIVE_OPTIONS = {
    "TCP_KEEPIDLE": _IDLE_SECONDS,
    "TCP_KEEPALIVE": _IDLE_SECONDS,  # This is what macOS calls the same option.
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
}


def _kept_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Has the kernel notice a server that vanished, as a quiet watch looks like a dead one.

    Like Kubernetes' own client, it asks after 30 seconds of silence and gives up 15 seconds later.
    Where a system lacks one of the options, its own default stands.
    """
    family, kind, protocol, _, _ = address
    link = socket.socket(family, kind, protocol)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE_OPTIONS.items():
        if hasattr(socket, name):
            with contextlib.suppress(OSError):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return link


@contextlib.contextmanager
def _configuring() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise KubeError(f"cannot load the cluster's configuration: {error}") from error


async def _in_thread(sign_in: Callable[[], Identity]) -> Identity:
    """A credential plugin may wait for a person, so a caller that gives up does not wait for it."""
    return await anyio.to_thread.run_sync(sign_in, abandon_on_cancel=True)


class Transport:
    """Sends requests over one pool of connections. It raises KubeError for every failure."""

    def __init__(self, files: str | None, context: str | None, user_agent: str) -> None:
        self._files = files
        self._wanted_context = context
        self._user_agent = user_agent
        self._signing_in = anyio.Lock()
        self._identity = Identity()
        self._tls: ssl.SSLContext
        self._session: aiohttp.ClientSession
        self._account: Account
        self.context: Context

    async def open(self) -> None:
        # The kubernetes package is slow to import, and many commands need no cluster.
        from gpu_core.client import sign_in

        with _configuring():
            self._account = sign_in.find(self._files, self._wanted_context)
            self.context = self._account.context
            proxy_url = proxy.choose(self.context.server, self.context.proxy_url, os.environ)
            self._identity = await _in_thread(self._account.sign_in)
            self._tls = tls.for_connection(self.context, self._identity.certificate)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=_kept_alive_socket),
            trust_env=False,  # It would choose a proxy by Python's rules, and read ~/.netrc.
            proxy=proxy_url,
            read_bufsize=2**21,
        )

    async def close(self) -> None:
        await self._session.close()

    async def _replace(self, stale: Identity) -> bool:
        """Signs in again, and returns whether that gave other credentials.

        The user may have signed in anew, but we stay with the cluster that we began with.
        """
        async with self._signing_in:
            if self._identity is stale:
                with _configuring():
                    fresh = await _in_thread(lambda: self._account.reloaded().sign_in())
                    if fresh.certificate != stale.certificate:
                        self._tls = tls.for_connection(self.context, fresh.certificate)
                self._identity = fresh
        return self._identity != stale

    @contextlib.asynccontextmanager
    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: object,
        headers: Mapping[str, str],
        timeout: aiohttp.ClientTimeout,
        before_send: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """After a 401 it sends once more, if signing in again gives other credentials."""
        if time.time() > self._identity.good_until:
            await self._replace(self._identity)
        try:
            for may_repeat in (True, False):
                before_send()
                identity = self._identity
                async with self._session.request(
                    method,
                    self.context.server.rstrip("/") + path,
                    params={key: value for key, value in query.items() if value},
                    headers=[*headers.items(), ("User-Agent", self._user_agent), *identity.headers],
                    data=_encoded(body),
                    timeout=timeout,
                    ssl=self._tls,
                    server_hostname=self.context.tls_server_name,
                ) as response:
                    if response.status < 400:
                        yield response
                        return
                    failure = _error(response.status, await response.read())
                is_unauthorized = response.status == HTTPStatus.UNAUTHORIZED
                if not (is_unauthorized and may_repeat and await self._replace(identity)):
                    break
            # Here, so that no caller can come back sooner than the server has asked.
            await anyio.sleep(_pause_seconds(failure, response.headers.get("Retry-After", "")))
            raise failure
        except aiohttp.ClientHttpProxyError as error:
            # Its own text holds the proxy's URL, with any password.
            raise UnavailableError(
                f"the proxy did not let us reach the API server: {error.status} {error.message}"
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            cause = cause_of(error) or type(error).__name__
            raise UnavailableError(f"the API server did not answer: {cause}") from error

    async def request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: object = None,
        content_type: str = "application/json",
        accept: str = "application/json",
        seconds: float = _REQUEST_SECONDS,
        before_send: Callable[[], None] = lambda: None,
    ) -> bytes:
        """Sends a throttled request again for a while. `before_send` may raise to stop each try."""
        headers = {"Content-Type": content_type, "Accept": accept}
        timeout = aiohttp.ClientTimeout(total=seconds)
        deadline = anyio.current_time() + _THROTTLED_SECONDS
        while True:
            try:
                async with self._call(
                    method, path, query or {}, body, headers, timeout, before_send
                ) as response:
                    return await response.read()
            except ThrottledError:
                if anyio.current_time() > deadline:
                    raise

    async def lines(
        self,
        path: str,
        query: Mapping[str, str],
        silence_seconds: float,
        accept: str = "application/json",
    ) -> AsyncIterator[bytes]:
        timeout = aiohttp.ClientTimeout(
            total=None, connect=_REQUEST_SECONDS, sock_read=silence_seconds
        )
        async with self._call("GET", path, query, None, {"Accept": accept}, timeout) as response:
            rest = b""
            async for chunk in response.content.iter_any():
                *complete, rest = (rest + chunk).split(b"\n")
                for line in complete:
                    yield line


def _encoded(body: object) -> bytes | None:
    """As the server itself writes JSON. A claim's parameters in any other form make it refuse
    every patch of the claim, and each finalizer then costs three requests (see `finalizers`)."""
    if body is None or isinstance(body, bytes):
        return body
    return json.dumps(body, separators=(",", ":"), sort_keys=True).encode()


def _error(code: int, body: bytes) -> KubeError:
    try:
        status = json.loads(body)
        causes = status.get("details", {}).get("causes", ())
        # An eviction's refusal names the disruption budget only among its causes.
        more = [cause["message"] for cause in causes if cause["message"] not in status["message"]]
        message = " ".join([status["message"], *more])
    except (ValueError, KeyError, TypeError, AttributeError):
        return error_for(code, body[:300].decode(errors="replace").strip())
    # A budget and a busy server answer with the same code.
    by_budget = any(cause.get("reason") == "DisruptionBudget" for cause in causes)
    if by_budget and code == HTTPStatus.TOO_MANY_REQUESTS:
        return DisruptionBudgetError(code, message)
    # The server calls this refusal an internal error, and only its message tells the two apart.
    if code == HTTPStatus.INTERNAL_SERVER_ERROR and _TWO_BUDGETS in message:
        return DisruptionBudgetError(code, message)
    return error_for(code, message)


def _pause_seconds(error: KubeError, retry_after: str) -> float:
    """Spread a little, so that workers who were turned away together do not return together."""
    asked = float(retry_after) if retry_after.isdecimal() else 0
    if isinstance(error, ThrottledError):
        asked = max(1, asked)
    elif not isinstance(error, UnavailableError):
        return 0
    return min(_MAX_PAUSE_SECONDS, asked) * random.uniform(1, 1.2)
