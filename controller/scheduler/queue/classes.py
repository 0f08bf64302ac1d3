"""Equivalence classes: pods that ask for the same. Only the head is tried: if it cannot start, none can.

A pod that has a reservation is a class of its own. So is a gang, whose members are tried together.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler import awaited, gangs
from controller.scheduler.decisions import Admit, MakeRoom
from controller.scheduler.gangs import Member
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.preemption.preemptor import Obstacles
from controller.scheduler.queue.by_user import ByUser
from controller.scheduler.quota import prices
from controller.scheduler.quota.costs import FREE, Cost, Price
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Awaited, Reach, SchedulingKey, Workload
from gpu_core.api.reasons import NoFit
from gpu_core.runtime.steps import Job, Steps

# With more nodes than this to look at again, the placer's own memory of them is as quick.
_MAX_RETRY_NODES = 32
# All of a small gang are told of each change, such as how many of them there are.
_SMALL_GANG = 32


class RequeueOn(enum.Enum):
    """What a class that could not start waits for. Each includes new hardware, but for NEVER."""

    ROOM = enum.auto()
    QUOTA = enum.auto()
    BUDGET = enum.auto()
    HARDWARE = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True)
class Unschedulable:
    """How an attempt failed."""

    requeue_on: RequeueOn = RequeueOn.ROOM
    no_fit: NoFit | None = None
    """Set if the attempt ended before it had judged the nodes, for this reason."""
    vetoed: bool = False
    """A node had room, and the pods around it ruled it out."""
    by_labels: bool = False
    """It was other pods' anti-affinity that did, which may not apply to the rest of the class."""
    by_budget: bool = False
    """There may be room, on GPUs that the team's limit does not allow."""
    by_quota: bool = False
    """Some GPUs would cost more than a ResourceQuota has left, so no room is made for it."""

    @classmethod
    def of_all(cls, failures: Sequence["Unschedulable"]) -> "Unschedulable":
        """For a workload that has failed in several domains, and waits for whatever would help in any."""
        telling = max(failures, key=lambda failure: (failure.no_fit is not None, failure.by_labels))
        return dataclasses.replace(telling, vetoed=any(failure.vetoed for failure in failures))

    @property
    def calls_for_room(self) -> bool:
        """Whether preemption could do anything about it."""
        lacks_room = self.requeue_on in (RequeueOn.ROOM, RequeueOn.BUDGET)
        return lacks_room and (self.by_budget or not self.no_fit)


Outcome = Admit | MakeRoom | Unschedulable


class LastPreemption(NamedTuple):
    """What came of the last search for victims, and when the next one may be."""

    version: int = -1
    """Of the cluster's state, then."""
    obstacles: Obstacles = Obstacles()
    seconds: float = 0
    not_before: float = 0


def _tells_all(old: NoFit | None, new: NoFit) -> bool:
    """Kinds of shortage alternate as pods come and go, so those behind the head hear of that later."""
    if old is None or old.waiting_can_help != new.waiting_can_help:
        return True
    if old.starts_by != new.starts_by:
        return True
    return old.reason != new.reason and not new.waiting_can_help


class EquivalenceClass:
    """Its members, and all that the scheduler has worked out for them.

    It is never empty. While it is inadmissible, its head fits on no node but those to retry.
    """

    def __init__(
        self,
        asks: SchedulingKey,
        owner: str = "",
        *,
        is_gang: bool = False,
        use_of: Callable[[str], int] = lambda _: 0,
    ) -> None:
        """`use_of` gives what a user of its team has."""
        self.asks = asks
        """For a gang, what its head asks."""
        self.namespace = asks.namespace
        self.owner = owner
        """The key of the gang, or of the pod that has the class to itself."""
        self.is_gang = is_gang
        self.members: dict[str, Workload] = {}
        self.line = ByUser[str](use_of)
        """The members' keys, in the order of their turns."""
        self._front_keys: list[str] | None = None
        """For a gang, those that are to start next, once that has been worked out."""
        self._awaiting: set[str] = set()
        """The members that come with awaited workloads."""
        self._awaited: list[Awaited] | None = None
        self.price: Price | None = None

        self.attempt: Job[Outcome | None] | None = None
        self.nodes_to_try: set[str] | None = None
        """The nodes that are worth a look in this attempt. None for all."""
        self._nodes_to_retry: set[str] | None = None
        self._is_requeued = False
        """Something that could help has happened since this attempt began."""
        self.failure_before_preemption: Unschedulable | None = None
        self.last_preemption = LastPreemption()

        self.is_inadmissible = False
        self.has_failed = False
        self.failure = Unschedulable()
        self.is_vetoed = False
        self.is_too_large = False
        """It is a gang that no pod's end can help."""
        self.explanation: Job[NoFit | None] | None = None
        self.nearest: Sequence[Spot] = ()
        """Where room for it is nearest to being free."""
        self.reported: NoFit | None = None
        self.unreported: set[str] = set()
        """The members that have not been given a reason yet."""

    @property
    def head(self) -> Workload:
        return self.members[self.line.first()]

    @property
    def head_key(self) -> str:
        """The key of the gang, or else of the head. A reservation is kept under it."""
        return self.owner or self.head.key

    @property
    def needed(self) -> int:
        membership = self.head.membership
        return membership.needed if self.is_gang and membership else 1

    @property
    def is_whole(self) -> bool:
        return bool(self.members) and len(self.members) + self.awaited_pods >= self.needed

    @property
    def awaited_pods(self) -> int:
        return sum(found.pods for found in self._missing())

    def _missing(self) -> list[Awaited]:
        """As many of the gang's late members as it lacks."""
        if not self._awaiting or (lacking := self.needed - len(self.members)) <= 0:
            return []
        if self._awaited is None:
            each = (found for key in sorted(self._awaiting) for found in self.members[key].awaited)
            seats = (member.seat for member in self.members.values())
            self._awaited = awaited.still_missing(each, seats, lacking)
        return self._awaited

    @property
    def reach(self) -> Reach:
        return min(w.asks.reach for w in self._first()) if self.is_gang else self.asks.reach

    @property
    def least_cost(self) -> Cost:
        """The least that its head or gang would count for, or nothing while that is not worked out."""
        return self.price.with_closed if self.price else FREE

    @property
    def least_memory(self) -> int:
        return self.least_cost.memory

    @property
    def is_hopeless(self) -> bool:
        """Whether its pods have been told that waiting cannot help."""
        return self.reported is not None and self.reported.waiting_can_help is False

    def _first(self) -> list[Workload]:
        if self._front_keys is None:
            self._front_keys = self.line.leading(self.needed)
        return [self.members[key] for key in self._front_keys]

    def is_spare(self, workload: Workload) -> bool:
        """Whether a gang would start with the same pods, with or without this one."""
        if not (keys := self._front_keys) or len(keys) < self.needed:
            return False
        last = self.members[keys[-1]]
        is_behind = (workload.rank, workload.key) > (last.rank, last.key)
        return is_behind and workload.membership == last.membership == self.head.membership

    def front(self) -> list[Member]:
        """Those that are to start next, together."""
        if not self.is_gang:
            return gangs.members_of([self.head])
        return gangs.members_of(self._first() + awaited.workloads_of(self._missing()))

    def priced(self, snapshot: Snapshot) -> Steps[Price]:
        if (price := self.price) is None:
            demands = [member.demand for member in self.front()]
            price = self.price = yield from prices.price_of(demands, snapshot)
        return price

    def add(self, workload: Workload, user: str = "") -> None:
        """A gang's members have no users, as they start together."""
        self.members[workload.key] = workload
        self.unreported.add(workload.key)
        if workload.awaited and self.is_gang:
            self._awaiting.add(workload.key)
        self.line_up(workload, user)

    def line_up(self, member: Workload, user: str) -> None:
        rank = member.rank
        self.line.put(member.key, user, rank.minus_priority, (rank.since, member.key))

    def refresh(self, workload: Workload) -> bool:
        """Takes a member's newer form, and returns True, if it asks what it did and ranks as it did."""
        old = self.members[workload.key]
        asks_the_same = old.asks == workload.asks and old.labels == workload.labels
        in_the_same_gang = (old.membership, old.awaited) == (workload.membership, workload.awaited)
        if asks_the_same and old.rank == workload.rank and in_the_same_gang:
            self.members[workload.key] = workload
        return self.members[workload.key] is workload

    def remove(self, key: str) -> None:
        del self.members[key]
        self.line.discard(key)
        self.unreported.discard(key)
        self._awaiting.discard(key)

    def regroup(self) -> None:
        """Nothing that was worked out for a gang holds once a member that is not spare comes or goes."""
        self.asks, self.attempt, self._front_keys = self.head.asks, None, None
        self._awaited = None
        self.forget_hardware()
        self.forget_preemption()

    def forget_hardware(self) -> None:
        self.explanation = self.price = None
        self.is_too_large = False

    def note_too_large(self) -> None:
        self.is_too_large = True

    def mind_labels(self) -> None:
        """From now on its head's labels are part of what it asks. Only for a class with an owner."""
        self.asks = dataclasses.replace(self.asks, labels=frozenset(self.head.labels.items()))

    def set_attempt(self, job: Job[Outcome | None] | None) -> None:
        self.attempt, self.failure_before_preemption = job, None

    def begin_placing(self) -> None:
        """Changes from now on count towards the next attempt."""
        self.nodes_to_try = None if self.owner or self.asks.topology else self._nodes_to_retry
        self._nodes_to_retry, self._is_requeued = set(), False

    def retry_on(self, nodes: set[str] | None) -> None:
        """Adds to the nodes for the next attempt. None stands for all."""
        known = self._nodes_to_retry
        both = None if nodes is None or known is None else known | nodes
        self._nodes_to_retry = None if both is None or len(both) > _MAX_RETRY_NODES else both

    def requeue(self, nodes: set[str] | None) -> None:
        self.retry_on(nodes)
        self.is_inadmissible, self._is_requeued = False, True

    @property
    def has_no_node_to_retry(self) -> bool:
        return self._nodes_to_retry == set()

    def unqueue(self) -> None:
        """Takes back a requeuing, as the room that it was for has gone again."""
        self._nodes_to_retry, self.is_inadmissible = set(), True

    def fail(self, failure: Unschedulable, tried_as: "EquivalenceClass") -> None:
        """Ends an attempt that was made while its head was in `tried_as`, which is mostly itself."""
        if tried_as is not self:
            self._nodes_to_retry = None if tried_as._is_requeued else set()
        judged_all = self.nodes_to_try is None and failure.no_fit is None
        self.is_vetoed = failure.vetoed or (self.is_vetoed and not judged_all)
        if failure.no_fit:
            self._nodes_to_retry = None
        if failure != self.failure:
            self.failure, self.explanation = failure, None
        self.has_failed = True
        self.is_inadmissible = not tried_as._is_requeued or failure.requeue_on is RequeueOn.NEVER

    def begin_preemption(self, failure: Unschedulable) -> None:
        self.failure_before_preemption = failure

    def end_preemption(self, version: int, obstacles: Obstacles) -> None:
        self.last_preemption = LastPreemption(version, obstacles)

    def pause_preemption(self, until: float, seconds: float) -> None:
        """`seconds` is how long the last search took."""
        self.last_preemption = self.last_preemption._replace(seconds=seconds, not_before=until)

    def forget_preemption(self) -> None:
        self.last_preemption = LastPreemption()

    def set_explanation(self, job: Job[NoFit | None] | None) -> None:
        self.explanation = job

    def set_nearest(self, spots: Sequence[Spot]) -> None:
        self.nearest = spots

    def report(self, no_fit: NoFit) -> list[str]:
        """Notes why it waits. Returns the members that should now be told so."""
        is_small_gang = self.is_gang and len(self.members) <= _SMALL_GANG
        tells_all = _tells_all(self.reported, no_fit) or (is_small_gang and no_fit != self.reported)
        keys = list(self.members if tells_all else {self.head.key, *self.unreported})
        self.reported, self.unreported = no_fit, set()
        return keys
