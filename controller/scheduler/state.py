"""All that the cycle knows of the cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.preemption.forecast import Forecaster
from controller.scheduler.quota.resource_quotas import Quotas
from controller.scheduler.quota.teams import Teams
from controller.scheduler.reservations import Reservations
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Workload
from gpu_core.api.autoscaler import Autoscaler
from gpu_core.k8s.disruption import DisruptionBudget
from gpu_core.runtime.steps import Steps

Successor = Callable[[PlacedPod], Steps[Workload | None]]
"""What a placed pod's replacement would ask for, if that can be told."""


@dataclass(frozen=True)
class Tuning:
    """The administrator's choices, from the chart's `scheduling` and `autoscaler` values."""

    preemption: bool = True
    movable_by_default: bool = False
    rebalance_after_seconds: float = 600
    hold_after_seconds: float = 600
    autoscaler: Autoscaler = field(default_factory=Autoscaler)

    def lets_move(self, movable: bool | None) -> bool:
        return self.movable_by_default if movable is None else movable


def _unknown(_: PlacedPod) -> Steps[Workload | None]:
    yield
    return None


class ClusterState:
    def __init__(
        self, snapshot: Snapshot, tuning: Tuning | None = None, quotas: Quotas | None = None
    ) -> None:
        self.snapshot = snapshot
        self.tuning = tuning or Tuning()
        self.quotas = quotas or Quotas()
        self.teams = Teams()
        self.reservations = Reservations(snapshot, self.teams)
        self.forecaster = Forecaster(snapshot, self.teams)
        self.disruption_budgets: Callable[[str], Sequence[DisruptionBudget]] = lambda _: ()
        """Those of a namespace."""
        self.successor: Successor = _unknown
        self.spared: dict[str, float] = {}
        """By UID, the pods whose eviction the API server has refused, and until when they are safe."""
        self.vacating: set[str] = set()
        """The claims of evicted pods. A replacement that joined one would keep it from being freed."""
        snapshot.booking_listeners.append(self.teams.on_booking)

    @property
    def version(self) -> int:
        """It grows with every change that could let the planner find room."""
        return self.snapshot.version

    def has_movable_pods(self) -> bool:
        counts = self.snapshot.neighbours.movables
        return any(counts[movable] for movable in (True, None) if self.tuning.lets_move(movable))

    def is_contested_by(self, priority: int) -> bool:
        """False where no workload of this priority could take room from anyone, whoever it is."""
        held = (reservation.priority for reservation in self.reservations.by_owner.values())
        has_lower = any(
            other < priority for other in chain(self.snapshot.neighbours.priorities, held)
        )
        has_rivals = has_lower or bool(self.teams.budgeted)
        return has_rivals or self.has_movable_pods()

    def note_change(self) -> None:
        """For a change outside the snapshot."""
        self.snapshot.version += 1
