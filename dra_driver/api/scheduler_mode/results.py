"""Turns kube-scheduler's results into the grants that the controller would have written.

The tenant's config chooses the strategy. The limits come from what was really consumed.
"""

import dataclasses
from collections.abc import Callable
from fractions import Fraction

from dra_driver.api import booking, devices, names
from dra_driver.api.booking import Refusal, Target, cgpu
from dra_driver.api.config import Reference, read_config
from dra_driver.api.grant import Grant
from dra_driver.api.inventory import Gpu, Inventory
from dra_driver.api.model import InputError
from dra_driver.api.objects import Claim, Result
from dra_driver.api.policy import Policy
from dra_driver.api.quantity import MIB, parse_quantity
from dra_driver.api.scheduler_mode import offer
from dra_driver.api.settings import Settings
from dra_driver.api.share import Role, Share, Strategy

Amounts = dict[str, Fraction]


def _target(inventory: Inventory, device: str) -> Target:
    for gpu in inventory.gpus:
        for placement in (None, *devices.placements(gpu)) if device.startswith(gpu.name) else ():
            if devices.device_name(gpu, placement) == device:
                return Target(gpu, placement)
    raise InputError(f"the device {device} is not in the node's inventory")


def _settings(claim: Claim, result: Result, target: Target) -> Settings:
    """Of the last config that applies."""
    allocation, found = claim.status.allocation, Settings()
    for index, config in enumerate(allocation.devices.config if allocation else ()):
        parameters = config.parameters_for(names.DRIVER)
        if parameters is not None and config.covers(result.request):
            settings = read_config(parameters, f"config[{index}]")
            if isinstance(settings, Reference):
                raise InputError(
                    f"config[{index}] names {settings.name}, which the webhook did not "
                    "resolve; put the spec in place"
                )
            if settings.applies_to in ("any", "mig" if target.placement else "gpu"):
                found = settings
    return found if claim.belongs_to_a_pod else found.for_named_claim()


def _shared_by(consumed: Amounts) -> Strategy:
    if offer.TIME in consumed:
        return Strategy.TIME_SLICING
    return Strategy.MPS if offer.CLIENTS in consumed else Strategy.CGPU


def _is_everything(consumed: Amounts, gpu: Gpu) -> bool:
    if (strategy := _shared_by(consumed)) is Strategy.TIME_SLICING:
        return consumed[offer.TIME] >= 100
    return consumed[offer.MEMORY] >= offer.memory_bytes(gpu, strategy is Strategy.CGPU)


def _within(settings: Settings, consumed: Amounts) -> Settings:
    """For a part of a GPU: no limit may be above, or absent from, what was consumed."""
    strategy = _shared_by(consumed)
    if settings.strategy not in (strategy, Strategy.EXCLUSIVE):
        raise InputError(
            f"it holds a part of a GPU that is shared by {strategy}, but asks for {settings.strategy}"
        )
    if strategy is Strategy.TIME_SLICING:
        if not consumed[offer.TIME]:
            raise InputError(f"it consumes none of the capacity {offer.TIME}; ask for some")
        if settings.memory_mib is not None:
            raise InputError(offer.NO_TIME_SLICED_MEMORY)
        return Settings(
            strategy=strategy,
            scope=settings.scope,
            enforcement=settings.enforcement,
            time_slice=settings.time_slice,
        )
    clients = int(consumed.get(offer.CLIENTS, 1))
    percent, mib = (
        int(consumed[offer.COMPUTE]) // clients,
        int(consumed[offer.MEMORY]) // MIB // clients,
    )
    if not mib or (consumed[offer.COMPUTE] and not percent):
        raise InputError("it consumes less than 1Mi, or 1%, for each client; ask for more")
    asked_mib, asked_percent = settings.memory_mib_on(0), settings.compute_percent
    return Settings(
        strategy=strategy,
        scope=settings.scope,
        enforcement=settings.enforcement,
        multi_user=settings.multi_user,
        clients=clients,
        # Threads alone come with the same fraction of the memory, and consume only a token 1Mi.
        memory_mib=None
        if mib <= 1 and percent and strategy is Strategy.MPS
        else min(mib, asked_mib or mib),
        compute_percent=min(percent, asked_percent or percent) or None,
    )


def _share(
    result: Result, settings: Settings, target: Target, inventory: Inventory, base: Share
) -> Share:
    consumed = {
        name.removeprefix(f"{names.DRIVER}/"): parse_quantity(text)
        for name, text in (result.consumed_capacity or {}).items()
    }
    whole = not consumed or _is_everything(consumed, target.gpu)
    settings = settings if whole else _within(settings, consumed)
    module = target.gpu.cgpu
    if (
        not whole
        and settings.strategy is Strategy.CGPU
        and module
        and module.policy not in cgpu.WEIGHTED_POLICIES
    ):
        settings = dataclasses.replace(settings, compute_percent=None)  # it only counts instances
    base = dataclasses.replace(
        base,
        strategy=settings.strategy,
        user=base.user if settings.strategy is Strategy.MPS else None,
    )
    share = booking.size(base, settings, target, inventory)
    if isinstance(share, Refusal):
        raise InputError(f"{result.device} cannot serve request {result.request}: {share.text}")
    return dataclasses.replace(share, whole=whole)


def grants_from(
    claim: Claim, inventory: Inventory, policy: Policy, user_of: Callable[[str], str] = lambda _: ""
) -> tuple[Grant, ...]:
    """`user_of` gives what the user id of a request's containers follows from. Raises InputError."""
    grants: list[Grant] = []
    for result in claim.results_of(names.DRIVER):
        target = _target(inventory, result.device)
        settings = _settings(claim, result, target)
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
        share = Share(claim.metadata.namespace, role=Role.ADMIN, mig=target.placement)
        if not result.admin_access:
            share = _share(
                result,
                settings,
                target,
                inventory,
                dataclasses.replace(share, role=Role.USE, user=user_of(result.request)),
            )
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
