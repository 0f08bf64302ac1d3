"""Turns kube-scheduler's results into the grants that the controller would have written.

The tenant's config chooses the strategy. The limits come from what was really consumed.
"""

import dataclasses
from collections.abc import Callable, Mapping

import structlog

from gpu_core import booking, names
from gpu_core.api import devices, precedence
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.config import Reference
from gpu_core.api.grant import Grant, UnreadableGrantError, assumed_grants, read_grants
from gpu_core.api.inventory import Gpu, GpuNode, Inventory
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.api.share import Role, Share, Strategy
from gpu_core.booking import Refusal, Target
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, Result
from gpu_core.k8s.quantity import stored_quantity

log = structlog.get_logger()


def _target(inventory: Inventory, device: str) -> Target:
    for gpu in inventory.gpus:
        if device.startswith(gpu.name):
            for placement in (None, *devices.placements(gpu)):
                if devices.device_name(gpu, placement) == device:
                    return Target(gpu, placement)
    raise InputError(f"the device {device} is not in the node's inventory")


def _unresolved(reference: Reference) -> Settings:
    raise InputError(
        f"its config names {reference.name}, which the webhook did not resolve; put the spec in place"
    )


def _within(settings: Settings, result: Result, gpu: Gpu) -> Settings | None:
    """The settings with no limit above, or absent from, what was consumed. None for a whole GPU."""
    consumed = {
        name.removeprefix(f"{names.DRIVER}/"): stored_quantity(text)
        for name, text in (result.consumed_capacity or {}).items()
    }
    rules = next((r for r in booking.RULES.values() if consumed.keys() == r.CAPACITIES), None)
    if rules is None:
        raise InputError(f"it consumes {', '.join(consumed)}, which no strategy offers together")
    within = rules.settings_within(settings, consumed, gpu)
    if within is None:
        return None
    if settings.strategy not in (within.strategy, Strategy.EXCLUSIVE):
        raise InputError(
            f"it holds a part of a GPU that is shared by {within.strategy}, but asks for "
            f"{settings.strategy}"
        )
    return dataclasses.replace(within, scope=settings.scope, enforcement=settings.enforcement)


def _share(
    result: Result, settings: Settings, target: Target, inventory: Inventory, base: Share, user: str
) -> Share:
    within = _within(settings, result, target.gpu)
    if within and settings.neighbours:  # the webhook, which refuses such a claim, was down
        raise InputError("capped neighbours need allocator: controller; remove neighbours")
    settings = within or settings
    mps_user = user if settings.strategy is Strategy.MPS else None
    base = dataclasses.replace(base, strategy=settings.strategy, user=mps_user)
    share = booking.size(base, settings, target, inventory)
    if isinstance(share, Refusal):
        raise InputError(f"{result.device} cannot serve request {result.request}: {share.text}")
    return dataclasses.replace(share, whole=within is None)


def grants_from(
    claim: Claim, inventory: Inventory, policy: Policy, user_of: Callable[[str], str] = lambda _: ""
) -> tuple[Grant, ...]:
    """`user_of` gives what the user id of a request's containers follows from. Raises InputError."""
    grants: list[Grant] = []
    given = claim.status.allocation.devices.config if claim.status.allocation else ()
    results = claim.results_of(names.DRIVER)
    configs = list(precedence.read(given, "", _unresolved)) if results else []
    for result in results:
        target = _target(inventory, result.device)
        settings = precedence.winners(configs, result.request).on(mig=bool(target.placement))
        if not claim.belongs_to_a_pod:
            settings = settings.for_named_claim()
        siblings = [grant.device for grant in grants if grant.request == result.request]
        if result.device in siblings:
            raise InputError(
                f"request {result.request} was given {result.device} twice; add distinctAttribute"
            )
        settings = dataclasses.replace(
            settings,
            memory_mib=settings.memory_mib_on(len(siblings), target.gpu.uuid),
            memory_mib_by_device=(),
        )
        share = Share(claim.metadata.namespace, mig=target.placement)
        if result.admin_access:
            share = dataclasses.replace(share, role=Role.ADMIN)
        else:
            share = _share(result, settings, target, inventory, share, user_of(result.request))
            scope = policy.scope_for(dataclasses.replace(settings, strategy=share.strategy))
            share = dataclasses.replace(share, scope=scope)
        if siblings and share.strategy is Strategy.MPS and not share.whole:
            raise InputError(
                f"request {result.request}: MPS over several GPUs needs them whole; remove capacity.requests"
            )
        grants.append(
            Grant.of(
                share,
                node=result.pool,
                request=result.request,
                device=result.device,
                gpu_uuid=target.gpu.uuid,
                group=result.request,
            )
        )
    return tuple(grants)


def allocated_claim_of(claim: Claim, gpu_nodes: Mapping[str, GpuNode]) -> AllocatedClaim | None:
    """A device that was allocated without a grant that we can read counts as its whole GPU."""
    results = claim.results_of(names.DRIVER)
    if not results:
        return None
    try:
        gpu_node = gpu_nodes.get(results[0].pool)
        grants = read_grants(claim) or (
            grants_from(claim, gpu_node.status, Policy()) if gpu_node else ()
        )
    except (UnreadableGrantError, InputError) as error:
        log.warning("counting a claim as whole GPUs", error=str(error))
        grants = ()
    return AllocatedClaim(
        claim.key, grants if len(grants) == len(results) else assumed_grants(claim)
    )
