"""The pods of a Deployment, a Job or the like, and what holds up the workload itself."""

from dataclasses import dataclass

from gpu_core.api import time_limits
from gpu_core.client import resources
from gpu_core.client.resources import Resource
from gpu_core.k8s.model import InputError, quoted
from gpu_core.k8s.objects import KubeObject, Unparsed
from gpu_core.k8s.pod import Pod
from kubectl_gpu.reading.waiters import selector_of
from kubectl_gpu.session import Session
from kubectl_gpu.views.answers import Answer

KINDS: dict[str, Resource[Unparsed]] = {
    "Deployment": resources.DEPLOYMENTS,
    "ReplicaSet": resources.REPLICA_SETS,
    "StatefulSet": resources.STATEFUL_SETS,
    "DaemonSet": resources.DAEMON_SETS,
    "Job": resources.JOBS,
}
_SHORT = {"po": "Pod", "deploy": "Deployment", "rs": "ReplicaSet", "sts": "StatefulSet"}
_SHORT |= {"ds": "DaemonSet"}
_REVISION = "deployment.kubernetes.io/revision"


def kind_and_name(target: str) -> tuple[str, str]:
    """Splits KIND/NAME, in any spelling that kubectl takes."""
    given, _, name = target.rpartition("/")
    word = given.lower().partition(".")[0] or "pod"
    kinds = {kind.lower() + end: kind for kind in ("Pod", *KINDS) for end in ("", "s")} | _SHORT
    if word not in kinds:
        raise InputError(f"{quoted(given)} is not a kind; write pod, deploy, job, sts, ds or rs")
    return kinds[word], name


@dataclass(frozen=True)
class Workload:
    """A Deployment, a Job or the like, with its pods."""

    kind: str
    item: Unparsed
    maker: Unparsed
    """What makes its new pods: the newest ReplicaSet of a Deployment, or else the object itself."""
    pods: list[Pod]
    out_of_time: list[Pod]
    """Those that have ended at their time limits, the last first."""


def _is_owned(item: KubeObject, *owners: KubeObject) -> bool:
    owner = item.metadata.owner
    return owner is not None and any(owner.uid == other.metadata.uid for other in owners)


async def read(session: Session, kind: str, item: Unparsed) -> Workload:
    client, namespace, makers = session.client, item.metadata.namespace, [item]
    labels = selector_of(item)
    if kind == "Deployment":
        sets, _ = await client.list(resources.REPLICA_SETS, namespace=namespace, labels=labels)
        makers = [found for found in sets if _is_owned(found, item)] or makers
    pods, _ = await client.list(resources.PODS, namespace=namespace, labels=labels)
    # Revisions are numbers, so the longest text is the highest.
    revisions = [maker.metadata.annotations.get(_REVISION, "") for maker in makers]
    newest = makers[revisions.index(max(revisions, key=lambda text: (len(text), text)))]
    own = [pod for pod in pods if _is_owned(pod, *makers)]
    ended = sorted(filter(time_limits.has_run_out, own), key=lambda pod: -pod.metadata.created_at)
    return Workload(kind, item, newest, [pod for pod in own if not pod.finished], ended)


async def refusal(session: Session, workload: Workload) -> Answer | None:
    """Why it has fewer pods than it wants, if they are refused as they are made."""
    spec, status, maker = workload.item.spec, workload.item.status or {}, workload.maker
    if spec.get("suspend"):
        return Answer("is suspended", "Suspended", ("its queue, or its owner, has to resume it",))
    wanted = maker.spec.get("replicas", status.get("desiredNumberScheduled", 0))
    if workload.kind == "Job":
        is_over = any(c["status"] == "True" for c in status.get("conditions") or ())
        left = spec.get("completions", spec["parallelism"]) - status.get("succeeded", 0)
        wanted = 0 if is_over else min(spec["parallelism"], left)
    if sum(_is_owned(pod, maker) for pod in workload.pods) >= wanted:
        return None
    fields = f"involvedObject.uid={maker.metadata.uid},reason=FailedCreate"
    namespace = maker.metadata.namespace
    events, _ = await session.client.list(resources.EVENTS, namespace=namespace, fields=fields)
    if not events:
        return None
    last = max(events, key=lambda event: str(event.last_timestamp))
    return Answer("cannot make its pods", "FailedCreate", (last.message,))
