"""A replay that also plays the plugins, and the reconcilers for idle and suspended pods."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.idling.plugin import COPY_SECONDS, ModelPlugin
from controller.engine import Admit, Eviction, EvictionReason, Fragmentation, NodeState, Plan
from controller.reconcilers.disruption import suspension_steps
from controller.reconcilers.disruption.idle_warnings import notice_for
from controller.reconcilers.disruption.suspension_steps import Evict, Store, Wait
from controller.scheduler import resuming
from gpu_core.api import idleness, suspension
from gpu_core.api.inventory import PodActivity
from gpu_core.api.suspension import Cause, Step, Suspension
from gpu_core.k8s.pod import Pod
from kubectl_gpu.commands.simulate.timed import Job, Method, Outcome, Replay

_HOUR = 3600


@dataclass
class Tally:
    """What a replay's outcome leaves out. Jobs are given by name."""

    suspensions: Counter[Cause] = field(default_factory=Counter)
    copying_seconds: float = 0
    waits: list[float] = field(default_factory=list)
    """Of suspended pods, from asking for the GPU until they run, are evicted or the replay ends."""
    evictions: Counter[str] = field(default_factory=Counter)
    lost_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Of all of a job's GPUs."""
    swaps: dict[tuple[str, frozenset[str]], list[float]] = field(default_factory=dict)
    """When a GPU went from one of two jobs to the other."""

    def most_swaps_in_an_hour(self) -> int:
        return max(
            (
                bisect.bisect_left(moments, moment + _HOUR) - n
                for moments in self.swaps.values()
                for n, moment in enumerate(moments)
            ),
            default=0,
        )


@dataclass
class _Started:
    """A pod that is on a node and not being deleted."""

    job: Job
    pod: Pod
    plan: Plan
    plugin: ModelPlugin
    suspension: Suspension | None = None
    """Its latest."""
    earlier_seconds: float = 0
    """For which it ran before that."""
    asked_at: float | None = None
    """For its GPU back."""

    @property
    def uid(self) -> str:
        return self.pod.metadata.uid

    @property
    def under_way(self) -> Suspension | None:
        return None if self.suspension is None or self.suspension.is_over else self.suspension


class SuspendingReplay(Replay):
    """Pods ask for suspending by their budgets, and make no progress during a copy. It has no gangs."""

    def __init__(self, nodes: Iterable[NodeState], method: Method) -> None:
        super().__init__(nodes, Fragmentation(), method)
        self.tally = Tally()
        self.plugins = {node.name: ModelPlugin() for node in self.snapshot.nodes()}
        self._started: dict[str, _Started] = {}
        self._keys_by_uid: dict[str, str] = {}
        self._timers: set[tuple[float, object]] = set()
        self._last_on: dict[str, str] = {}

    def is_suspended(self, claim_key: str) -> bool:
        return any(user.is_off_its_gpu for user in self.snapshot.neighbours.using_claim(claim_key))

    def _said_of(self, key: str) -> PodActivity | None:
        found = self._started.get(key)
        return found.plugin.activity.get(found.uid) if found else None

    def idle_since(self, pod: Pod) -> float | None:
        said = self._said_of(pod.key)
        return said.idle_since.timestamp() if said and said.idle_since else None

    def can_suspend(self, pod: Pod) -> bool:
        found = self._started.get(pod.key)
        if not (found and self.engine.state.teams.of(pod.metadata.namespace).suspend):
            return False
        is_off = found.suspension is not None and found.suspension.keeps_off_the_gpu
        return not is_off and suspension.obstacle_in(found.plan.grants(0)) is None

    def _start(self, admit: Admit) -> None:
        ((workload, plan),) = admit.assignments
        self._note_swap(self.jobs[workload.key], plan)
        if admit.resumes:
            found = self._started[workload.key]
            assert found.suspension
            self._store(found, found.suspension.resuming(self.now))
            return
        super()._start(admit)
        assert workload.pod
        found = _Started(self.jobs[workload.key], workload.pod, plan, self.plugins[plan.node.name])
        self._started[workload.key], self._keys_by_uid[found.uid] = found, workload.key
        self._on_gpu(found.job)

    def _on_gpu(self, job: Job) -> None:
        """Its pod has started, or runs again."""

    def _note_swap(self, job: Job, plan: Plan) -> None:
        for gpu in (grant.gpu_uuid for grant in plan.grants(0) if grant.share.whole):
            if (last := self._last_on.get(gpu, job.name)) != job.name:
                self.tally.swaps.setdefault((gpu, frozenset((last, job.name))), []).append(self.now)
            self._last_on[gpu] = job.name

    def note_load(self, job: Job, *, is_idle: bool) -> None:
        found = self._started[job.keys[0]]
        found.plugin.note_load(found.uid, is_idle=is_idle)
        self._measure(found.plugin)

    def _measure(self, plugin: ModelPlugin) -> None:
        for uid in plugin.measure(self.now):
            if key := self._keys_by_uid.get(uid):
                self._look_again(self.now, key)
        self._look_again(plugin.due_at(), plugin)

    def _look_again(self, moment: float | None, at: ModelPlugin | str) -> None:
        """At a node, or at the pod with this key."""

        def look() -> None:
            self._timers.discard((moment, at))
            if isinstance(at, str):
                self._reconcile(at)
            else:
                self._measure(at)

        if moment is not None and moment < math.inf and (moment, at) not in self._timers:
            self._timers.add((moment, at))
            self._at(moment, look)

    def _reconcile(self, key: str) -> None:
        if (found := self._started.get(key)) is None:
            return
        self._warn(found)
        if (current := found.under_way) is None:
            return
        limit = self.engine.state.tuning.suspend_limit_seconds
        match suspension_steps.next_for(current, self._said_of(key), None, limit, self.now):
            case Store(step):
                self._store(found, step)
            case Evict(reason, cause, ends_by):
                eviction = Eviction((found.pod,), reason, cause, ends_by=ends_by)
                self.engine.assume_eviction(eviction, self.now)
                self._evict(eviction)
            case Wait(until):
                self._look_again(until, key)
                if current.is_waiting:
                    self._queue(found, current)

    def _warn(self, found: _Started) -> None:
        after = self.engine.state.teams.of(found.job.row.namespace).idle_after_seconds
        since = None if found.under_way else self.idle_since(found.pod)
        notice = notice_for(since, after, "", self.now)
        self._change(found, gives_way=notice.reason == idleness.IDLE)
        self._look_again(notice.until, found.pod.key)

    def _change(self, found: _Started, **fields: Any) -> None:
        placed = self.snapshot.neighbours.get(found.pod.key)
        assert placed
        if (changed := replace(placed, **fields)) != placed:
            self.snapshot.put_pod(placed.key, changed)
            self.snapshot.renew(placed.node)

    def _store(self, found: _Started, step: Suspension) -> None:
        before, found.suspension, key = found.suspension, step, found.pod.key
        if step.step is Step.SUSPENDED and before and before.step is not Step.SUSPENDED:
            self._change(found, suspends_by=None, is_suspended=True)
            shares = tuple(share.suspended() for share in found.plan.booked())
            self.snapshot.rebook(found.plan.node.name, key, shares)
        if step.step in (Step.SUSPENDING, Step.RESUMING):
            self.tally.copying_seconds += COPY_SECONDS
        found.plugin.follow(found.uid, found.under_way, self.now)
        self._measure(found.plugin)
        self._look_again(self.now, key)
        if step.is_over:
            self._go_on(found)

    def _queue(self, found: _Started, step: Suspension) -> None:
        key, (own,) = found.pod.key, found.plan.booked()
        placed, node = self.snapshot.neighbours.get(key), self.snapshot.node(found.plan.node.name)
        (claim,) = self._placed[key][0].claims.unallocated
        if found.asked_at is None:
            found.asked_at = found.job.queued_at = self.now
        assert placed
        assert node
        workload = resuming.workload_of(placed, node, claim, own, step.cause, found.asked_at)
        assert workload
        if self.now < step.displaces_from():
            workload = workload.only_waiting()
            self._look_again(step.displaces_from(), key)
        self.engine.submit(workload, is_new=False)

    def _end_wait(self, found: _Started) -> None:
        if found.asked_at is not None:
            self.tally.waits.append(self.now - found.asked_at)
        found.asked_at = None

    def _go_on(self, found: _Started) -> None:
        job, key = found.job, found.pod.key
        self._end_wait(found)
        job.started_at = self.now
        self._at(self.now + job.seconds_left, lambda: self._finish(key))
        self._on_gpu(job)

    def _finish(self, key: str) -> None:
        """The end that was foreseen before a suspension does not come."""
        job = self.jobs.get(key)
        if job and job.started_at is not None and self.now >= job.started_at + job.seconds_left:
            super()._finish(key)

    def _evict(self, eviction: Eviction) -> None:
        if (found := self._started.get(eviction.pods[0].key)) is None:
            return
        job = found.job
        if eviction.suspends_by is None:
            before = self.outcome.lost_gpu_seconds
            super()._evict(eviction)
            self.tally.lost_seconds[job.name] += self.outcome.lost_gpu_seconds - before
            self.tally.evictions[job.name] += 1
            return
        seconds, job.started_at = self._count_run(job), None
        found.earlier_seconds += seconds
        job.seconds_left -= seconds
        self._end_wait(found)
        cause = Cause.IDLE if eviction.reason is EvictionReason.IDLE else Cause.PREEMPTED
        self.tally.suspensions[cause] += 1
        times = (self.now, eviction.suspends_by, eviction.ends_by)
        self._store(found, suspension.begin(found.suspension, cause, *times))

    def _stop(self, job: Job) -> float:
        """What a pod ran before it was suspended is lost with the rest."""
        found = self._started.pop(job.keys[0])
        del self._keys_by_uid[found.uid]
        self._end_wait(found)
        self.engine.withdraw(found.pod.key)
        found.plugin.forget(found.uid)
        self._measure(found.plugin)
        job.seconds_left += found.earlier_seconds
        return super()._stop(job) + found.earlier_seconds

    def _remove(self, keys: Iterable[str]) -> None:
        (key,) = keys
        if self.is_suspended(key):  # its share is taken off as it was booked
            plan = self._placed[key][1]
            self.snapshot.rebook(plan.node.name, key, plan.booked())
        super()._remove([key])

    def close(self) -> Outcome:
        outcome = super().close()
        for found in self._started.values():
            self._end_wait(found)
        return outcome
