"""Fair share over a week, and the cycle's speed in a large organisation. There is no API server."""

import contextlib
import itertools
import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmarks.teams import CARD, collecting_as_the_controller_does, idle_nodes, trace_pod
from controller.engine import Admit, Engine, MakeRoom
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.queue import order
from controller.scheduler.quota.teams import Team
from gpu_core.api.budget import BudgetStatus
from gpu_core.k8s.duration import DAY_SECONDS
from gpu_core.runtime.steps import Job
from kubectl_gpu.commands.simulate.timed import Method, Outcome, Replay
from kubectl_gpu.commands.simulate.trace import TimedPod

_HOUR = 3600
_WEEK = 7 * DAY_SECONDS


def _fail_over(replay: Replay, teams: Sequence[Team]) -> None:
    """Gives it a new engine, which knows the past only from what the budgets' status would hold."""
    old, waiting = replay.engine.state, replay.engine.queue.classes()
    nodes = filter(None, (old.snapshot.booked(node.name) for node in old.snapshot.nodes()))
    engine = Engine.offline(Fragmentation(), nodes, old.tuning, replay)
    state = engine.state
    state.teams.set(teams)
    for key in replay.jobs:
        state.snapshot.put_pod(key, old.snapshot.neighbours.get(key))
    for reservation in old.reservations.all():
        state.reservations.put(reservation)
    for planned in old.timetable:
        state.timetable.put(planned)
    for name, team in state.teams.budgeted.items():
        status = BudgetStatus(past_borrowing=old.history.record(old.teams.named(name)))
        state.history.restore(team, status.to_json(), replay.now)
    for eq_class in waiting:
        for workload in eq_class.members.values():
            engine.submit(workload, is_new=False)
    replay.engine, replay.snapshot = engine, state.snapshot


def contest(teams: Sequence[Team], gang: TimedPod, nodes: int, seconds: float) -> Outcome:
    """Each team always has gangs waiting for all the GPUs. The leader changes half way."""
    replay = Replay(idle_nodes(nodes), Fragmentation(), Method(teams=teams, until=seconds))
    wanted, fails_at = math.ceil(8000 * nodes / (gang.gang_size * gang.pod.gpu_milli)), seconds / 2
    while True:
        waiting = Counter(j.row.namespace for j in replay.outcome.jobs if j.started_at is None)
        for team in teams:
            for _ in range(wanted - waiting[team.name]):
                replay.add(replace(gang, arrives_at=replay.now, namespace=team.name))
        if not replay.step():
            return replay.close()
        if replay.now >= fails_at:
            _fail_over(replay, teams)
            fails_at = math.inf


def part_of(team: str, outcome: Outcome) -> float:
    """In percent of the GPU-hours that were served."""
    own = (job for job in outcome.jobs if job.row.namespace == team)
    return 100 * sum(job.gpus * job.ran_seconds for job in own) / outcome.busy_gpu_seconds


def fair_share() -> Iterator[str]:
    limits = {"no time limits": None, "limits of 1 h": _HOUR, "limits of 3 h": 3 * _HOUR}
    for (kind, limit), weight in itertools.product(limits.items(), (1, 3)):
        teams = [Team("first", ("first",), weight=weight), Team("second", ("second",))]
        gang = TimedPod(trace_pod(800), 0, _HOUR, time_limit=limit, gang_size=2)
        outcome = contest(teams, gang, 2, _WEEK)
        yield (
            f"weights {weight} and 1, {kind}: the first team gets {part_of('first', outcome):.1f} %, "
            f"with {outcome.evictions.total()} evictions; the GPUs are busy for "
            f"{100 * outcome.busy_gpu_seconds / (16 * _WEEK):.1f} % of the week"
        )


_LEVELS = (4, 12, 36, 108, 340)
"""The budgets at each level. Only the last have namespaces, one each."""
_USERS, _WAITING, _NODES = 2000, 20_000, 250
_SIZES = (25, 50, 100, 100, 200)
_FIRST_DECISIONS = 2000
_SHORTEST_SECONDS = 1200
_FULL_SECONDS = 20
_MOST_RUNNING = 2600


def _namespaces() -> list[str]:
    return [f"level-{len(_LEVELS)}-{number}" for number in range(_LEVELS[-1])]


def _flat() -> list[Team]:
    """Half of the cluster is guaranteed."""
    each = 4 * _NODES * CARD // _LEVELS[-1]
    return [Team(name, (name,), each, weight=1 + n % 3) for n, name in enumerate(_namespaces())]


def _tree() -> list[Team]:
    teams = _flat()
    for level, count in enumerate(_LEVELS[:-1], 1):
        teams += [Team(f"level-{level}-{n}", user_label="user") for n in range(count)]

    def parent_of(team: Team) -> str:
        level, number = map(int, team.name.split("-")[1:])
        return f"level-{level - 1}-{number % _LEVELS[level - 2]}" if level > 1 else ""

    return [replace(team, parent=parent_of(team)) for team in teams]


def _rows(count: int, chance: random.Random, *, has_limits: bool) -> Iterator[TimedPod]:
    namespaces, pods = _namespaces(), {size: trace_pod(size) for size in _SIZES}
    for _ in range(count):
        user, seconds = chance.randrange(_USERS), chance.uniform(_SHORTEST_SECONDS, 2 * _HOUR)
        row = TimedPod(pods[chance.choice(_SIZES)], 0, seconds, namespaces[user % len(namespaces)])
        # As people write them: a round figure, which is more than they need.
        limit = _HOUR / 2 * math.ceil(2 * seconds / _HOUR) if has_limits else None
        yield replace(row, user=f"user-{user}", time_limit=limit)


class _Timed(Replay):
    """Runs the cycle a slice at a time, as the controller does. Its CPU time passes on the clock."""

    def __init__(self, teams: Sequence[Team]) -> None:
        super().__init__(idle_nodes(_NODES), Fragmentation(), Method(teams=teams), time.thread_time)
        self.cpu_seconds = self.longest_stall = 0.0
        self.decisions = 0
        self.is_full = False
        self.searches: list[float] = []
        """The seconds of each decision that has made room."""

    @contextlib.contextmanager
    def without_a_pause(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        seconds = time.thread_time() - began
        self.longest_stall = max(self.longest_stall, seconds)
        self.cpu_seconds += seconds
        self.now += seconds

    def _decide(self) -> None:
        with self.without_a_pause():
            decisions = list(self.engine.decide(self.now))
        self.decisions += len(decisions)
        for decision, seconds in decisions:
            if isinstance(decision, Admit):
                self._start(decision)
            else:
                self.is_full = True
            if isinstance(decision, MakeRoom):
                self.searches.append(seconds)
                for eviction in decision.evictions:
                    self._evict(eviction)
        if self.engine.is_busy():
            self._at(self.now, lambda: None)

    def seconds_a_decision(self, is_done: Callable[[], bool]) -> float:
        """With all else that the cycle does meanwhile, such as ordering, requeuing and planning."""
        seconds, decisions = self.cpu_seconds, self.decisions
        while not is_done() and self.step():
            pass
        return (self.cpu_seconds - seconds) / (self.decisions - decisions)


class _Speed(NamedTuple):
    """In seconds of CPU time."""

    filling: float
    full: float
    making_room: float
    longest_stall: float


def _speed(teams: Sequence[Team], *, has_limits: bool) -> _Speed:
    replay = _Timed(teams)
    for row in _rows(_WAITING + _MOST_RUNNING, random.Random(1), has_limits=has_limits):
        replay.add(row)
    replay.step()
    with collecting_as_the_controller_does():
        filling = replay.seconds_a_decision(lambda: replay.decisions >= _FIRST_DECISIONS)
        replay.seconds_a_decision(lambda: replay.is_full)
        replay.now += _SHORTEST_SECONDS
        until = replay.cpu_seconds + _FULL_SECONDS
        full = replay.seconds_a_decision(lambda: replay.cpu_seconds >= until)
        state, classes = replay.engine.state, replay.engine.queue.classes()
        listing = Job(order.first_in_order(classes, state, _WAITING), time.thread_time)
        while not listing.done:
            with replay.without_a_pause():
                listing.advance(0)
        with replay.without_a_pause():
            state.teams.set(teams)
        until = replay.cpu_seconds + 2
        while replay.cpu_seconds < until and replay.step():
            pass
    return _Speed(filling, full, statistics.median(replay.searches), replay.longest_stall)


def organisation() -> Iterator[str]:
    flat = _speed(_flat(), has_limits=False)
    runs = {
        "flat budgets with no users": flat,
        "a tree with users": _speed(_tree(), has_limits=False),
        "a tree with users and time limits": _speed(_tree(), has_limits=True),
    }
    for name, found in runs.items():
        filling, full, making_room = (
            f"{1000 * seconds:.1f} ms ({seconds / base:.2f} times)"
            for seconds, base in zip(found[:3], flat[:3], strict=True)
        )
        yield (
            f"{name}: a decision takes {filling} while the cluster fills, {full} once it is full, "
            f"and {making_room} if it makes room; longest stall {found.longest_stall:.3f} s"
        )
