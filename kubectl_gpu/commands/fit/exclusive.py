"""What a JobSet or a LeaderWorkerSet adds to its pods when each group is to have a domain to itself."""

from collections.abc import Mapping

from controller.admission import translation
from gpu_core.api import gangs, topology
from gpu_core.k8s.objects import Requirement
from gpu_core.k8s.pod import LabelSelector, Pod, PodTerm
from kubectl_gpu.commands.fit.manifest import Json, PodSet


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


def _in_jobset(pod: Pod, pod_set: PodSet, number: int, of_set: Mapping[str, str]) -> Pod:
    jobs = pod_set.owner.tree["spec"].get("replicatedJobs") or ()
    job: Json = next((job for job in jobs if job.get("name") == pod_set.role), {})
    given = {**of_set, **translation.annotations_of(job.get("template") or {})}
    if not topology.is_exclusive_job(given):
        return pod
    each = max(1, pod_set.replicas // (job.get("replicas") or 1))
    name = f"{pod_set.owner.name}-{pod_set.role}-{number // each}"
    key = topology.JOBSET_EXCLUSIVE
    return _apart(pod, key, given[key], topology.JOBSET_JOB, name)


def _in_group(pod: Pod, pod_set: PodSet, number: int, of_set: Mapping[str, str]) -> Pod:
    group = pod.metadata.labels[gangs.LWS_GROUP]
    if label := of_set.get(topology.LWS_EXCLUSIVE):
        pod = _apart(pod, topology.LWS_EXCLUSIVE, label, gangs.LWS_GROUP, group)
    template = pod_set.owner.tree["spec"].get("leaderWorkerTemplate") or {}
    each = (template.get("subGroupPolicy") or {}).get("subGroupSize")
    if (
        (label := of_set.get(topology.LWS_SUBGROUP_EXCLUSIVE))
        and isinstance(each, int)
        and each > 0
    ):
        size = template.get("size") or 1
        first = 0 if pod_set.role == "leader" else size - pod_set.per_group
        subgroup = topology.subgroup_of(first + number % pod_set.per_group, size, each)
        name = f"{group}-{subgroup}"
        pod = _apart(pod, topology.LWS_SUBGROUP_EXCLUSIVE, label, topology.LWS_SUBGROUP, name)
    return pod


def with_its_domain(pod: Pod, pod_set: PodSet, number: int) -> Pod:
    """The set's pod of this number, as its owner's controller and webhook would leave it."""
    of_set = translation.annotations_of(pod_set.owner.tree)
    if pod_set.per_group:
        return _in_group(pod, pod_set, number, of_set)
    return _in_jobset(pod, pod_set, number, of_set) if pod_set.owner.kind == "JobSet" else pod
