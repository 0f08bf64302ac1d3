"""Jobs, JobSets and LeaderWorkerSets, cut down to the fields that gangs depend on."""

from typing import Any

from pydantic import Field

from gpu_core.k8s.model import Record
from gpu_core.k8s.objects import KubeObject
from gpu_core.k8s.pod import Named

Json = dict[str, Any]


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
