"""With kube-scheduler allocating: which one strategy this node offers, and whether it can."""

import json
from collections.abc import Callable, Iterable, Iterator

from dra_driver.plugin.slices import ForScheduler
from gpu_core import names
from gpu_core.api import node_labels
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Check, Mode
from gpu_core.api.share import Role, Share
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.informer import Informer
from gpu_core.k8s.version import parse_version
from gpu_core.runtime.wakeup import Wakeup
from gpu_core.scheduler_mode import offer


class NodeStrategy:
    def __init__(self, client: Client, node_name: str, is_idle: Callable[[], bool]) -> None:
        self._client = client
        self._node_name = node_name
        self._is_idle = is_idle
        self.nodes = Informer(client, resources.NODES, fields=f"metadata.name={node_name}")
        self._gates_on: set[str] = set()
        self._separate_counters = False
        self.probed = Wakeup()

    @property
    def _labels(self) -> dict[str, str]:
        node = self.nodes.get(self._node_name)
        return node.metadata.labels if node else {}

    def layout(self, grants: Iterable[Grant]) -> ForScheduler:
        shares: dict[str, list[Share]] = {}
        for grant in grants:
            if grant.share.role is Role.USE:
                shares.setdefault(grant.device, []).append(grant.share)
        return ForScheduler(self._labels, self._separate_counters, shares)

    async def _keeps(self, field: str, content: dict[str, object]) -> bool:
        """A dry run, because slices stripped of their counters would overlap while they stood."""
        pool = {"name": self._node_name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": names.DRIVER, "nodeName": self._node_name, "pool": pool, **content}
        body = {
            "apiVersion": resources.SLICES.api_version,
            "kind": "ResourceSlice",
            "metadata": {"generateName": "probe-"},
            "spec": spec,
        }
        path = resources.SLICES.collection()
        return field.encode() in await self._client.transport.request(
            "POST", path, query={"dryRun": "All"}, body=body
        )

    async def probe(self) -> None:
        version = json.loads(await self._client.transport.request("GET", "/version"))["gitVersion"]
        self._separate_counters = parse_version(version) >= (1, 35, 0)
        shared = {"devices": [{"name": "probe", "allowMultipleAllocations": True}]}
        counted = {"sharedCounters": [{"name": "probe", "counters": {"probe": {"value": "1"}}}]}
        kept = {
            offer.GATES["MPS"]: await self._keeps('"allowMultipleAllocations":true', dict(shared)),
            offer.GATES["MIG"]: await self._keeps('"sharedCounters":[', dict(counted)),
        }
        self._gates_on = {gate for gate, on in kept.items() if on}
        self.probed.set()

    def _lacks_gate(self, strategy: Mode) -> bool:
        return strategy in offer.GATES and offer.GATES[strategy] not in self._gates_on

    def choose(self, current: Mode | None) -> Mode:
        chosen = (
            current if current and not self._is_idle() else node_labels.strategy_from(self._labels)
        )
        return "Exclusive" if self._lacks_gate(chosen) else chosen

    def failed_checks(self) -> Iterator[Check]:
        wanted, label = (
            node_labels.strategy_from(self._labels),
            self._labels.get(names.STRATEGY_LABEL),
        )
        if self._lacks_gate(wanted):
            yield Check(
                name="node strategy",
                problem=f"{wanted} needs the feature gate {offer.GATES[wanted]}; only whole GPUs work",
                fix="turn the gate on in kube-apiserver and kube-scheduler, or set allocator: controller",
            )
        if label not in (None, wanted):
            yield Check(
                name="node strategy",
                problem=f"{names.STRATEGY_LABEL}={label} is not a strategy",
                fix=f"write one of {', '.join(offer.GATES)}",
            )
