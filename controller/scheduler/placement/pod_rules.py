"""What a pod asks of the pods around it: affinity, anti-affinity, spread and host ports.

The rules are plain values that say nothing of which pod has them, so replicas have equal ones.
Soft rules only rank the nodes, so those past a limit are left out rather than refused.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from controller.scheduler.placement.demand import hash_once, one_copy
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import Node, NodeSelector, Requirement, Toleration
from gpu_core.k8s.pod import Affinity, LabelSelector, Pod, PodTerm, SpreadConstraint

MAX_CONDITIONS = 128
_MAX_NODE_CONDITIONS = 2048
# kube-scheduler's default hardPodAffinityWeight.
_WEIGHT_OF_REQUIRED = 1
T = TypeVar("T")
Labels = Mapping[str, str]
NamespaceLabels = Callable[[str], Labels]


@dataclass(frozen=True, slots=True)
class LabelMatch:
    """A label selector, as a value that can be hashed."""

    pairs: frozenset[tuple[str, str]]
    expressions: tuple[Requirement, ...]

    def holds(self, labels: Labels) -> bool:
        return labels.items() >= self.pairs and all(
            node_selection.matches(rule, labels) for rule in self.expressions
        )


@dataclass(frozen=True)
class Term:
    """An affinity term, which picks out pods. Nodes with one value of its topology key are one domain."""

    topology_key: str
    namespaces: frozenset[str]
    namespace_labels: LabelMatch | None
    labels: LabelMatch | None
    """None picks no pod."""

    __hash__ = hash_once

    def covers(self, namespace: str, labels_of: NamespaceLabels) -> bool:
        by_label = self.namespace_labels
        return namespace in self.namespaces or bool(
            by_label and by_label.holds(labels_of(namespace))
        )

    def picks(self, namespace: str, labels: Labels, labels_of: NamespaceLabels) -> bool:
        in_scope = self.covers(namespace, labels_of)
        return in_scope and self.labels is not None and self.labels.holds(labels)


@dataclass(frozen=True, slots=True)
class Spread:
    """A topology spread constraint."""

    term: Term
    max_skew: int
    min_domains: int
    counts_itself: bool
    selectors: tuple[NodeSelector, ...]
    """With `tolerations`: which nodes count as domains."""
    tolerations: tuple[Toleration, ...] | None

    def includes(self, node: Node, tolerations: tuple[Toleration, ...] | None) -> bool:
        """Whether the node's pods count. `tolerations` are its own, or those and more."""
        if tolerations is not None and node_selection.untolerated(node.spec.taints, tolerations):
            return False
        meta = node.metadata
        return all(node_selection.selects(s, meta.name, meta.labels) for s in self.selectors)


class HostPort(NamedTuple):
    """A port that a pod takes on its node."""

    number: int
    protocol: str
    address: str
    """Empty for every address."""


class Pull(NamedTuple):
    """A preferred term on other pods. Anti-affinity has a weight below 0."""

    term: Term
    weight: int


class NodeWish(NamedTuple):
    """A preferred term on nodes."""

    selector: NodeSelector
    weight: int


@dataclass(frozen=True, slots=True)
class SoftRules:
    """What a pod prefers."""

    nodes: tuple[NodeWish, ...] = ()
    pulls: tuple[Pull, ...] = ()
    spreads: tuple[Spread, ...] = ()


@dataclass(frozen=True, slots=True)
class PodRules:
    """All of one pod's rules about other pods."""

    attracted_by: tuple[Term, ...] = ()
    attracts_itself: bool = False
    repelled_by: tuple[Term, ...] = ()
    spreads: tuple[Spread, ...] = ()
    ports: frozenset[HostPort] = frozenset()
    soft: SoftRules | None = None

    def terms(self) -> tuple[Term, ...]:
        """Those that can rule a node out."""
        return (*self.attracted_by, *self.repelled_by, *(spread.term for spread in self.spreads))


def match_of(selector: LabelSelector | None, more: Labels | None = None) -> LabelMatch | None:
    if selector is None:
        return None
    pairs = frozenset({*selector.match_labels.items(), *(more or {}).items()})
    return LabelMatch(pairs, selector.match_expressions)


def _term(term: PodTerm, own_namespace: str) -> Term:
    names_none = not term.namespaces and term.namespace_selector is None
    namespaces = frozenset([own_namespace] if names_none else term.namespaces)
    selectors = match_of(term.namespace_selector), match_of(term.label_selector)
    return one_copy(Term(term.topology_key, namespaces, *selectors))


def _spread(rule: SpreadConstraint, pod: Pod) -> Spread:
    labels = pod.metadata.labels
    same = {name: labels[name] for name in rule.match_label_keys if name in labels}
    match = match_of(rule.label_selector, same)
    return Spread(
        Term(rule.topology_key, frozenset([pod.metadata.namespace]), None, match),
        rule.max_skew,
        max(1, rule.min_domains),
        counts_itself=match is not None and match.holds(labels),
        selectors=node_selection.selectors_of(pod) if rule.node_affinity_policy == "Honor" else (),
        tolerations=pod.spec.tolerations if rule.node_taints_policy == "Honor" else None,
    )


def repelled_by(pod: Pod) -> tuple[Term, ...]:
    terms = pod.spec.affinity.pod_anti_affinity.required
    return tuple(_term(term, pod.metadata.namespace) for term in terms)


def host_ports(pod: Pod) -> frozenset[HostPort]:
    return frozenset(
        HostPort(port.host_port, port.protocol, "" if port.host_ip == "0.0.0.0" else port.host_ip)
        for container in pod.spec.lasting_containers()
        for port in container.ports
        if port.host_port
    )


def _values_in(rules: Iterable[Requirement]) -> int:
    return sum(max(1, len(rule.values)) for rule in rules)


def _conditions(*selectors: LabelSelector | None) -> int:
    """What a term with these selectors counts as: itself, and its values."""
    return 1 + sum(_values_in(selector.match_expressions) for selector in selectors if selector)


def _within(limit: int, sized: Iterable[tuple[T, int]]) -> Iterator[T]:
    """The items in their order, but for those whose sizes would pass the limit."""
    for item, size in sized:
        if size <= limit:
            limit -= size
            yield item


@dataclass(frozen=True, eq=False)
class _Written:
    """Compared by the identity of the affinity, which replicas share and which cannot be hashed."""

    affinity: Affinity

    def __hash__(self) -> int:
        return id(self.affinity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Written) and self.affinity is other.affinity


@functools.lru_cache(maxsize=32)
def _pulls(written: _Written, namespace: str, *, with_required: bool) -> tuple[Pull, ...]:
    affinity = written.affinity
    also = affinity.pod_affinity.required[:MAX_CONDITIONS] if with_required else ()
    terms = [(p.pod_affinity_term, p.weight) for p in affinity.pod_affinity.preferred]
    terms += [(p.pod_affinity_term, -p.weight) for p in affinity.pod_anti_affinity.preferred]
    terms += [(term, _WEIGHT_OF_REQUIRED) for term in also]
    sized = (
        ((term, weight), _conditions(term.label_selector, term.namespace_selector))
        for term, weight in sorted(terms, key=lambda pair: -abs(pair[1]))
        if term.label_selector and weight
    )
    kept = _within(MAX_CONDITIONS, sized)
    return tuple(Pull(_term(term, namespace), weight) for term, weight in kept)


def pulls_on_others(pod: Pod) -> tuple[Pull, ...]:
    """How a placed pod draws later pods to it, or pushes them away."""
    near, apart = pod.spec.affinity.pod_affinity, pod.spec.affinity.pod_anti_affinity
    if not (near.required or near.preferred or apart.preferred):
        return ()
    return _pulls(_Written(pod.spec.affinity), pod.metadata.namespace, with_required=True)


def _soft_rules(pod: Pod) -> SoftRules | None:
    wishes = (
        (wish, 1 + _values_in(wish.preference.match_expressions + wish.preference.match_fields))
        for wish in sorted(pod.spec.affinity.node_affinity.preferred, key=lambda w: -w.weight)
    )
    nodes = tuple(
        NodeWish(NodeSelector(node_selector_terms=(wish.preference,)), wish.weight)
        for wish in _within(_MAX_NODE_CONDITIONS, wishes)
    )
    constraints = (
        (rule, _conditions(rule.label_selector))
        for rule in pod.spec.topology_spread_constraints
        if rule.when_unsatisfiable == "ScheduleAnyway"
    )
    spreads = tuple(_spread(rule, pod) for rule in _within(MAX_CONDITIONS, constraints))
    pulls = _pulls(_Written(pod.spec.affinity), pod.metadata.namespace, with_required=False)
    return SoftRules(nodes, pulls, spreads) if nodes or pulls or spreads else None


def rules_of(pod: Pod, labels_of: NamespaceLabels) -> PodRules:
    """The pod's rules. Raises InputError if they are too many to check whenever a pod comes or goes."""
    namespace, affinity = pod.metadata.namespace, pod.spec.affinity
    spreads = [
        c for c in pod.spec.topology_spread_constraints if c.when_unsatisfiable == "DoNotSchedule"
    ]
    terms = (*affinity.pod_affinity.required, *affinity.pod_anti_affinity.required)
    sizes = [_conditions(rule.label_selector) for rule in spreads]
    sizes += [_conditions(term.label_selector, term.namespace_selector) for term in terms]
    if sum(sizes) > MAX_CONDITIONS:
        raise ReasonError(
            Reason.TOO_COSTLY,
            f"pod {pod.key}: its required pod affinity and topology spread have more than "
            f"{MAX_CONDITIONS} terms and values; use fewer",
        )
    attracted_by = tuple(_term(term, namespace) for term in affinity.pod_affinity.required)
    return PodRules(
        attracted_by,
        all(term.picks(namespace, pod.metadata.labels, labels_of) for term in attracted_by),
        repelled_by(pod),
        tuple(_spread(rule, pod) for rule in spreads),
        host_ports(pod),
        _soft_rules(pod),
    )
