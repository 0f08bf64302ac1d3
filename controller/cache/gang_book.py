"""Which gangs have started, and how many members each of the others waits for."""

import contextlib
from typing import NamedTuple

from controller.cache.gang_roster import Entry, Role, Roster
from controller.cache.ledger import Ledger
from controller.cache.pod_states import Phase, PodStates
from controller.cache.watches import Watches
from controller.scheduler.events import (
    AllocationChanged,
    Events,
    GangChanged,
    PodDue,
    PodStateChanged,
)
from controller.scheduler.workload import Membership
from gpu_core import names
from gpu_core.api import gangs, stages, time_limits, topology
from gpu_core.api.gangs import GangStart, PodGroup
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.api.topology import Topology
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import RefusedError
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock

_FRESH_SECONDS = 30
_SET_ASIDE = (Phase.BLOCKED, Phase.RELEASED)


class _Succeeded(NamedTuple):
    pods: int
    counted_at: float


class _Declared(NamedTuple):
    """The parts of a pod's entry that its steps towards starting leave alone."""

    size: int | None
    request: int | None
    topology: Topology


def _says_the_same(old: Pod, new: Pod) -> bool:
    before, after = old.metadata, new.metadata
    is_same = (before.labels, before.annotations) == (after.labels, after.annotations)
    return is_same and old.status.resource_claim_statuses == new.status.resource_claim_statuses


def _size_given(pod: Pod) -> int | None:
    with contextlib.suppress(InputError):
        return gangs.annotated_size(pod.metadata, "")
    return None


def _topology_given(pod: Pod) -> Topology:
    with contextlib.suppress(InputError):
        return Topology.of_all([topology.request_of(pod.metadata, "", in_pod_group=True)])
    return Topology()


class GangBook:
    """Says what its gang means for each pod.

    A gang has started for as long as one of its pods has passed the gate, has GPUs and is staying.
    Gates are lifted only after all the allocations are written, so one such pod speaks for all.
    A change is announced only to the waiting pods whose membership it alters.
    """

    def __init__(
        self,
        client: Client,
        watches: Watches,
        ledger: Ledger,
        pods: PodStates,
        events: Events,
        clock: Clock,
    ) -> None:
        self._client = client
        self._watches = watches
        self._ledger = ledger
        self._pods = pods
        self._events = events
        self._clock = clock
        self._succeeded: dict[str, _Succeeded] = {}
        self._rosters: dict[str, Roster] = {}
        self._gangs_of: dict[str, list[str]] = {}
        """By pod, the rosters that it is in."""
        self._declared: dict[str, _Declared] = {}
        self._if_started: dict[str, GangStart] = {}
        self._starts: dict[str, GangStart] = {}
        """By pod, for those that have been admitted in this term."""
        watches.pods.subscribe(self._on_pod)
        watches.claims.subscribe(self._on_claim)
        events.subscribe(PodStateChanged, lambda change: self._recheck(change.key))
        events.subscribe(AllocationChanged, self._on_allocation)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if pod := new or old:
            if not (old and new and _says_the_same(old, new)):
                self._declared.pop(pod.key, None)
            self._recheck(pod.key)
        if old and (new is None or new.finished) and (gang := gangs.key_of(old)):
            roster = self._rosters.get(gang)
            if roster is None:
                self._succeeded.pop(gang, None)
            elif old.spec.node_name and gang in self._succeeded:
                del self._succeeded[gang]  # this one may have succeeded too
                if not roster.running:
                    self._events.publish(GangChanged(gang))

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if (claim := new or old) and not (old and new):
            for pod in self._watches.pods_by_claim[claim.key]:
                self._declared.pop(pod.key, None)
            self._recheck_pods_of(claim.key)

    def _on_allocation(self, change: AllocationChanged) -> None:
        if allocated := change.after or change.before:
            self._recheck_pods_of(allocated.claim_key)

    def _recheck_pods_of(self, claim_key: str) -> None:
        for pod in self._watches.pods_by_claim[claim_key]:
            self._recheck(pod.key)

    def _recheck(self, key: str) -> None:
        pod, entries = self._watches.pods.get(key), {}
        if pod is None or pod.finished:
            self._if_started.pop(key, None)
            self._starts.pop(key, None)
        else:
            if key in self._if_started and self._pods.get(pod).phase is Phase.ASSUMED:
                self._starts[key] = self._if_started.pop(key)
            entries = self._entries_of(pod)
        for gang in dict.fromkeys([*self._gangs_of.pop(key, ()), *entries]):
            self._put(gang, key, entries.get(gang))
        if entries:
            self._gangs_of[key] = list(entries)

    def _entries_of(self, pod: Pod) -> dict[str, Entry]:
        """By gang: that which the pod names, and that in which it was started."""
        gang, start = gangs.key_of(pod), self.start_of(pod)
        if gang is None and start is None:
            return {}
        role, (size, request, asked) = self._role_of(pod), self._declared_by(pod)
        own = Entry(role, size, request, topology=asked)
        entries = {gang: own} if gang else {}
        if start and role is Role.RUNNING:
            entry = entries.get(start.gang) or Entry(role, request=request, is_member=False)
            entries[start.gang] = entry._replace(started_with=start.pods)
        return entries

    def _declared_by(self, pod: Pod) -> _Declared:
        if (known := self._declared.get(pod.key)) is None:
            claims = self._watches.claims_of(pod)
            specs = tuple(claim.spec.model_dump_json() for claim in claims if claim)
            request = hash(specs) if len(specs) == len(claims) else None
            known = _Declared(_size_given(pod), request, _topology_given(pod))
            self._declared[pod.key] = known
        return known

    def _put(self, gang: str, key: str, entry: Entry | None) -> None:
        roster = self._rosters.get(gang) or self._rosters.setdefault(gang, Roster())
        if roster.entries.get(key) == entry:
            return
        terms = roster.terms
        for changed in roster.put(key, entry):
            self._events.publish(PodDue(changed))
        if not roster.entries:
            del self._rosters[gang]
        elif roster.terms != terms:
            self._events.publish(GangChanged(gang))

    def _role_of(self, pod: Pod) -> Role:
        phase = self._pods.get(pod).phase
        if not pod.spec.resource_claims or phase is Phase.FOREIGN:
            return Role.WITHOUT_GPUS
        if self._is_running(pod):
            return Role.RUNNING
        is_out = self._is_going(pod) or pod.other_gates or phase in _SET_ASIDE
        return Role.OTHER if is_out else Role.WAITING

    def _is_going(self, pod: Pod) -> bool:
        """Members reach their time limits a moment apart, and must not be replaced one by one."""
        if self._pods.is_leaving(pod) or pod.condition(names.EVICTING_CONDITION):
            return True
        return time_limits.is_running_out(pod, self._clock.seconds())

    def _is_running(self, pod: Pod) -> bool:
        if pod.gated or not self._pods.is_admitted(pod) or self._is_going(pod):
            return False
        return any(self._ledger.of_claims(self._watches.claims_of(pod)))

    def running(self, gang: str) -> list[Pod]:
        roster = self._rosters.get(gang)
        return [self._watches.pods.items[key] for key in roster.running] if roster else []

    def started_in_part(self, earliest: float) -> list[tuple[str, float]]:
        """The gangs of sets that have started since then and lack pods, each with the time."""
        found = []
        for gang, roster in self._rosters.items():
            if 0 < len(roster.running) < roster.started_with:
                pods = (pod for pod in self.running(gang) if stages.is_of_a_set(pod.metadata))
                marks = filter(None, (pod.condition(names.GANG_CONDITION) for pod in pods))
                since = min(
                    filter(None, (mark.last_transition_time for mark in marks)), default=None
                )
                if since and since.timestamp() >= earliest:
                    found.append((gang, since.timestamp()))
        return found

    async def lacking(self, gang: str, member: Pod) -> int:
        """How many of the pods that it was started for neither run nor have succeeded."""
        succeeded = await self._look_up_succeeded(member, gang)
        roster = self._rosters.get(gang) or Roster()
        return roster.started_with - len(roster.running) - succeeded

    def start_of(self, pod: Pod) -> GangStart | None:
        return self._starts.get(pod.key) or GangStart.of(pod)

    def note_submitted(self, pod: Pod, membership: Membership | None) -> None:
        """Notes in which gang the pod is queued, since its labels may say otherwise when it starts."""
        self._starts.pop(pod.key, None)
        self._if_started.pop(pod.key, None)
        if membership and (roster := self._rosters.get(membership.gang)):
            pods = membership.needed or roster.started_with
            if pods and pod.key in roster.entries:
                self._if_started[pod.key] = GangStart(gang=membership.gang, pods=pods)

    def require_group(self, pod: Pod) -> PodGroup | None:
        """The PodGroup that the pod names, if any. Raises InputError if it does not exist."""
        key = gangs.pod_group_key(pod)
        if key is None or not self._watches.pod_groups.is_served:
            return None
        if (group := self._watches.pod_groups.get(key)) is None:
            message = f"PodGroup {key} does not exist; create it, or correct the name"
            raise ReasonError(Reason.GANG_INCOMPLETE, message)
        return group

    def _size_of_group(self, pod: Pod) -> int | None:
        group = self.require_group(pod)
        if group is None or (policy := group.spec.scheduling_policy.gang) is None:
            return None
        if policy.min_count > gangs.MAX_SIZE:
            message = f"PodGroup {group.key}: minCount is over {gangs.MAX_SIZE}; split the gang"
            raise ReasonError(Reason.TOO_COSTLY, message)
        return policy.min_count

    def _topology_of(self, pod: Pod, *, is_gang: bool) -> Topology:
        meta, where = pod.metadata, f"pod {pod.key}"
        own = topology.request_of(meta, where, in_pod_group=True)
        topology.check_left_to_us(meta, where, is_gang=is_gang)
        group = self._watches.pod_groups.get(gangs.pod_group_key(pod) or "")
        return Topology.of_all([own, group.topology()], own.part) if group else own

    def membership(self, pod: Pod) -> Membership | None:
        """The pod's place in its gang. Raises InputError for a gang that is wrongly declared."""
        given = gangs.annotated_size(pod.metadata, f"pod {pod.key}")
        size = given or self._size_of_group(pod)
        asked = self._topology_of(pod, is_gang=size is not None)
        if size is None:
            return None
        if size > 1 and gangs.key_of(pod) is None:
            text = f"pod {pod.key} has no owner yet, which would tell its gang"
            raise ReasonError(Reason.GANG_INCOMPLETE, f"{text}; or give it the label {names.GANG}")
        roster = self._rosters.get(gangs.key_of(pod) or "") or Roster()
        terms = roster.terms
        if other := next((found for found in terms.sizes if found != size), None):
            raise InputError(
                f"pod {pod.key}: its {names.GANG_SIZE} is {size}, and its gang runs with {other}; "
                f"give it the same, or a gang of its own with the label {names.GANG}"
            )
        if (gang := self._watches.gang_of(pod)) is None:
            return None
        without_gpus = 0 if given else terms.without_gpus
        needed = size - without_gpus - self._succeeded.get(gang, _Succeeded(0, 0)).pods
        if terms.has_started or needed <= 1:
            shared = Topology.of_all([asked, *terms.topologies], asked.part)
            return Membership(gang, size, 0, pod.key in roster.replacements, shared)
        return Membership(gang, size, needed, topology=asked)

    async def count_succeeded(self, pod: Pod, gang: str, now: float) -> None:
        """Counts the pods of a Job that have done their work, as its last wave may be smaller.

        Such pods are not watched, so they are looked up, and only for a gang that lacks members.
        The pods may have been deleted, and under a virtual cluster there is no Job, so both are asked.
        """
        before = self._succeeded.get(gang, _Succeeded(0, now - _FRESH_SECONDS))
        if not gangs.run_selector(pod) or now < before.counted_at + _FRESH_SECONDS:
            return
        self._succeeded[gang] = _Succeeded(before.pods, now)
        try:
            count = await self._look_up_succeeded(pod, gang)
        except BaseException:
            self._succeeded.pop(gang, None)
            raise
        if count != before.pods and gang in self._rosters:
            self._succeeded[gang] = _Succeeded(count, now)
            self._events.publish(GangChanged(gang))

    async def _look_up_succeeded(self, pod: Pod, gang: str) -> int:
        if not (labels := gangs.run_selector(pod)):
            return 0
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        count = await self._succeeded_pods(pod, gang, selector)
        return max(count, await self._succeeded_in_jobs(pod, selector))

    async def _succeeded_pods(self, pod: Pod, gang: str, selector: str) -> int:
        namespace, count = pod.metadata.namespace, 0
        async for page in self._client.pages(
            resources.PODS, namespace=namespace, fields="status.phase=Succeeded", labels=selector
        ):
            done = (p for p in page.items if p.status.phase == "Succeeded")
            count += sum(gangs.key_of(p) == gang for p in done if p.spec.resource_claims)
            if count >= gangs.MAX_SIZE:
                break
        return count

    async def _succeeded_in_jobs(self, pod: Pod, selector: str) -> int:
        meta, kind = pod.metadata, resources.COUNTED_JOBS
        if meta.owner is None or meta.owner.kind != "Job":
            return 0
        with contextlib.suppress(RefusedError):  # as under a role from an older chart
            if gangs.JOBSET_NAME in meta.labels:
                jobs, _ = await self._client.list(kind, namespace=meta.namespace, labels=selector)
                return sum(j.succeeded for j in jobs if stages.is_in_gang_of(j.spec.template, meta))
            job = await self._client.get(kind, f"{meta.namespace}/{meta.owner.name}")
            return job.succeeded if job and job.metadata.uid == meta.owner.uid else 0
        return 0
