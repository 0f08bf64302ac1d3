"""Which of the pods that are being deleted a preemptor can wait for, and what it then sees."""

from collections.abc import Mapping
from typing import NamedTuple

from controller.scheduler.forecast import Forecast
from controller.scheduler.placement.neighbours import QUICK_SECONDS, PlacedPod
from controller.scheduler.preemption.preemptor import Preemptor
from controller.scheduler.quota.costs import Cost
from controller.scheduler.quota.deadlines import Deadline
from controller.scheduler.reservations import SLACK_SECONDS
from controller.scheduler.state import ClusterState
from gpu_core.runtime.steps import Steps


class Prospects(NamedTuple):
    """The cluster's near future, as one preemptor has to see it."""

    deadline: Deadline
    """Its own if it is within its team's guarantee. Others wait no longer than that for a pod."""
    forecast: Forecast
    """Without the pods that will be gone in time."""
    settled: Forecast
    """Without the slower ones too."""
    standing: Mapping[str, Cost]
    """Each level's use for its guarantee. Its own tree's slow pods count, though they are leaving."""


def _was_evicted(placed: PlacedPod) -> bool:
    pod = placed.pod
    return not pod.metadata.deletion_timestamp or pod.condition("DisruptionTarget") is not None


def prospects_of(state: ClusterState, preemptor: Preemptor, now: float) -> Steps[Prospects]:
    team, forecaster = state.teams.of(preemptor.namespace), state.forecaster
    deadline = state.deadlines.of(team.name, preemptor.waiting_since, now)
    horizon, own = deadline.free_by(now), state.reservations.get(preemptor.key)
    if own and own.purpose.evicts:
        # Its own victims may have been given longer, though never more than a whole deadline.
        latest = state.deadlines.from_now(now).at
        horizon = max(horizon, min(own.until - SLACK_SECONDS, latest))
    horizon += deadline.margin / 3  # the API server stamps an eviction a moment after we decide it
    slow, own_slow = set(), set()
    soon = min(horizon, now + QUICK_SECONDS)
    for pod in state.snapshot.neighbours.terminating():
        if (ends_by := pod.ends_by or now) > soon:
            other = state.teams.of(pod.namespace)
            is_own = other is team
            # A team that has preempted its own pod waits for it, or it would go on to preempt more.
            if is_own and (_was_evicted(pod) or (own and not pod.claim_keys)):
                continue
            if ends_by > horizon:
                slow.add(pod.key)
            elif team.has_guarantee and (
                is_own or (other.path[0] is team.path[0] and not _was_evicted(pod))
            ):
                own_slow.add(pod.key)
    settled = yield from forecaster.forecast(now)
    forecast = (yield from forecaster.forecast(now, frozenset(slow))) if slow else settled
    strict = (
        (yield from forecaster.forecast(now, frozenset(slow | own_slow))) if own_slow else forecast
    )
    return Prospects(deadline, forecast, settled, strict.used)
