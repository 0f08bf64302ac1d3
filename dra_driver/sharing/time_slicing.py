"""Time slicing: the GPU takes turns by itself, and we set how long a turn is."""

from collections.abc import Sequence

from dra_driver.errors import NodeError, TransientError
from dra_driver.gpu.nvml import CALL_SECONDS
from dra_driver.programs import run_program
from dra_driver.sharing import compute_mode
from dra_driver.sharing.setup import Edits, GrantedDevice, Host
from gpu_core.api.grant import Grant

_LEVELS = {"Default": 0, "Short": 1, "Medium": 2, "Long": 3}
_REFUSAL = "Not Supported"


def _level(grant: Grant) -> int:
    return _LEVELS[grant.share.time_slice or "Default"]


async def _set(host: Host, gpu_uuid: str, level: int) -> bool:
    """False if the GPU has no time slice to set, in which case there is nothing to undo either."""
    host.nvml.refuse_in_maintenance()  # nvidia-smi attaches to the driver too
    # NVML has no call for this, to set or to read.
    program = host.driver_root.require("nvidia-smi")
    arguments = ["compute-policy", "-i", gpu_uuid, "--set-timeslice", str(level)]
    environment = host.driver_root.environment(host.scratch)
    try:
        await run_program([program, *arguments], environment, seconds=CALL_SECONDS)
    except TransientError as error:
        if _REFUSAL not in str(error):
            raise
        fixed = {*host.checkpoint.state.faults.fixed_time_slice, gpu_uuid}
        host.checkpoint.note_faults(fixed_time_slice=tuple(sorted(fixed)))
        return False
    return True


async def apply(host: Host, devices: Sequence[GrantedDevice]) -> Edits:
    for device in devices:
        if device.instance is None:
            await compute_mode.ensure(host, device.gpu.uuid, compute_mode.DEFAULT)
            if level := _level(device.grant):
                host.checkpoint.note(device.gpu.uuid, time_slice_set=True)
                if not await _set(host, device.gpu.uuid, level):
                    raise NodeError(
                        f"{host.name_of(device.gpu.uuid)} cannot set a time slice ({_REFUSAL}); "
                        "leave timeSlice out"
                    )
    return Edits()


async def release(host: Host, gpu_uuid: str, remaining: Sequence[Grant]) -> None:
    if host.checkpoint.changes(gpu_uuid).time_slice_set and not any(map(_level, remaining)):
        await _set(host, gpu_uuid, _LEVELS["Default"])
        host.checkpoint.note(gpu_uuid, time_slice_set=False)
    await compute_mode.restore(host, gpu_uuid, remaining)


def adopt(host: Host, group: Sequence[Grant]) -> None:
    for grant in filter(_level, group):
        host.checkpoint.note(grant.gpu_uuid, time_slice_set=True)
