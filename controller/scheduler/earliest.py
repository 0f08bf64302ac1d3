"""Finds the earliest moment by which a waiting workload can be sure to start."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

from controller.scheduler import backfill, endings, gang_placer, gangs
from controller.scheduler.attempts import Attempt
from controller.scheduler.backfill import Window
from controller.scheduler.domains import Site
from controller.scheduler.endings import Ending
from controller.scheduler.placement.node_state import Booked, NodeState, Spot
from controller.scheduler.preferences import Preferences
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.quota.accounts import Spending
from controller.scheduler.reservations import Purpose, Reservation, ReservedSpot, gpus_of
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from controller.scheduler.timetable import PlannedStart
from controller.scheduler.workload import Assignment
from gpu_core.api.share import Share
from gpu_core.runtime.steps import Steps, batches

_MOST_MOMENTS, _LEAST_MOMENTS = 64, 8
# Over all its moments, one search places about this many pods at the most.
_MOST_PLACINGS = 2048
_ALL_OF_IT = Share(namespace="")


def moments_among(times: Iterable[float], now: float, before: float, most: int) -> list[float]:
    """Whole minutes to try, in order. If there are too many, they thin out towards the last."""
    minutes = {math.ceil(max(now, time) / 60) * 60.0 for time in times if time < before}
    found = sorted(minute for minute in minutes if minute < before)
    if len(found) <= most:
        return found
    spare = len(found) - most
    return [found[n + round(spare * (n / (most - 1)) ** 2)] for n in range(most)]


class Search:
    """Goes through the moments at which room comes free, and tries the workload at each."""

    def __init__(self, state: ClusterState, eq_class: EquivalenceClass, now: float) -> None:
        """The class has only this workload."""
        self._state = state
        self._class = eq_class
        self._now = now
        self._members = eq_class.front()
        self._seconds = endings.seconds_of(member.workload for member in self._members)
        self._team = state.teams.of(eq_class.namespace)
        self._future = state.snapshot.fork()

    def run(
        self, before: float, choices: Sequence[Sequence[PlannedStart]]
    ) -> Steps[PlannedStart | None]:
        """`choices` are the sets of planned starts that it may keep clear of, the fullest first."""
        state, now = self._state, self._now
        yield from self._class.priced(state.snapshot)
        coming = yield from state.endings.on_all(dict(state.snapshot.named_nodes()), now)
        freeing = yield from backfill.endings_under(state, self._team, now)
        times = (now, *(e.at for e in coming), *(planned.ends_by for planned in choices[0]))
        most = max(_LEAST_MOMENTS, min(_MOST_MOMENTS, _MOST_PLACINGS // len(self._members)))
        position = 0
        for moment in moments_among(times, now, before, most):
            first = position
            while position < len(coming) and coming[position].at <= moment:
                position += 1
            yield from self._pass(coming[first:position])
            if (among := (yield from self._nodes_with_room())) == set():
                continue
            for others in choices:
                planned = [p for p in others if p.overlaps(moment, moment + self._seconds)]
                window = Window(
                    state, now, moment, moment + self._seconds, planned, future=self._future
                )
                window = window.with_changes(self._team, freeing)
                if assignments := (yield from self._place(window, self._future, among)):
                    own = self._freed_by_its_team(moment, freeing, others)
                    if own and not gpus_of(a.plan.spot for a in assignments) <= own:
                        assignments = (yield from self._place_on(own, window)) or assignments
                    return self._planned(moment, assignments)
        return None

    def _freed_by_its_team(
        self, moment: float, freeing: Sequence[Ending], others: Sequence[PlannedStart]
    ) -> set[tuple[str, str]]:
        """The GPUs of those whose part of a limit it may wait for. Any others would idle until then."""
        spots = [ending.spot for ending in freeing if ending.at <= moment]
        for planned in (found for found in others if found.ends_by <= moment):
            if backfill.shares_a_limit(self._state, self._team, planned.namespace):
                spots += planned.reservation.spots
        return gpus_of(spots)

    def _place_on(self, gpus: set[tuple[str, str]], window: Window) -> Steps[Sequence[Assignment]]:
        future, names = self._future.fork(), {name for name, _ in gpus}
        for node in filter(None, map(future.node, sorted(names))):
            rest = (info.gpu.name for info in node.gpus if (node.name, info.gpu.name) not in gpus)
            future.take([Spot(node.name, tuple(Booked(gpu, _ALL_OF_IT) for gpu in rest))])
            yield
        return (yield from self._place(dataclasses.replace(window, future=future), future, names))

    def _pass(self, ended: Sequence[Ending]) -> Steps[None]:
        for batch in batches(ended, 32):
            self._future.free(ending.spot for ending in batch)
            for ending in batch:
                if ending.pod:
                    self._future.put_pod(ending.pod, None)
            yield

    def _nodes_with_room(self) -> Steps[set[str] | None]:
        """Where a lone pod would fit if nothing were planned. None if all are worth a look."""
        demand = self._members[0].demand
        if self._class.is_gang or self._state.reservations.get(self._class.head_key):
            return None
        if demand.node.pinned_to:
            return {demand.node.pinned_to}
        return set((yield from self._future.scores(demand, None)))

    def _place(
        self, window: Window, future: Snapshot, among: set[str] | None
    ) -> Steps[Sequence[Assignment]]:
        state, preferences = self._state, Preferences()
        held = state.reservations.get(self._class.head_key)

        def at_best(node: NodeState) -> NodeState:
            return node.minus(s for s in held.spots if s.node == node.name) if held else node

        site = Site(state.snapshot, future, at_best)
        begin = functools.partial(
            Attempt, state, self._class, among, None, preferences=preferences, window=window
        )
        while True:
            last = (yield from gang_placer.place_gang(self._members, begin, site))[-1]
            if last.is_whole and not gangs.is_split(last.placer.assignments):
                return last.placer.assignments
            if not (self._class.is_gang and preferences.give_way()):
                return ()

    def _planned(self, moment: float, assignments: Sequence[Assignment]) -> PlannedStart:
        spending, has_quota = Spending(), self._state.lookups.resource_quotas(self._class.namespace)
        for workload, plan in assignments:
            spending = spending.with_plan(plan, workload.asks.charge if has_quota else None)
        reservation = Reservation(
            self._class.head_key,
            self._class.namespace,
            min(member.workload.priority for member in self._members),
            Purpose.PLANNED,
            tuple(ReservedSpot.of(workload, plan.spot) for workload, plan in assignments),
            spending.cost,
            self._now,
            moment,
        )
        return PlannedStart(reservation, self._seconds, self._class.least_memory, spending)
