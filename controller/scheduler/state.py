"""All that the scheduler knows of the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from controller.scheduler import events
from controller.scheduler.endings import Endings
from controller.scheduler.forecast import Forecaster
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.quota.accounts import Quota
from controller.scheduler.quota.deadlines import Deadlines
from controller.scheduler.quota.history import History
from controller.scheduler.quota.teams import Teams
from controller.scheduler.quota.users import Users
from controller.scheduler.reservation_book import Reservations
from controller.scheduler.reservations import Reservation
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.timetable import Timetable
from controller.scheduler.workload import Workload
from gpu_core.api.autoscaler import Autoscaler
from gpu_core.k8s.disruption import DisruptionBudget
from gpu_core.k8s.objects import Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps


@dataclass(frozen=True)
class Tuning:
    """The administrator's choices, from the chart's `scheduling` and `autoscaler` values."""

    preemption: bool = True
    movable_by_default: bool = False
    rebalance_after_seconds: float = 600
    hold_after_seconds: float = 600
    autoscaler: Autoscaler = field(default_factory=Autoscaler)
    reclaim_deadline_seconds: float = 600
    fair_share_half_life_hours: float = 24
    suspend_limit_seconds: float = 86400
    keeps_cpu_for_gpus: bool = False

    def lets_move(self, movable: bool | None) -> bool:
        return self.movable_by_default if movable is None else movable


class Spared(NamedTuple):
    """The pause in which a pod is no victim, after the API server has refused to evict it."""

    until: float
    by_disruption_budget: bool


class Lookups:
    """What the scheduler asks of API objects. These are the answers of a cluster that has none."""

    def resource_quotas(self, namespace: str) -> Sequence[Unparsed]:
        return ()

    def disruption_budgets(self, namespace: str) -> Sequence[DisruptionBudget]:
        return ()

    def spared(self, pod: Pod) -> Spared | None:
        return None

    def is_waiting(self, pod: Pod) -> bool:
        """Whether a pod that is not in the queue may be about to join it."""
        return False

    def is_vacating(self, claim_key: str) -> bool:
        """Whether the claim's pods were evicted, so that it is to be freed."""
        return False

    def is_suspended(self, claim_key: str) -> bool:
        """Whether the claim's pod is suspended, or about to be."""
        return False

    def idle_since(self, pod: Pod) -> float | None:
        """None if it is busy, or if that is not known."""
        return None

    def can_suspend(self, pod: Pod) -> bool:
        """Whether it asks to be suspended in place of being evicted, and can be as things stand."""
        return False

    def replacement_of(self, placed: PlacedPod) -> Steps[Workload | None]:
        """What the pod that takes this one's place would ask for, if that can be told."""
        yield
        return None


class ClusterState:
    """The snapshot, and the teams, their use and the reservations that go with it."""

    def __init__(self, snapshot: Snapshot, tuning: Tuning, lookups: Lookups) -> None:
        self.snapshot = snapshot
        self.events = snapshot.events
        self.tuning = tuning
        self.lookups = lookups
        self.teams = Teams(self.events)
        self.quota = Quota(self.teams, self.events, lookups.resource_quotas)
        self.users = Users(self.teams, snapshot)
        half_life_seconds = 3600 * tuning.fair_share_half_life_hours
        self.history = History(half_life_seconds, self.teams, self.quota, self.events)
        self.deadlines = Deadlines(tuning.reclaim_deadline_seconds, self.events)
        self.reservations = Reservations(snapshot, self.quota)
        self.endings = Endings(snapshot)
        self.timetable = Timetable(snapshot, self.teams)
        self.forecaster = Forecaster(snapshot, self.teams, self.quota, lambda: self.version)

    @property
    def version(self) -> int:
        """It grows with every change that could let preemption find room."""
        return self.events.count(
            events.NodeChanged,
            events.PodMoved,
            events.ReservationsChanged,
            events.TimetableChanged,
            events.BudgetsChanged,
            events.DeadlinesChanged,
            events.DisruptionBudgetsChanged,
        )

    def room_kept_for(self, owner: str) -> Reservation | None:
        """Its reservation, or else that of its planned start."""
        planned = self.timetable.get(owner)
        return self.reservations.get(owner) or (planned.reservation if planned else None)

    def has_movable_pods(self) -> bool:
        counts = self.snapshot.neighbours.movables
        return any(counts[movable] for movable in (True, None) if self.tuning.lets_move(movable))

    def is_contested_by(self, priority: int) -> bool:
        """False where no workload of this priority could take room from anyone, whoever it is."""
        reserved = (reservation.priority for reservation in self.reservations.all())
        others = chain(self.snapshot.neighbours.priorities, reserved)
        has_lower = any(other < priority for other in others)
        return has_lower or bool(self.teams.budgeted) or self.has_movable_pods()
