"""Asks the plugins what one namespace's pods use, at a rate that no tenant can raise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import anyio

from controller.cache import Cache
from gpu_core.api.usage import GpuUsage, NodeUsage, UsageReport
from gpu_core.client import usage
from gpu_core.client.client import Client

_PER_SECOND = 50
_FRESH_SECONDS = 2
_KEEP_SECONDS = 120
_PATIENCE_SECONDS = 5


class _Reading(NamedTuple):
    at: float
    usage: NodeUsage


def _of_namespace(report: UsageReport, namespace: str) -> UsageReport:
    gpus = (
        GpuUsage(uuid=gpu.uuid, known=gpu.known, pods=pods)
        for gpu in report.gpus
        if (pods := tuple(pod for pod in gpu.pods if pod.namespace == namespace))
    )
    return UsageReport(gpus=tuple(gpus))


class Use:
    """The nodes' last reports, which all tenants share."""

    def __init__(self, client: Client, cache: Cache) -> None:
        self._client = client
        self._cache = cache
        self._readings: dict[str, _Reading] = {}
        self._turn = anyio.Lock()

    def _age_of(self, node: str) -> float:
        reading = self._readings.get(node)
        return self._cache.clock.now() - reading.at if reading else math.inf

    async def _ask(self, name: str) -> None:
        if node := self._cache.watches.gpu_nodes.get(name):
            found = await usage.ask(self._client, node)
            self._readings[name] = _Reading(self._cache.clock.now(), found)

    def _nodes_of(self, namespace: str) -> Sequence[str]:
        prefix, nodes = f"{namespace}/", self._cache.state.snapshot.named_nodes()
        return [name for name, node in nodes if any(key.startswith(prefix) for key in node.claims)]

    def told(self, node: str, namespace: str) -> NodeUsage:
        if (reading := self._readings.get(node)) is None:
            return NodeUsage(node=node, problem="it has not answered yet; ask again in a moment")
        report = _of_namespace(reading.usage.report, namespace)
        return reading.usage.model_copy(
            update={"report": report, "age_seconds": self._age_of(node)}
        )

    async def refresh(self, namespace: str) -> list[str]:
        """Asks the namespace's nodes, and returns their names. Those with the oldest reports go first."""
        for name in [name for name in self._readings if self._age_of(name) > _KEEP_SECONDS]:
            del self._readings[name]
        nodes = sorted(self._nodes_of(namespace), key=self._age_of, reverse=True)
        with anyio.move_on_after(_PATIENCE_SECONDS):
            async with anyio.create_task_group() as tasks:
                for name in (name for name in nodes if self._age_of(name) > _FRESH_SECONDS):
                    async with self._turn:
                        tasks.start_soon(self._ask, name)
                        await anyio.sleep(1 / _PER_SECOND)
        return nodes
