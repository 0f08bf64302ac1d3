"""Turns the members of a gang into the pods to be placed, one after another."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from controller.scheduler.placement.demand import Demand, DeviceNeeds, Option, Request
from controller.scheduler.workload import Workload
from gpu_core import names
from gpu_core.api import mps_users
from gpu_core.api.reasons import NoFit, Reason


class Member(NamedTuple):
    workload: Workload
    demand: Demand
    """Without the claims that an earlier member brings."""
    follows: int | None = None
    """The position of such a member, whose node this one has to share."""


def obstacle(workloads: Collection[Workload], needed: int) -> NoFit | None:
    """Why a gang with these waiting members cannot be whole."""
    sizes = sorted({w.membership.size for w in workloads if w.membership})
    if len(sizes) > 1:
        text = f"the gang's pods differ in {names.GANG_SIZE} ({sizes[0]} and {sizes[-1]})"
        return NoFit(Reason.INVALID_PARAMETERS, (f"{text}; give them all the same",))
    if len(workloads) >= needed:
        return None
    return NoFit(
        Reason.GANG_INCOMPLETE,
        (
            f"its gang needs {needed} pods with GPUs, and has {len(workloads)} that could start",
            "it holds nothing until the rest are there; check the size, the other pods' reasons, "
            "ResourceQuotas, and that the owner does not wait for these before it makes more",
        ),
    )


def _largest_first(workload: Workload) -> tuple[int, ...]:
    """Those that can go anywhere come last, and take what is left."""
    demand = workload.scheduling_key.demand or Demand()
    devices = sum(request.options[0].count or 1 for request in demand.requests)
    is_narrow = bool(demand.node.selectors) or any(w.on_gpu.gpu_type for w in demand.device_needs)
    return not demand.node.pinned_to, not is_narrow, -devices, -demand.node.cpu_milli


def members_of(workloads: Sequence[Workload]) -> list[Member]:
    """A claim that several pods name is placed once, with the clients of them all."""
    if len(workloads) == 1:
        return [Member(workloads[0], workloads[0].scheduling_key.demand or Demand())]
    ordered = sorted(workloads, key=_largest_first)
    device_needs: dict[tuple[str, str], list[DeviceNeeds]] = {}
    for workload in ordered:
        for request in (workload.scheduling_key.demand or Demand()).requests:
            for option in request.options:
                key = workload.claims.unallocated[request.claim].key
                device_needs.setdefault((key, option.name), []).append(option.needs)
    brought_by: dict[str, int] = {}
    members = []
    for position, workload in enumerate(ordered):
        keys = [claim.key for claim in workload.claims.unallocated]
        bringers = [brought_by.setdefault(key, position) for key in keys]
        own = {number for number, bringer in enumerate(bringers) if bringer == position}
        follows = next((bringer for bringer in bringers if bringer != position), None)
        demand = _for_all(workload.scheduling_key.demand or Demand(), own, keys, device_needs)
        members.append(Member(workload, demand, follows))
    return members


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
    ).with_device_needs(needs_for)
