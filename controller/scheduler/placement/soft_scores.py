"""How well nodes suit a pod's soft rules, as kube-scheduler's four plugins for them would score it.

The weights and the rounding are those of its default profile. Its built-in spread constraints and
its scores for free CPU and images are left out: they are not the pod's wishes, and would undo packing.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from controller.scheduler.placement.neighbours import Neighbours
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.pod_rules import Labels, NodeWish, SoftRules, Spread, Term
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import Taint, Toleration
from gpu_core.runtime.steps import Steps, batches

_BEST = 100
_TAINT_WEIGHT, _WISH_WEIGHT, _PULL_WEIGHT, _SPREAD_WEIGHT = 3, 2, 2, 2
_HOSTNAME = "kubernetes.io/hostname"
_MAX_KNOWN_NODES = 10_000


def soft_taints(taints: Iterable[Taint], tolerations: Sequence[Toleration]) -> int:
    """How many of them ask the pod to stay away."""
    return sum(
        taint.effect == "PreferNoSchedule" and not any(t.tolerates(taint) for t in tolerations)
        for taint in taints
    )


class Scores(NamedTuple):
    """Each plugin's raw score for each of some nodes. An empty list is the same score for all."""

    taints: Sequence[int]
    """The fewer the better."""
    wishes: Sequence[int]
    pulls: Sequence[int]
    crowding: Sequence[float]
    """The lower the better. It is infinite for a node that lacks a spread's topology key."""

    def totals(self, count: int) -> list[int]:
        """The higher the better."""
        totals = [0] * count
        for raw, weight, normalized in (
            (self.taints, -_TAINT_WEIGHT, _of_the_most),
            (self.wishes, _WISH_WEIGHT, _of_the_most),
            (self.pulls, _PULL_WEIGHT, _within_the_range),
            (self.crowding, _SPREAD_WEIGHT, _uncrowded),
        ):
            if len(values := set(raw)) > 1:
                points = normalized(values)
                totals = [sum_ + weight * points[v] for sum_, v in zip(totals, raw, strict=True)]
        return totals

    def is_worse(self, position: int, than: int) -> bool:
        """Whether one node is worse than another by any one plugin."""
        costs, gains = (self.taints, self.crowding), (self.wishes, self.pulls)
        return any(raw[position] > raw[than] for raw in costs if raw) or any(
            raw[position] < raw[than] for raw in gains if raw
        )


def _of_the_most(values: set[float]) -> dict[float, int]:
    most = max(values)
    return {value: int(_BEST * value // most) for value in values}


def _within_the_range(values: set[float]) -> dict[float, int]:
    least, most = min(values), max(values)
    return {value: int(_BEST * ((value - least) / (most - least))) for value in values}


def _uncrowded(values: set[float]) -> dict[float, int]:
    scored = values - {math.inf}
    least, most = min(scored), max(scored)
    points = {v: int(_BEST * (most + least - v) // most) if most else _BEST for v in scored}
    return points | {math.inf: 0}


@functools.lru_cache(maxsize=64)
def _known_wishes(wishes: tuple[NodeWish, ...]) -> dict[str, tuple[Labels, int]]:
    """By node: the labels that it had, and its score with those. `Weighing` fills it in."""
    return {}


class Weighing:
    """Scores some nodes for one pod. `looks` counts the nodes and pods that it has looked at."""

    def __init__(
        self, nodes: Sequence[NodeState], around: Neighbours, tolerations: tuple[Toleration, ...]
    ) -> None:
        self._nodes = nodes
        self._around = around
        self._tolerations = tolerations
        self.looks = len(nodes)

    def scores(
        self, rules: SoftRules, of_others: Iterable[tuple[Term, Mapping[str, int]]]
    ) -> Steps[Scores]:
        """`of_others` are the placed pods' terms that pick this one."""
        return Scores(
            (yield from self._taints()),
            (yield from self._wishes(rules.nodes)) if rules.nodes else (),
            (yield from self._pulls(rules, of_others)),
            (yield from self._crowding(rules.spreads)) if rules.spreads else (),
        )

    def _taints(self) -> Steps[list[int]]:
        scores = [0] * len(self._nodes)
        for batch in batches((n, node) for n, node in enumerate(self._nodes) if node.taints):
            for position, node in batch:
                for taint in node.taints:
                    if taint.effect == "PreferNoSchedule":
                        scores[position] += soft_taints((taint,), self._tolerations)
                        self.looks += len(self._tolerations)
                        yield
            yield
        return scores

    def _wishes(self, wishes: tuple[NodeWish, ...]) -> Steps[list[int]]:
        known, scores = _known_wishes(wishes), []
        if len(known) > _MAX_KNOWN_NODES:
            known.clear()
        for node in self._nodes:
            labels, score = known.get(node.name, (None, 0))
            if labels is not node.labels:
                met = (
                    w for w in wishes if node_selection.selects(w.selector, node.name, node.labels)
                )
                score = sum(wish.weight for wish in met)
                known[node.name] = (node.labels, score)
                self.looks += 4 * len(wishes)
                yield
            scores.append(score)
        return scores

    def _tally(self, term: Term, *, with_terminating: bool) -> Steps[Counter[str]]:
        tally = yield from self._around.tally(term, with_terminating=with_terminating)
        self.looks += tally.looks + len(tally.by_node)
        return tally.by_node

    def _pulls(
        self, rules: SoftRules, of_others: Iterable[tuple[Term, Mapping[str, int]]]
    ) -> Steps[list[int]]:
        by_key: dict[str, dict[str, int]] = {}

        def add(key: str, by_node: Mapping[str, int], weight: int) -> None:
            sums = by_key.setdefault(key, {})
            for name, amount in by_node.items():
                sums[name] = sums.get(name, 0) + amount * weight
            self.looks += len(by_node)

        for term, weights in of_others:
            add(term.topology_key, weights, 1)
            yield
        for term, weight in rules.pulls:
            add(term.topology_key, (yield from self._tally(term, with_terminating=True)), weight)
            yield
        scores = [0] * len(self._nodes)
        for key, on_nodes in by_key.items():
            sums: dict[str | None, int] = {}
            for name, amount in on_nodes.items():
                if (domain := self._around.domain(name, key)) is not None:
                    sums[domain] = sums.get(domain, 0) + amount
            if sums:
                pairs = zip(scores, self._nodes, strict=True)
                scores = [score + sums.get(node.labels.get(key), 0) for score, node in pairs]
                self.looks += len(scores)
            self.looks += len(on_nodes)
            yield
        return scores

    def _peers_by_domain(self, rule: Spread, keys: set[str]) -> Steps[Mapping[str, int]]:
        """For the host name it goes by nodes' names, whatever their labels say."""
        match, key = rule.term.labels, rule.term.topology_key
        if match is None or not (match.pairs or match.expressions):
            return {}
        by_node = yield from self._tally(rule.term, with_terminating=False)
        if key == _HOSTNAME:
            return by_node
        counts: Counter[str] = Counter()
        # The pod will have the tolerations that we add, too.
        tolerations = None if rule.tolerations is None else self._tolerations
        for name, count in by_node.items():
            node = self._around.nodes.get(name)
            if node and node.metadata.labels.keys() >= keys and rule.includes(node, tolerations):
                counts[node.metadata.labels[key]] += count
            yield
        self.looks += 4 * len(by_node)
        return counts

    def _crowding(self, rules: Sequence[Spread]) -> Steps[list[float]]:
        keys = {rule.term.topology_key for rule in rules}
        scored = [node for node in self._nodes if node.labels.keys() >= keys]
        sums = [0.0] * len(scored)
        for rule in rules:
            key, counts = rule.term.topology_key, (yield from self._peers_by_domain(rule, keys))
            domains = [node.name if key == _HOSTNAME else node.labels[key] for node in scored]
            weight, slack = math.log(len(set(domains)) + 2), rule.max_skew - 1
            pairs = zip(sums, domains, strict=True)
            sums = [sum_ + (counts.get(domain, 0) * weight + slack) for sum_, domain in pairs]
            self.looks += len(scored)
            yield
        by_name = {node.name: int(sum_ + 0.5) for node, sum_ in zip(scored, sums, strict=True)}
        return [by_name.get(node.name, math.inf) for node in self._nodes]
