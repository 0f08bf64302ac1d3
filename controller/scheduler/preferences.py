"""Soft rules choose among the nodes that have room, and packing then chooses among the best."""

from collections.abc import Collection, Sequence

from controller.scheduler.placement import soft_scores
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.neighbours import ChangedNeighbours, Neighbours
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.placement.pod_rules import SoftRules
from controller.scheduler.placement.soft_scores import Scores, Weighing
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Workload
from gpu_core.api.reasons import Reason
from gpu_core.booking import Refusal
from gpu_core.runtime.steps import Steps, batches

# About a second of work.
MAX_LOOKS = 1_500_000
_NO_RULES = SoftRules()
_LESS_LIKED = Refusal(Reason.NO_ROOM, "it suits the pod's soft rules less")


class Preferences:
    """Weighs soft rules during one decision.

    Past `MAX_LOOKS` the decision's remaining pods are only packed, so that a wish never keeps a
    large gang from starting, or room from being made, in the time that a decision has.
    """

    def __init__(self) -> None:
        self._looks = 0
        self._has_swayed = False

    def give_way(self) -> bool:
        """Weighs nothing from now on. Returns whether a pod has gone where packing would not."""
        had_swayed, self._has_swayed, self._looks = self._has_swayed, False, MAX_LOOKS + 1
        return had_swayed

    def place(
        self,
        trial: Snapshot,
        workload: Workload,
        demand: Demand,
        vetoes: Sequence[Veto],
        among: Collection[str] | None,
    ) -> Steps[Plan | None]:
        """As `Snapshot.place`, with the soft rules first."""
        plan = yield from trial.place(demand, vetoes, among)
        return plan and (yield from self.improve(plan, trial, workload, vetoes, among))

    def improve(
        self,
        packed: Plan,
        trial: Snapshot,
        workload: Workload,
        vetoes: Sequence[Veto],
        among: Collection[str] | None,
    ) -> Steps[Plan | None]:
        """Takes the plan that packs best. The one returned holds at that moment."""
        demand, around = packed.demand, trial.neighbours
        is_swayed = (
            workload.asks.rules.soft
            or around.pulling(workload.asks.namespace, workload.labels)
            or soft_scores.soft_taints(packed.node.taints, demand.node.tolerations)
        )
        has_choice = not demand.node.pinned_to and (among is None or len(among) > 1)
        if not (is_swayed and has_choice) or self._looks > MAX_LOOKS:
            return packed
        packing, nodes = (yield from trial.scores(demand, among)), list[NodeState]()
        for names in batches(packing):
            allowed = (n for n in names if not any(veto(n) for veto in vetoes)) if vetoes else names
            nodes += filter(None, map(trial.node, allowed))
            yield
        totals = (yield from self._scores(nodes, around, workload)).totals(len(nodes))
        most = max(totals, default=0)
        best = [node.name for node, total in zip(nodes, totals, strict=True) if total == most]
        if best and packed.node.name not in best:
            chosen = min(best, key=lambda name: (packing[name], name))
            self._has_swayed = True
        else:
            chosen = packed.node.name
        if plan := (yield from trial.place(demand, vetoes, [chosen])):
            return plan
        # The node has filled up while this was paused. A few such tries use up all the looks.
        self._looks += MAX_LOOKS // 4
        return (yield from self.place(trial, workload, demand, vetoes, among))

    def worse_than_now(self, trial: Snapshot, workload: Workload, home: str) -> Steps[Veto]:
        """For a placed pod: a veto on the nodes where any kind of soft rule would be less well met."""
        nodes = trial.nodes()
        around = ChangedNeighbours(trial.neighbours, without=[workload.key])
        scores = yield from self._scores(nodes, around, workload)
        positions = {node.name: position for position, node in enumerate(nodes)}

        def veto(name: str) -> Refusal | None:
            if name not in positions or home not in positions:
                return _LESS_LIKED
            return _LESS_LIKED if scores.is_worse(positions[name], positions[home]) else None

        return veto

    def _scores(
        self, nodes: Sequence[NodeState], around: Neighbours, workload: Workload
    ) -> Steps[Scores]:
        weighing = Weighing(nodes, around, workload.demand.node.tolerations)
        of_others = around.pulling(workload.asks.namespace, workload.labels)
        scores = yield from weighing.scores(workload.asks.rules.soft or _NO_RULES, of_others)
        self._looks += weighing.looks
        return scores
