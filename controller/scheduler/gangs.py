"""A gang's members: whether they are all there, their order, and placing them one by one."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from controller.scheduler.placement.demand import Demand, DeviceNeeds, Option, Request
from controller.scheduler.workload import Assignment, Workload
from gpu_core import names
from gpu_core.api import mps_users
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.api.topology import Part, Topology
from gpu_core.runtime.steps import Steps


class Member(NamedTuple):
    """One pod of a gang, ready to be placed. A lone pod is a gang of one."""

    workload: Workload
    demand: Demand
    """Without the claims that an earlier member brings."""
    follows: int | None = None
    """The position of such a member, whose node this one has to share."""
    among: frozenset[str] | None = None
    """The nodes of the domain that it is being tried in. None for all."""

    @property
    def part(self) -> Part | None:
        return self.workload.asks.topology.part


def topology_of(members: Sequence[Member]) -> Topology:
    return Topology.of_all(member.workload.asks.topology for member in members)


def is_split(assignments: Sequence[Assignment]) -> bool:
    """True only if a node's labels have changed while the gang was being placed."""
    if len(assignments) < 2:
        return False
    asked = Topology.of_all(found.workload.asks.topology for found in assignments)
    return not asked.is_kept_on([found.plan.node.labels for found in assignments])


def confining_labels(members: Sequence[Member]) -> list[str]:
    """The node labels to one value of which the gang, or a part of it, has to keep."""
    of_parts = (member.part.node_label for member in members if member.part)
    return list(dict.fromkeys((*topology_of(members).binding, *of_parts)))


def obstacle(workloads: Collection[Workload], needed: int, awaited: int) -> NoFit | None:
    """Why a gang with these waiting members, and so many to come after them, cannot be whole."""
    sizes = sorted({w.membership.size for w in workloads if w.membership})
    if len(sizes) > 1:
        text = f"the gang's pods differ in {names.GANG_SIZE} ({sizes[0]} and {sizes[-1]})"
        return NoFit(Reason.INVALID_PARAMETERS, (f"{text}; give them all the same",))
    if len(workloads) + awaited >= needed:
        return None
    return NoFit(
        Reason.GANG_INCOMPLETE,
        (
            f"its gang needs {needed} pods with GPUs, and has {len(workloads) + awaited} that could start",
            "it holds nothing until the rest are there; check the size, the other pods' reasons, "
            "ResourceQuotas, and that the owner does not wait for these before it makes more",
        ),
    )


class _Ease(NamedTuple):
    """How easy a member is to place. Those that can go anywhere come last, and take what is left."""

    is_unpinned: bool
    takes_any_node: bool
    minus_other_selectors: int
    minus_devices: int
    minus_cpu: int


def _ease_of(workload: Workload) -> _Ease:
    demand = workload.demand
    devices = sum(request.options[0].count or 1 for request in demand.requests)
    is_narrow = bool(demand.node.selectors) or any(n.on_gpu.gpu_type for n in demand.device_needs)
    others = demand.others.wanted if demand.others else ()
    picky = max((len(wanted.selectors) for wanted in others), default=0)
    return _Ease(not demand.node.pinned_to, not is_narrow, -picky, -devices, -demand.node.cpu_milli)


def _in_order(workloads: Sequence[Workload]) -> list[Workload]:
    """Each part's pods together, the largest part first, and the pods of no part last."""
    sizes = Counter(filter(None, (workload.asks.topology.part for workload in workloads)))
    ranks = {part: rank for rank, (part, _) in enumerate(sizes.most_common())}

    def order(workload: Workload) -> tuple[int, _Ease]:
        part = workload.asks.topology.part
        return ranks[part] if part else len(ranks), _ease_of(workload)

    return sorted(workloads, key=order)


def members_of(workloads: Sequence[Workload]) -> list[Member]:
    """Puts pods in order. A claim that several name is placed once, with the clients of them all."""
    if len(workloads) == 1:
        return [Member(workloads[0], workloads[0].demand)]
    ordered = _in_order(workloads)
    device_needs: dict[tuple[str, str], list[DeviceNeeds]] = {}
    for workload in (workload for workload in ordered if not workload.is_awaited):
        for request in workload.demand.requests:
            for option in request.options:
                key = workload.claims.unallocated[request.claim].key
                device_needs.setdefault((key, option.name), []).append(option.needs)
    brought_by: dict[str, int] = {}
    members = []
    for position, workload in enumerate(ordered):
        if workload.is_awaited:  # it has only a model of the claims that it will get
            members.append(Member(workload, workload.demand))
            continue
        keys = _keys_of(workload)
        bringers = [brought_by.setdefault(key, position) for key in keys]
        own = {number for number, bringer in enumerate(bringers) if bringer == position}
        follows = next((bringer for bringer in bringers if bringer != position), None)
        demand = _for_all(workload.demand, own, keys, device_needs)
        members.append(Member(workload, demand, follows))
    return members


def _keys_of(workload: Workload) -> list[str]:
    """Of its claims, by their numbers. One whose devices are not counted ties it to no other pod."""
    others, claims = workload.demand.others, workload.claims
    counted = {request.claim for request in others.requests} if others else ()
    return [
        claim.key
        if number < len(claims.unallocated) or number in counted
        else f"{workload.key}:own"
        for number, claim in enumerate(claims.numbered())
    ]


def _for_all(
    demand: Demand,
    own: set[int],
    keys: Sequence[str],
    device_needs: dict[tuple[str, str], list[DeviceNeeds]],
) -> Demand:
    def needs_for(request: Request, option: Option) -> DeviceNeeds:
        same = device_needs[keys[request.claim], option.name]
        if len(same) == 1:
            return option.needs
        clients = sum(needs.own_clients for needs in same)
        user = mps_users.of_all({needs.user for needs in same}) if option.needs.user else ""
        most = max(clients, option.needs.clients)
        return dataclasses.replace(option.needs, own_clients=clients, clients=most, user=user)

    return dataclasses.replace(
        demand,
        requests=tuple(request for request in demand.requests if request.claim in own),
        constraints=tuple(rule for rule in demand.constraints if rule.claim in own),
        others=demand.others and demand.others.of_claims(own),
    ).with_device_needs(needs_for)


class MemberPlacer(Protocol):
    """Where members get their room: from what is free, from victims, or on nodes that are to come."""

    @property
    def assignments(self) -> Sequence[Assignment]: ...

    def place(self, member: Member, demand: Demand) -> Steps[bool]:
        """Adds an assignment for the member, with this demand and in its domain, if it can."""
        ...


def demand_of(member: Member, placed: Sequence[Assignment]) -> Demand:
    """What the member asks, now that those before it are placed."""
    if member.follows is None:
        return member.demand
    return member.demand.pinned_to(placed[member.follows].node)


def place_members(members: Sequence[Member], placer: MemberPlacer) -> Steps[bool]:
    """Places the members in their order, until one finds no room. Returns whether all have."""
    for member in members:
        if not (yield from placer.place(member, demand_of(member, placer.assignments))):
            return False
    return True
