"""A GPU's compute mode, which MPS and time slicing both need set their way."""

from collections.abc import Sequence

from dra_driver.errors import NodeError
from dra_driver.gpu.calls import device
from dra_driver.gpu.nvml import NO_PERMISSION, NOT_SUPPORTED, NvmlError
from dra_driver.sharing.setup import Host
from gpu_core.api.grant import Grant
from gpu_core.api.share import Strategy

DEFAULT = 0
EXCLUSIVE_PROCESS = 3


async def ensure(host: Host, gpu_uuid: str, mode: int) -> None:
    current = await host.nvml.read(device.compute_mode, gpu_uuid)
    if host.keeps_compute_mode or current == mode or (current is None and mode == DEFAULT):
        return
    if current is None:
        raise NodeError(
            f"{host.name_of(gpu_uuid)} has no compute mode, so clients could bypass MPS"
        )
    if host.checkpoint.changes(gpu_uuid).compute_mode_before is None:
        host.checkpoint.note(gpu_uuid, compute_mode_before=current)
    try:
        await host.nvml.change(device.set_compute_mode, gpu_uuid, mode)
    except NvmlError as error:
        if error.code in (NOT_SUPPORTED, NO_PERMISSION):
            raise NodeError(f"the GPU refuses to change its compute mode: {error}") from error
        raise
    if await host.nvml.read(device.compute_mode, gpu_uuid) != mode:
        raise NodeError(f"{host.name_of(gpu_uuid)} did not take compute mode {mode}")


async def restore(host: Host, gpu_uuid: str, remaining: Sequence[Grant]) -> None:
    before = host.checkpoint.changes(gpu_uuid).compute_mode_before
    shares = [grant.share for grant in remaining if grant.share.mig is None]
    if before is not None and all(share.strategy is Strategy.EXCLUSIVE for share in shares):
        # A change that was refused needs no undoing, and the undoing would be refused too.
        if await host.nvml.read(device.compute_mode, gpu_uuid) != before:
            await host.nvml.change(device.set_compute_mode, gpu_uuid, before)
        host.checkpoint.note(gpu_uuid, compute_mode_before=None)
