"""What one more victim adds to the harm of a set, by which sets are compared."""

from controller.scheduler.preemption.terms import Taking
from controller.scheduler.preemption.victims import LOWEST, Harm, PreemptionReason, Victim
from controller.scheduler.state import Lookups

_BYSTANDERS_RISK = 0.5
"""How much of the work of a victim's MPS neighbours counts as lost with its own."""


class Harms:
    """As things stand at one moment."""

    def __init__(self, lookups: Lookups, now: float) -> None:
        self._lookups = lookups
        self._now = now

    def with_idle(self, old: Harm, victim: Victim, *, is_suspended: bool) -> Harm:
        """Those that lose nothing go first, and then those that have been idle the longest."""
        bare, evicted = old.evicted_idle
        if not is_suspended:
            bare, evicted = bare + victim.bare_pods, evicted + len(victim.running)
        since = self._lookups.idle_since(victim.running[0].pod) or 0
        return old._replace(
            reason=max(old.reason, PreemptionReason.IDLE),
            evicted_idle=(bare, evicted),
            suspended_idle=old.suspended_idle + (1 if is_suspended else 0),
            work_lost=old.work_lost + 1 / max(1, self._now - since),
        )

    def with_busy(
        self, old: Harm, victim: Victim, reason: PreemptionReason, taking: Taking, *, breaks: bool
    ) -> Harm:
        """For any that no idle rule has a claim on. `breaks` is whether it breaks a guarantee."""
        is_preempted = reason is PreemptionReason.PREEMPT
        busy = sum(self._lookups.idle_since(pod.pod) is None for pod in victim.running)
        return old._replace(
            reason=max(old.reason, reason),
            own_priority=max(old.own_priority, victim.priority if is_preempted else LOWEST),
            breaks_a_guarantee=old.breaks_a_guarantee or breaks,
            bare_pods=old.bare_pods + victim.bare_pods,
            overrides=old.overrides or taking.overrides,
            wait_seconds=max(old.wait_seconds, round(taking.ends_by - self._now)),
            pods=old.pods + len(victim.running) + len(victim.awaited),
            priority=max(old.priority, victim.priority),
            busy_pods=old.busy_pods + busy,
            work_lost=old.work_lost + self._work_of(victim),
        )

    def _work_of(self, victim: Victim) -> float:
        own = max(1, victim.cost.memory) * max(1, self._now - victim.since)
        at_risk = sum(other.memory * max(1, self._now - other.since) for other in victim.bystanders)
        return own + _BYSTANDERS_RISK * at_risk
