"""Owners that make a gang in stages: some of its pods only once the first are bound, or ready.

A JobSet does so under exclusive placement, `dependsOn` or `InOrder`, and a LeaderWorkerSet under
exclusive placement or `LeaderReady`. This module foretells those late pods from the owner's spec.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpu_core import names
from gpu_core.api import gangs, topology
from gpu_core.k8s.jobs import JobSet, LeaderWorkerSet, ReplicatedJob
from gpu_core.k8s.objects import Metadata

Json = dict[str, Any]

LWS_NAME = "leaderworkerset.sigs.k8s.io/name"
JOB_INDEX = "batch.kubernetes.io/job-completion-index"
"""A label and an annotation."""
_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
_REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
_JOBS_IN_THE_SET = "jobset.sigs.k8s.io/global-replicas"
_JOBS_OF_ITS_NAME = "jobset.sigs.k8s.io/replicatedjob-replicas"


class LatePods(NamedTuple):
    """Pods with one seat, which their owner has yet to make."""

    name: str
    """Of one of them."""
    pods: int
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    """With `labels`: what their owner adds to the template's."""
    template: Json | None
    """None if the owner cannot be read. They are then taken to be like the pod that is there."""


def is_of_a_set(meta: Metadata) -> bool:
    """Whether the pod's owner is of a kind that may make its gang in stages."""
    return names.GANG_SIZE in meta.annotations and (
        LWS_NAME in meta.labels or gangs.JOBSET_NAME in meta.labels
    )


def _is_first_of_its_job(meta: Metadata) -> bool:
    return meta.labels.get(JOB_INDEX, meta.annotations.get(JOB_INDEX, "0")) == "0"


def seat_of(meta: Metadata) -> str:
    """Equal for those pods of a gang that could take each other's room. Empty if none is ever late."""
    labels = meta.labels
    if LWS_NAME in labels and labels.get(_WORKER_INDEX, "0") != "0":
        is_exclusive = topology.LWS_SUBGROUP_EXCLUSIVE in meta.annotations
        return f"worker:{labels.get(topology.LWS_SUBGROUP) if is_exclusive else ''}"
    if gangs.JOBSET_NAME in labels and topology.is_exclusive_job(meta.annotations):
        role = "first" if _is_first_of_its_job(meta) else "follower"
        return f"{role}:{labels.get(topology.JOBSET_JOB)}"
    return f"job:{labels.get(_REPLICATED_JOB)}" if gangs.JOBSET_NAME in labels else ""


def is_in_gang_of(template: Json, meta: Metadata) -> bool:
    """Whether a template of the same owner makes members of this pod's gang."""
    of_template = template.get("metadata") or {}
    size = (of_template.get("annotations") or {}).get(names.GANG_SIZE)
    name = (of_template.get("labels") or {}).get(names.GANG)
    return size is not None and name == meta.labels.get(names.GANG)


def _key(text: str) -> str:
    """As both controllers make the labels that tell a Job or a subgroup."""
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


def _only(given: Mapping[str, str], *keys: str) -> dict[str, str]:
    return {key: given[key] for key in keys if key in given}


def _of_project(labels: Mapping[str, str], domain: str) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key.startswith(domain)}


def late_workers(leader: Metadata, owner: LeaderWorkerSet | None, size: int) -> Iterator[LatePods]:
    """The workers that wait for this leader. `size` is its gang's."""
    is_staged = topology.LWS_EXCLUSIVE in leader.annotations
    template, each = None, 0
    if owner:
        group = owner.spec.leader_worker_template
        is_staged |= owner.spec.startup_policy == "LeaderReady"
        template, size = group.worker_template, min(group.size, gangs.MAX_SIZE)
        each = group.sub_group_policy.sub_group_size if group.sub_group_policy else 0
    if not is_staged or not (template is None or is_in_gang_of(template, leader)):
        return
    kept = _only(leader.annotations, topology.LWS_EXCLUSIVE, topology.LWS_SUBGROUP_EXCLUSIVE)
    labels = _of_project(leader.labels, "leaderworkerset.") | {_WORKER_INDEX: "1"}
    if each <= 0 or topology.LWS_SUBGROUP_EXCLUSIVE not in kept:
        yield LatePods(f"{leader.name}-1", size - 1, labels, kept, template)
        return
    subgroups = Counter(topology.subgroup_of(index, size, each) for index in range(1, size))
    for subgroup, count in subgroups.items():
        own = labels | {topology.LWS_SUBGROUP: _key(f"{leader.name}/{subgroup}")}
        yield LatePods(f"{leader.name}-1", count, own, kept, template)


def _followers(first: Metadata, owner: JobSet | None, size: int) -> LatePods:
    """The rest of an exclusive Job. With no JobSet to read, its Jobs are taken to be of one size."""
    labels = _of_project(first.labels, "jobset.") | {JOB_INDEX: "1"}
    kept, name = _only(first.annotations, topology.JOBSET_EXCLUSIVE), f"{first.name}-1"
    for job in owner.spec.replicated_jobs if owner else ():
        if job.name == first.labels.get(_REPLICATED_JOB):
            spec = job.template.spec
            return LatePods(name, spec.at_once - 1, labels, kept, spec.template)
    jobs = first.labels.get(_JOBS_IN_THE_SET) or first.labels.get(_JOBS_OF_ITS_NAME, "")
    count = size // max(1, int(jobs)) if jobs.isascii() and jobs.isdigit() else size
    return LatePods(name, count - 1, labels, kept, None)


def _late_jobs(meta: Metadata, owner: JobSet) -> Iterator[ReplicatedJob]:
    """The gang's replicated Jobs that wait for others of it. One can depend only on earlier ones."""
    policy, awaited = owner.spec.startup_policy, set[str]()
    is_in_order = bool(policy and policy.startup_policy_order == "InOrder")
    for job in owner.spec.replicated_jobs:
        is_member = is_in_gang_of(job.template.spec.template, meta)
        is_late = any(other.name in awaited for other in job.depends_on) or (
            is_in_order and awaited
        )
        if is_member and is_late:
            yield job
        if is_member or is_late:
            awaited.add(job.name)


def _of_late_job(meta: Metadata, owner: JobSet, job: ReplicatedJob) -> Iterator[LatePods]:
    given = {**owner.metadata.annotations, **job.template.metadata.annotations}
    kept = _only(given, topology.JOBSET_EXCLUSIVE, topology.JOBSET_BY_NODE_SELECTOR)
    spec = job.template.spec
    for replica in range(job.replicas if spec.at_once else 0):
        name = f"{owner.metadata.name}-{job.name}-{replica}"
        labels = _of_project(meta.labels, "jobset.") | {_REPLICATED_JOB: job.name, JOB_INDEX: "0"}
        labels[topology.JOBSET_JOB] = _key(f"{meta.namespace}/{name}")
        if not topology.is_exclusive_job(kept):
            yield LatePods(f"{name}-0", job.replicas * spec.at_once, labels, kept, spec.template)
            return
        yield LatePods(f"{name}-0", 1, labels, kept, spec.template)
        yield LatePods(
            f"{name}-1", spec.at_once - 1, labels | {JOB_INDEX: "1"}, kept, spec.template
        )


def late_job_pods(meta: Metadata, owner: JobSet | None, size: int) -> Iterator[LatePods]:
    """The pods that wait for this one of a JobSet: the rest of its Job, and the gang's later Jobs."""
    if topology.is_exclusive_job(meta.annotations) and _is_first_of_its_job(meta):
        yield _followers(meta, owner, size)
    if owner:
        for job in _late_jobs(meta, owner):
            yield from _of_late_job(meta, owner, job)
