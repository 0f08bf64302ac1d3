"""The workloads that ask for the same. Only the head is tried: if it cannot start, none can.

A pod that has a hold stands in a line of its own. So does a gang, whose members are tried together.
"""

import enum
import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler import gangs
from controller.scheduler.gangs import Member
from controller.scheduler.preemption.preemptor import MakeRoom, Obstacles
from controller.scheduler.quota.costs import Price
from controller.scheduler.workload import Rank, SchedulingKey, Start, Workload
from gpu_core.api.reasons import NoFit
from gpu_core.runtime.steps import Job

# With more nodes than this to look at again, the placer's own memory of them is as quick.
_MAX_RETRY_NODES = 32


class RequeueOn(enum.Enum):
    """What a line that could not start waits for. Each includes new hardware, but for NEVER."""

    ROOM = enum.auto()
    QUOTA = enum.auto()
    BUDGET = enum.auto()
    HARDWARE = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True)
class Unschedulable:
    """How a try failed."""

    until: RequeueOn = RequeueOn.ROOM
    no_fit: NoFit | None = None
    """Set if the try ended before it had judged the nodes, for this reason."""
    vetoed: bool = False
    """A node had room, and the pods around it ruled it out."""
    by_labels: bool = False
    """It was other pods' anti-affinity that did, which may not apply to the rest of the line."""
    by_budget: bool = False
    """There may be room, on GPUs that the team's limit does not allow."""
    by_quota: bool = False
    """Some GPUs would cost more than a ResourceQuota has left, so no room is made for it."""

    @property
    def calls_for_room(self) -> bool:
        """Whether the planner could do anything about it."""
        return self.until in (RequeueOn.ROOM, RequeueOn.BUDGET) and (
            self.by_budget or not self.no_fit
        )


@dataclass(frozen=True)
class Hit:
    starts: tuple[Start, ...]


Outcome = Hit | Unschedulable | MakeRoom


@dataclass
class Planning:
    """How the planner last dealt with a line."""

    version: int = -1
    """Of the view, then."""
    not_before: float = 0
    seconds: float = 0
    obstacles: Obstacles = field(default_factory=Obstacles)


class Nearest(NamedTuple):
    node: str
    gpus: tuple[str, ...]


class EquivalenceClass:
    """It is never empty. While it is parked, its head fits on no node outside `retry_on`."""

    def __init__(
        self, scheduling_key: SchedulingKey, owner: str = "", *, is_gang: bool = False
    ) -> None:
        self.scheduling_key = scheduling_key
        """For a gang, that of one of its members."""
        self.owner = owner
        """The key of the gang, or of the pod that has the line to itself."""
        self.is_gang = is_gang
        self.price: Price | None = None
        self.planning = Planning()
        self.missed_before_planning: Unschedulable | None = None
        """Set once the try that is under way has gone on to the planner."""
        self.nearest: Nearest | None = None
        """Where room for it is nearest to being free."""
        self.members: dict[str, Workload] = {}
        self._heap: list[tuple[Rank, str]] = []
        self.retry_on: set[str] | None = None
        """The nodes that are worth a look in the next try. None for all."""
        self.is_parked = False
        self.miss = Unschedulable()
        """How the last try failed."""
        self.vetoed = False
        self.trying: Job[Outcome | None] | None = None
        self.trying_on: set[str] | None = None
        self.woken_meanwhile = False
        self.explaining: Job[NoFit | None] | None = None
        self.told: NoFit | None = None
        self.untold: set[str] = set()
        """The members that have not been given a reason yet."""

    @property
    def head(self) -> Workload:
        while True:
            rank, key = self._heap[0]
            if (workload := self.members.get(key)) and workload.rank == rank:
                return workload
            heapq.heappop(self._heap)

    @property
    def head_key(self) -> str:
        return self.owner or self.head.key

    @property
    def needed(self) -> int:
        membership = self.head.membership
        return membership.needed if self.is_gang and membership else 1

    def front(self) -> list[Member]:
        """Those that are to start next, together."""
        if not self.is_gang:
            return gangs.members_of([self.head])
        first = heapq.nsmallest(self.needed, self.members.values(), lambda w: (w.rank, w.key))
        return gangs.members_of(first)

    def add(self, workload: Workload) -> None:
        self.members[workload.key] = workload
        self.untold.add(workload.key)
        heapq.heappush(self._heap, (workload.rank, workload.key))
        if len(self._heap) > 2 * len(self.members):
            self._heap = sorted((member.rank, key) for key, member in self.members.items())

    def remove(self, key: str) -> None:
        del self.members[key]
        self.untold.discard(key)

    def also_retry_on(self, nodes: set[str] | None) -> None:
        both = None if nodes is None or self.retry_on is None else self.retry_on | nodes
        self.retry_on = None if both is None or len(both) > _MAX_RETRY_NODES else both
