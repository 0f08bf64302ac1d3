"""MPS: a control daemon for each device, and each claim's limits in its clients' environment."""

from collections.abc import Sequence

from dra_driver.errors import NodeError, TransientError
from dra_driver.mps_supervisor.client import DaemonTroubleError
from dra_driver.mps_supervisor.protocol import DaemonSpec
from dra_driver.sharing import compute_mode
from dra_driver.sharing.setup import Edits, GrantedDevice, Host
from gpu_core.api.containers import SHM
from gpu_core.api.grant import Grant
from gpu_core.api.share import Strategy

PIPE_IN_CONTAINER = "/tmp/nvidia-mps"


def daemon_key(group: Sequence[Grant]) -> str:
    """A group of several devices holds them all whole, so its first device names it uniquely."""
    return group[0].device


def _record(host: Host, group: Sequence[Grant]) -> None:
    for grant in group:
        daemons = {*host.checkpoint.changes(grant.gpu_uuid).daemons, daemon_key(group)}
        host.checkpoint.note(grant.gpu_uuid, daemons=tuple(sorted(daemons)))


async def apply(host: Host, devices: Sequence[GrantedDevice]) -> Edits:
    group = [device.grant for device in devices]
    share, limits = group[0].share, tuple(grant.share.memory_mib for grant in group)
    _record(host, group)
    kind, _, user = (share.user or "").partition(":")
    spec = DaemonSpec(
        key=daemon_key(group),
        devices=tuple(device.uuid for device in devices),
        uid=int(user) if kind == "uid" else 0,
        multi_user=share.user is None,
        # A daemon has one ceiling for all its clients, so only a sole holder's limits go there.
        thread_percent=share.compute_percent if share.whole else None,
        memory_mib=limits if share.whole else (),
    )
    gpu_uuids = [device.gpu.uuid for device in devices]
    try:
        for device in devices:
            if device.instance is None:
                await compute_mode.ensure(host, device.gpu.uuid, compute_mode.EXCLUSIVE_PROCESS)
        await host.supervisor.ensure(spec)
    except NodeError as error:
        if isinstance(error, DaemonTroubleError) or not isinstance(error, TransientError):
            host.mps_failures.note(gpu_uuids, error)
        raise
    host.mps_failures.clear(gpu_uuids)

    env = {"CUDA_MPS_PIPE_DIRECTORY": PIPE_IN_CONTAINER}
    if share.compute_percent is not None:
        env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(share.compute_percent)
    # By the client's ordinal: limits keyed by UUID have been seen to be ignored.
    # Over several GPUs the daemon alone has the limits, since a worker that hides one of the GPUs
    # named here would lose them all.
    if len(group) == 1 and share.memory_mib is not None:
        env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={share.memory_mib}M"
    folders = host.supervisor.folders(spec.key)
    return Edits(env=env, mounts={PIPE_IN_CONTAINER: folders.pipe, SHM: folders.shm})


def needed_daemons(host: Host) -> set[str]:
    return {
        daemon_key(group)
        for claim in host.checkpoint.state.claims.values()
        for group in claim.groups().values()
        if group[0].share.strategy is Strategy.MPS
    }


async def release(host: Host, gpu_uuid: str, remaining: Sequence[Grant]) -> None:
    recorded = host.checkpoint.changes(gpu_uuid).daemons
    needed = needed_daemons(host)
    for key in recorded:
        if key not in needed:
            await host.supervisor.stop(key)
    host.checkpoint.note(gpu_uuid, daemons=tuple(key for key in recorded if key in needed))
    await compute_mode.restore(host, gpu_uuid, remaining)


def adopt(host: Host, group: Sequence[Grant]) -> None:
    _record(host, group)
    for grant in group:
        if grant.share.mig is None:
            host.checkpoint.note(grant.gpu_uuid, compute_mode_before=compute_mode.DEFAULT)
