"""Asks Prometheus: at a URL, or through the API server's proxy to its Service."""

import argparse
import contextlib
import functools
import json
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import aiohttp
from pydantic import AliasPath, BaseModel, Field, ValidationError
from yarl import URL

from gpu_core.client import client as kube
from gpu_core.client import resources
from gpu_core.client.errors import KubeError
from gpu_core.k8s.model import InputError, Record, quoted, some

_QUERY_PATH = "/api/v1/query"
_QUERY_SECONDS = 120
_SERVICE = re.compile(r"([a-z0-9][-a-z0-9]*)/((?:https:)?[a-z0-9][-a-z0-9]*:[-a-z0-9]+)")
# As the Prometheus Operator and the community's chart label theirs.
_SERVICE_LABELS = (
    "operated-prometheus=true",
    "app.kubernetes.io/name=prometheus,app.kubernetes.io/component=server",
)
_NAME_IT = "name it with --prometheus, as a URL or as NAMESPACE/SERVICE:PORT"

Send = Callable[[Mapping[str, str]], Awaitable[bytes]]


class Sample(Record):
    """One series' value in the answer to a query."""

    metric: dict[str, str]
    value: tuple[float, float]


class _Answer(BaseModel):
    samples: tuple[Sample, ...] = Field(validation_alias=AliasPath("data", "result"))


@dataclass(frozen=True)
class Prometheus:
    """One server that can be queried, however it is reached."""

    name: str
    send: Send
    matchers: str
    """What every selector has between its braces."""

    async def query(self, expression: str, at: float) -> Sequence[Sample]:
        try:
            answer = await self.send({"query": expression, "time": f"{at:.3f}"})
            return _Answer.model_validate_json(answer).samples
        except (KubeError, aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "it took too long"
            raise InputError(f"the Prometheus at {self.name} cannot be read: {cause}") from error
        except ValidationError as error:
            raise InputError(f"{self.name} does not answer as Prometheus; {_NAME_IT}") from error


def _matchers(given: Sequence[str]) -> str:
    found = []
    for entry in given:
        label, equals, value = entry.partition("=")
        if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", label):
            raise InputError(f"--match: {quoted(entry)} is not valid; write it as cluster=prod")
        found.append(f"{label}={json.dumps(value, ensure_ascii=False)}")
    return ",".join(found)


async def _send_to(session: aiohttp.ClientSession, url: URL, query: Mapping[str, str]) -> bytes:
    async with session.get(url, params=query) as response:
        body = await response.read()
    if not response.ok:
        raise aiohttp.ClientError(
            f"{response.status} {body[:200].decode(errors='replace').strip()}"
        )
    return body


@contextlib.asynccontextmanager
async def _at_url(address: str, matchers: str) -> AsyncIterator[Prometheus]:
    try:
        url = URL(address)
        name = str(url.with_user(None))
    except ValueError as error:
        raise InputError("--prometheus: write a URL as http://localhost:9090") from error
    token = None if url.user else os.environ.get("GPU_PROMETHEUS_TOKEN", "").strip()
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {token}"} if token else None,
        timeout=aiohttp.ClientTimeout(total=_QUERY_SECONDS),
        trust_env=True,
    ) as session:
        endpoint = url.with_path(url.path.rstrip("/") + _QUERY_PATH)
        yield Prometheus(name, functools.partial(_send_to, session, endpoint), matchers)


async def _only_service(client: kube.Client) -> str:
    found = set()
    for labels in _SERVICE_LABELS:
        try:
            services, _ = await client.list(resources.SERVICES, labels=labels)
        except KubeError as error:
            raise InputError(f"Prometheus cannot be looked for ({error}); {_NAME_IT}") from error
        found |= {f"{s.key}:{s.spec['ports'][0]['port']}" for s in services if s.spec.get("ports")}
    if len(found) != 1:
        seen = f"several ({some(sorted(found), 5)})" if found else "none"
        raise InputError(f"the report needs Prometheus, and the cluster has {seen}; {_NAME_IT}")
    return found.pop()


@contextlib.asynccontextmanager
async def connect(flags: argparse.Namespace) -> AsyncIterator[Prometheus]:
    address = (flags.prometheus or os.environ.get("GPU_PROMETHEUS", "")).strip()
    matchers = _matchers(flags.match)
    if address.startswith(("http://", "https://")):
        async with _at_url(address, matchers) as source:
            yield source
        return
    if address and not _SERVICE.fullmatch(address):
        raise InputError(
            f"--prometheus: {quoted(address)} is not valid; write a URL, as http://localhost:9090, "
            "or a Service, as monitoring/prometheus-operated:9090"
        )
    async with kube.connect("kubectl-gpu", flags.kubeconfig, flags.context) as client:
        address = address or await _only_service(client)
        namespace, _, service = address.partition("/")
        path = f"{resources.SERVICES.collection(namespace)}/{service}/proxy{_QUERY_PATH}"
        yield Prometheus(
            address, lambda query: client.transport.request("GET", path, query=query), matchers
        )
