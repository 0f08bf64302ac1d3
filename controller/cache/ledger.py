"""Which claim has which GPUs. It stores nothing: all follows from claims and writes under way."""

import contextlib
from collections.abc import Iterable, Iterator

from controller.scheduler.events import AllocationChanged, ClaimSettled, Events
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import GpuNode
from gpu_core.client.informer import Store
from gpu_core.k8s.objects import Claim
from gpu_core.scheduler_mode.results import allocated_claim_of


class Ledger:
    """The bookings. A claim has what its stored allocation says, or else what is being written to it."""

    def __init__(self, claims: Store[Claim], gpu_nodes: Store[GpuNode], events: Events) -> None:
        self._events = events
        self._claims = claims
        self._gpu_nodes = gpu_nodes
        self._stored: dict[str, AllocatedClaim] = {}
        self._assumed: dict[str, AllocatedClaim] = {}
        self._releasing: set[str] = set()
        self._by_node: dict[str, dict[str, AllocatedClaim]] = {}
        self._vacating: dict[str, float] = {}
        claims.subscribe(self._on_claim)
        gpu_nodes.subscribe(self._on_inventory)

    def get(self, claim: Claim) -> AllocatedClaim | None:
        uid = claim.metadata.uid
        return self._stored.get(uid) or self._assumed.get(uid)

    def of_claims(self, claims: Iterable[Claim | None]) -> list[AllocatedClaim | None]:
        return [self.get(claim) if claim else None for claim in claims]

    def is_being_written(self, claim: Claim) -> bool:
        return claim.metadata.uid in self._assumed or claim.metadata.uid in self._releasing

    @contextlib.contextmanager
    def releasing(self, claim: Claim) -> Iterator[None]:
        """While its allocation is being erased. It stays booked, and takes no further pods."""
        self._releasing.add(claim.metadata.uid)
        try:
            yield
        finally:
            self._releasing.discard(claim.metadata.uid)
            self._events.publish(ClaimSettled(claim.key))

    def vacate(self, key: str, until: float) -> None:
        """For the claim of evicted pods, which will have ended by then.

        A replacement that joined it would keep it from being freed.
        """
        self._vacating[key] = min(until, self._vacating.get(key, until))

    def keep(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._vacating.pop(key, None)

    def vacated_by(self, key: str) -> float | None:
        """When the claim is to be free, if its pods were evicted."""
        return self._vacating.get(key)

    def shift(self, seconds: float) -> None:
        """For a wall clock that has been set."""
        self._vacating = {key: until + seconds for key, until in self._vacating.items()}

    def on_node(self, name: str) -> list[AllocatedClaim]:
        return list(self._by_node.get(name, {}).values())

    def assume(self, claim: Claim, grants: tuple[Grant, ...]) -> None:
        self._set(self._assumed, claim.metadata.uid, AllocatedClaim(claim.key, grants))

    def settle(self, claim: Claim) -> None:
        """The write's outcome is in the store, or the write can no longer happen."""
        self._set(self._assumed, claim.metadata.uid, None)
        self._events.publish(ClaimSettled(claim.key))

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        claim = new or old
        if claim and (old and old.status.allocation) != (new and new.status.allocation):
            allocated = allocated_claim_of(new, self._gpu_nodes.items) if new else None
            self._set(self._stored, claim.metadata.uid, allocated)

    def _on_inventory(self, old: GpuNode | None, new: GpuNode | None) -> None:
        """kube-scheduler's results can be read only beside the inventory, which may come later."""
        if new is None:
            return
        for allocated in self.on_node(new.key):
            if not allocated.grants[0].gpu_uuid:
                self._on_claim(None, self._claims.get(allocated.claim_key))

    def _set(
        self, book: dict[str, AllocatedClaim], uid: str, allocated: AllocatedClaim | None
    ) -> None:
        before = self._stored.get(uid) or self._assumed.get(uid)
        book.pop(uid, None)
        if allocated:
            book[uid] = allocated
        after = self._stored.get(uid) or self._assumed.get(uid)
        if before:
            del self._by_node[before.node][uid]
            if not self._by_node[before.node]:
                del self._by_node[before.node]
        if after:
            self._by_node.setdefault(after.node, {})[uid] = after
        if before != after:
            if before and not after:
                self._vacating.pop(before.claim_key, None)
            self._events.publish(AllocationChanged(before, after))
