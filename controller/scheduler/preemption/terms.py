"""The terms of borrowing: how long each protection of a victim holds against a preemptor."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from controller.scheduler.preemption.preemptor import Obstacles
from controller.scheduler.preemption.prospects import Prospects
from controller.scheduler.preemption.victims import Disruptions, PreemptionReason, Victim
from controller.scheduler.quota.deadlines import Deadline
from controller.scheduler.quota.teams import Team
from controller.scheduler.state import ClusterState

_HURRIED = (PreemptionReason.IDLE, PreemptionReason.RECLAIM, PreemptionReason.REBALANCE)


class Taking(NamedTuple):
    """How a victim would go."""

    ends_by: float
    overrides: bool
    """It goes though something protects it."""
    disruptions: Mapping[str, int]
    """What is then taken of each PodDisruptionBudget."""


class Terms:
    """Guaranteed room keeps every protection. Borrowed room keeps them until a guarantee's deadline."""

    def __init__(
        self,
        state: ClusterState,
        prospects: Prospects,
        team: Team,
        now: float,
        obstacles: Obstacles,
        *,
        is_guaranteed: bool,
    ) -> None:
        """`team` and `is_guaranteed` are the preemptor's."""
        self._is_guaranteed = is_guaranteed
        self._state = state
        self._deadline = prospects.deadline
        self._team = team
        self._now = now
        self._obstacles = obstacles
        self._disruptions = Disruptions(state, prospects.forecast.leaving.values())

    def _deadline_for(self, victim: Victim, reason: PreemptionReason) -> Deadline:
        """What is left of its team's minRuntime is added, since that is the administrator's."""
        is_owed = self._is_guaranteed and reason is PreemptionReason.IDLE
        if reason is not PreemptionReason.RECLAIM and not is_owed:
            return self._state.deadlines.from_now(self._now)
        if not (least := self._state.teams.of(victim.namespace).min_runtime_seconds):
            return self._deadline
        began_at = self._deadline.at - self._state.tuning.reclaim_deadline_seconds
        return self._deadline.later(min(least, max(0, victim.since + least - began_at)))

    def have_run_out(self, victim: Victim, reason: PreemptionReason) -> bool:
        is_reclaim = reason is PreemptionReason.RECLAIM
        return is_reclaim and self._now >= self._deadline_for(victim, reason).protections_end

    def limit_for(self, victim: Victim, reason: PreemptionReason) -> float:
        """When it has to be gone. Only borrowed or idle room has its grace period cut short."""
        if reason not in _HURRIED:
            return math.inf
        return self._deadline_for(victim, reason).free_by(self._now)

    def ends_by(self, victim: Victim, reason: PreemptionReason) -> float:
        return min(victim.ends_by(self._now), self.limit_for(victim, reason))

    def taking(
        self, victim: Victim, reason: PreemptionReason, before: Mapping[str, int], *, is_lent: bool
    ) -> Taking | None:
        """None if it may not go now. `is_lent` is False where some of it may be guaranteed."""
        now, team = self._now, self._state.teams.of(victim.namespace)
        asked = victim.ends_by(now)
        ends_by = min(asked, self.limit_for(victim, reason))
        if victim.reservation:
            return Taking(ends_by, False, before)
        if team is not self._team and self._is_too_new(victim, team, reason):
            return None
        if team is not self._team or reason is PreemptionReason.MOVE:
            # What cannot be hurried is of no use unless it ends in time by itself.
            is_late = ends_by > now + self._state.tuning.reclaim_deadline_seconds
            if is_late or (not is_lent and ends_by < asked):
                return None
        if (is_by_budget := self._is_spared_by_budget(victim)) is None:
            return None
        after = None if is_by_budget else self._disruptions.plus(before, victim.pods)
        is_the_nodes = any(pod.permanent for pod in victim.running)
        if after is not None and not is_the_nodes:
            return Taking(ends_by, False, after)
        if is_lent and self.have_run_out(victim, reason):
            return Taking(ends_by, True, before)
        if after is None:
            self._obstacles.note_disruption_budget()
        if is_lent and reason is PreemptionReason.RECLAIM:
            self._obstacles.note_protected(self._deadline_for(victim, reason).protections_end)
        return None

    def _is_spared_by_budget(self, victim: Victim) -> bool | None:
        """Whether the API server has just refused to evict it for that. None if no eviction would do."""
        is_by_budget = False
        for placed in victim.pods:
            if placed.deleted_by and placed.deleted_by < self._now:
                return None  # it is overdue, and so stuck
            if (spared := self._state.lookups.spared(placed.pod)) and spared.until > self._now:
                self._obstacles.note_retry(spared.until)
                if not spared.by_disruption_budget:
                    self._obstacles.note_refusal()
                    return None
                is_by_budget = True
        return is_by_budget

    def _is_too_new(self, victim: Victim, team: Team, reason: PreemptionReason) -> bool:
        if not team.min_runtime_seconds:
            return False
        until = victim.since + team.min_runtime_seconds
        if reason is PreemptionReason.RECLAIM:
            # Or a stream of new pods would keep the room for ever.
            until = min(until, self._deadline_for(victim, reason).protections_end)
        if until > self._now:
            self._obstacles.note_too_new(until)
        return until > self._now
