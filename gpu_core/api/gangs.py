"""How pods say that they start together."""

import re
from collections.abc import Mapping
from typing import Literal

from pydantic import ValidationError

from gpu_core import names
from gpu_core.api.topology import Topology
from gpu_core.k8s.model import InputError, Record, quoted
from gpu_core.k8s.objects import KubeObject, Metadata
from gpu_core.k8s.pod import Pod, PodClaim

MAX_SIZE = 1024

LWS_GROUP = "leaderworkerset.sigs.k8s.io/group-key"
_LWS_REVISION = "leaderworkerset.sigs.k8s.io/template-revision-hash"
JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"
_JOBSET = ("jobset.sigs.k8s.io/jobset-uid", JOBSET_NAME)
_JOBSET_ATTEMPT = "jobset.sigs.k8s.io/restart-attempt"
_JOB = "batch.kubernetes.io/controller-uid"
_STATEFUL_POD = "statefulset.kubernetes.io/pod-name"
# By the label that each controller gives its pods: how the name of its kind ends.
_MAKERS = {
    "training.kubeflow.org/job-name": "Job",
    "ray.io/cluster": "RayCluster",
    _JOB: "Job",
    _STATEFUL_POD: "StatefulSet",
    "pod-template-hash": "ReplicaSet",
}
_RESTORED = "velero.io/restore-name"


class GangPolicy(Record):
    """How many of a PodGroup's pods must start together."""

    min_count: int = 1


class SchedulingPolicy(Record):
    """Whether a PodGroup is a gang."""

    gang: GangPolicy | None = None


class TopologyConstraint(Record):
    """A node label of which all of a PodGroup's nodes have the same value."""

    key: str


class SchedulingConstraints(Record):
    """Where a PodGroup's pods may go."""

    topology: tuple[TopologyConstraint, ...] = ()


class PodGroupSpec(Record):
    """What a PodGroup asks of the scheduler."""

    scheduling_policy: SchedulingPolicy = SchedulingPolicy()
    scheduling_constraints: SchedulingConstraints | None = None
    parent_composite_pod_group_name: str | None = None
    resource_claims: tuple[PodClaim, ...] = ()
    """A pod's claim with an equal entry is reserved for the group, and not for the pod."""


class PodGroup(KubeObject):
    """Kubernetes' own object for pods that are scheduled together."""

    spec: PodGroupSpec = PodGroupSpec()

    def topology(self) -> Topology:
        """Raises InputError for a domain that we could not keep to, and kube-scheduler would."""
        constraints = self.spec.scheduling_constraints or SchedulingConstraints()
        if self.spec.parent_composite_pod_group_name:
            raise InputError(
                f"PodGroup {self.key}: parentCompositePodGroupName is not supported for pods with "
                "GPUs; put them all in one PodGroup"
            )
        if constraints.topology and self.spec.scheduling_policy.gang is None:
            raise InputError(
                f"PodGroup {self.key}: schedulingConstraints.topology is honoured only for a gang; "
                "give it schedulingPolicy.gang"
            )
        return Topology(required=tuple(sorted(rule.key for rule in constraints.topology)))


class GangStart(Record):
    """That a pod got its GPUs in a gang which had started whole.

    It is the message of one of the pod's conditions, which tenants cannot write.
    """

    version: Literal[1] = 1
    gang: str
    pods: int
    """How many started together."""

    @classmethod
    def of(cls, pod: Pod) -> "GangStart | None":
        """One that cannot be read counts as none, which only costs a replacement its head start."""
        if (condition := pod.condition(names.GANG_CONDITION)) is None:
            return None
        try:
            return cls.model_validate_json(condition.message)
        except ValidationError:
            return None


def _jobset_labels(labels: Mapping[str, str]) -> dict[str, str]:
    found = next((name for name in _JOBSET if name in labels), None)
    return (
        {found: labels[found], _JOBSET_ATTEMPT: labels.get(_JOBSET_ATTEMPT, "0")} if found else {}
    )


def _maker(meta: Metadata) -> str | None:
    """The workload that made the pod. Its labels tell where its owner does not.

    A restored pod has no owner at first, and a virtual cluster gives all its pods the same.
    """
    labels, owner = meta.labels, meta.owner
    found = [label for label in _MAKERS if label in labels]
    if not found or (owner and any(owner.kind.endswith(_MAKERS[label]) for label in found)):
        return f"owner:{owner.uid}" if owner else None
    if found[0] == _JOB:
        return f"owner:{labels[_JOB]}"
    name = labels[found[0]]
    return f"{found[0]}:{name.rpartition('-')[0] if found[0] == _STATEFUL_POD else name}"


def _annotated_gang(meta: Metadata) -> str | None:
    labels = meta.labels
    if name := labels.get(names.GANG):
        return f"label:{name}"
    if group := labels.get(LWS_GROUP):
        # In a rolling update the new leader may come while the old workers still run.
        return ":".join(filter(None, ("lws", group, labels.get(_LWS_REVISION))))
    if jobset := _jobset_labels(labels):
        return f"jobset:{':'.join(jobset.values())}"
    return _maker(meta)


def pod_group_key(pod: Pod) -> str | None:
    group = pod.spec.scheduling_group
    return f"{pod.metadata.namespace}/{group.pod_group_name}" if group else None


def key_of_group(group_key: str) -> str:
    return f"{group_key}:podgroup"


def key_of(pod: Pod) -> str | None:
    """Equal for the pods of one gang, or of one PodGroup. Its colon keeps it apart from pods' keys."""
    meta = pod.metadata
    if names.GANG_SIZE in meta.annotations:
        name = _annotated_gang(meta)
        return name and f"{meta.namespace}/{name}"
    group_key = pod_group_key(pod)
    return group_key and key_of_group(group_key)


def annotated_size(meta: Metadata, where: str) -> int | None:
    """Raises InputError for a size that is none, or for a pod that no other could be matched with."""
    text = meta.annotations.get(names.GANG_SIZE)
    if text is None:
        return None
    if not re.fullmatch(r"[0-9]{1,4}", text.strip()) or not 1 <= int(text) <= MAX_SIZE:
        raise InputError(
            f"{where}: annotation {names.GANG_SIZE}: {quoted(text)} is not a whole number from 1 "
            f'to {MAX_SIZE}; write the number of pods with GPUs, as "4"'
        )
    # A pod that is being restored waits until its owner adopts it.
    if int(text) > 1 and _annotated_gang(meta) is None and _RESTORED not in meta.labels:
        raise InputError(
            f"{where}: it has the annotation {names.GANG_SIZE} and no owner; give all the gang's "
            f"pods the same label {names.GANG}"
        )
    return int(text)


def run_selector(pod: Pod) -> dict[str, str]:
    """The labels of all the pods of this run of a Job or JobSet. Empty for other pods."""
    labels = pod.metadata.labels
    jobset = _jobset_labels(labels)
    if _JOBSET[0] in jobset:
        return jobset
    return {_JOB: labels[_JOB]} if _JOB in labels else {}
