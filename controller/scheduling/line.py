"""The workloads that ask for the same. Only the head is tried: if it cannot start, none can."""

import enum
import heapq
from dataclasses import dataclass

from controller.placement.placer import Plan
from controller.scheduling.workload import Ask, Rank, Workload
from dra_driver.api.reasons import NoFit
from dra_driver.steps import Job

# With more nodes than this to look at again, the placer's own memory of them is as quick.
_MAX_RETRY_NODES = 32


class Until(enum.Enum):
    """What a line that could not start waits for. Each includes new hardware, but for NEVER."""

    ROOM = enum.auto()
    QUOTA = enum.auto()
    HARDWARE = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True)
class Miss:
    """How a try failed."""

    until: Until = Until.ROOM
    no_fit: NoFit | None = None
    """Set if the try ended before it had judged the nodes, for this reason."""
    vetoed: bool = False
    """A node had room, and the pods around it ruled it out."""
    by_labels: bool = False
    """It was other pods' anti-affinity that did, which may not apply to the rest of the line."""


@dataclass(frozen=True)
class Hit:
    plan: Plan | None


class Line:
    """It is never empty. While it is parked, its head fits on no node outside `retry_on`."""

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self.members: dict[str, Workload] = {}
        self._heap: list[tuple[Rank, str]] = []
        self.retry_on: set[str] | None = None
        """The nodes that are worth a look in the next try. None for all."""
        self.is_parked = False
        self.miss = Miss()
        """How the last try failed."""
        self.vetoed = False
        self.trying: Job[Hit | Miss] | None = None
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
