"""Asks Prometheus: at a URL, or through the API server's proxy to its Service."""

import argparse
import contextlib
import functools
import json
import os
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from pydantic import AliasPath, BaseModel, Field, ValidationError
from yarl import URL

from gpu_core.client import client as kube
from gpu_core.client.errors import KubeError, cause_of
from gpu_core.k8s.model import InputError, Record, quoted
from kubectl_gpu.commands.hours import service

_QUERY_PATH = "/api/v1/query"
_QUERY_SECONDS = 120
_SERVICE = re.compile(r"([a-z0-9][-a-z0-9]*)/((?:https:)?[a-z0-9][-a-z0-9]*:[-a-z0-9]+)")
# Thanos and VictoriaMetrics otherwise answer with whatever their stores that are up have.
_WHOLE_ANSWERS = {"partial_response": "false", "deny_partial_response": "1"}

Send = Callable[[Mapping[str, str]], Awaitable[bytes]]


class Sample(Record):
    """One series' value in the answer to a query."""

    metric: dict[str, str]
    value: tuple[float, float]


class _Answer(BaseModel):
    samples: tuple[Sample, ...] = Field(validation_alias=AliasPath("data", "result"))
    warnings: tuple[str, ...] | None = None
    is_partial: bool = Field(False, validation_alias="isPartial")

    @property
    def doubts(self) -> list[str]:
        """Prometheus 2 puts its hints on a query's style among the warnings."""
        found = [text for text in self.warnings or () if not text.startswith("PromQL info")]
        return found or (["it marks the answer as partial"] if self.is_partial else [])


@dataclass(frozen=True)
class Prometheus:
    """One server that can be queried, however it is reached."""

    name: str
    send: Send
    matchers: str
    """What every selector has between its braces."""

    async def query(self, expression: str, at: float) -> Sequence[Sample]:
        try:
            body = await self.send({"query": expression, "time": f"{at:.3f}", **_WHOLE_ANSWERS})
            answer = _Answer.model_validate_json(body)
        except (KubeError, aiohttp.ClientError, TimeoutError) as error:
            cause = cause_of(error) or "it took too long"
            raise InputError(f"the Prometheus at {self.name} cannot be read: {cause}") from error
        except ValidationError as error:
            raise InputError(
                f"{self.name} does not answer as Prometheus; {service.NAME_IT}"
            ) from error
        if answer.doubts:
            raise InputError(
                f"the Prometheus at {self.name} gave only part of an answer, so hours would be "
                f"missing: {answer.doubts[0][:300]}; try again once all its stores are up"
            )
        return answer.samples


def _headers(given: Sequence[str]) -> dict[str, str]:
    found = {}
    for entry in given:
        if not (parts := re.fullmatch(r"([A-Za-z0-9-]+) *[:=] *([ -~]*)", entry.strip())):
            raise InputError("--header: write it as X-Scope-OrgID=team-a")
        found[parts[1]] = parts[2]
    return found


def _trusting(file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=file)
    except OSError as error:
        raise InputError(f"--prometheus-ca: {file} cannot be read as a PEM file") from error


def _matchers(given: Sequence[str]) -> str:
    found = []
    for entry in given:
        label, equals, value = entry.partition("=")
        if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", label):
            raise InputError(f"--match: {quoted(entry)} is not valid; write it as cluster=prod")
        found.append(f"{label}={json.dumps(value, ensure_ascii=False)}")
    return ",".join(found)


async def _send_to(session: aiohttp.ClientSession, url: URL, query: Mapping[str, str]) -> bytes:
    async with session.get(url.update_query(query)) as response:
        body = await response.read()
    if not response.ok:
        raise aiohttp.ClientError(
            f"{response.status} {body[:200].decode(errors='replace').strip()}"
        )
    return body


@contextlib.asynccontextmanager
async def _at_url(
    address: str, matchers: str, flags: argparse.Namespace
) -> AsyncIterator[Prometheus]:
    try:
        url = URL(address)
        name = str(url.with_user(None).with_query(None))
    except ValueError as error:
        raise InputError("--prometheus: write a URL as http://localhost:9090") from error
    token = None if url.user else os.environ.get("GPU_PROMETHEUS_TOKEN", "").strip()
    async with aiohttp.ClientSession(
        headers=({"Authorization": f"Bearer {token}"} if token else {}) | _headers(flags.header),
        connector=aiohttp.TCPConnector(ssl=_trusting(flags.prometheus_ca)),
        timeout=aiohttp.ClientTimeout(total=_QUERY_SECONDS),
        trust_env=True,
    ) as session:
        endpoint = url.with_path(url.path.rstrip("/") + _QUERY_PATH).with_query(url.query)
        yield Prometheus(name, functools.partial(_send_to, session, endpoint), matchers)


@contextlib.asynccontextmanager
async def connect(flags: argparse.Namespace) -> AsyncIterator[Prometheus]:
    address = (flags.prometheus or os.environ.get("GPU_PROMETHEUS", "")).strip()
    matchers = _matchers(flags.match)
    if address.startswith(("http://", "https://")):
        async with _at_url(address, matchers, flags) as source:
            yield source
        return
    if address and not _SERVICE.fullmatch(address):
        raise InputError(
            f"--prometheus: {quoted(address)} is not valid; write a URL, as http://localhost:9090, "
            "or a Service, as monitoring/prometheus-operated:9090"
        )
    if flags.header or flags.prometheus_ca:
        raise InputError("--header and --prometheus-ca need a URL in --prometheus")
    async with kube.connect("kubectl-gpu", flags.kubeconfig, flags.context) as client:
        address = address or await service.only_one(client)
        path = await service.proxy_path(client, address) + _QUERY_PATH
        request = functools.partial(client.transport.request, "GET", path, seconds=_QUERY_SECONDS)
        yield Prometheus(address, lambda query: request(query=query), matchers)
