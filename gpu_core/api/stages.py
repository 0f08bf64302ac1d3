"""Owners that make a gang in stages: some of its pods only once the first are bound, or ready.

A JobSet does so under exclusive placement, `dependsOn` or `InOrder`, and a LeaderWorkerSet under
exclusive placement or `LeaderReady`. This module foretells those late pods from the owner's spec.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import Field

from gpu_core import names
from gpu_core.api import gangs, topology
from gpu_core.k8s.model import Record
from gpu_core.k8s.objects import KubeObject, Metadata
from gpu_core.k8s.pod import Named

Json = dict[str, Any]

LWS_NAME = "leaderworkerset.sigs.k8s.io/name"
JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"
JOB_INDEX = "batch.kubernetes.io/job-completion-index"
"""A label and an annotation."""
_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
_JOBS_IN_THE_SET = "jobset.sigs.k8s.io/global-replicas"


class SubGroupPolicy(Record):
    """How a LeaderWorkerSet divides each group."""

    sub_group_size: int = 0


class LeaderWorkerTemplate(Record):
    """One group of a LeaderWorkerSet."""

    size: int = 1
    worker_template: Json = Field(default_factory=dict)
    sub_group_policy: SubGroupPolicy | None = None


class LeaderWorkerSetSpec(Record):
    """What a LeaderWorkerSet makes, and in which order."""

    startup_policy: str = ""
    leader_worker_template: LeaderWorkerTemplate = LeaderWorkerTemplate()


class LeaderWorkerSet(KubeObject):
    """Groups of pods, each with a leader."""

    spec: LeaderWorkerSetSpec = LeaderWorkerSetSpec()


class JobSpec(Record):
    """The pods of one Job."""

    parallelism: int = 1
    completions: int | None = None
    template: Json = Field(default_factory=dict)

    @property
    def at_once(self) -> int:
        return (
            self.parallelism
            if self.completions is None
            else min(self.parallelism, self.completions)
        )


class UncountedPods(Record):
    """Pods that have ended, and are about to be added to a Job's counts."""

    succeeded: tuple[str, ...] = ()


class JobStatus(Record):
    """How far a Job has got."""

    succeeded: int = 0
    uncounted_terminated_pods: UncountedPods = UncountedPods()


class Job(KubeObject):
    """A Job, or the template of one."""

    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()

    @property
    def succeeded(self) -> int:
        """How many of its pods have, whether or not they still exist."""
        return self.status.succeeded + len(self.status.uncounted_terminated_pods.succeeded)


class ReplicatedJob(Record):
    """Some Jobs of a JobSet."""

    name: str
    replicas: int = 1
    depends_on: tuple[Named, ...] = ()
    template: Job = Job()


class StartupPolicy(Record):
    """Whether a JobSet makes its Jobs one after the other."""

    startup_policy_order: str = ""


class JobSetSpec(Record):
    """What a JobSet makes, and in which order."""

    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    startup_policy: StartupPolicy | None = None


class JobSet(KubeObject):
    """Jobs that run together."""

    spec: JobSetSpec = JobSetSpec()


class LatePod(NamedTuple):
    """A pod that its owner has yet to make."""

    name: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    """With `labels`: what its owner adds to the template's."""
    template: Json | None
    """None if the owner cannot be read. It is then taken to be like the pod that is there."""


def is_of_a_set(meta: Metadata) -> bool:
    """Whether the pod's owner is of a kind that may make its gang in stages."""
    return names.GANG_SIZE in meta.annotations and (
        LWS_NAME in meta.labels or JOBSET_NAME in meta.labels
    )


def _is_first_of_its_job(meta: Metadata) -> bool:
    return meta.labels.get(JOB_INDEX, meta.annotations.get(JOB_INDEX, "0")) == "0"


def seat_of(meta: Metadata) -> str:
    """Equal for those pods of a gang that could take each other's room. Empty for no such owner."""
    labels = meta.labels
    if LWS_NAME in labels and labels.get(_WORKER_INDEX, "0") != "0":
        return f"worker:{labels.get(topology.LWS_SUBGROUP, '')}"
    if JOBSET_NAME in labels:
        leads = topology.is_exclusive_job(meta.annotations) and _is_first_of_its_job(meta)
        return f"{'first' if leads else 'other'}:{labels.get(topology.JOBSET_JOB, '')}"
    return ""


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


def late_workers(leader: Metadata, owner: LeaderWorkerSet | None, size: int) -> Iterator[LatePod]:
    """The workers that wait for this leader. `size` is its gang's."""
    is_staged = topology.LWS_EXCLUSIVE in leader.annotations
    template, each = None, 0
    if owner:
        group = owner.spec.leader_worker_template
        is_staged |= owner.spec.startup_policy == "LeaderReady"
        template, size = group.worker_template, min(group.size, gangs.MAX_SIZE)
        each = group.sub_group_policy.sub_group_size if group.sub_group_policy else 0
    if (
        seat_of(leader)
        or not is_staged
        or not (template is None or is_in_gang_of(template, leader))
    ):
        return
    kept = _only(leader.annotations, topology.LWS_EXCLUSIVE, topology.LWS_SUBGROUP_EXCLUSIVE)
    for index in range(1, size):
        labels = _of_project(leader.labels, "leaderworkerset.") | {_WORKER_INDEX: str(index)}
        if each > 0:
            subgroup = topology.subgroup_of(index, size, each)
            labels[topology.LWS_SUBGROUP] = _key(f"{leader.name}/{subgroup}")
        yield LatePod(f"{leader.name}-{index}", labels, kept, template)


def _followers(first: Metadata, size: int) -> Iterator[LatePod]:
    """With no JobSet to read, its Jobs are taken to be of one size."""
    jobs = first.labels.get(_JOBS_IN_THE_SET, "1")
    count = size // max(1, int(jobs)) if jobs.isascii() and jobs.isdigit() else size
    if topology.is_exclusive_job(first.annotations) and _is_first_of_its_job(first):
        for index in range(1, count):
            yield LatePod(f"{first.name}-{index}", {JOB_INDEX: str(index)}, {}, None)


def _late_jobs(owner: JobSet, members: set[str]) -> set[str]:
    """The replicated Jobs that wait for some of the gang. One can depend only on earlier ones."""
    policy, late = owner.spec.startup_policy, set[str]()
    is_in_order, any_before = bool(policy and policy.startup_policy_order == "InOrder"), False
    for job in owner.spec.replicated_jobs:
        depends = any(other.name in members or other.name in late for other in job.depends_on)
        if depends or (is_in_order and any_before):
            late.add(job.name)
        any_before |= job.name in members
    return late


def _of_jobset(meta: Metadata, owner: JobSet) -> Iterator[LatePod]:
    jobs = [j for j in owner.spec.replicated_jobs if is_in_gang_of(j.template.spec.template, meta)]
    late, common = (
        _late_jobs(owner, {job.name for job in jobs}),
        _of_project(meta.labels, "jobset."),
    )
    for job in jobs:
        given = {**owner.metadata.annotations, **job.template.metadata.annotations}
        kept = _only(given, topology.JOBSET_EXCLUSIVE, topology.JOBSET_BY_NODE_SELECTOR)
        indexes = range(0 if job.name in late else 1, job.template.spec.at_once)
        if not indexes or not (job.name in late or topology.is_exclusive_job(kept)):
            continue
        for replica in range(job.replicas):
            name = f"{owner.metadata.name}-{job.name}-{replica}"
            labels = common | {topology.JOBSET_JOB: _key(f"{meta.namespace}/{name}")}
            for index in indexes:
                own = labels | {JOB_INDEX: str(index)}
                yield LatePod(f"{name}-{index}", own, kept, job.template.spec.template)


def late_job_pods(meta: Metadata, owner: JobSet | None, size: int) -> Iterator[LatePod]:
    """The pods of this one's gang that its JobSet makes only once others have started."""
    late = _of_jobset(meta, owner) if owner else _followers(meta, size)
    return itertools.islice(late, gangs.MAX_SIZE)
