"""What a waiting workload is told of its start: the time, or what makes that unknown.

Tenants read it, so it names no pod outside their own namespace.
"""

import math
from collections.abc import Iterable
from datetime import UTC, datetime

from controller.scheduler import endings
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.state import ClusterState
from controller.scheduler.timetable import PlannedStart, horizon_for
from controller.scheduler.workload import Reach
from gpu_core.api.hold import start_text
from gpu_core.api.reasons import START_UNKNOWN, STARTS_BY
from gpu_core.k8s import duration

_MAX_PODS = 256
_NOT_YET = "none is planned yet, as the workloads ahead of it come first"


def can_be_planned(eq_class: EquivalenceClass) -> bool:
    """Whether it lacks only room or budget, which come free as pods end."""
    failure, history = eq_class.failure, eq_class.asks.history
    if not eq_class.is_whole or eq_class.is_hopeless or eq_class.reach is Reach.WAIT:
        return False
    # It has had GPUs and was not bound. If it never is, they would be drained for it again and again.
    if history.timed_out or history.likely:
        return False
    is_ours = eq_class.asks.demand is not None and not eq_class.asks.joins
    return is_ours and eq_class.has_failed and failure.calls_for_room and not failure.by_quota


def _minute(moment: float) -> str:
    return start_text(datetime.fromtimestamp(min(moment, 2**35), UTC))


def promised(planned: PlannedStart) -> str:
    return f"{STARTS_BY}{_minute(planned.starts_by)} at the latest, unless a higher claim comes"


def held_from(planned: PlannedStart) -> str:
    return (
        f"the room that it would fit in is held for another workload from "
        f"{_minute(planned.starts_by)}, and until then is only for pods whose time limits end before"
    )


def _named(state: ClusterState, name: str, namespace: str, asker: str) -> str:
    if namespace == asker:
        return f"pod {name}"
    team = state.teams.of(asker)
    is_own_team = team.name and state.teams.of(namespace) is team
    return "a pod in another of its team's namespaces" if is_own_team else "a pod of another team"


def unknown(
    state: ClusterState, namespace: str, in_the_way: Iterable[PlacedPod], gpus: float, now: float
) -> str:
    """For a workload with no planned start, which these pods keep waiting."""
    last = max(
        in_the_way, key=lambda p: (endings.end_of(p), p.namespace == namespace), default=None
    )
    end, horizon = endings.end_of(last) if last else now, horizon_for(gpus)
    if last is None or now - endings.OVERDUE_SECONDS <= end < now + horizon:
        return f"{START_UNKNOWN}{_behind_others(state, namespace)}"
    who = _named(state, last.pod.metadata.name, last.namespace, namespace)
    if end == math.inf:
        return f"{START_UNKNOWN}{who} has no time limit"
    if end < now:
        return f"{START_UNKNOWN}{who} should have ended, and has not"
    ahead = duration.exact(horizon)
    return (
        f"{START_UNKNOWN}{who} may run until {_minute(end)}, and starts are planned {ahead} ahead"
    )


def _behind_others(state: ClusterState, asker: str) -> str:
    endless = [planned for planned in state.timetable if planned.seconds == math.inf]
    if (first := max(endless, key=lambda p: p.namespace == asker, default=None)) is None:
        return _NOT_YET
    name = first.reservation.pod_keys[0].partition("/")[2]
    return f"{_named(state, name, first.namespace, asker)} is ahead of it, and has no time limit"


def under_the_limit(state: ClusterState, namespace: str) -> list[PlacedPod]:
    """Some of the pods that use up the limits of a namespace's team, its own first."""
    team, found = state.teams.of(namespace), list[PlacedPod]()
    others = state.teams.under(team.limited[-1]) if team.has_limit else ()
    for name in dict.fromkeys((namespace, *(name for one in others for name in one.namespaces))):
        found += (pod for pod in state.snapshot.neighbours.in_namespace(name) if pod.claim_keys)
        if len(found) >= _MAX_PODS:
            break
    return found
