"""Authenticated HTTP to the API server. The only module that imports the `kubernetes` package."""

import contextlib
import json
import os
import random
import urllib.parse
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping
from http import HTTPStatus
from typing import Any

import aiohttp
import anyio
from kubernetes.aio import client, config

from dra_driver.kube.errors import (
    DisruptionBudgetError,
    KubeError,
    ThrottledError,
    UnavailableError,
    error_for,
)

_REQUEST_SECONDS = 15
_THROTTLED_SECONDS = 10
_MAX_PAUSE_SECONDS = 60


class Transport:
    """One pool of connections. It raises KubeError for every failure, and knows no models."""

    def __init__(self, kubeconfig: str | None, context: str | None, user_agent: str) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._user_agent = user_agent
        self._api: Any = None
        self._settings: Any = None
        self._session: aiohttp.ClientSession

    async def open(self) -> None:
        self._settings = client.Configuration()
        await self._load_credentials()
        self._api = client.ApiClient(self._settings)
        # The library gives the credentials, and the session is ours: it would write JSON with
        # spaces, and look for a proxy and a .netrc in a thread for every request.
        host = urllib.parse.urlsplit(self._settings.host).netloc
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._api.rest_client.ssl_context),
            trust_env=bool(urllib.request.getproxies()) and not urllib.request.proxy_bypass(host),
            proxy=self._settings.proxy,
            read_bufsize=2**21,
        )

    async def close(self) -> None:
        await self._session.close()
        await self._api.close()

    async def _load_credentials(self) -> None:
        given = self._kubeconfig or os.environ.get("KUBECONFIG")
        try:
            if not given and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(client_configuration=self._settings)
            else:
                await config.load_kube_config(
                    given, self._context, self._settings, persist_config=False
                )
        except (config.ConfigException, OSError, TypeError) as error:
            raise KubeError(f"cannot load the cluster's configuration: {error}") from error

    def default_namespace(self) -> str:
        with contextlib.suppress(config.ConfigException, OSError, TypeError):
            contexts, current = config.list_kube_config_contexts(
                self._kubeconfig or os.environ.get("KUBECONFIG")
            )
            chosen = next((c for c in contexts if c["name"] == self._context), current)
            return str(chosen["context"].get("namespace") or "default")
        return "default"

    @contextlib.asynccontextmanager
    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: object,
        headers: Mapping[str, str],
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            method, url, headers, _, _ = await self._api.param_serialize(
                method,
                path,
                query_params=[(key, value) for key, value in query.items() if value],
                header_params={**headers, "User-Agent": self._user_agent},
                auth_settings=["BearerToken"],
            )
            async with self._session.request(
                method,
                url,
                headers=headers,
                data=_encoded(body),
                timeout=timeout,
                server_hostname=self._settings.tls_server_name,
            ) as response:
                if response.status >= 400:
                    if response.status == 401:
                        # The loader runs a credential plugin once, and never again by itself.
                        await self._load_credentials()
                    error = _error(response.status, await response.read())
                    # Here, so that no caller can come back sooner than the server has asked.
                    await anyio.sleep(
                        _pause_seconds(error, response.headers.get("Retry-After", ""))
                    )
                    raise error
                yield response
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or type(error).__name__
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
        before_send: Callable[[], None] = lambda: None,
    ) -> bytes:
        """Sends a throttled request again for a while. `before_send` may raise to stop each try."""
        headers = {"Content-Type": content_type, "Accept": accept}
        timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
        deadline = anyio.current_time() + _THROTTLED_SECONDS
        while True:
            before_send()
            try:
                async with self._call(
                    method, path, query or {}, body, headers, timeout
                ) as response:
                    return await response.read()
            except ThrottledError:
                if anyio.current_time() > deadline:
                    raise

    async def lines(
        self, path: str, query: Mapping[str, str], silence_seconds: float
    ) -> AsyncIterator[bytes]:
        timeout = aiohttp.ClientTimeout(
            total=None, connect=_REQUEST_SECONDS, sock_read=silence_seconds
        )
        async with self._call(
            "GET", path, query, None, {"Accept": "application/json"}, timeout
        ) as response:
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
    return error_for(code, message)


def _pause_seconds(error: KubeError, retry_after: str) -> float:
    """Spread a little, so that workers who were turned away together do not return together."""
    asked = float(retry_after) if retry_after.isdecimal() else 0
    if isinstance(error, ThrottledError):
        asked = max(1, asked)
    elif not isinstance(error, UnavailableError):
        return 0
    return min(_MAX_PAUSE_SECONDS, asked) * random.uniform(1, 1.2)
