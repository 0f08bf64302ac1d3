"""Racks, zones and other domains, and how near each is to holding some pods.

The counts here are quick, and never too low. They rule domains out and put the rest in order, and
placement has the last word.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from controller.scheduler.gangs import Member, topology_of
from controller.scheduler.placement import node_filters, offers, other_matching
from controller.scheduler.placement.demand import Demand, DeviceNeeds, Option, OtherNeeds
from controller.scheduler.placement.node_state import NodeState, Occupancy, occupancy_of
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Workload
from gpu_core import names
from gpu_core.api.gangs import MAX_SIZE
from gpu_core.api.share import Role
from gpu_core.api.topology import Part
from gpu_core.booking import Refusal
from gpu_core.runtime.steps import Steps, batches

# Counting only the commonest kinds of member still never rules a domain out wrongly.
_MAX_KINDS = 4
_MAX_COUNTED_ON_A_GPU = 64
_ANY_NUMBER = MAX_SIZE

Values = tuple[tuple[str, str | None], ...]
"""Some labels, each with a node's value of it, or None if the node lacks it."""


@dataclass(frozen=True)
class Site:
    """The cluster as one caller of the gang placer sees it."""

    snapshot: Snapshot
    """The real one, which says where the gang's placed pods are."""
    room: Snapshot
    """What is free without anyone's giving way."""
    at_best: Callable[[NodeState], NodeState]
    """One of those nodes, without all that could give way."""
    favoured: Collection[str] = ()
    """The nodes that are kept for the gang, whose domain comes first."""
    is_promising: Callable[[frozenset[str], Sequence[Member]], Steps[bool]] | None = None
    """An estimate of whether enough may give way on some nodes, all at once."""

    @classmethod
    def of_free_room(cls, snapshot: Snapshot, favoured: Iterable[str] = ()) -> "Site":
        """For a gang that takes nothing from others. Reserved room may be its own."""
        return cls(snapshot, snapshot, lambda node: snapshot.booked(node.name) or node, {*favoured})


class Domain(NamedTuple):
    """The GPU nodes that have the same values of some labels, measured for some members."""

    values: Values
    nodes: frozenset[str]
    room: int
    """How many of the members, in their mix, it could take now."""
    free_gpus: float

    def __str__(self) -> str:
        each = (f"no {label}" if v is None else f"{label}={v}" for label, v in self.values)
        return ", ".join(each)


class _Kind(NamedTuple):
    """Members that ask for the same."""

    demand: Demand
    is_one_to_a_node: bool


def values_of(labels: Mapping[str, str], keys: Iterable[str]) -> Values:
    return tuple((key, labels.get(key)) for key in keys)


def peers_nodes(workload: Workload, snapshot: Snapshot, part: Part | None = None) -> list[str]:
    """Where its gang's pods are that are placed and staying, or only those of one part."""
    peers = snapshot.neighbours.in_gang(workload.asks.gang)
    if workload.asks.gang and workload.pod and (group := workload.pod.spec.scheduling_group):
        # kube-scheduler holds a PodGroup's pods with no GPU to the domain too.
        in_namespace = snapshot.neighbours.in_namespace(workload.asks.namespace)
        peers = [peer for peer in in_namespace if peer.pod.spec.scheduling_group == group]
    return [
        peer.node
        for peer in peers
        if not (peer.terminating or peer.is_reserved)
        and peer.key != workload.key
        and (part is None or peer.labels.get(part.pod_label) == part.name)
    ]


def home_of(peers: Sequence[str], keys: Sequence[str], snapshot: Snapshot) -> Values | None:
    """The domain of the pods on these nodes, or of the most if nodes have been relabelled.

    None if there are none, and any domain will do.
    """
    if not peers:
        return None
    # Where their nodes have all gone, this is a domain that no node is in.
    nodes = filter(None, map(snapshot.neighbours.nodes.get, peers))
    counts = Counter(values_of(node.metadata.labels, keys) for node in nodes)
    return max(counts, key=counts.__getitem__, default=values_of({}, keys))


def _is_one_to_a_node(workload: Workload) -> bool:
    rules, namespace = workload.asks.rules, workload.asks.namespace
    by_host = (term for term in rules.repelled_by if term.topology_key == names.HOSTNAME)
    repels_itself = any(term.picks(namespace, workload.labels, lambda _: {}) for term in by_host)
    return repels_itself or bool(rules.ports)


def _kinds_of(members: Iterable[Member]) -> Counter[_Kind]:
    return Counter(_Kind(m.demand, _is_one_to_a_node(m.workload)) for m in members)


def _on_one_gpu(needs: DeviceNeeds, occupancy: Occupancy, *, is_single: bool) -> int:
    for count in range(_MAX_COUNTED_ON_A_GPU):
        if isinstance(moves := offers.moves(needs, occupancy.model, occupancy), Refusal):
            return count
        share, occupancy = moves[0]
        if share.mig and not is_single:  # a search may lay the instances out better
            break
    return _ANY_NUMBER


def _by_other_devices(needs: OtherNeeds, node: NodeState) -> Steps[int]:
    """At least as many pods as the node's free NICs and the like would serve."""
    yield from other_matching.look_at(needs, stock := node.others.stock)
    most = _ANY_NUMBER
    for (option,) in (request.options for request in needs.requests if len(request.options) == 1):
        offer = other_matching.offer_for(option.wanted, stock)
        if option.count and not (offer.is_unlimited or option.wanted.is_admin):
            free = sum(node.others.is_free(stock.devices[index].id) for index in offer.usable)
            most = min(most, free // option.count)
    return most


class Survey:
    """Measures domains for one placing of one gang."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._on_gpus: dict[tuple[DeviceNeeds, Occupancy, bool], int] = {}
        self._at_best: dict[str, NodeState] = {}
        self._measured: dict[object, list[Domain]] = {}

    def _devices_for(self, option: Option, node: NodeState, *, is_single: bool) -> int:
        needs, total = option.needs, 0
        if needs.reads_identity or needs.role is not Role.USE or needs.family:
            return _ANY_NUMBER * (option.count or 1)
        for occupancy in node.occupancies:
            if (key := (needs, occupancy, is_single)) not in self._on_gpus:
                self._on_gpus[key] = _on_one_gpu(needs, occupancy, is_single=is_single)
            total += self._on_gpus[key]
        return total

    def _most_on(self, node: NodeState, kind: _Kind) -> int:
        """At least as many as there is room for."""
        demand, most = kind.demand, 1 if kind.is_one_to_a_node else _ANY_NUMBER
        needs = demand.node
        if needs.pinned_to not in ("", node.name) or node_filters.refusal(node, needs):
            return 0
        for name, amount in () if needs.bound else needs.resources:
            if amount and name in node.free:
                most = min(most, node.free[name] // amount)
        options = demand.requests[0].options if demand.requests else ()
        if len(options) == 1:
            devices = self._devices_for(options[0], node, is_single=demand.single is not None)
            most = min(most, devices // (options[0].count or 1))
        return most

    def _room(
        self, nodes: Sequence[NodeState], kinds: Counter[_Kind], *, is_now: bool
    ) -> Steps[int]:
        """Other drivers' devices count only now, as it is not known here which would be freed."""
        room = math.inf
        for kind, count in kinds.most_common(_MAX_KINDS):
            most = 0
            for node in nodes:
                here = self._most_on(node, kind)
                if here and is_now and kind.demand.others:
                    here = min(here, (yield from _by_other_devices(kind.demand.others, node)))
                most += here
                yield
            room = min(room, most * kinds.total() // count)
        return int(room)

    def _all_nodes(self) -> list[str]:
        return [name for name, _ in self._site.snapshot.named_nodes()]

    def domains(
        self, keys: Sequence[str], members: Sequence[Member], within: Domain | None = None
    ) -> Steps[list[Domain]]:
        """Those that have room for all the members, the fullest first. Then the nearest to that."""
        kinds = _kinds_of(members)
        asked = (tuple(keys), frozenset(kinds.items()), within and within.values)
        if asked in self._measured:
            return self._measured[asked]
        groups: dict[Values, list[NodeState]] = {}
        for batch in batches(within.nodes if within else self._all_nodes()):
            for node in filter(None, map(self._site.room.node, batch)):
                groups.setdefault(values_of(node.labels, keys), []).append(node)
            yield
        found = []
        for values, nodes in groups.items():
            usable = (o for n in nodes if not n.closed for o in n.occupancies)
            free_gpus = round(sum(1 - occupancy.load for occupancy in usable), 6)
            room = yield from self._room(nodes, kinds, is_now=True)
            found.append(Domain(values, frozenset(n.name for n in nodes), room, free_gpus))

        def order(domain: Domain) -> tuple[bool, int, float, str]:
            lacking = max(0, len(members) - domain.room)
            is_other = domain.nodes.isdisjoint(self._site.favoured)
            free_gpus = -domain.free_gpus if lacking else domain.free_gpus
            return is_other, lacking, free_gpus, str(domain)

        self._measured[asked] = sorted(found, key=order)
        return self._measured[asked]

    def is_promising(self, domain: Domain, members: Sequence[Member]) -> Steps[bool]:
        """False for one that is to be tried last, since trying them all in vain takes too long."""
        site = self._site
        if domain.room >= len(members) or not domain.nodes.isdisjoint(site.favoured):
            return True
        return site.is_promising is None or (yield from site.is_promising(domain.nodes, members))

    def could_hold(self, domain: Domain, members: Sequence[Member]) -> Steps[bool]:
        """False if the domain would be too small whatever gave way."""
        if domain.room >= len(members):
            return True
        for node in filter(None, map(self._site.room.node, domain.nodes - self._at_best.keys())):
            self._at_best[node.name] = self._site.at_best(node)
            yield
        nodes = list(filter(None, map(self._at_best.get, domain.nodes)))
        return (yield from self._room(nodes, _kinds_of(members), is_now=False)) >= len(members)


def _emptied(node: NodeState) -> NodeState:
    """With CPU and RAM to spare too, since a change to those is not told apart from a pod's end."""
    occupancies = tuple(occupancy_of(info.model, ()) for info in node.gpus)
    return replace(node, occupancies=occupancies, free=dict.fromkeys(node.free, sys.maxsize))


def have_too_few_gpus(members: Sequence[Member], snapshot: Snapshot) -> Steps[bool]:
    """Whether it is certain that only other hardware could let a gang start."""
    survey = Survey(Site(snapshot, snapshot, _emptied))
    for domain in (yield from survey.domains(topology_of(members).binding, members)):
        if (yield from survey.could_hold(domain, members)):
            return False
    return True
