"""Keeps the placeholders in step with the nodes that waiting workloads need."""

import contextlib
from dataclasses import dataclass

import anyio
import structlog

from controller.engine import LiveEngine
from controller.reconcilers import metrics
from controller.scheduler.provisioning import answers, placeholders
from controller.scheduler.provisioning.placeholders import NewPlaceholder, Placeholder
from controller.scheduler.provisioning.scale_up import Changes, ScaleUp
from gpu_core import names
from gpu_core.api.reasons import Reason
from gpu_core.client import resources
from gpu_core.client.client import STRATEGIC, Client
from gpu_core.client.errors import KubeError, NotFoundError, RefusedError
from gpu_core.client.events import timestamp
from gpu_core.client.informer import Index, Informer
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s.model import printable
from gpu_core.k8s.objects import Node
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()

_EVERY_SECONDS = 0.5
_LONGEST_REST_SECONDS = 10
# After a round it rests for this many times as long as that took.
_REST_FACTOR = 4
# A round waits for the cycle to have nothing to do, but not for ever.
_LONGEST_WAIT_SECONDS = 30
_RETRY_SECONDS = 5


@dataclass(frozen=True)
class Installation:
    """Where the driver is installed, which is also where placeholders are made."""

    namespace: str = "default"
    priority_class: str = "gpu-dra-driver-placeholder"
    """The one that placeholders have and belong to."""
    release: str = ""
    """What the names of the chart's objects begin with. Empty where there are no such pods."""


def _logged(error: KubeError) -> str:
    """Returns what waiting pods may be told of it."""
    log.warning("a placeholder was not written", error=str(error))
    return printable(str(error))[:500]


class Placeholders:
    """Runs a round of scale-up whenever the cycle is idle, and writes what it asks for."""

    def __init__(
        self, client: Client, engine: LiveEngine, pod_keys: WorkQueue, installation: Installation
    ) -> None:
        self._client = client
        self._engine = engine
        self._clock = engine.cache.clock
        self._nodes = engine.cache.watches.nodes
        self._pod_keys = pod_keys
        self._installation = installation
        self._kind = engine.state.tuning.autoscaler.kind
        self.scale_up = ScaleUp(engine.state, engine.queue)
        self._pacer = Pacer(self._clock.cpu)
        namespace, label = installation.namespace, names.PLACEHOLDER_LABEL
        self._pods = Informer(client, resources.PODS, namespace=namespace, labels=label)
        self._events = Informer(
            client, resources.EVENTS, namespace=namespace, fields="involvedObject.kind=Pod"
        )
        self._verdicts = Index(
            self._events,
            lambda event: (
                [event.involved_object.uid] if event.reason in placeholders.VERDICTS else ()
            ),
        )
        self._seen: tuple[int, int] | None = None
        self._failure = ""
        for store in (self._pods, self._events, self._nodes):
            store.subscribe(self._forget)

    def _forget(self, *_: object) -> None:
        self._seen = None

    def _own_pods(self) -> list[Pod]:
        pods = self._pods.items.values()
        return [
            p
            for p in pods
            if p.spec.scheduler_name == names.PLACEHOLDER_SCHEDULER and not p.finished
        ]

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for informer in (self._pods, self._events):
                tasks.start_soon(informer.run)
                await informer.synced.wait()
            # The placeholders of an earlier leader must stay until their pods are queued again.
            with anyio.move_on_after(_LONGEST_WAIT_SECONDS):
                while not self._pod_keys.idle:
                    await anyio.sleep(_EVERY_SECONDS)
            while True:
                await self._until_due()
                began = self._clock.now()
                try:
                    await self._round()
                except Exception:
                    log.exception("the nodes to ask for could not be worked out")
                    await anyio.sleep(_RETRY_SECONDS)
                spent = self._clock.now() - began
                await anyio.sleep(min(_LONGEST_REST_SECONDS, _REST_FACTOR * spent))

    async def _until_due(self) -> None:
        queue, began = self._engine.queue, self._clock.now()
        while True:
            await anyio.sleep(_EVERY_SECONDS)
            waited = self._clock.now() - began
            is_timed = self.scale_up.is_watching_the_clock
            has_work = is_timed or self._pods.items or queue.node_news or not queue.is_empty()
            has_work = has_work or bool(self.scale_up.nodes_awaiting_members())
            versions = (self._engine.state.version, queue.version)
            if has_work and (is_timed or versions != self._seen or waited >= _LONGEST_REST_SECONDS):
                break
        with anyio.move_on_after(_LONGEST_WAIT_SECONDS):
            while self._engine.is_busy():
                await anyio.sleep(0.05)

    def _read(self, pod: Pod) -> Placeholder:
        events = self._verdicts[pod.metadata.uid]
        last = max(events, key=lambda event: int(event.metadata.resource_version), default=None)
        return placeholders.read(pod, last)

    async def _round(self) -> None:
        pods = {pod.metadata.name: pod for pod in self._own_pods()}
        self._seen = (self._engine.state.version, self._engine.queue.version)
        existing, now = list(map(self._read, pods.values())), self._clock.seconds()
        changes = await self._pacer.run(self.scale_up.round(existing, now))
        try:
            await self._write(changes, pods)
        except KubeError as error:
            self._failure = _logged(error)
            self._tell(changes)
            await anyio.sleep(_RETRY_SECONDS)
            self._forget()
        else:
            self._failure = "" if changes.create or not changes.news else self._failure
            self._tell(changes)

    def _tell(self, changes: Changes) -> None:
        news = changes.news
        if self._failure:
            failed = answers.not_asked(self._failure)
            news = {k: failed if n.reason is Reason.NODE_REQUESTED else n for k, n in news.items()}
        self._engine.queue.set_node_news(news)

    async def _write(self, changes: Changes, pods: dict[str, Pod]) -> None:
        for placeholder in changes.delete:
            await self._client.delete(resources.PODS, pod := pods[placeholder.name])
            self._pods.remove(pod)
        for node in changes.initialized if self._kind == "karpenter" else ():
            await self._mark_initialized(node)
        if changes.create:
            await self._create(changes.create)
        for pod in self._own_pods():
            if pod.condition("PodScheduled") is None:
                await self._mark_unschedulable(pod)

    async def _mark_initialized(self, node: Node) -> None:
        nodes, uid = self._nodes, node.metadata.uid
        if (nodes.get(node.key) or node).metadata.labels.get(names.JUDGED_LABEL) != uid:
            body = {"metadata": {"uid": uid, "labels": {names.JUDGED_LABEL: uid}}}
            with contextlib.suppress(NotFoundError):
                nodes.refresh(await self._client.patch(resources.NODES, node.key, body))

    async def _create(self, to_create: list[NewPlaceholder]) -> None:
        namespace, name = self._installation.namespace, self._installation.priority_class
        if (owner := await self._client.get(resources.PRIORITY_CLASSES, name)) is None:
            raise KubeError(
                f"PriorityClass {name} is gone; unless autoscaling is being turned off, "
                "run `helm upgrade` to make it again"
            )
        for wanted in to_create:
            body = placeholders.manifest(wanted, self._kind, namespace, name, owner.metadata.uid)
            try:
                pod = await self._client.create(resources.PODS, body)
            except RefusedError as error:
                # A policy may object to one tenant's rules, and the others' nodes must still come.
                now = self._clock.seconds()
                self.scale_up.note_unmade(wanted.required, _logged(error), now)
                continue
            self._pods.put(pod)
            log.info(
                "placeholder made",
                pod=pod.key,
                shape=wanted.required.shape,
                pods=len(wanted.assignments),
            )
            metrics.PLACEHOLDERS.inc()

    async def _mark_unschedulable(self, pod: Pod) -> None:
        since = {"lastTransitionTime": timestamp(self._clock.wall())}
        body = {"status": {"conditions": [placeholders.UNSCHEDULABLE | since]}}
        with contextlib.suppress(NotFoundError):
            self._pods.refresh(
                await self._client.patch(
                    resources.PODS, pod.key, body, subresource="status", content_type=STRATEGIC
                )
            )
