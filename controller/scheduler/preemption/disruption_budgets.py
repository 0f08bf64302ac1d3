"""What evicting pods would take of their PodDisruptionBudgets."""

from collections import Counter
from collections.abc import Iterable

from controller.scheduler.placement import pod_rules
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.state import View


def taken_by(pods: Iterable[PlacedPod], view: View) -> Counter[str]:
    """By the budget's key."""
    taken: Counter[str] = Counter()
    for placed in pods:
        # A pod's readiness changes without a new state of its node.
        pod = (view.snapshot.neighbours.get(placed.key) or placed).pod
        if pod.status.phase == "Pending":
            continue
        selecting = [
            budget
            for budget in view.disruption_budgets(placed.namespace)
            if (match := pod_rules.match_of(budget.spec.selector)) and match.holds(placed.labels)
        ]
        # The API server evicts no pod that two budgets select, and no budget has this key.
        taken.update([""] if len(selecting) > 1 else [b.key for b in selecting if b.counts(pod)])
    return taken


def allow(pod: PlacedPod, view: View) -> bool:
    """Whether this one pod could be evicted now."""
    allowing = {
        b.key for b in view.disruption_budgets(pod.namespace) if b.status.disruptions_allowed
    }
    return taken_by([pod], view).keys() <= allowing
