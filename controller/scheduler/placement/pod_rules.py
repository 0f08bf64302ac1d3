"""What a pod asks of the pods around it: affinity, anti-affinity, spread and host ports.

The rules are plain values that say nothing of which pod has them, so replicas have equal ones.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler.placement.demand import one_copy
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import NodeSelector, Requirement, Toleration
from gpu_core.k8s.pod import LabelSelector, Pod, PodTerm, SpreadConstraint

MAX_CONDITIONS = 128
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


@dataclass(frozen=True, slots=True)
class Term:
    """An affinity term, which picks out pods. Nodes with one value of its topology key are one domain."""

    topology_key: str
    namespaces: frozenset[str]
    namespace_labels: LabelMatch | None
    labels: LabelMatch | None
    """None picks no pod."""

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
    """A topology spread constraint that must be met."""

    term: Term
    max_skew: int
    min_domains: int
    counts_itself: bool
    selectors: tuple[NodeSelector, ...]
    """With `tolerations`: which nodes count as domains."""
    tolerations: tuple[Toleration, ...] | None


class HostPort(NamedTuple):
    """A port that a pod takes on its node."""

    number: int
    protocol: str
    address: str
    """Empty for every address."""


@dataclass(frozen=True, slots=True)
class PodRules:
    """All of one pod's rules about other pods."""

    attracted_by: tuple[Term, ...] = ()
    attracts_itself: bool = False
    repelled_by: tuple[Term, ...] = ()
    spreads: tuple[Spread, ...] = ()
    ports: frozenset[HostPort] = frozenset()

    def terms(self) -> tuple[Term, ...]:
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


def rules_of(pod: Pod, labels_of: NamespaceLabels) -> PodRules:
    """The pod's rules. Raises InputError if they are too many to check whenever a pod comes or goes."""
    namespace, affinity = pod.metadata.namespace, pod.spec.affinity
    spreads = [
        c for c in pod.spec.topology_spread_constraints if c.when_unsatisfiable == "DoNotSchedule"
    ]
    terms = (*affinity.pod_affinity.required, *affinity.pod_anti_affinity.required)
    selectors = [rule.label_selector for rule in spreads]
    selectors += [s for term in terms for s in (term.label_selector, term.namespace_selector)]
    values = (len(rule.values) for s in selectors if s for rule in s.match_expressions)
    if len(terms) + len(spreads) + sum(max(1, count) for count in values) > MAX_CONDITIONS:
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
    )
