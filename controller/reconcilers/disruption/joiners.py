"""Pods that have joined an allocated claim without passing the gate, such as by `nodeName`.

Nothing can keep such a pod from starting. So the cycle's checks are made afterwards, and it is
evicted at once if it fails them. One that passes is marked, so that it is never judged again: a
limit that is lowered later evicts nobody.
"""

from controller.engine import LiveEngine
from controller.reconcilers.disruption.disruptor import RETRY_SECONDS, Disruptor
from controller.reconcilers.disruption.rounds import Rounds
from controller.reconcilers.writes import Writes
from controller.scheduler import shared_claims
from controller.scheduler.decisions import Eviction, EvictionReason
from controller.scheduler.events import PodDue
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.quota import costs
from controller.scheduler.quota.accounts import Spending
from controller.scheduler.quota.costs import FREE, Cost
from gpu_core import names
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.reasons import NoFit
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.pacing import Pacer

_ACCEPTED = "Joined"
_POLL_SECONDS = 2
# By then the node has killed an evicted pod, so those that still leave have come later.
_OVERDUE_SECONDS = 10
_REMEDY = (
    "leave out nodeName, and select the node with nodeSelector, so that the pod waits its turn"
)


def is_accepted(pod: Pod) -> bool:
    condition = pod.condition(names.POD_CONDITION)
    return condition is not None and condition.reason == _ACCEPTED


def _before(newcomer: PlacedPod, users: list[PlacedPod], claim: Claim) -> list[PlacedPod]:
    """The claim's other pods that have a better right to it, even those that are leaving.

    `reservedFor` lists them in the order in which they came, whatever has been done to the clock.
    """
    places = {consumer.uid: place for place, consumer in enumerate(claim.status.reserved_for)}

    def arrival(user: PlacedPod) -> tuple[int, float, str]:
        meta = user.pod.metadata
        return places.get(meta.uid, len(places)), meta.created_at, user.key

    # One that is not bound yet has come through the gate.
    return [
        user
        for user in users
        if is_accepted(user.pod) or not user.pod.spec.node_name or arrival(user) < arrival(newcomer)
    ]


class Joiners:
    """Holds pods that skip the gate to their team's limit, and keeps them off claims that are to be freed."""

    def __init__(self, engine: LiveEngine, writes: Writes, disruptor: Disruptor) -> None:
        self._cache = engine.cache
        self._state = engine.state
        self._writes = writes
        self._disruptor = disruptor
        self._pacer = Pacer(engine.cache.clock.cpu)
        self._rounds = Rounds(engine.cache)

    async def reconcile(self, pod: Pod) -> float | None:
        """For a pod that is bound. Returns when to look at it again."""
        cache, delays = self._cache, list[float | None]()
        found = cache.pods.suspension_of(pod)
        if found and found.keeps_off_the_gpu:
            return None
        for claim in filter(None, cache.watches.claims_of(pod)):
            if not found and cache.is_suspended(claim.key):
                return await self._turn_away(pod, claim, "that is suspended, and its GPU is lent")
            # A pod that one claim has refused must not be marked as accepted for another.
            if cache.watches.pods_by_claim.count(claim.key) > 1 and not any(delays):
                delays.append(await self._judge(pod, claim))
            if vacated_by := cache.ledger.vacated_by(claim.key):
                delays.append(await self._vacate(pod, claim, vacated_by))
        return min(filter(None, delays), default=None)

    async def _judge(self, pod: Pod, claim: Claim) -> float | None:
        cache = self._cache
        await self._pacer.run(cache.keeper.refresh())
        neighbours, allocated = self._state.snapshot.neighbours, cache.ledger.get(claim)
        placed, users = neighbours.get(pod.key), neighbours.using_claim(claim.key)
        if not (allocated and placed) or cache.pods.is_leaving(pod) or is_accepted(pod):
            return None
        if not self._has_changed(allocated, users):
            return None
        before = _before(placed, users, claim)
        if no_fit := self._refusal(placed, allocated, before, users):
            return await self._turn_away(pod, claim, no_fit.lines[0])
        await self._writes.set_condition(
            pod, True, _ACCEPTED, f"its GPUs are on node {allocated.node}"
        )
        # The claim's first pods had nobody to be judged beside, and need the mark too.
        for user in before:
            if not is_accepted(user.pod) and not user.terminating:
                self._cache.events.publish(PodDue(user.key))
        return None

    async def _turn_away(self, pod: Pod, claim: Claim, why: str) -> float | None:
        if self._cache.pods.is_leaving(pod):
            return None
        if seconds := self._rounds.seconds_to_wait(claim.key, pod):
            return seconds
        cause = f"it joined claim {claim.key} past the gate; {why}; {_REMEDY}"
        now = self._cache.clock.seconds()
        eviction = Eviction.at_once((pod,), EvictionReason.SKIPPED_THE_GATE, cause, now)
        return RETRY_SECONDS if await self._disruptor.evict([eviction]) else None

    def _has_changed(self, allocated: AllocatedClaim, users: list[PlacedPod]) -> bool:
        """Whether the claim may count for more than when it was allocated."""
        is_mixed = len({user.is_unevictable for user in users}) > 1
        return is_mixed or self._cost(allocated, users) != self._cost(allocated, [])

    def _refusal(
        self,
        placed: PlacedPod,
        allocated: AllocatedClaim,
        before: list[PlacedPod],
        users: list[PlacedPod],
    ) -> NoFit | None:
        """What the cycle would have said, with only the users `before` on the claim."""
        quota, team = self._state.quota, self._state.teams.of(placed.namespace)
        was_evictable = before and not any(user.is_unevictable for user in before)
        if placed.is_unevictable and was_evictable and (no_fit := quota.lending.overdraft(team)):
            return no_fit
        so_far, with_it = self._cost(allocated, before), self._cost(allocated, [*before, placed])
        if with_it == so_far:
            # A claim costs one GPU at the most. Pods that are not accepted must not pay that for it.
            so_far = self._cost(allocated, [user for user in before if is_accepted(user.pod)])
        account = quota.to_order(team).minus(self._cost(allocated, users) - so_far)
        return quota.refusal(account, Spending(with_it - so_far))

    def _cost(self, allocated: AllocatedClaim, users: list[PlacedPod]) -> Cost:
        node = self._state.snapshot.booked(allocated.node)
        shares = shared_claims.shares_for(allocated, [user.pod for user in users])
        return costs.of_shares(node, shares) if node else FREE

    async def _vacate(self, pod: Pod, claim: Claim, vacated_by: float) -> float | None:
        """Each evicted pod's replacement would keep the claim on its GPU for the next one, without end.

        So newcomers stay only while the evicted pods do. Then the allocation is erased, after which
        no further pod can start on it.
        """
        cache, now = self._cache, self._cache.clock.seconds()
        if cache.pods.get(pod).ends_by is not None:
            return None  # it is one of those that we have evicted
        users = [user for user in cache.watches.pods_by_claim[claim.key] if user.spec.node_name]
        leaving = tuple(filter(cache.pods.is_leaving, users))
        if leaving and now < vacated_by + _OVERDUE_SECONDS:
            return _POLL_SECONDS
        # The marks come first, since they have the pods evicted whatever becomes of this leader.
        cause = f"it joined claim {claim.key} while that was being freed for others; {_REMEDY}"
        for user in (user for user in users if user not in leaving):
            await self._writes.mark_evicting(user, EvictionReason.SKIPPED_THE_GATE, cause)
        if leaving:
            await self._disruptor.evict(
                [Eviction.at_once(leaving, EvictionReason.SKIPPED_THE_GATE, cause, now)]
            )
        known = {user.metadata.uid for user in users}
        if any(consumer.uid not in known for consumer in claim.status.reserved_for):
            return _POLL_SECONDS
        with cache.ledger.releasing(claim):
            await self._writes.deallocate(claim)
        return None
