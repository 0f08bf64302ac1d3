"""Keeps the view in step with the GpuBudgets and the PodDisruptionBudgets."""

from controller.cache.cluster import Cluster
from controller.cache.watches import Watches
from controller.scheduler.quota import teams
from gpu_core.k8s.disruption import DisruptionBudget
from gpu_core.k8s.objects import Unparsed


class Budgets:
    def __init__(self, watches: Watches, cluster: Cluster) -> None:
        self._watches = watches
        self._cluster = cluster
        self._reader = teams.Reader()
        cluster.view.disruption_budgets = watches.disruption_budgets_by_namespace.__getitem__
        watches.budgets.subscribe(self._on_budget)
        watches.disruption_budgets.subscribe(self._on_disruption_budget)

    def _on_budget(self, old: Unparsed | None, new: Unparsed | None) -> None:
        if not (old and new) or old.spec != new.spec:
            self._cluster.view.teams.set_budgets(
                self._reader.teams_of(self._watches.budgets.items.values())
            )
            self._note_change()

    def _on_disruption_budget(
        self, old: DisruptionBudget | None, new: DisruptionBudget | None
    ) -> None:
        if not (old and new) or (old.spec, old.status) != (new.spec, new.status):
            self._note_change()

    def _note_change(self) -> None:
        self._cluster.view.note_change()
        self._cluster.on_change()
