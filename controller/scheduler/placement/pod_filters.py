"""The checks that depend on where other pods are: affinity, spread and host ports.

kube-scheduler has the last word on them. Checking first spares it erasing allocation after
allocation.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from controller.scheduler.placement.neighbours import Neighbours, PlacedPod
from controller.scheduler.placement.pod_rules import HostPort, Labels, PodRules, Spread, Term
from gpu_core.api.reasons import Reason
from gpu_core.booking import Refusal
from gpu_core.runtime.steps import Steps, batches

Veto = Callable[[str], Refusal | None]
"""Takes a node's name, and says why the pod may not go there."""

_REPELLED = Refusal(Reason.POD_AFFINITY, "barred by pod anti-affinity")
_SKEWED = Refusal(Reason.POD_AFFINITY, "barred by the pod's topology spread")
_NO_PEER = Refusal(Reason.NO_PEER, "not near the pods that its affinity names")
_PORT_IN_USE = Refusal(Reason.NODE_RESOURCES, "its host port is in use")
_PORT_KEPT = Refusal(Reason.NODE_AFFINITY, "its host port is in use by one of the node's own pods")
_KEPT_AWAY = Refusal(Reason.NODE_AFFINITY, "barred by anti-affinity to one of the node's own pods")


def _lacks_label(key: str) -> Refusal:
    return Refusal(Reason.NODE_AFFINITY, f"it has no label {key}, which is the pod's topologyKey")


def _picked(terms: tuple[Term, ...], around: Neighbours) -> Steps[list[PlacedPod]]:
    """The pods that all these terms pick."""
    picked = []
    for batch in batches(around.in_scope_of(terms[0])):
        picked += [
            pod
            for pod in batch
            if all(term.picks(pod.namespace, pod.labels, around.labels_of) for term in terms)
        ]
        yield
    return picked


class _Barred:
    """A veto on the domains of the pods that repel this one, or that it repels."""

    def __init__(self, around: Neighbours) -> None:
        self._around = around
        self.domains: dict[str, dict[str, Refusal]] = {}

    def add(self, topology_key: str, pods: Iterable[PlacedPod]) -> None:
        for pod in pods:
            if (domain := self._around.domain(pod.node, topology_key)) is not None:
                barred = self.domains.setdefault(topology_key, {})
                if pod.permanent or domain not in barred:
                    barred[domain] = _KEPT_AWAY if pod.permanent else _REPELLED

    def __call__(self, node: str) -> Refusal | None:
        for key, barred in self.domains.items():
            if (domain := self._around.domain(node, key)) is not None and domain in barred:
                return barred[domain]
        return None


def _affinity(rules: PodRules, around: Neighbours) -> Steps[Veto]:
    peers = yield from _picked(rules.attracted_by, around)
    # The first pod of a group that attracts itself may go anywhere.
    is_first = not peers and rules.attracts_itself
    homes = {peer.node for peer in peers}
    keys = {term.topology_key for term in rules.attracted_by}
    wanted = {key: {around.domain(node, key) for node in homes} for key in keys}

    def veto(node: str) -> Refusal | None:
        for key, domains in wanted.items():
            if (domain := around.domain(node, key)) is None:
                return _lacks_label(key)
            if not is_first and domain not in domains:
                return _NO_PEER
        return None

    return veto


def _spread(rule: Spread, around: Neighbours) -> Steps[Veto]:
    key, eligible = rule.term.topology_key, {}
    for name, node in list(around.nodes.items()):
        if key in node.metadata.labels and rule.includes(node, rule.tolerations):
            eligible[name] = node.metadata.labels[key]
        yield
    peers = yield from _picked((rule.term,), around)
    counts = Counter(eligible[p.node] for p in peers if p.node in eligible and not p.terminating)
    domains = set(eligible.values())
    least = min(counts[d] for d in domains) if len(domains) >= rule.min_domains else 0
    most = least + rule.max_skew - (1 if rule.counts_itself else 0)

    def veto(node: str) -> Refusal | None:
        if around.domain(node, key) is None:
            return _lacks_label(key)
        return None if node in eligible and counts[eligible[node]] <= most else _SKEWED

    return veto


def _clash(mine: HostPort, other: PlacedPod) -> bool:
    """Whether two uses of one port number and protocol are on the same address."""
    return not mine.address or not other.ports.isdisjoint({mine, mine._replace(address="")})


def _ports(ports: Iterable[HostPort], around: Neighbours) -> Steps[Veto]:
    taken: dict[str, Refusal] = {}
    for port in ports:
        for other in around.using_port(port):
            if _clash(port, other) and (other.permanent or other.node not in taken):
                taken[other.node] = _PORT_KEPT if other.permanent else _PORT_IN_USE
        yield
    return taken.get


def own_vetoes(rules: PodRules, around: Neighbours) -> Steps[list[Veto]]:
    """The vetoes that follow from the pod's own rules. Most pods have none."""
    vetoes: list[Veto] = []
    if rules.attracted_by:
        vetoes.append((yield from _affinity(rules, around)))
    for spread in rules.spreads:
        vetoes.append((yield from _spread(spread, around)))
    barred = _Barred(around)
    for term in rules.repelled_by:
        barred.add(term.topology_key, (yield from _picked((term,), around)))
    if barred.domains:
        vetoes.append(barred)
    if rules.ports:
        vetoes.append((yield from _ports(rules.ports, around)))
    return vetoes


def others_vetoes(namespace: str, labels: Labels, around: Neighbours) -> Steps[list[Veto]]:
    """The vetoes that follow from the anti-affinity of the pods that are placed already."""
    barred = _Barred(around)
    for term, owners in around.repelling(namespace):
        if term.picks(namespace, labels, around.labels_of):
            barred.add(term.topology_key, owners.values())
        yield
    return [barred] if barred.domains else []


def may_change_vetoes(
    moved: PlacedPod, rules: PodRules, namespace: str, labels: Labels | None, around: Neighbours
) -> bool:
    """Whether it matters to a waiting pod that `moved` came or went.

    `labels` are the waiting pod's, if other pods' anti-affinity is what holds it back.
    """
    labels_of = around.labels_of
    if any(term.picks(moved.namespace, moved.labels, labels_of) for term in rules.terms()):
        return True
    if rules.ports and moved.ports:
        return True
    return labels is not None and any(t.picks(namespace, labels, labels_of) for t in moved.repels)
