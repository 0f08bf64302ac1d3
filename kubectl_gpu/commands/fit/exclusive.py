"""What a JobSet or a LeaderWorkerSet adds to its pods when each group is to have a domain to itself."""

from typing import Any

from gpu_core.api import gangs, topology
from gpu_core.k8s.jobs import JobSet, LeaderWorkerSet
from gpu_core.k8s.model import parse
from gpu_core.k8s.objects import Requirement
from gpu_core.k8s.pod import LabelSelector, Pod, PodTerm
from kubectl_gpu.commands.fit.manifest import PodSet

Set = JobSet | LeaderWorkerSet


def _apart(pod: Pod, annotation: str, node_label: str, pod_label: str, group: str) -> Pod:
    """The pod in this group, kept from the domains of all others."""
    others = (
        Requirement(key=pod_label, operator="Exists"),
        Requirement(key=pod_label, operator="NotIn", values=(group,)),
    )
    term = PodTerm(
        label_selector=LabelSelector(match_expressions=others),
        # JobSet keeps other namespaces' Jobs away too.
        namespace_selector=LabelSelector() if pod_label == topology.JOBSET_JOB else None,
        topology_key=node_label,
    )
    meta, affinity = pod.metadata, pod.spec.affinity
    repelled = affinity.pod_anti_affinity
    repelled = repelled.model_copy(update={"required": (*repelled.required, term)})
    affinity = affinity.model_copy(update={"pod_anti_affinity": repelled})
    labels, annotations = {pod_label: group}, {annotation: node_label}
    marked = {"labels": meta.labels | labels, "annotations": meta.annotations | annotations}
    spec = pod.spec.model_copy(update={"affinity": affinity})
    return pod.model_copy(update={"metadata": meta.model_copy(update=marked), "spec": spec})


def _in_jobset(pod: Pod, pod_set: PodSet, number: int, owner: JobSet) -> Pod:
    job = next((job for job in owner.spec.replicated_jobs if job.name == pod_set.role), None)
    if job is None:
        return pod
    given = {**owner.metadata.annotations, **job.template.metadata.annotations}
    if not topology.is_exclusive_job(given):
        return pod
    name = f"{pod_set.owner.name}-{job.name}-{number // max(1, job.template.spec.at_once)}"
    key = topology.JOBSET_EXCLUSIVE
    return _apart(pod, key, given[key], topology.JOBSET_JOB, name)


def _in_group(pod: Pod, pod_set: PodSet, number: int, owner: LeaderWorkerSet) -> Pod:
    group, of_set = pod.metadata.labels[gangs.LWS_GROUP], owner.metadata.annotations
    if label := of_set.get(topology.LWS_EXCLUSIVE):
        pod = _apart(pod, topology.LWS_EXCLUSIVE, label, gangs.LWS_GROUP, group)
    template = owner.spec.leader_worker_template
    each = template.sub_group_policy.sub_group_size if template.sub_group_policy else 0
    if (label := of_set.get(topology.LWS_SUBGROUP_EXCLUSIVE)) and each > 0:
        first = 0 if pod_set.role == "leader" else template.size - pod_set.per_group
        subgroup = topology.subgroup_of(first + number % pod_set.per_group, template.size, each)
        name = f"{group}-{subgroup}"
        pod = _apart(pod, topology.LWS_SUBGROUP_EXCLUSIVE, label, topology.LWS_SUBGROUP, name)
    return pod


def _without_nulls(part: Any) -> Any:
    """The API server drops a field with no value. An annotation with none is a mistake."""
    if isinstance(part, list):
        return list(map(_without_nulls, part))
    if not isinstance(part, dict):
        return part
    kept = ((key, value) for key, value in part.items() if value is not None)
    return {key: value if key == "annotations" else _without_nulls(value) for key, value in kept}


def owner_of(pod_set: PodSet) -> Set | None:
    """Raises InputError for one with a field of the wrong type."""
    item = pod_set.owner
    tree = _without_nulls({key: item.tree.get(key) for key in ("metadata", "spec")})
    if pod_set.per_group:
        return parse(LeaderWorkerSet, tree, item.where)
    return parse(JobSet, tree, item.where) if item.kind == "JobSet" else None


def with_its_domain(pod: Pod, pod_set: PodSet, number: int, owner: Set | None) -> Pod:
    """The set's pod of this number, as its owner's controller and webhook would leave it."""
    if isinstance(owner, LeaderWorkerSet):
        return _in_group(pod, pod_set, number, owner)
    return _in_jobset(pod, pod_set, number, owner) if owner else pod
