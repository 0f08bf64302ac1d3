"""Empties little-used nodes, so that the autoscaler can remove them: one node, and one pod, at a time.

Pods go only to nodes that are in use, so each emptied node lowers the number of those. That is why
moves cannot go round in a circle.
"""

import math
from collections.abc import Sequence

from controller.scheduler.backfill import Window
from controller.scheduler.decisions import Eviction, EvictionReason
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.preemption import replacements
from controller.scheduler.preemption.victims import Disruptions, Victim, Victims
from controller.scheduler.preferences import Preferences
from controller.scheduler.provisioning import shapes
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.reservations import SLACK_SECONDS
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Assignment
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


class Consolidation:
    """Chooses the next move. Each time it plans for all the node's pods, and stops if they do not fit."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._settings = state.tuning.autoscaler
        self.node = ""
        """The one that is being emptied."""
        self._last: Eviction | None = None
        self._moved_at = 0.0
        self._not_before: dict[str, float] = {}

    def next_move(self, now: float) -> Steps[Eviction | None]:
        """The next pod to evict, with room for its replacement. It holds at the moment it is returned."""
        if self._is_moving(now):
            return None
        if self.node:
            return (yield from self._go_on(now))
        self._not_before = {name: at for name, at in self._not_before.items() if at > now}
        for node in (yield from self._little_used(now))[:_MAX_TRIES]:
            moves = yield from self._moves_off(node.name, now)
            if moves and all(map(self._is_allowed, moves)):
                self.node = node.name
                return self._begin(moves[0], now)
            self._not_before[node.name] = now + _RETRY_SECONDS
        return None

    def give_up(self, now: float) -> None:
        self._not_before[self.node] = now + _PATIENCE_SECONDS
        self.node, self._last = "", None

    def _begin(self, move: Eviction, now: float) -> Eviction:
        self._last, self._moved_at = move, now
        return move

    def _is_moving(self, now: float) -> bool:
        """Until the last pod has gone, and its replacement has its GPUs."""
        if self._last is None or (kept := self._last.replacement) is None:
            return False
        present = self._state.snapshot.neighbours.get((pod := self._last.pods[0]).key)
        is_there = present is not None and present.pod.metadata.uid == pod.metadata.uid
        # A reservation keeps its spots when the replacement takes it over.
        is_reserved = any(found.spots == kept.spots for found in self._state.reservations.all())
        if not is_there and not is_reserved:
            self._last = None
        elif now >= kept.until - 1:
            self.give_up(now)
        return self._last is not None

    def _go_on(self, now: float) -> Steps[Eviction | None]:
        if not self._with_gpus(self.node):
            self.node = ""
            return None
        moves = yield from self._moves_off(self.node, now)
        if move := next(filter(self._is_allowed, moves), None):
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
        found = snapshot.neighbours.nodes.get(node.name)
        pods = snapshot.neighbours.on_node(node.name)
        is_planned = any(node.name in planned.by_node for planned in self._state.timetable)
        is_reserved = is_planned or node.name in snapshot.reserved
        if found is None or is_reserved or autoscaler.forbids_emptying(found.metadata):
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
        is_protected = team.problem or now < pod.since + (team.min_runtime_seconds or 0)
        is_movable = pod.movable is not False and not pod.gang and not pod.is_off_its_gpu
        return is_movable and not is_protected

    def _moves_off(self, name: str, now: float) -> Steps[Sequence[Eviction]]:
        """One for each of the node's pods with GPUs, or none if any of them has to stay."""
        snapshot, node = self._state.snapshot, self._state.snapshot.node(name)
        victims = [Victims(self._state).of_pod(pod) for pod in self._with_gpus(name)]
        are_movable = all(self._may_move(victim, now) for victim in victims)
        if not (node and are_movable and self._can_go(node, now)):
            return ()
        trial, moves, changes = snapshot.fork(), [], dict[str, Cost]()
        window = Window.from_now(self._state, now, math.inf, "")
        window.close_in(trial)
        cause = (
            f"node {name} is little used, and is being emptied so that it can be removed; "
            "room is held for this pod's replacement"
        )
        ordered = sorted(filter(None, victims), key=lambda victim: -victim.cost.memory)
        for victim in ordered:
            if not (yield from window.allows_move(victim.pods[0], victim.cost)):
                return ()
            if (new := (yield from self._replace(trial, victim, changes))) is None:
                return ()
            until = victim.ends_by(now) + SLACK_SECONDS
            if kept := replacements.reservation_for(victim, new, now, until):
                pods = (victim.pods[0].pod,)
                moves.append(Eviction(pods, EvictionReason.CONSOLIDATED, cause, kept))
        # The cluster may have changed while the planning was paused.
        are_there = all(snapshot.neighbours.get(v.pods[0].key) == v.pods[0] for v in ordered)
        return moves if are_there and trial.is_current() else ()

    def _is_allowed(self, move: Eviction) -> bool:
        placed = self._state.snapshot.neighbours.get(move.pods[0].key)
        return placed is not None and Disruptions(self._state).plus({}, [placed]) is not None

    def _replace(
        self, trial: Snapshot, victim: Victim, changes: dict[str, Cost]
    ) -> Steps[Assignment | None]:
        """Books the victim's replacement. `changes` has what the moves so far add, by namespace."""
        state, pod = self._state, victim.pods[0]
        workload = yield from state.lookups.replacement_of(pod)
        if workload is None or workload.asks.demand is None:
            return None

        def not_staying(name: str) -> Refusal | None:
            node = state.snapshot.booked(name)
            return _NOT_STAYING if node is None or node.reluctance or name == pod.node else None

        team = state.teams.of(victim.namespace)
        account = state.quota.to_start(team, None, changes).minus(victim.cost)
        suits, preferences = account.as_guaranteed_as(victim.cost), Preferences()
        barred = [not_staying, (yield from preferences.worse_than_now(trial, workload, pod.node))]
        # The replacement is placed while the pod is still there, so both count for anti-affinity.
        if new := (
            yield from replacements.book(trial, workload, account, suits, preferences, barred)
        ):
            added = costs.of_plan(new.plan) - victim.cost
            changes[victim.namespace] = changes.get(victim.namespace, FREE) + added
        return new
