"""Node selectors and taints, judged as kube-scheduler judges them."""

from collections.abc import Iterable, Mapping

from gpu_core.k8s.objects import NodeSelector, NodeTerm, Requirement, Taint, Toleration
from gpu_core.k8s.pod import Pod


def matches(rule: Requirement, labels: Mapping[str, str]) -> bool:
    value = labels.get(rule.key)
    if rule.operator in ("In", "NotIn"):
        return (value in rule.values) == (rule.operator == "In")
    if rule.operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (rule.operator == "Exists")
    try:
        difference = int(value or "") - int(rule.values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if rule.operator == "Gt" else difference < 0


def selects(selector: NodeSelector, name: str, labels: Mapping[str, str]) -> bool:
    return any(
        (term.match_expressions or term.match_fields)
        and all(matches(rule, labels) for rule in term.match_expressions)
        and all(matches(rule, {"metadata.name": name}) for rule in term.match_fields)
        for term in selector.node_selector_terms
    )


def only_node(name: str) -> NodeSelector:
    return only_nodes([name])


def only_nodes(names: Iterable[str]) -> NodeSelector:
    """The API server would take only one name, so this is for our own judging."""
    rule = Requirement(key="metadata.name", operator="In", values=tuple(sorted(names)))
    return NodeSelector(node_selector_terms=(NodeTerm(match_fields=(rule,)),))


def any_of(terms: Iterable[NodeTerm]) -> NodeSelector:
    """Selects the nodes that meet one of the terms. Those that only list a label's values are merged."""
    values: dict[str, set[str]] = {}
    others = []
    for term in terms:
        rules = term.match_expressions
        if len(rules) == 1 and rules[0].operator == "In" and not term.match_fields:
            values.setdefault(rules[0].key, set()).update(rules[0].values)
        else:
            others.append(term)
    merged = (
        Requirement(key=key, operator="In", values=tuple(sorted(values[key])))
        for key in sorted(values)
    )
    return NodeSelector(
        node_selector_terms=(*(NodeTerm(match_expressions=(rule,)) for rule in merged), *others)
    )


def selectors_of(pod: Pod) -> tuple[NodeSelector, ...]:
    pairs = sorted(pod.spec.node_selector.items())
    rules = tuple(Requirement(key=key, operator="In", values=(value,)) for key, value in pairs)
    plain = (
        NodeSelector(node_selector_terms=(NodeTerm(match_expressions=rules),)) if rules else None
    )
    return tuple(filter(None, (plain, pod.spec.affinity.node_affinity.required)))


def untolerated(taints: tuple[Taint, ...], tolerations: tuple[Toleration, ...]) -> Taint | None:
    for taint in taints:
        if taint.effect != "PreferNoSchedule" and not any(t.tolerates(taint) for t in tolerations):
            return taint
    return None
