"""The checks that depend on where other pods are: affinity, spread and host ports.

kube-scheduler has the last word on them. Checking first spares it erasing allocation after
allocation.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from controller.placement import node_filters
from dra_driver.api.booking import Refusal
from dra_driver.api.objects import Node
from dra_driver.api.pod import LabelSelector, Pod, PodTerm, SpreadConstraint

Veto = Callable[[str], Refusal | None]
"""From a node's name."""
Placed = tuple[Pod, str]


@dataclass(frozen=True)
class Neighbours:
    nodes: Mapping[str, Node]
    namespace_labels: Callable[[str], Mapping[str, str]]
    pods: Callable[[], Iterable[Placed]]
    """Every pod that is bound, or that we have placed, with its node."""
    repelling: Collection[Placed]
    """Those of them that have required anti-affinity."""

    def domain(self, node: str, key: str) -> str | None:
        found = self.nodes.get(node)
        return found.metadata.labels.get(key) if found else None

    def picks(self, term: PodTerm, owner: Pod, other: Pod) -> bool:
        namespace = other.metadata.namespace
        if term.namespaces or term.namespace_selector is not None:
            by_label = _matches(term.namespace_selector, self.namespace_labels(namespace))
            in_scope = namespace in term.namespaces or by_label
        else:
            in_scope = namespace == owner.metadata.namespace
        return in_scope and _matches(term.label_selector, other.metadata.labels)


def _matches(selector: LabelSelector | None, labels: Mapping[str, str]) -> bool:
    return (
        selector is not None
        and selector.match_labels.items() <= labels.items()
        and all(node_filters.holds(rule, labels) for rule in selector.match_expressions)
    )


def _host_ports(pod: Pod) -> set[tuple[int, str, str]]:
    sidecars = [c for c in pod.spec.init_containers if c.restart_policy == "Always"]
    ports = (port for container in (*sidecars, *pod.spec.containers) for port in container.ports)
    return {
        (p.host_port, p.protocol, p.host_ip.replace("0.0.0.0", "")) for p in ports if p.host_port
    }


def _anti_affinity(pod: Pod, around: Neighbours) -> Veto | None:
    barred = {
        (term.topology_key, around.domain(node, term.topology_key))
        for other, node in around.repelling
        for term in other.spec.affinity.pod_anti_affinity.required
        if other.key != pod.key and around.picks(term, other, pod)
    }
    barred |= {
        (term.topology_key, around.domain(node, term.topology_key))
        for term in pod.spec.affinity.pod_anti_affinity.required
        for other, node in around.pods()
        if other.key != pod.key and around.picks(term, pod, other)
    }
    keys = {key for key, value in barred if value is not None}
    refusal = Refusal("PodAffinity", "barred by pod anti-affinity")

    def veto(node: str) -> Refusal | None:
        domains = ((key, around.domain(node, key)) for key in keys)
        return refusal if any(d[1] is not None and d in barred for d in domains) else None

    return veto if keys else None


def _affinity(pod: Pod, around: Neighbours) -> Veto | None:
    terms = pod.spec.affinity.pod_affinity.required
    if not terms:
        return None
    homes = [
        n
        for p, n in around.pods()
        if p.key != pod.key and all(around.picks(t, pod, p) for t in terms)
    ]
    # The first pod of a group that attracts itself may go anywhere.
    first = not homes and all(around.picks(term, pod, pod) for term in terms)
    wanted = {
        t.topology_key: {around.domain(node, t.topology_key) for node in homes} for t in terms
    }

    def veto(node: str) -> Refusal | None:
        domains = {key: around.domain(node, key) for key in wanted}
        fits = all(
            value is not None and (first or value in wanted[key]) for key, value in domains.items()
        )
        return None if fits else Refusal("PodAffinity", "not near the pods that its affinity names")

    return veto


def _spread(pod: Pod, rule: SpreadConstraint, around: Neighbours) -> Veto:
    key, labels, selectors = rule.topology_key, pod.metadata.labels, node_filters.selectors_of(pod)
    eligible = {
        name: node.metadata.labels[key]
        for name, node in around.nodes.items()
        if key in node.metadata.labels
        and (
            rule.node_affinity_policy != "Honor"
            or all(node_filters.selects(s, name, node.metadata.labels) for s in selectors)
        )
        and (
            rule.node_taints_policy != "Honor"
            or not node_filters.untolerated(node.spec.taints, pod.spec.tolerations)
        )
    }
    same = {(name, labels[name]) for name in rule.match_label_keys if name in labels}
    counts = Counter(
        eligible[node]
        for other, node in around.pods()
        if node in eligible
        and other.key != pod.key
        and other.metadata.namespace == pod.metadata.namespace
        and other.metadata.deletion_timestamp is None
        and same <= other.metadata.labels.items()
        and _matches(rule.label_selector, other.metadata.labels)
    )
    domains = set(eligible.values())
    least = min(counts[d] for d in domains) if len(domains) >= max(1, rule.min_domains) else 0
    most = least + rule.max_skew - _matches(rule.label_selector, labels)
    refusal = Refusal("PodAffinity", "barred by the pod's topology spread")
    return lambda node: None if node in eligible and counts[eligible[node]] <= most else refusal


def _ports(pod: Pod, around: Neighbours) -> Veto | None:
    if not (wanted := _host_ports(pod)):
        return None
    taken = {
        node
        for other, node in around.pods()
        if other.key != pod.key
        for port in _host_ports(other)
        if any(
            port[:2] == mine[:2] and (port[2] == mine[2] or "" in (port[2], mine[2]))
            for mine in wanted
        )
    }
    refusal = Refusal("NodeResources", "its host port is in use")
    return lambda node: refusal if node in taken else None


def vetoes(pod: Pod, around: Neighbours) -> list[Veto]:
    """Empty for most pods, at no cost that grows with the cluster."""
    hard = [
        c for c in pod.spec.topology_spread_constraints if c.when_unsatisfiable == "DoNotSchedule"
    ]
    found = [_anti_affinity(pod, around), _affinity(pod, around), _ports(pod, around)]
    return [*filter(None, found), *(_spread(pod, rule, around) for rule in hard)]
