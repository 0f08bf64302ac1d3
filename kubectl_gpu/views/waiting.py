"""Which pods wait for a GPU, in what order, and why.

`why`, `queue`, `budget` and the console all take it from here.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_core import names
from gpu_core.api import gangs, resource_names, suspension, translating
from gpu_core.api.budget import Standing, WaitingWorkload
from gpu_core.api.foreign import known_names
from gpu_core.api.reasons import Reason
from gpu_core.client.informer import Index, Store
from gpu_core.k8s import rollouts
from gpu_core.k8s.objects import DeviceClass, KubeObject, Unparsed
from gpu_core.k8s.pod import Pod
from kubectl_gpu.views import answers, holds, standings
from kubectl_gpu.views.answers import Answer
from kubectl_gpu.views.standings import InLine

_REVISION = "pod-template-hash"
_MAY_WAIT = "may wait"


def deployment_key(pod: Pod) -> str | None:
    owner, revision = pod.metadata.owner, pod.metadata.labels.get(_REVISION)
    if owner is None or owner.kind != "ReplicaSet" or not revision:
        return None
    return f"{pod.metadata.namespace}/{owner.name.removesuffix(f'-{revision}')}"


def is_pending(pod: Pod) -> bool:
    return pod.status.phase == "Pending" and not pod.started and not pod.finished


def _may_wait(pod: Pod) -> bool:
    """Whether it would wait for a GPU if it asked for one. It is quick, as every pod passes here."""
    if found := suspension.current(pod):
        return found.is_waiting and not pod.finished
    if not is_pending(pod):
        return False
    ours = pod.condition(names.POD_CONDITION)
    return not pod.spec.node_name or (ours is not None and ours.status == "False")


class Waiter(NamedTuple):
    """A workload in the queue, with what its pods add to the controller's word."""

    namespace: str
    workload: WaitingWorkload
    answer: Answer | None = None
    """None for a reader who may not list its pods."""
    gang_size: str = ""
    held_on: tuple[str, ...] = ()
    """The nodes on which room is held for it."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.workload.pod}"

    @property
    def reason(self) -> str:
        return self.answer.reason if self.answer else self.workload.reason

    @property
    def gang(self) -> str:
        """Such as `a gang of 3`, and empty for a pod that is in none."""
        count = len(self.workload.pods)
        if self.gang_size not in ("", str(count)):
            return f"{count} of a gang of {self.gang_size}"
        if self.reason == Reason.GANG_INCOMPLETE:
            return f"{count} of a gang, so far"
        return f"a gang of {count}" if self.workload.gang else ""


@dataclass(frozen=True)
class Around:
    """The objects beside the pods that bear on an answer. A reader leaves out what it may not read."""

    classes: Mapping[str, DeviceClass]
    namespaces: Mapping[str, KubeObject]
    deployments: Mapping[str, Unparsed]
    lacks_claim: Callable[[str], bool]


class Waiting:
    """Answers for the pods in a store, which is filled after this is made."""

    def __init__(self, pods: Store[Pod], around: Around) -> None:
        self._pods = pods
        self._around = around
        self._by_state = Index(pods, lambda pod: [_MAY_WAIT] if _may_wait(pod) else [])
        self._by_deployment = Index(pods, lambda pod: [deployment_key(pod)])
        self._told_by_gang = Index(pods, lambda pod: [answers.arriving_gang_of(pod)])

    def asks_for_gpus(self, pod: Pod) -> bool:
        if pod.spec.resource_claims or resource_names.asked_by(pod, self._around.classes):
            return True
        return bool(known_names.asking(pod.metadata.annotations))

    def pods(self) -> list[Pod]:
        """Those that wait for a GPU, in no order."""
        return list(filter(self.asks_for_gpus, self._by_state[_MAY_WAIT]))

    def by_namespace(self) -> Counter[str]:
        return Counter(pod.metadata.namespace for pod in self.pods())

    def own_answer(self, pod: Pod) -> Answer:
        """The answer for the pod, whatever its Deployment does."""
        around = self._around
        namespace = around.namespaces.get(pod.metadata.namespace)
        is_on = translating.is_on(namespace.metadata.labels, around.classes) if namespace else None
        answer = answers.answer_for(pod, around.classes, is_translated=is_on)
        if answer.reason == answers.UNSEEN:
            for told in self._told_by_gang[gangs.key_of(pod) or ""]:
                return answers.answer_for(told, around.classes)
        if answer.reason == answers.SCHEDULER:
            for alias, key in pod.claim_keys().items():
                if not key or around.lacks_claim(key):
                    return answers.for_missing_claim(alias, key)
        return answer

    def blocked_rollout(self, pod: Pod, answer: Answer) -> Answer | None:
        """The answer for its Deployment, if the pod waits for room and the old pods wait for it."""
        deployment = self._around.deployments.get(deployment_key(pod) or "")
        if deployment is None or not answer.lacks_room:
            return None
        revision, status = pod.metadata.labels[_REVISION], deployment.status or {}
        pods = [found for found in self._by_deployment[deployment.key] if not found.finished]
        is_newest = sum(p.metadata.labels[_REVISION] == revision for p in pods) >= status.get(
            "updatedReplicas", 0
        )
        bound = [p for p in pods if p.spec.node_name and not p.metadata.deletion_timestamp]
        old = [p for p in bound if p.metadata.labels[_REVISION] != revision and p.used_claim_keys()]
        if not (is_newest and old and rollouts.must_surge(deployment.spec, len(bound))):
            return None
        details = (
            f"{len(old)} of its old pods hold GPUs, and it ends none of them until a new one runs",
            rollouts.REMEDY,
        )
        return Answer("is waiting for its own old pods", "RolloutBlocked", details, False)

    def answer(self, pod: Pod) -> Answer:
        answer = self.own_answer(pod)
        if (rollout := self.blocked_rollout(pod, answer)) is None:
            return answer
        blocked = f"Deployment {deployment_key(pod)} {rollout.headline} ({rollout.reason})"
        details = (*answer.details, f"{blocked}: {'; '.join(rollout.details)}")
        return replace(answer, details=details, waiting_can_help=False)

    def line(self, published: Mapping[str, Standing]) -> list[InLine]:
        """The controller's order, brought up to date from the pods themselves.

        The order is published a second or so late, only for the first workloads of each namespace,
        and not at all while the controller is down.
        """
        waiting = {pod.key: pod for pod in self.pods()}
        current = filter(None, (_still_waiting(e, waiting) for e in standings.line_of(published)))
        entries = list(current)
        listed = {key for entry in entries for key in entry.pod_keys}
        rest = (pod for key, pod in waiting.items() if key not in listed)
        oldest_first = sorted(rest, key=lambda pod: (pod.metadata.created_at, pod.key))
        return [*entries, *map(_without_place, oldest_first)]

    def waiter(self, entry: InLine) -> Waiter:
        pods = list(filter(None, map(self._pods.get, entry.pod_keys)))
        if not pods:
            return Waiter(entry.namespace, entry.workload, held_on=_held_on(entry, ()))
        size = pods[0].metadata.annotations.get(names.GANG_SIZE, "").strip()
        answer, held_on = self.answer(pods[0]), _held_on(entry, pods)
        return Waiter(entry.namespace, entry.workload, answer, size[:8], held_on)


def _held_on(entry: InLine, pods: Iterable[Pod]) -> tuple[str, ...]:
    nodes = {found.record.node for found in holds.holds_of(pods)} | {entry.workload.node}
    return tuple(sorted(filter(None, nodes))) if entry.workload.holds else ()


def _still_waiting(entry: InLine, waiting: Mapping[str, Pod]) -> InLine | None:
    workload = entry.workload
    left: Sequence[str] = [name for name in workload.pods if f"{entry.namespace}/{name}" in waiting]
    if len(left) == len(workload.pods):
        return entry
    if not left:
        return None
    return entry._replace(
        workload=workload.model_copy(update={"pod": left[0], "gang": tuple(left)})
    )


def _without_place(pod: Pod) -> InLine:
    meta, suspended = pod.metadata, suspension.current(pod)
    since = (suspended and suspended.waits_since) or meta.creation_timestamp
    workload = WaitingWorkload(
        pod=meta.name,
        place=0,
        place_in_team=0,
        priority=pod.spec.priority,
        since=since.isoformat() if since else "",
        suspended=True if suspended else None,
    )
    return InLine(meta.namespace, workload)
