"""The node's side of `allocator: scheduler`: what it offers kube-scheduler, and reads back."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from anyio.abc import TaskGroup

from dra_driver.checkpoint import Checkpoint
from dra_driver.errors import TransientError
from dra_driver.plugin import slices
from dra_driver.plugin.allocator import AllocatorMode
from dra_driver.plugin.slices import Json
from gpu_core import names
from gpu_core.api import containers, devices, node_labels
from gpu_core.api.grant import Grant, has_grants, read_grants
from gpu_core.api.inventory import Check, Gpu, Inventory, Mode
from gpu_core.api.policy import Policy
from gpu_core.api.share import Role, Share
from gpu_core.booking import unowned
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.informer import Informer, Store
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.version import parse_version
from gpu_core.runtime.service import Ticker
from gpu_core.runtime.wakeup import Wakeup
from gpu_core.scheduler_mode import offer, scopes
from gpu_core.scheduler_mode.offer import Offer
from gpu_core.scheduler_mode.results import grants_from

_COUNTER_SETS_PER_SLICE = 8
_COUNTING_DEVICES_PER_SLICE = 64
_PROBE_SECONDS = 600


def _counters(amounts: dict[str, int]) -> Json:
    return {name: {"value": str(amount)} for name, amount in amounts.items()}


def _entry(gpu: Gpu, offered: Offer, shares: Sequence[Share]) -> Json:
    attributes = offered.device.attributes | scopes.attributes(shares if offered.shared else ())
    entry = slices.entry(offered.device._replace(attributes=attributes))
    for name, allowed in offered.ranges.items():
        valid = {"min": slices.quantity(allowed.least), "step": slices.quantity(allowed.step)}
        policy = {"default": slices.quantity(allowed.default), "validRange": valid}
        entry["capacity"][name]["requestPolicy"] = policy
    if offered.shared:
        entry["allowMultipleAllocations"] = True
    if offered.counters:
        entry["consumesCounters"] = [
            {"counterSet": gpu.name, "counters": _counters(offered.counters)}
        ]
    return entry


@dataclass(frozen=True)
class ForScheduler:
    """The layout of slices in which kube-scheduler can book shares and MIG instances itself."""

    node_labels: Mapping[str, str] = field(default_factory=dict)
    separate_counters: bool = False
    """From 1.35 a slice holds devices or counters. Before, devices need theirs in the same slice."""
    shares: Mapping[str, Sequence[Share]] = field(default_factory=dict)
    """What is prepared on each device, by its name."""

    def __call__(self, inventory: Inventory, gpus: Sequence[Gpu]) -> list[Json]:
        plain: list[Json] = []
        partitioned: list[Json] = []
        for gpu in gpus:
            if unowned.is_substantial(gpu) and devices.can_run_whole(gpu):
                continue  # kube-scheduler cannot be told that a part of a device is taken
            listed = [
                _entry(gpu, offered, self.shares.get(offered.device.name, ()))
                for offered in offer.offers(inventory, gpu, self.node_labels)
            ]
            if any("consumesCounters" in device for device in listed):
                counter_set = {"name": gpu.name, "counters": _counters(offer.counter_set(gpu))}
                partitioned.append({"sharedCounters": [counter_set], "devices": listed})
            else:
                plain += listed
        if self.separate_counters:
            counter_sets, counting = (
                [x for part in partitioned for x in part[key]]
                for key in ("sharedCounters", "devices")
            )
            partitioned = slices.in_slices("sharedCounters", counter_sets, _COUNTER_SETS_PER_SLICE)
            partitioned += slices.in_slices("devices", counting, _COUNTING_DEVICES_PER_SLICE)
        return slices.in_slices("devices", plain) + partitioned


def _without_seat_limit(grant: Grant) -> Grant:
    """kube-scheduler books a seat as a fraction, so a half and two quarters share a GPU."""
    return grant.model_copy(update={"share": dataclasses.replace(grant.share, max_clients=None)})


@dataclass(eq=False)
class SchedulerMode(AllocatorMode):
    """Offers the node's one strategy, and works grants out from kube-scheduler's results."""

    _client: Client
    _node_name: str
    _policy: Policy
    _checkpoint: Checkpoint
    _pods: Store[Pod]
    _inventory: Callable[[], Inventory]
    _changed: Callable[[], None]

    def __post_init__(self) -> None:
        fields = f"metadata.name={self._node_name}"
        self._nodes = Informer(self._client, resources.NODES, fields=fields)
        self._nodes.subscribe(lambda *_: self._changed())
        self._gates_on: set[str] = set()
        self._separate_counters = False
        self._probed = Wakeup()

    async def start(self, tasks: TaskGroup) -> None:
        tasks.start_soon(self._nodes.run)
        tasks.start_soon(Ticker(self._probe, _PROBE_SECONDS).run)
        await self._nodes.synced.wait()
        await self._probed.wait()

    async def grants(self, claim: Claim, pods: Sequence[Pod]) -> tuple[Grant, ...]:
        if has_grants(claim):
            return read_grants(claim)
        return self._in_force(claim) or await self._from_scheduler(claim, pods)

    def _in_force(self, claim: Claim) -> tuple[Grant, ...]:
        """Worked out again, they could differ after an upgrade, and running pods would be undone."""
        known = self._checkpoint.state.claims.get(claim.metadata.uid)
        devices = [result.device for result in claim.results_of(names.DRIVER)]
        is_same = known and known.ready and [grant.device for grant in known.grants] == devices
        return known.grants if known and is_same else ()

    def _grants(self, claim: Claim, pod: Pod) -> tuple[Grant, ...]:
        user_of = functools.partial(containers.user_of, pod, claim.key)
        grants = grants_from(claim, self._inventory(), self._policy, user_of)
        return tuple(map(_without_seat_limit, grants))

    async def _from_scheduler(self, claim: Claim, pods: Sequence[Pod]) -> tuple[Grant, ...]:
        """Also makes the checks on containers that the controller would have made."""
        if not pods:
            raise TransientError("no pod on this node is known to use it")
        reserved = {consumer.uid for consumer in claim.status.reserved_for}
        pod = next((pod for pod in pods if pod.metadata.uid in reserved), pods[0])
        grants = self._grants(claim, pod)
        uses = containers.uses_of(claim.key, grants)
        for key in set(pod.claim_keys().values()) - {claim.key}:
            if key and (other := await self._client.get(resources.CLAIMS, key)):
                uses += containers.uses_of(key, self._grants(other, pod))
        containers.check_containers(pod, uses)
        return grants

    def claims_changed(self) -> None:
        self._changed()  # kube-scheduler is told whose shares each GPU holds

    @property
    def _labels(self) -> dict[str, str]:
        node = self._nodes.get(self._node_name)
        return node.metadata.labels if node else {}

    def layout(self, inventory: Inventory, gpus: Sequence[Gpu]) -> list[Json]:
        shares: dict[str, list[Share]] = {}
        for claim in self._checkpoint.state.claims.values():
            for grant in claim.grants:
                if grant.share.role is Role.USE:
                    shares.setdefault(grant.device, []).append(grant.share)
        return ForScheduler(self._labels, self._separate_counters, shares)(inventory, gpus)

    async def _keeps(self, text: str, content: Json) -> bool:
        """A dry run, because slices stripped of their counters would overlap while they stood."""
        pool = {"name": self._node_name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": names.DRIVER, "nodeName": self._node_name, "pool": pool, **content}
        body = {"kind": "ResourceSlice", "metadata": {"generateName": "probe-"}, "spec": spec}
        return text.encode() in await self._client.try_creating(resources.SLICES, body)

    async def _probe(self) -> None:
        version = json.loads(await self._client.transport.request("GET", "/version"))["gitVersion"]
        self._separate_counters = parse_version(version) >= (1, 35, 0)
        shared = {"devices": [{"name": "probe", "allowMultipleAllocations": True}]}
        counted = {"sharedCounters": [{"name": "probe", "counters": {"probe": {"value": "1"}}}]}
        kept = {
            offer.GATES["MPS"]: await self._keeps('"allowMultipleAllocations":true', shared),
            offer.GATES["MIG"]: await self._keeps('"sharedCounters":[', counted),
        }
        self._gates_on = {gate for gate, on in kept.items() if on}
        self._probed.set()

    def _lacks_gate(self, strategy: Mode) -> bool:
        return strategy in offer.GATES and offer.GATES[strategy] not in self._gates_on

    def _is_idle(self) -> bool:
        pods = self._pods.items.values()
        starting = (pod for pod in pods if pod.status.phase == "Pending" and not pod.started)
        return not self._checkpoint.state.claims and not any(
            pod.spec.resource_claims or pod.used_claim_keys() for pod in starting
        )

    def annotate(self, inventory: Inventory, published: Inventory) -> Inventory:
        strategy = published.strategy
        if strategy is None or self._is_idle():
            strategy = node_labels.strategy_from(self._labels)
        status = {
            "strategy": "Exclusive" if self._lacks_gate(strategy) else strategy,
            "failed_checks": (*inventory.failed_checks, *self._failed_checks()),
        }
        return inventory.model_copy(update=status)

    def _failed_checks(self) -> Iterator[Check]:
        wanted = node_labels.strategy_from(self._labels)
        label = self._labels.get(names.STRATEGY_LABEL)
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
