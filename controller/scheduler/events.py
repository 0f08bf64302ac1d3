"""The one stream by which the controller's parts tell each other that something has changed.

A handler runs at once, in the middle of the change. So it only notes what it has to do.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import NodeState
from gpu_core.api.allocated import AllocatedClaim

E = TypeVar("E")


class Events:
    """Hands each event to the subscribers of its type, and counts it."""

    def __init__(self) -> None:
        self._handlers: dict[type, list[Callable[[Any], object]]] = {}
        self._counts: Counter[type] = Counter()

    def subscribe(self, kind: type[E], handler: Callable[[E], object]) -> None:
        self._handlers.setdefault(kind, []).append(handler)

    def publish(self, event: object) -> None:
        self._counts[type(event)] += 1
        for handler in self._handlers.get(type(event), ()):
            handler(event)

    def count(self, *kinds: type) -> int:
        """How many there have been. A reader that sees the same count again has missed none."""
        return sum(map(self._counts.__getitem__, kinds))


class NodeChanged(NamedTuple):
    """A node has come, gone or changed, as placement sees it: with its reserved room taken."""

    name: str
    before: NodeState | None
    after: NodeState | None


class BookingsChanged(NamedTuple):
    """The same change, with only what claims have booked on the node."""

    before: NodeState | None
    after: NodeState | None


class PodMoved(NamedTuple):
    """A pod has come to a node, or left it."""

    pod: PlacedPod


class LabelsChanged(NamedTuple):
    """Some node's or namespace's labels have changed, to which pods' affinity may refer."""


class ReservationsChanged(NamedTuple):
    """A reservation has begun or ended."""


class TimetableChanged(NamedTuple):
    """A planned start has been given, moved or dropped."""


class BudgetsChanged(NamedTuple):
    """A GpuBudget has come, gone or changed, or has gained or lost a namespace that is in use."""


class TeamsRead(NamedTuple):
    """The teams follow the budgets and labels again. These namespaces have other terms than before."""

    namespaces: frozenset[str]


class DeadlinesChanged(NamedTuple):
    """A team has begun or ceased to wait for its guarantee."""


class DisruptionBudgetsChanged(NamedTuple):
    """A PodDisruptionBudget may allow other evictions than before."""


class UseChanged(NamedTuple):
    """A team's own namespaces use another amount than they did."""

    team: str


class UserChanged(NamedTuple):
    """One of a team's users has another amount than before."""

    team: str
    user: str


class HistoryRead(NamedTuple):
    """The order goes by new figures for the teams' past borrowing."""


class UseDropped(NamedTuple):
    """A team uses or reserves less than it did. One comes for each of its ancestors too."""

    team: str


class QuotaFreed(NamedTuple):
    """A namespace's ResourceQuotas may allow more than they did."""

    namespace: str


class WorkloadSubmitted(NamedTuple):
    """The queue has a pod to try."""


class QueueChanged(NamedTuple):
    """Who waits, or why, has changed."""


class SnapshotStale(NamedTuple):
    """The cache has seen a change that is not in the snapshot yet."""


class AllocationChanged(NamedTuple):
    """A claim has got or lost its GPUs, in the API or by a write that is under way."""

    before: AllocatedClaim | None
    after: AllocatedClaim | None


class ClaimSettled(NamedTuple):
    """A write to a claim's allocation has ended, one way or the other."""

    key: str


class PodStateChanged(NamedTuple):
    """A pod has gone on to another phase of its life."""

    key: str


class PodExplained(NamedTuple):
    """There is news of why a pod waits."""

    key: str


class PodDue(NamedTuple):
    """There is something to write for a pod: a decision, a reservation, or news of a node."""

    key: str


class GangChanged(NamedTuple):
    """A gang may need another number of pods to start."""

    key: str


class HealingPauseChanged(NamedTuple):
    """Healing has been paused, or goes on."""
