"""Replays a trace with its arrival times and durations, through the controller's own cycle.

Pods start the moment that they are admitted. An evicted pod takes its grace period to end, and its
owner makes another at once. One that reaches its time limit takes as long, and has no successor.
"""

import enum
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from controller.engine import (
    Admit,
    Engine,
    Eviction,
    EvictionReason,
    Lookups,
    MakeRoom,
    Membership,
    NodeState,
    PlacedPod,
    Plan,
    PodClaims,
    Rank,
    SchedulingKey,
    Scorer,
    Team,
    Tuning,
    Workload,
    ceiling_of,
    user_label_of,
)
from gpu_core import names
from gpu_core.api import time_limits
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, Metadata, Owner
from gpu_core.k8s.pod import Container, Pod, PodClaim, PodSpec, Resources
from gpu_core.runtime.steps import Steps
from kubectl_gpu.commands.simulate import trace
from kubectl_gpu.commands.simulate.trace import TimedPod

GRACE_SECONDS = 30


@dataclass(frozen=True)
class Method:
    """The settings and the teams of one replay."""

    tuning: Tuning = field(default_factory=Tuning)
    teams: Sequence[Team] = ()
    restarts: bool = False
    """An evicted pod begins again. Otherwise it goes on from where it was, as from a checkpoint."""
    until: float = math.inf


class Ending(enum.Enum):
    """How a job has ended."""

    DONE = enum.auto()
    TIMED_OUT = enum.auto()
    REFUSED = enum.auto()
    """It asked for more time than its budget allows, and so never had a pod."""


@dataclass
class Job:
    """One row of the trace, through all the pods that it has."""

    row: TimedPod
    name: str
    seconds_left: float
    queued_at: float = 0
    waited_seconds: float = 0
    """Before each of its starts, added up."""
    started_at: float | None = None
    teams: tuple[str, ...] = ()
    """The budgets that it counts for, from the root down."""
    ran_seconds: float = 0
    """Until its last pods stopped, added up."""
    time_limit: float | None = None
    """Of each of its pods: its own, or else its budget's."""
    told: list[float] = field(default_factory=list)
    """The planned starts that its present pods have been given, in order."""
    ending: Ending | None = None
    keys: list[str] = field(default_factory=list)
    """Of the pods that it has now."""

    @property
    def is_done(self) -> bool:
        return self.ending is Ending.DONE

    @property
    def gpus(self) -> float:
        """Over all the pods of a gang."""
        return self.row.gang_size * self.row.pod.gpu_milli / 1000


@dataclass
class Outcome:
    """What happened in a replay."""

    jobs: list[Job] = field(default_factory=list)
    evictions: Counter[EvictionReason] = field(default_factory=Counter)
    slack_seconds: list[float] = field(default_factory=list)
    """For each start time that was given, how much earlier the start came. Below 0 it was missed."""
    busy_gpu_seconds: float = 0
    lost_gpu_seconds: float = 0
    """What the evicted pods had run for since their last start."""
    seconds: float = 0


class Replay(Lookups):
    """Plays the pods' owners and the kubelets around an engine, from one event to the next."""

    def __init__(
        self,
        nodes: Iterable[NodeState],
        scorer: Scorer,
        method: Method,
        cpu: Callable[[], float] = lambda: 0,
    ) -> None:
        self.engine = Engine.offline(scorer, nodes, method.tuning, self, cpu)
        self.snapshot = self.engine.state.snapshot
        self.engine.state.teams.set(method.teams)
        self.now = 0.0
        self.outcome = Outcome()
        self.jobs: dict[str, Job] = {}
        """By the key of each pod that they have now."""
        self._method = method
        self._placed: dict[str, tuple[Workload, Plan]] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()

    def _at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._serials), action))

    def add(self, row: TimedPod) -> None:
        job = Job(row, f"job-{len(self.outcome.jobs)}", row.seconds)
        self.outcome.jobs.append(job)
        self._at(row.arrives_at, lambda: self._arrive(job))

    def replacement_of(self, placed: PlacedPod) -> Steps[Workload | None]:
        yield
        return self._placed[placed.key][0]

    def workload_for(self, job: Job) -> Workload:
        """Makes the job's next pod."""
        name, namespace = f"{job.name}-{next(self._serials):09}", job.row.namespace
        demand = trace.in_namespace(job.row.pod.demand, namespace)
        requests = {"cpu": f"{demand.node.cpu_milli}m", "memory": str(demand.node.ram_bytes)}
        teams, limit = self.engine.state.teams, job.time_limit
        user_label = user_label_of(teams.of(namespace))
        metadata = Metadata(
            name=name,
            namespace=namespace,
            labels={user_label: job.row.user} if user_label and job.row.user else {},
            uid=name,
            creation_timestamp=datetime.fromtimestamp(self.now, UTC),
            owner_references=(Owner(kind="Job", name=job.name, uid=job.name, controller=True),),
        )
        spec = PodSpec(
            priority=job.row.priority,
            termination_grace_period_seconds=GRACE_SECONDS,
            active_deadline_seconds=None if limit is None else math.ceil(limit),
            containers=(Container(name="main", resources=Resources(requests=requests)),),
            resource_claims=(PodClaim(name="gpu", resource_claim_name=name),),
        )
        pod = Pod(metadata=metadata, spec=spec)
        claims = PodClaims(unallocated=[Claim(metadata=metadata)])
        self.jobs[pod.key], job.queued_at, job.started_at = job, self.now, None
        overtime = time_limits.overtime_of(pod, limit)
        asks = SchedulingKey(namespace, demand, time_limit=limit, overtime=overtime)
        return Workload(pod.key, Rank.of(pod), asks, pod, claims)

    def _arrive(self, job: Job) -> None:
        teams, namespace, limit = self.engine.state.teams, job.row.namespace, job.row.time_limit
        job.teams = tuple(team.name for team in teams.of(namespace).path if team.name)
        asked = {} if limit is None else {names.MAX_RUNTIME: f"{max(1, math.ceil(limit))}s"}
        pod = Pod(metadata=Metadata(annotations=asked))
        try:
            job.time_limit = time_limits.limit_of(pod, ceiling_of(teams, namespace))
        except InputError:
            job.ending = Ending.REFUSED
        else:
            self._submit(job)

    def _submit(self, job: Job) -> None:
        size = job.row.gang_size
        workloads = [self.workload_for(job) for _ in range(size)]
        job.keys = [workload.key for workload in workloads]
        membership = Membership(job.keys[0], size, size) if size > 1 else None
        for workload in workloads:
            self.engine.submit(replace(workload, membership=membership))

    def _start(self, admit: Admit) -> None:
        self._placed |= {found.workload.key: found for found in admit.assignments}
        key = admit.workloads[0].key
        job = self.jobs[key]
        job.started_at = self.now
        job.waited_seconds += self.now - job.queued_at
        self.outcome.slack_seconds += (moment - self.now for moment in job.told)
        job.told = []
        if job.time_limit and job.time_limit < job.seconds_left:
            self._at(self.now + job.time_limit, lambda: self._time_out(key))
        else:
            self._at(self.now + job.seconds_left, lambda: self._finish(key))

    def _stop(self, job: Job) -> float:
        """Takes its pods from it. Returns the seconds for which they have run."""
        for key in job.keys:
            del self.jobs[key]
        return self._count_run(job)

    def _count_run(self, job: Job) -> float:
        """Adds up the seconds since its start, and returns them."""
        seconds = 0 if job.started_at is None else self.now - job.started_at
        job.ran_seconds += seconds
        self.outcome.busy_gpu_seconds += job.gpus * seconds
        return seconds

    def _finish(self, key: str) -> None:
        if job := self.jobs.get(key):
            self._stop(job)
            job.ending = Ending.DONE
            self._remove(job.keys)

    def _time_out(self, key: str) -> None:
        if job := self.jobs.get(key):
            self._stop(job)
            job.ending = Ending.TIMED_OUT
            self._at(self.now + GRACE_SECONDS, lambda: self._remove(job.keys))

    def _remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.snapshot.put_pod(key, None)
            self.snapshot.remove(self._placed.pop(key)[1], [key])

    def _evict(self, eviction: Eviction) -> None:
        """Its pods are those of one job, as a trace has no shared claims."""
        if (job := self.jobs.get(eviction.pods[0].key)) is None:
            return  # they are ending already
        keys, ran_seconds = job.keys, self._stop(job)
        self.outcome.evictions[eviction.reason] += 1
        self.outcome.lost_gpu_seconds += job.gpus * ran_seconds
        if not self._method.restarts:
            job.seconds_left -= ran_seconds
        self._at(self.now, lambda: self._submit(job))
        self._at(self.now + GRACE_SECONDS, lambda: self._remove(keys))

    def _decide(self) -> None:
        for decision, _ in self.engine.decide(self.now):
            if isinstance(decision, Admit):
                self._start(decision)
            elif isinstance(decision, MakeRoom):
                for eviction in decision.evictions:
                    self._evict(eviction)
        for planned in self.engine.state.timetable:
            job = self.jobs[planned.reservation.pod_keys[0]]
            if planned.starts_by not in job.told[-1:]:
                job.told.append(planned.starts_by)

    def step(self) -> bool:
        """Goes on to the next moment at which anything happens. Returns False at the end."""
        engine = self.engine
        if not self._events and not engine.state.reservations.all() and engine.queue.is_empty():
            return False
        moment = min(self._events[0][0] if self._events else math.inf, engine.due_at())
        if moment == math.inf or moment > self._method.until:
            return False
        self.now = max(self.now, moment)
        while self._events and self._events[0][0] <= self.now:
            heapq.heappop(self._events)[2]()
        self._decide()
        return True

    def close(self) -> Outcome:
        if self._method.until < math.inf:
            self.now = self._method.until
        for job in {job.name: job for job in self.jobs.values()}.values():
            if job.started_at is None:
                job.waited_seconds += self.now - job.queued_at
                self.outcome.slack_seconds += (at - self.now for at in job.told if at < self.now)
            else:
                self._stop(job)
        first = min(job.row.arrives_at for job in self.outcome.jobs)
        return replace(self.outcome, seconds=self.now - first)


def replay(
    nodes: Iterable[NodeState], rows: Iterable[TimedPod], scorer: Scorer, method: Method
) -> Outcome:
    running = Replay(nodes, scorer, method)
    for row in rows:
        running.add(row)
    while running.step():
        pass
    return running.close()
