"""Cuts pods down before they are kept. Most pods have no GPU, and little of them is ever read."""

import functools

from gpu_core import names
from gpu_core.api import autoscaler, resource_names, stages, topology
from gpu_core.k8s import pod_resources
from gpu_core.k8s.objects import Metadata, Owner
from gpu_core.k8s.pod import Container, Pod, PodSpec, PodStatus, Resources

_PHASES = {phase: PodStatus(phase=phase) for phase in ("Pending", "Running")}
_MARKS = (*autoscaler.POD_MARKS, names.UNTRACKED)
_ABOUT_GANGS = (*topology.OTHERS_ANNOTATIONS, stages.JOB_INDEX)
_OF_A_JOB = (names.JOB_FINALIZER,)


def is_ours(pod: Pod) -> bool:
    """Whether the controller may have to do anything for the pod, beyond counting its room."""
    if pod.spec.resource_claims or pod.gated or pod.status.extended_resource_claim_status:
        return True
    if names.MAX_RUNTIME in pod.metadata.annotations:
        return True
    asked = (
        name for c in pod.spec.all_containers() for name in c.resources.requests if "/" in name
    )
    return not pod.spec.node_name and any(map(resource_names.may_be_gpu_resource, asked))


def _marks(pod: Pod) -> dict[str, str]:
    annotations = pod.metadata.annotations
    return {name: annotations[name] for name in _MARKS if name in annotations}


def _with_own_annotations(pod: Pod) -> Pod:
    annotations = pod.metadata.annotations
    kept = {name: text for name, text in annotations.items() if name.startswith(names.GROUP)}
    kept |= _marks(pod)
    kept |= {name: annotations[name] for name in _ABOUT_GANGS if name in annotations}
    if len(kept) == len(annotations):
        return pod
    return pod.model_copy(
        update={"metadata": pod.metadata.model_copy(update={"annotations": kept})}
    )


@functools.lru_cache(maxsize=64)
def _owned_by(kind: str) -> tuple[Owner, ...]:
    return (Owner(kind=kind, name="", uid="", controller=True),)


def _status(pod: Pod) -> PodStatus:
    status = pod.status
    if pod.spec.active_deadline_seconds is not None:
        return PodStatus(phase=status.phase, start_time=status.start_time)
    return _PHASES.get(status.phase) or PodStatus(phase=status.phase)


def trim(pod: Pod) -> Pod:
    """A pod with no GPU keeps what PlacedPod reads, with its requests added up."""
    if is_ours(pod):
        return _with_own_annotations(pod)
    meta, spec = pod.metadata, pod.spec
    totals = {
        name: f"{amount}m" if name == "cpu" else str(amount)
        for name, amount in pod_resources.requests_of(pod)
    }
    ports = tuple(p for c in spec.lasting_containers() for p in c.ports if p.host_port)
    return Pod(
        metadata=Metadata(
            name=meta.name,
            namespace=meta.namespace,
            uid=meta.uid,
            resource_version=meta.resource_version,
            deletion_timestamp=meta.deletion_timestamp,
            labels=meta.labels,
            annotations=_marks(pod),
            owner_references=_owned_by(meta.owner.kind) if meta.owner else (),
            finalizers=_OF_A_JOB if names.JOB_FINALIZER in meta.finalizers else (),
        ),
        spec=PodSpec(
            node_name=spec.node_name,
            priority=spec.priority,
            scheduling_group=spec.scheduling_group,
            termination_grace_period_seconds=spec.termination_grace_period_seconds,
            active_deadline_seconds=spec.active_deadline_seconds,
            resources=Resources(requests=totals),
            containers=(Container(name="all", ports=ports),) if ports else (),
            affinity=spec.affinity,
        ),
        status=_status(pod),
    )
