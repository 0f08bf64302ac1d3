"""Writes the allocations that the engine has assumed, and takes back those that nothing uses."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import anyio
import structlog
from anyio.abc import TaskGroup

from controller.admission.translation import own_claims
from controller.cache import Cache
from controller.cache.pod_states import Phase
from controller.reconcilers import metrics
from controller.reconcilers.allocation.device_turns import ContestedError, DeviceTurns, Turn
from controller.reconcilers.allocation.rivals import Interest
from controller.reconcilers.writes import Writes, failures_of
from controller.scheduler.decisions import Admit
from controller.scheduler.events import PodDue
from controller.scheduler.placement.other_state import DeviceId
from controller.scheduler.workload import Assignment, PodClaims
from gpu_core.api import containers
from gpu_core.api.grant import Grant, has_grants
from gpu_core.api.mixed_claims import Additions
from gpu_core.client.errors import (
    ConflictError,
    KubeError,
    NotFoundError,
    RefusedError,
    ThrottledError,
    UnavailableError,
)
from gpu_core.k8s.objects import Claim, Consumer, Node, Toleration
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.version import parse_version

log = structlog.get_logger()

_RETRY_PAUSES_SECONDS = (0.05, 0.2, 1)
_SEVERAL_CLAIMS_FIXED = {34: 4, 35: 1}


class _Start(NamedTuple):
    """What is to be written for one pod."""

    pod: Pod
    node: str
    granted: Sequence[tuple[Claim, tuple[Grant, ...]]]
    tolerations: Sequence[Toleration]
    claims: PodClaims
    additions: Mapping[str, Additions]
    """By the key of a mixed claim."""
    interest: Interest | None
    time_limit: float | None

    @property
    def mixed(self) -> list[Claim]:
        """Those with other drivers' devices that no scheduler has reserved yet."""
        ours = (claim for claim, _ in (*self.granted, *self.claims.allocated))
        return [c for c in ours if c.key in self.claims.mixed and not c.status.reserved_for]

    @property
    def is_plain(self) -> bool:
        """Whether kube-scheduler has only to check the node and bind, once the gate is lifted.

        We then reserve the claim as we allocate it, which saves kube-scheduler a write. For other
        pods that write is what stops a binding whose allocation we have taken back meanwhile.
        """
        pod, spec = self.pod, self.pod.spec
        if len(self.granted) != 1 or len(spec.resource_claims) != 1 or self.claims.mixed:
            return False
        owner = self.granted[0][0].metadata.owner
        is_own = owner is not None and owner.uid == pod.metadata.uid
        is_next = pod.gated and spec.scheduler_name == "default-scheduler"
        return is_own and is_next and not spec.scheduling_group and not pod.volume_claim_keys()


def _to_earmark(starts: Iterable[_Start]) -> dict[str, dict[DeviceId, Claim]]:
    """By node, the other drivers' devices that we are about to allocate."""
    by_node: dict[str, dict[DeviceId, Claim]] = {}
    for start in starts:
        for claim, _ in start.granted:
            for result in start.additions.get(claim.key, Additions()).results:
                device = DeviceId(result["driver"], result["pool"], result["device"])
                by_node.setdefault(start.node, {})[device] = claim
    return by_node


def _waves(starts: Sequence[_Start]) -> list[list[_Start]]:
    """Members that ask differently of one node's devices go to kube-scheduler in the order in
    which they were placed. Otherwise it might give one what only another could do with.
    """
    waves, last = list[list[_Start]](), dict[str, tuple[object, int]]()
    for start in starts:
        wave = 0
        if start.interest and (asks := start.interest.separate):
            before, wave = last.get(start.node, (asks, 0))
            wave += 0 if before == asks else 1
            last[start.node] = asks, wave
        waves += [[]] if wave == len(waves) else []
        waves[wave].append(start)
    return waves


class AllocationWriter:
    """Stores and erases allocations. One stays booked until its write has ended, one way or another.

    A gang's allocations are all written before any gate is lifted, and all undone if one fails.
    One that counts on other drivers' devices has to wait for its turn, so no pod's worker writes it.
    """

    def __init__(self, cache: Cache, writes: Writes, orphan_seconds: float) -> None:
        self._cache = cache
        self._writes = writes
        self._orphan_seconds = orphan_seconds
        self._to_write: dict[str, tuple[list[_Start], anyio.Lock]] = {}
        self._orphaned_at: dict[str, float] = {}
        self.turns = DeviceTurns(cache, writes)

    def _start_of(self, assignment: Assignment) -> _Start:
        workload, cache = assignment.workload, self._cache
        mixed = (whole for whole, _ in workload.claims.mixed.values())
        return _Start(
            cache.watches.pods.items[workload.key],
            assignment.node,
            assignment.grants(),
            workload.tolerations,
            workload.claims,
            {claim.key: cache.others.additions(claim) for claim in mixed},
            Interest.of(assignment),
            workload.asks.time_limit,
        )

    def submit(self, admit: Admit, tasks: TaskGroup) -> None:
        """Notes a decision, which the worker of any of its pods then writes."""
        starts = list(map(self._start_of, admit.assignments))
        if interests := [start.interest for start in starts if start.interest]:
            turn = self.turns.join((start.pod.key for start in starts), interests)
            tasks.start_soon(self._write_in_turn, starts, turn)
            return
        work = (starts, anyio.Lock(fast_acquire=True))
        self._to_write |= dict.fromkeys((start.pod.key for start in starts), work)

    async def write(self, key: str) -> None:
        """Writes what has been decided for the pod with this key, and its gang, if anything has.

        Each pod's own worker then lifts its gate.
        """
        if (work := self._to_write.get(key)) is None:
            return
        starts, writing = work
        async with writing:
            if self._to_write.get(key) is not work:
                return
            try:
                await self._allocate_together(starts)
            finally:
                for start in starts:
                    if self._to_write.get(start.pod.key) is work:
                        del self._to_write[start.pod.key]
                    for claim, _ in start.granted:
                        self._cache.ledger.settle(claim)
            for start in starts:
                self._confirm(start)

    async def _write_in_turn(self, starts: Sequence[_Start], turn: Turn) -> None:
        cache = self._cache
        async with self.turns.taking(turn):
            try:
                await self._allocate_together(starts, turn)
            except ContestedError as error:
                for start in starts:
                    self._writes.warn(start.pod, "DeviceContested", f"{error}; it is placed anew")
                return
            except KubeError as error:
                log.warning("the allocation failed", pod=starts[0].pod.key, error=str(error))
                return
            except Exception:  # whatever it is, the other pods must go on
                log.exception("the allocation failed", pod=starts[0].pod.key)
                return
            finally:
                for start in starts:
                    for claim, _ in start.granted:
                        cache.ledger.settle(claim)
                    cache.events.publish(PodDue(start.pod.key))
            earlier: list[str] = []
            for wave in _waves(starts):
                await self.turns.outwait_members(earlier)
                for start in wave:
                    self._confirm(start)
                await self.turns.let_through([(start.pod.key, start.interest) for start in wave])
                earlier = [start.pod.key for start in wave]

    def _check(self, starts: Sequence[_Start]) -> None:
        """Raises ContestedError if the decision has not outlasted the wait."""
        for start in starts:
            pods, claims = self._cache.pods, start.claims
            is_bound = pods.get(start.pod).phase is Phase.NEW and not start.pod.gated
            if pods.get(start.pod).phase is not Phase.ASSUMED and not is_bound:
                raise ContestedError(f"pod {start.pod.key} has changed meanwhile")
            self.turns.check([*start.mixed, *claims.foreign])

    async def _allocate_together(self, starts: Sequence[_Start], turn: Turn | None = None) -> None:
        cache, mixed = self._cache, [claim for start in starts for claim in start.mixed]
        earmarked: dict[str, dict[DeviceId, Claim]] = {}
        try:
            # First, so that no pod has a GPU without the limit on which others' starts were planned.
            limited = [start for start in starts if start.time_limit is not None]
            for _, error in await failures_of(self._limit_time, limited, stops_early=True):
                raise error
            if turn:
                await self.turns.outwait_rivals(turn)
                self._check(starts)
            if earmarked := _to_earmark(starts):
                await self.turns.earmark(earmarked)
                self._check(starts)
            writing = [start for start in starts if start.granted]
            for _, error in await failures_of(self._allocate_all, writing, stops_early=True):
                raise error
            if turn and mixed:
                await self.turns.outwait_latecomers(turn, mixed[0])
            if turn:
                self._check(starts)
        except Exception as failure:
            avoided = failure.nodes if isinstance(failure, ContestedError) else ()
            for start in starts:
                node = start.node if start.node in avoided else None
                cache.pods.of(start.pod).fail(cache.clock.now(), erased_on=node)
            claims = (claim for start in starts for claim, _ in start.granted)
            for claim in (*claims, *mixed) if len(starts) > 1 or turn else ():
                current = cache.watches.claims.get(claim.key)
                if current and has_grants(current) and self._is_unused(current):
                    # What cannot be freed now is freed when its pod is next reconciled.
                    with contextlib.suppress(KubeError):
                        await self._take_back(current)
            await self.turns.drop_earmarks(earmarked)
            raise

    async def _limit_time(self, start: _Start) -> None:
        await self._writes.limit_time(start.pod, start.time_limit)

    async def _allocate_all(self, start: _Start) -> None:
        if not (pod := start.pod).gated:
            # kube-scheduler acts the moment it sees the allocation, and must accept the node.
            await self._writes.let_through(pod, start.tolerations)
        failures = await failures_of(lambda each: self._allocate(start, *each), start.granted)
        for (claim, grants), error in failures:
            is_stale = isinstance(error, ConflictError | NotFoundError)
            if isinstance(error, RefusedError) and not is_stale:
                self._writes.warn(pod, "AllocationRefused", f"the API server refused it: {error}")
                self._cache.pods.of(pod).refuse_write(claim.key, grants, self._cache.clock.now())
        if failures:
            raise failures[0][1]

    async def _allocate(self, start: _Start, claim: Claim, grants: Sequence[Grant]) -> None:
        """Keeps the booking through passing trouble, or a lower priority would take the room."""
        for pause in (*_RETRY_PAUSES_SECONDS, None):
            if (current := self._cache.watches.still_unallocated(claim)) is None:
                raise ConflictError(409, f"claim {claim.key} no longer needs this allocation")
            try:
                user = start.pod if start.is_plain else None
                await self._writes.allocate(current, grants, start.additions.get(claim.key), user)
                return
            except (ConflictError, ThrottledError, UnavailableError):
                if pause is None:
                    raise
                await anyio.sleep(pause)

    async def recheck_refusal(self, pod: Pod) -> float | None:
        """Asks by a dry run whether a refused allocation is still refused. Returns when to ask again."""
        state, now = self._cache.pods.of(pod), self._cache.clock.now()
        if (refused := state.refused_write) and now >= refused.check_at:
            claim = self._cache.watches.claims.get(refused.claim_key)
            try:
                if claim and not claim.status.allocation:
                    await self._writes.try_allocating(claim, refused.grants)
                state.accept_writes()
            except KubeError:
                state.refuse_write(refused.claim_key, refused.grants, now)
        return state.refused_write.check_at - now if state.refused_write else None

    def _confirm(self, start: _Start) -> None:
        pod, watches, now = start.pod, self._cache.watches, self._cache.clock.now()
        (state := self._cache.pods.of(pod)).confirm(now)
        if not start.granted:
            return
        metrics.ALLOCATION_SECONDS.observe(now - state.first_seen)
        metrics.ALLOCATIONS.inc()
        gpu_node = watches.gpu_nodes.get(start.node)
        indexes = {gpu.uuid: gpu.index for gpu in gpu_node.status.gpus} if gpu_node else {}
        summary = "; ".join(
            f"{grant.describe(indexes.get(grant.gpu_uuid))} (enforcement: {grant.enforcement})"
            + containers.recipients(pod, claim.key, grant.request)
            for claim, grants in start.granted
            for grant in grants
        )
        log.info("allocated", pod=pod.key, grants=summary)
        self._writes.note(pod, "Granted", summary)
        entries, node = pod.spec.resource_claims, watches.nodes.get(start.node)
        named = filter(None, (entry.resource_claim_name for entry in entries))
        shares_one = len(entries) > 1 and not all(map(own_claims.ask_in, named))
        if node and shares_one and (warning := _old_kubelet_warning(node)):
            self._writes.warn(pod, "OldKubelet", warning)

    def _is_unused(self, claim: Claim) -> bool:
        """No scheduler has reserved it, and no pod that names it is bound."""
        pods = self._cache.watches.pods_by_claim[claim.key]
        return not _past_the_gate(claim, pods) and not any(pod.spec.node_name for pod in pods)

    async def _take_back(self, claim: Claim) -> None:
        for pod in self._cache.watches.pods_by_claim[claim.key]:
            self._cache.pods.of(pod).lose_claim(self._cache.clock.now())
        with self._cache.ledger.releasing(claim):
            await self._writes.deallocate(claim)

    async def release_own(self, pod: Pod, claims: PodClaims) -> bool:
        """Frees those of a pod's claims that no other pod expects. Returns whether there were any."""
        released = False
        for claim, _ in claims.allocated:
            others = (p for p in self._cache.watches.pods_by_claim[claim.key] if p.key != pod.key)
            if self._is_unused(claim) and not any(map(self._cache.pods.is_expected, others)):
                await self._take_back(claim)
                released = True
        return released

    async def yield_if_double(self, claims: PodClaims) -> bool:
        """Frees an unbound pod's mixed claim, if another claim has one of its devices too."""
        for claim, _ in claims.allocated if claims.mixed else ():
            if self._cache.others.lost(claim) and self._is_unused(claim):
                await self._take_back(claim)
                return True
        return False

    async def free_if_orphaned(self, key: str) -> float | None:
        """Frees a claim that no pod is going to use. Kubernetes frees only those that were reserved."""
        cache, now = self._cache, self._cache.clock.now()
        claim, pods = cache.watches.claims.get(key), cache.watches.pods_by_claim[key]
        released = {pod.metadata.uid for pod in pods if cache.pods.get(pod).phase is Phase.RELEASED}
        is_expected = any(map(cache.pods.is_expected, pods))
        if claim is None or is_expected or not _is_left(claim, pods, released):
            self._orphaned_at.pop(key, None)
            return None
        if cache.ledger.is_being_written(claim):
            return self._orphan_seconds
        # The claim's next pod may be just about to come. A released pod has had its time already.
        left = self._orphaned_at.setdefault(key, now) + self._orphan_seconds - now
        if left > 0 and not released:
            return left
        log.info("freeing a claim that no pod is going to use", claim=key)
        await self._take_back(claim)
        return None


def _past_the_gate(claim: Claim, pods: Iterable[Pod]) -> list[Consumer]:
    """Those for whom it is reserved, and whom a scheduler may be binding."""
    gated = {pod.metadata.uid for pod in pods if pod.gated}
    return [consumer for consumer in claim.status.reserved_for if consumer.uid not in gated]


def _is_left(claim: Claim, pods: Iterable[Pod], released: set[str]) -> bool:
    """A scheduler may have reserved our claim, for a pod or its group, and then not bound the pod."""
    consumers = _past_the_gate(claim, pods)
    is_kept = any(c.uid not in released if c.is_pod else not released for c in consumers)
    return not is_kept and has_grants(claim)


def _old_kubelet_warning(node: Node) -> str | None:
    try:
        _, minor, patch = parse_version(node.status.node_info.kubelet_version)
    except ValueError:
        return None
    if patch >= (fixed := _SEVERAL_CLAIMS_FIXED.get(minor, 0)):
        return None
    return (
        f"kubelet 1.{minor}.{patch} mishandles a pod that has several claims and shares one; "
        f"upgrade {node.key} to 1.{minor}.{fixed} or later"
    )
