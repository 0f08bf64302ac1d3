"""What the controller remembers of its dealings with kube-scheduler over one pod."""

from dataclasses import dataclass, field

from dra_driver.api.booking import Refusal

_REFUSAL_SECONDS = 60
_QUICK_TRIES = 8
_MAX_PAUSE_SECONDS = 60
# Long enough for the scheduling attempt that erased the allocation to have failed.
_PAUSE_SECONDS = 0.2


@dataclass
class Attempts:
    first_seen: float
    node: str | None = None
    """Where the pod's claims were when we last saw them all allocated."""
    unschedulable_since: float | None = None
    refusals: dict[str, float] = field(default_factory=dict)
    failures: int = 0
    not_before: float = 0
    observed: bool = False

    def refuse(self, node: str, now: float) -> None:
        self.refusals[node] = now + _REFUSAL_SECONDS
        self.failures += 1
        self.node = self.unschedulable_since = None
        slow_tries = min(max(0, self.failures - _QUICK_TRIES), 16)
        self.not_before = now + min(_MAX_PAUSE_SECONDS, _PAUSE_SECONDS * 2**slow_tries)

    def forget_old_refusals(self, now: float) -> float | None:
        """Returns the seconds until the next one lapses."""
        self.refusals = {node: until for node, until in self.refusals.items() if until > now}
        return min(self.refusals.values()) - now if self.refusals else None

    def veto(self, node: str) -> Refusal | None:
        if node in self.refusals:
            return Refusal("SchedulerRefused", "kube-scheduler would not put the pod there")
        return None
