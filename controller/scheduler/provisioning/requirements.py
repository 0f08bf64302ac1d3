"""What one placeholder asks for: a shape, and rules on the labels that it leaves open.

A pod's rules on the shape's own labels are judged here. The others, such as on the zone, are passed
on to the autoscaler, which knows what its nodes can be.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from controller.scheduler import gangs
from controller.scheduler.gangs import Member
from controller.scheduler.provisioning.shapes import Labels, NodeShape
from gpu_core import names
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import NodeSelector, NodeTerm, Requirement

Rules = frozenset[Requirement]

UNKNOWN = "not:known"
"""Stands for a new node's name, or a label's value. No real one can have a colon."""
MAX_TERMS = 1024
"""Of node rules, their values and tolerations together. All of them may be copied to a placeholder."""
_MAX_ALTERNATIVES = 8


class NodeRequirements(NamedTuple):
    """What a new node must be like."""

    shape: str
    rules: Rules = frozenset()

    def is_met_by(self, labels: Labels, shape: NodeShape) -> bool:
        return shape.selects(labels) and all(node_selection.matches(r, labels) for r in self.rules)

    def serves(self, other: "NodeRequirements") -> bool:
        """Whether pods that need the other may wait for a node that meets these.

        Karpenter ignores without a word a pod that rules out its label, so that kind of rule is
        never brought upon pods that lack it.
        """
        is_narrower = self.shape == other.shape and self.rules >= other.rules
        return is_narrower and all(r.operator != "DoesNotExist" for r in self.rules - other.rules)

    def labels(self) -> dict[str, str]:
        """The open labels that the node will have, as far as pods' topology keys need to know."""
        present = [rule for rule in self.rules if rule.operator in ("In", "Exists")]
        fixed = {rule.key: rule.values[0] for rule in present if len(rule.values) == 1}
        return {rule.key: UNKNOWN for rule in present} | fixed


def _open_rules(term: NodeTerm, shape: NodeShape) -> Rules | None:
    """None if no new node of the shape can meet the term."""
    known = {**shape.empty.labels, names.HOSTNAME: UNKNOWN}
    on_known = [rule for rule in term.match_expressions if rule.key in known]
    may_hold = (
        bool(term.match_expressions or term.match_fields)
        and all(node_selection.matches(rule, known) for rule in on_known)
        and all(
            node_selection.matches(rule, {"metadata.name": UNKNOWN}) for rule in term.match_fields
        )
    )
    return frozenset(r for r in term.match_expressions if r.key not in known) if may_hold else None


def _first(alternatives: Iterable[Rules]) -> list[Rules]:
    return list(dict.fromkeys(itertools.islice(alternatives, _MAX_ALTERNATIVES)))


def _by_selectors(selectors: Iterable[NodeSelector], shape: NodeShape) -> list[Rules]:
    alternatives = [Rules()]
    for selector in selectors:
        of_terms = (_open_rules(term, shape) for term in selector.node_selector_terms)
        possible = _first(rules for rules in of_terms if rules is not None)
        alternatives = _first(a | b for a, b in itertools.product(alternatives, possible))
    return alternatives


def _by_domain(rules: Rules, key: str, domains: Sequence[str]) -> list[Rules]:
    """One alternative for each value of a topology key that is in use, and one for any other."""
    on_key = [rule for rule in rules if rule.key == key]
    allowed = [v for v in domains if all(node_selection.matches(r, {key: v}) for r in on_key)]
    known = [rules | {Requirement(key=key, operator="In", values=(v,))} for v in allowed]
    elsewhere = {Requirement(key=key, operator="Exists")}
    if domains:
        elsewhere.add(Requirement(key=key, operator="NotIn", values=tuple(domains)))
    return [*known[: _MAX_ALTERNATIVES - 1], rules | elsewhere]


def has_too_many_terms(members: Iterable[Member]) -> bool:
    count = 0
    for needs in (member.demand.node for member in members):
        terms = (term for selector in needs.selectors for term in selector.node_selector_terms)
        rules = (rule for term in terms for rule in term.match_expressions)
        count += len(needs.tolerations) + sum(1 + len(rule.values) for rule in rules)
        if count > MAX_TERMS:
            return True
    return False


def topology_keys(members: Iterable[Member]) -> set[str]:
    terms = (term for member in members for term in member.workload.asks.rules.terms())
    return {term.topology_key for term in terms} - {names.HOSTNAME}


def requirements_for(
    members: Sequence[Member], shape: NodeShape, domains: Mapping[str, Sequence[str]]
) -> list[NodeRequirements]:
    """Those that would suit pods which share a node. `domains` has their topology keys' values."""
    selectors = (selector for member in members for selector in member.demand.node.selectors)
    # A learnt shape's nodes have agreed in such a label so far, and the next one has to.
    learnt = shape.empty.labels.keys() - shape.selector.keys()
    kept = {
        Requirement(key=key, operator="In", values=(shape.empty.labels[key],))
        for key in learnt.intersection(gangs.confining_labels(members))
    }
    alternatives = [rules | kept for rules in _by_selectors(selectors, shape)]
    for key in sorted(domains.keys() - shape.empty.labels.keys()):
        alternatives = _first(
            r for rules in alternatives for r in _by_domain(rules, key, domains[key])
        )
    return [NodeRequirements(shape.name, rules) for rules in alternatives]
