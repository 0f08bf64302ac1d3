"""The workload that room is made for, and what has stood in its way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from controller.scheduler.gangs import Member
from controller.scheduler.quota.costs import Price
from controller.scheduler.workload import Reach


@dataclass(frozen=True)
class Preemptor:
    """A lone pod, or the members of a gang. A gang has only the rights that all its members have."""

    key: str
    namespace: str
    members: Sequence[Member]
    price: Price
    priority: int
    reach: Reach
    waiting_since: float

    @property
    def replaces_idle(self) -> bool:
        return any(member.workload.asks.replaces_idle for member in self.members)

    @classmethod
    def of(cls, key: str, members: Sequence[Member], price: Price) -> "Preemptor":
        workloads = [member.workload for member in members]
        return cls(
            key,
            workloads[0].asks.namespace,
            members,
            price,
            min(workload.priority for workload in workloads),
            min(workload.asks.reach for workload in workloads),
            max(workload.waiting_since for workload in workloads),
        )


class Obstacles:
    """What has kept a search from pods that it could otherwise have evicted."""

    def __init__(self) -> None:
        self.disruption_budget = self.refused_eviction = self.guarantee = False
        self.too_new_until = self.protected_until = self.retry_at = math.inf

    @property
    def any_noted(self) -> bool:
        """Whether there are victims, which something keeps for now."""
        is_timed = min(self.too_new_until, self.protected_until) < math.inf
        return is_timed or self.disruption_budget or self.refused_eviction

    def note_retry(self, moment: float) -> None:
        self.retry_at = min(self.retry_at, moment)

    def note_too_new(self, until: float) -> None:
        self.too_new_until = min(self.too_new_until, until)
        self.note_retry(until)

    def note_protected(self, until: float) -> None:
        """Borrowed room is protected, until the deadline draws near."""
        self.protected_until = min(self.protected_until, until)
        self.note_retry(until)

    def note_guarantee(self) -> None:
        """A team would have lost more than it has borrowed."""
        self.guarantee = True

    def note_disruption_budget(self) -> None:
        self.disruption_budget = True

    def note_refusal(self) -> None:
        """The API server would not evict a pod, and not for a disruption budget."""
        self.refused_eviction = True
