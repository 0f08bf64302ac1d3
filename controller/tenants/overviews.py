"""Makes a namespace's overview. Each part is built from the fields that it may have, and not copied."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator

from controller.cache import Cache
from controller.scheduler.placement.node_state import Booked, NodeState
from controller.scheduler.quota.teams import Team
from controller.scheduler.reservations import Purpose
from gpu_core.api.hold import HeldShare
from gpu_core.api.inventory import GpuNode, GpuNodeSpec, HardLimits, Inventory
from gpu_core.api.overview import ForeignHold, NodeOverview, Occupant, Overview, alias
from gpu_core.k8s.objects import Condition, Metadata, Node, NodeStatus, Unparsed
from gpu_core.k8s.taints import DeviceTaintRule
from gpu_core.runtime.steps import Steps


@functools.lru_cache(maxsize=4096)
def _renamed(booked: Booked, namespace: str, own_team: str) -> HeldShare:
    team = own_team if booked.share.team == own_team else None
    share = dataclasses.replace(booked.share, namespace=namespace, team=team)
    return HeldShare(gpu=booked.gpu, share=share)


def _without_trimmings(node: Node) -> Node:
    ready = Condition(type="Ready", status=str(node.ready))
    status = NodeStatus(
        allocatable=node.status.allocatable,
        conditions=(ready,),
        declared_features=node.status.declared_features,
    )
    metadata = Metadata(name=node.key, labels=node.metadata.labels)
    return Node(metadata=metadata, spec=node.spec, status=status)


class Overviews:
    """Works out the parts of one namespace's overview."""

    def __init__(self, cache: Cache, namespace: str) -> None:
        self._cache = cache
        self._namespace = namespace
        self._team = cache.state.teams.of(namespace)
        self._aliases: dict[str, str] = {}

    def _alias_of(self, namespace: str) -> str:
        """Of a department it tells only what its limit needs: who counts against that."""
        if namespace not in self._aliases:
            other, path = self._cache.state.teams.of(namespace), self._team.path
            shared = [n for n, level in enumerate(path, 1) if level.name and level in other.path]
            told = (n for n in shared if path[n - 1] in (self._team, *self._team.limited))
            self._aliases[namespace] = alias(self._namespace, max(told, default=0))
        return self._aliases[namespace]

    def _shares(self, namespace: str, shares: tuple[Booked, ...]) -> tuple[HeldShare, ...]:
        return tuple(_renamed(b, self._alias_of(namespace), self._team.name) for b in shares)

    def _occupants(self, node: NodeState) -> Iterator[Occupant]:
        """One for each claim, and one for all that other namespaces' pods request of the node."""
        cache, requests = self._cache, Counter[str]()
        for allocated in cache.ledger.on_node(node.name):
            key = allocated.claim_key
            if (namespace := key.partition("/")[0]) != self._namespace:
                granted = (Booked(gpu, grant.share) for gpu, grant in allocated.on_gpus())
                shares = self._shares(namespace, node.claims.get(key) or tuple(granted))
                yield Occupant(namespace=self._alias_of(namespace), shares=shares)
        for pod in cache.state.snapshot.neighbours.on_node(node.name):
            if pod.namespace != self._namespace:
                requests.update(dict(pod.requests))
        if requests:
            yield Occupant(namespace=alias(self._namespace, 0), requests=requests)

    def _inventory(self, name: str, status: Inventory) -> Inventory:
        on_node = self._cache.state.snapshot.neighbours.on_node(name)
        own = {pod.pod.metadata.uid for pod in on_node if pod.namespace == self._namespace}
        limits = None
        if stored := status.hard_limits:
            claims = (k for k in stored.cooperative_claims if k.startswith(f"{self._namespace}/"))
            limits = HardLimits(problem=stored.problem, cooperative_claims=tuple(claims))
        return Inventory(
            version=status.version,
            driver_version=status.driver_version,
            cuda_driver_version=status.cuda_driver_version,
            problem=status.problem,
            strategy=status.strategy,
            gpus=status.gpus,
            mps=status.mps,
            cgpu=status.cgpu and status.cgpu.model_copy(update={"unconfined_pods": ()}),
            hard_limits=limits,
            activity=tuple(entry for entry in status.activity if entry.pod_uid in own),
        )

    def of_node(self, name: str) -> NodeOverview | None:
        watches = self._cache.watches
        state = self._cache.state.snapshot.booked(name)
        node, gpu_node = watches.nodes.get(name), watches.gpu_nodes.get(name)
        if not (state and node and gpu_node):
            return None
        spec = GpuNodeSpec(
            cordoned_gpus=gpu_node.spec.cordoned_gpus,
            allowed_strategies=gpu_node.spec.allowed_strategies,
            maintenance=gpu_node.spec.maintenance,
        )
        status = self._inventory(name, gpu_node.status)
        return NodeOverview(
            node=_without_trimmings(node),
            gpu_node=GpuNode(metadata=Metadata(name=name), spec=spec, status=status),
            has_slices=bool(watches.slices_by_node[name]),
            occupants=tuple(self._occupants(state)),
        )

    def _holds(self) -> Steps[list[ForeignHold]]:
        """A planned start is told as a plain hold, since others' time limits are not told."""
        state, found = self._cache.state, list[ForeignHold]()
        planned = [start.reservation for start in state.timetable]
        for number, reservation in enumerate([*state.reservations.all(), *planned]):
            if (namespace := reservation.namespace) != self._namespace:
                is_planned = reservation.purpose is Purpose.PLANNED
                for record in reservation.records_by_node(f"hold-{number}"):
                    booked = tuple(Booked(held.gpu, held.share) for held in record.shares)
                    changes = {"shares": self._shares(namespace, booked)}
                    plain = {"purpose": Purpose.STARVATION.value, "memory": 0, "gpus": {}}
                    told = record.model_copy(update=changes | (plain if is_planned else {}))
                    found.append(ForeignHold(namespace=self._alias_of(namespace), record=told))
                    yield
        return found

    def _budget(self, level: int, team: Team) -> Unparsed:
        own = [self._namespace] if team is self._team else []
        spec = team.terms.to_json() | {"namespaces": [*own, alias(self._namespace, level)]}
        spec |= {"parent": team.parent, "mpsScope": team.mps_scope}
        del spec["name"]
        spec = {key: value for key, value in spec.items() if value}
        return Unparsed(metadata=Metadata(name=team.name, uid=team.name), spec=spec)

    def without_nodes(self) -> Steps[Overview]:
        rules = self._cache.watches.taint_rules.items.values()
        path = self._team.path if self._team.name else ()
        return Overview(
            taint_rules=tuple(
                DeviceTaintRule(metadata=Metadata(name=rule.key), spec=rule.spec) for rule in rules
            ),
            budgets=tuple(self._budget(level, team) for level, team in enumerate(path, 1)),
            budget_problem=self._team.problem,
            holds=tuple((yield from self._holds())),
        )
