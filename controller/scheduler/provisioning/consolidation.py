"""Empties little-used nodes, so that the autoscaler can remove them: one node, and one pod, at a time.

Pods go only to nodes that are in use, so each emptied node lowers the number of those. That is why
moves cannot go round in a circle.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.preemption import plan, replacements
from controller.scheduler.preemption import victims as disruption_budgets
from controller.scheduler.preemption.draft import Assignment
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.provisioning import shapes
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.reservations import SLACK_SECONDS, Reservation
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from gpu_core.api import autoscaler
from gpu_core.api.reasons import Reason
from gpu_core.booking import Refusal
from gpu_core.runtime.steps import Steps, batches

# Each search tries this many nodes, and leaves those that it could not empty alone for a while.
_MAX_TRIES = 16
_RETRY_SECONDS = 60
# A node is given up if its next pod cannot go for this long. It then rests for as long again.
_PATIENCE_SECONDS = 600
_NOT_STAYING = Refusal(Reason.NO_ROOM, "it could be removed")


class Move(NamedTuple):
    """The landing is booked before the pod is evicted."""

    pod: PlacedPod
    replacement: Reservation


class Consolidation:
    """Each step plans for all the node's pods anew, so it stops as soon as they no longer fit."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._settings = state.tuning.autoscaler
        self.node = ""
        """The one that is being emptied."""
        self._last: Move | None = None
        self._moved_at = 0.0
        self._not_before: dict[str, float] = {}

    def next_move(self, now: float) -> Steps[Move | None]:
        """The move holds at the moment that it is returned."""
        if self._is_moving(now):
            return None
        if self.node:
            return (yield from self._go_on(now))
        self._not_before = {name: at for name, at in self._not_before.items() if at > now}
        for node in (yield from self._little_used(now))[:_MAX_TRIES]:
            moves = yield from self._moves_off(node.name, now)
            if moves and all(disruption_budgets.allow(move.pod, self._state) for move in moves):
                self.node = node.name
                return self._begin(moves[0], now)
            self._not_before[node.name] = now + _RETRY_SECONDS
        return None

    def give_up(self, now: float) -> None:
        self._not_before[self.node] = now + _PATIENCE_SECONDS
        self.node, self._last = "", None

    def _begin(self, move: Move, now: float) -> Move:
        self._last, self._moved_at = move, now
        return move

    def _is_moving(self, now: float) -> bool:
        """Until the last pod has gone, and its replacement has its GPUs."""
        if self._last is None:
            return False
        pod, replacement = self._last
        present = self._state.snapshot.neighbours.get(pod.key)
        is_there = present is not None and present.pod.metadata.uid == pod.pod.metadata.uid
        # A landing keeps its spots when the replacement takes it over.
        is_held = any(
            reservation.spots == replacement.spots
            for reservation in self._state.reservations.by_owner.values()
        )
        if not is_there and not is_held:
            self._last = None
        elif now >= replacement.until - 1:
            self.give_up(now)
        return self._last is not None

    def _go_on(self, now: float) -> Steps[Move | None]:
        if not self._with_gpus(self.node):
            self.node = ""
            return None
        moves = yield from self._moves_off(self.node, now)
        if move := next((m for m in moves if disruption_budgets.allow(m.pod, self._state)), None):
            return self._begin(move, now)
        if not moves or now >= self._moved_at + _PATIENCE_SECONDS:
            self.give_up(now)
        return None

    def _with_gpus(self, name: str) -> list[PlacedPod]:
        pods = self._state.snapshot.neighbours.on_node(name)
        return [pod for pod in pods if pod.claim_keys and not pod.permanent and not pod.terminating]

    def _little_used(self, now: float) -> Steps[list[NodeState]]:
        """The least used first."""
        found, below = [], self._settings.consolidate_below_percent / 100
        for batch in batches(self._state.snapshot.nodes(), 32):
            for node in batch:
                is_open = not node.closed and node.name not in self._not_before
                if is_open and not node.is_idle and node.load < below and self._can_go(node, now):
                    found.append(node)
            yield
        return sorted(found, key=lambda node: (node.load, node.name))

    def _can_go(self, node: NodeState, now: float) -> bool:
        """Whether the autoscaler would remove it once its GPUs were free, and nothing new is on it."""
        snapshot, declared = self._state.snapshot, self._settings.node_shapes.values()
        found, pods = (
            snapshot.neighbours.nodes.get(node.name),
            snapshot.neighbours.on_node(node.name),
        )
        if (
            found is None
            or autoscaler.forbids_emptying(found.metadata)
            or node.name in snapshot.reserved
        ):
            return False
        has_shape = any(key in node.labels for key in shapes.GROUP_LABELS) or any(
            shape.selects(node.labels) for shape in declared
        )
        settled_by = now - self._settings.consolidate_after_seconds
        return (
            has_shape
            and all(pod.since <= settled_by for pod in self._with_gpus(node.name))
            and not any(
                autoscaler.forbids_moving(pod.pod.metadata, now - pod.since) for pod in pods
            )
        )

    def _may_move(self, victim: Victim | None, now: float) -> bool:
        """A gang, or pods that share a claim, cannot be promised their room pod by pod."""
        if victim is None or len(victim.pods) > 1:
            return False
        (pod,), team = victim.pods, self._state.teams.of(victim.namespace)
        is_protected = team.problem or now < pod.since + team.min_runtime_seconds
        return pod.movable is not False and not pod.gang and not is_protected

    def _moves_off(self, name: str, now: float) -> Steps[Sequence[Move]]:
        """One for each of the node's pods with GPUs, or none if any of them has to stay."""
        snapshot, node = self._state.snapshot, self._state.snapshot.node(name)
        victims = [Victims(snapshot).of_pod(pod) for pod in self._with_gpus(name)]
        if (
            not node
            or not self._can_go(node, now)
            or not all(self._may_move(v, now) for v in victims)
        ):
            return ()
        trial, moves, extra = snapshot.fork(), [], dict[str, Cost]()
        for victim in sorted(filter(None, victims), key=lambda victim: -victim.cost.memory):
            if (assignment := (yield from self._land(trial, victim, extra))) is None:
                return ()
            grace_seconds = victim.pods[0].pod.spec.termination_grace_period_seconds
            until = now + grace_seconds + SLACK_SECONDS
            if replacement := plan.landing_for(victim, assignment, now, until):
                moves.append(Move(victim.pods[0], replacement))
        return moves if self._is_unchanged(trial, moves) else ()

    def _is_unchanged(self, trial: Snapshot, moves: Collection[Move]) -> bool:
        """The cluster may have changed while the planning was paused."""
        neighbours = self._state.snapshot.neighbours
        return trial.is_current() and all(neighbours.get(m.pod.key) == m.pod for m in moves)

    def _land(
        self, trial: Snapshot, victim: Victim, extra: dict[str, Cost]
    ) -> Steps[Assignment | None]:
        """`extra` is how much more each team would pay after the moves so far."""
        state, pod = self._state, victim.pods[0]
        successor = yield from state.successor(pod)
        if successor is None or successor.scheduling_key.demand is None:
            return None

        def not_staying(name: str) -> Refusal | None:
            node = state.snapshot.booked(name)
            return _NOT_STAYING if node is None or node.reluctance or name == pod.node else None

        team = state.teams.of(victim.namespace)
        change = extra.get(team.name, FREE) - victim.cost
        used = state.teams.used(team) + state.teams.held(team) + change
        # The replacement is placed while the pod is still there, so both count for anti-affinity.
        if assignment := (
            yield from replacements.book(trial, successor, team, used, [not_staying])
        ):
            extra[team.name] = change + costs.of_plan(assignment.plan)
        return assignment
