"""Replaces those of the driver's own node pods that their DaemonSets cannot replace without harm.

An outdated MPS pod goes once no claim uses it. An old plugin pod goes once its successor, which
preempts nothing, is seen to need its room.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence

import anyio
import structlog

from controller.cache import Cache
from controller.reconcilers.disruption.disruptor import Disruptor
from controller.reconcilers.provisioning.placeholders import Installation
from controller.scheduler.decisions import Eviction, EvictionReason
from gpu_core import names
from gpu_core.api.share import Strategy
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError, NotFoundError
from gpu_core.client.informer import Informer
from gpu_core.k8s import pod_resources
from gpu_core.k8s.objects import KubeObject
from gpu_core.k8s.pod import Pod

log = structlog.get_logger()

_CHECK_SECONDS = 2
_PART_AT_ONCE = 0.1
_OURS = "app.kubernetes.io/component in (mps,plugin)"
_REVISION_LABEL = "controller-revision-hash"
_GENERATION_LABEL = "pod-template-generation"
_GENERATION_ANNOTATION = "deprecated.daemonset.template.generation"


def _node_of(pod: Pod) -> str:
    """A DaemonSet's pod that is not bound yet names its node in its affinity."""
    required = pod.spec.affinity.node_affinity.required
    terms = required.node_selector_terms if required else ()
    named = (name for term in terms for field in term.match_fields for name in field.values)
    return pod.spec.node_name or next(named, "")


def _is_serving(pod: Pod) -> bool:
    return pod.has_condition("Ready") and not pod.metadata.deletion_timestamp


def _needs_room_of(new: Pod, old: Pod) -> bool:
    """False too if that room would not be enough, which would leave the node with no plugin."""
    scheduled, freed = new.condition("PodScheduled"), dict(pod_resources.requests_of(old))
    if scheduled is None or scheduled.reason != "Unschedulable":
        return False
    return all(amount <= freed.get(name, 0) for name, amount in pod_resources.requests_of(new))


def in_turn(due: Iterable[Pod], pods: Sequence[Pod], is_up: Callable[[str], bool]) -> list[Pod]:
    """Those of `due` that may go now. So successors that never work cost a tenth of the nodes."""
    nodes = set(filter(is_up, map(_node_of, pods)))
    unserved = nodes - {_node_of(pod) for pod in pods if _is_serving(pod)}
    turns = max(0, math.ceil(_PART_AT_ONCE * len(nodes)) - len(unserved))
    staying = [pod for pod in due if not pod.metadata.deletion_timestamp]
    broken = [pod for pod in staying if not _is_serving(pod)]
    return broken + list(filter(_is_serving, staying))[:turns]


class OwnPods:
    """Replaces the driver's node pods. It watches them itself, as the cache keeps little of them."""

    def __init__(
        self, client: Client, cache: Cache, disruptor: Disruptor, installation: Installation
    ) -> None:
        self._client = client
        self._cache = cache
        self._disruptor = disruptor
        self._installation = installation
        here = installation.namespace
        self._pods = Informer(client, resources.PODS, namespace=here, labels=_OURS)
        self._daemon_sets = Informer(client, resources.DAEMON_SETS, namespace=here, labels=_OURS)
        self._revisions = Informer(client, resources.REVISIONS, namespace=here, labels=_OURS)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for informer in (self._pods, self._daemon_sets, self._revisions):
                tasks.start_soon(informer.run)
                await informer.synced.wait()
            while True:
                try:
                    await self._replace_mps_pods()
                    await self._make_room_for_plugins()
                except KubeError as error:
                    log.warning("the driver's own pods were not replaced", error=str(error))
                await anyio.sleep(_CHECK_SECONDS)

    def _is_of(self, component: str, item: KubeObject) -> bool:
        owner = item.metadata.owner
        return owner is not None and owner.name == f"{self._installation.release}-{component}"

    def _pods_of(self, component: str) -> list[Pod]:
        return [pod for pod in self._pods.items.values() if self._is_of(component, pod)]

    def _is_up(self, name: str) -> bool:
        node = self._cache.watches.nodes.get(name)
        return node is not None and node.ready

    def _is_in_use(self, pod: Pod) -> bool:
        """A grant that could not be read has no UUID, and may be one of MPS."""
        allocated_claims = self._cache.ledger.on_node(pod.spec.node_name)
        grants = (grant for allocated in allocated_claims for grant in allocated.grants)
        has_clients = any(g.share.strategy is Strategy.MPS or not g.gpu_uuid for g in grants)
        return has_clients and pod.status.phase == "Running"

    async def _replace_mps_pods(self) -> None:
        daemon_set = self._daemon_sets.get(
            f"{self._installation.namespace}/{self._installation.release}-mps"
        )
        revisions = [found for found in self._revisions.items.values() if self._is_of("mps", found)]
        if daemon_set is None or not revisions:
            return
        present = max(revisions, key=lambda found: found.revision).metadata.labels[_REVISION_LABEL]
        generation = daemon_set.metadata.annotations.get(_GENERATION_ANNOTATION)
        pods = self._pods_of("mps")
        outdated = {p.key: p for p in pods if p.metadata.labels.get(_REVISION_LABEL) != present}
        for pod in pods:
            # Helm waits until the DaemonSet counts every pod as updated, which for a pod in use may
            # be never. The generation makes it count this one, whose revision still tells the truth.
            marks = {_GENERATION_LABEL: generation, names.OUTDATED_LABEL: "true"}
            await self._label(pod, marks if pod.key in outdated else {names.OUTDATED_LABEL: None})
        unused = [pod for pod in outdated.values() if not self._is_in_use(pod)]
        for pod in in_turn(unused, pods, self._is_up):
            if not self._is_in_use(pod):  # a claim may have come during the last eviction
                await self._evict(pod, "it is outdated, and no claim uses it")

    async def _make_room_for_plugins(self) -> None:
        pods = self._pods_of("plugin")
        waiting = {_node_of(pod): pod for pod in pods if not pod.spec.node_name}
        in_the_way = [
            old
            for old in pods
            if (new := waiting.get(old.spec.node_name)) and _needs_room_of(new, old)
        ]
        for pod in in_turn(in_the_way, pods, self._is_up):
            await self._evict(pod, "its node has no room for its successor beside it")

    async def _label(self, pod: Pod, labels: dict[str, str | None]) -> None:
        if any(pod.metadata.labels.get(name) != value for name, value in labels.items()):
            body = {"metadata": {"uid": pod.metadata.uid, "labels": labels}}
            with contextlib.suppress(NotFoundError):
                self._pods.refresh(await self._client.patch(resources.PODS, pod.key, body))

    async def _evict(self, pod: Pod, cause: str) -> None:
        eviction = Eviction((pod,), EvictionReason.REPLACED, cause)
        if refusal := await self._disruptor.evict([eviction]):
            raise refusal
