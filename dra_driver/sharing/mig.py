"""MIG: the mode and the instances that a grant needs, before its strategy is applied."""

import contextlib
from collections.abc import Sequence

from dra_driver.errors import NodeError, TransientError
from dra_driver.gpu.calls import device
from dra_driver.gpu.calls import mig as calls
from dra_driver.gpu.facts import Instance, MigState
from dra_driver.gpu.nvml import IN_USE, NvmlError
from dra_driver.sharing.setup import GrantedDevice, Host
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Gpu
from gpu_core.api.share import MigPlacement, Role


def placement_of(instance: Instance) -> MigPlacement:
    return MigPlacement(instance.profile, instance.start, instance.size, instance.uuid)


def is_at(instance: Instance, placement: MigPlacement) -> bool:
    return (instance.profile, instance.start) == (placement.profile, placement.start)


def _instance_at(state: MigState, placement: MigPlacement) -> Instance | None:
    """One that no compute instance fills has no UUID, and is of no use yet."""
    return next((i for i in state.instances if i.uuid and is_at(i, placement)), None)


async def placements_by_id(host: Host, gpu_uuid: str) -> dict[int, MigPlacement]:
    """By the id that NVML gives in Xids and lists of processes. Empty if it does not answer."""
    try:
        state = await host.nvml.read(calls.state, gpu_uuid)
    except NodeError:
        return {}
    return {i.gpu_instance_id: placement_of(i) for i in (state.instances if state else ())}


def _wanted_mode(grant: Grant) -> bool | None:
    if grant.share.role is Role.ADMIN and grant.share.mig is None:
        return None
    return grant.share.mig is not None or grant.share.role is Role.MIG_PARENT


async def provide(host: Host, grant: Grant, gpu: Gpu) -> GrantedDevice:
    """Brings the granted device into being."""
    wanted, placement = _wanted_mode(grant), grant.share.mig
    if gpu.mig is None or wanted is None:
        if placement:
            raise NodeError(f"{host.name_of(gpu.uuid)} no longer supports MIG")
        return GrantedDevice(grant, gpu)
    if not wanted and (cause := host.stuck_migs.get(gpu.uuid)):
        raise TransientError(f"{host.name_of(gpu.uuid)} cannot leave MIG mode yet: {cause}")
    state = await _state(host, gpu)
    # A GPU that is stuck in MIG mode is granted whole only to a claim that asked for just that.
    stuck = state.enabled and (not gpu.mig.switchable or bool(gpu.mig.instances))
    if state.enabled != wanted and not stuck:
        await _switch(host, gpu, wanted)
        state = await _state(host, gpu)
    if host.checkpoint.changes(gpu.uuid).mig_mode_before is not None:
        # A change of mode can give the GPU another minor.
        gpu = gpu.model_copy(update={"minor": await host.nvml.read(device.minor, gpu.uuid)})
    return GrantedDevice(
        grant, gpu, await _instance(host, gpu, state, placement) if placement else None
    )


async def _state(host: Host, gpu: Gpu) -> MigState:
    state = await host.nvml.read(calls.state, gpu.uuid)
    if state is None:
        raise TransientError(f"{host.name_of(gpu.uuid)} does not report its MIG mode")
    return state


async def _switch(host: Host, gpu: Gpu, enabled: bool) -> None:
    # Merely trying can leave an A100 needing a reset.
    if gpu.mig is None or not gpu.mig.switchable:
        raise NodeError(
            f"MIG mode is off on {host.name_of(gpu.uuid)}, and only an administrator can switch it"
        )
    if host.checkpoint.changes(gpu.uuid).mig_mode_before is None:
        host.checkpoint.note(gpu.uuid, mig_mode_before=not enabled)
    try:
        if await host.nvml.change(calls.set_mig_mode, gpu.uuid, enabled):
            return
    except NvmlError as error:
        if error.code in (0, IN_USE):
            raise
    with contextlib.suppress(NvmlError):
        await host.nvml.change(calls.set_mig_mode, gpu.uuid, not enabled)
    host.checkpoint.note_faults(unswitchable=(*host.checkpoint.state.faults.unswitchable, gpu.uuid))
    raise NodeError(
        f"{host.name_of(gpu.uuid)} did not change its MIG mode, and will not be switched again"
    )


async def _instance(host: Host, gpu: Gpu, state: MigState, placement: MigPlacement) -> Instance:
    found = _instance_at(state, placement)
    if placement.uuid:
        if found is None:
            raise NodeError(f"the administrator's MIG instance {placement.uuid} is gone")
        return found
    ours = host.checkpoint.changes(gpu.uuid).instances
    if placement not in ours:
        if any(placement.overlaps(placement_of(other)) for other in state.instances):
            raise TransientError(
                f"the place for {placement.profile} on {host.name_of(gpu.uuid)} is taken"
            )
        host.checkpoint.note(gpu.uuid, instances=(*ours, placement))
    if found is None:
        arguments = (gpu.uuid, placement.profile, placement.start, placement.size)
        await host.nvml.change(calls.create_instance, *arguments)
        found = _instance_at(await _state(host, gpu), placement)
    if found is None:
        raise TransientError(
            f"the new {placement.profile} instance on {host.name_of(gpu.uuid)} did not appear"
        )
    return found


def leftovers(host: Host, gpu_uuid: str) -> list[MigPlacement]:
    """The instances that we made and no claim holds any longer."""
    held = {grant.share.mig for _, grant in host.checkpoint.state.grants_on(gpu_uuid)}
    return [place for place in host.checkpoint.changes(gpu_uuid).instances if place not in held]


async def _destroy_leftovers(host: Host, gpu_uuid: str) -> None:
    """One that cannot be destroyed does not keep the others."""
    checkpoint, errors = host.checkpoint, []
    for place in leftovers(host, gpu_uuid):
        try:
            await host.nvml.change(calls.destroy_instance, gpu_uuid, place.profile, place.start)
        except NodeError as error:
            errors.append(error)
        else:
            kept = tuple(p for p in checkpoint.changes(gpu_uuid).instances if p != place)
            checkpoint.note(gpu_uuid, instances=kept)
    if errors:
        raise errors[0]


async def release(host: Host, gpu_uuid: str, remaining: Sequence[Grant]) -> None:
    checkpoint = host.checkpoint
    await _destroy_leftovers(host, gpu_uuid)
    before = checkpoint.changes(gpu_uuid).mig_mode_before
    if before is None or any(_wanted_mode(grant) is (not before) for grant in remaining):
        return
    state = await host.nvml.read(calls.state, gpu_uuid)
    # An administrator who has since made an instance keeps the mode too.
    undo = state and (state.pending if state.enabled == before else not state.instances)
    if undo and not await host.nvml.change(calls.set_mig_mode, gpu_uuid, before):
        checkpoint.note_faults(unswitchable=(*checkpoint.state.faults.unswitchable, gpu_uuid))
    checkpoint.note(gpu_uuid, mig_mode_before=None)


def adopt(host: Host, group: Sequence[Grant]) -> None:
    for grant in group:
        placement, ours = grant.share.mig, host.checkpoint.changes(grant.gpu_uuid).instances
        if placement and not placement.uuid and placement not in ours:
            host.checkpoint.note(grant.gpu_uuid, instances=(*ours, placement))
