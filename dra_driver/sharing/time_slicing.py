"""Time slicing: the GPU takes turns by itself, and we set how long a turn is."""

from collections.abc import Sequence

from dra_driver.api.grant import Grant
from dra_driver.programs import run_program
from dra_driver.sharing import compute_mode
from dra_driver.sharing.setup import Edits, Host, Unit

_LEVELS = {"Default": 0, "Short": 1, "Medium": 2, "Long": 3}


def _level(grant: Grant) -> int:
    return _LEVELS[grant.share.time_slice or "Default"]


async def _set(host: Host, gpu_uuid: str, level: int) -> None:
    # NVML has no call for this, to set or to read.
    program = host.driver_root.require("nvidia-smi")
    arguments = ["compute-policy", "-i", gpu_uuid, "--set-timeslice", str(level)]
    await run_program([program, *arguments], host.driver_root.environment(host.scratch))


async def apply(host: Host, units: Sequence[Unit]) -> Edits:
    for unit in units:
        if unit.instance is None:
            await compute_mode.ensure(host, unit.gpu.uuid, compute_mode.DEFAULT)
            if level := _level(unit.grant):
                host.checkpoint.note(unit.gpu.uuid, time_slice_set=True)
                await _set(host, unit.gpu.uuid, level)
    return Edits()


async def release(host: Host, gpu_uuid: str, remaining: Sequence[Grant]) -> None:
    if host.checkpoint.changes(gpu_uuid).time_slice_set and not any(map(_level, remaining)):
        await _set(host, gpu_uuid, _LEVELS["Default"])
        host.checkpoint.note(gpu_uuid, time_slice_set=False)
    await compute_mode.restore(host, gpu_uuid, remaining)


def adopt(host: Host, group: Sequence[Grant]) -> None:
    for grant in filter(_level, group):
        host.checkpoint.note(grant.gpu_uuid, time_slice_set=True)
