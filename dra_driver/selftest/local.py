"""Runs the cases on this machine, with the code that prepares claims but with no container."""

import contextlib
import os
from collections.abc import AsyncIterator, Collection
from pathlib import Path

import anyio
import anyio.lowlevel
import anyio.to_thread

from dra_driver import sharing
from dra_driver.checkpoint import Changes, PreparedClaim
from dra_driver.errors import NodeError
from dra_driver.gpu.calls import device
from dra_driver.selftest import cases, client, suspending
from dra_driver.selftest.cases import Case, Result
from dra_driver.selftest.client import Observation
from dra_driver.sharing import hard_limit, mig, mps
from dra_driver.sharing.setup import Edits, GrantedDevice, Host
from gpu_core.api import devices
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.share import Strategy

_CLAIM = "selftest"


@contextlib.asynccontextmanager
async def _limited_cgroup(host: Host, case: Case) -> AsyncIterator[Path | None]:
    """A new cgroup with the case's hard limit, if it has one."""
    if not case.share.hard_limit:
        yield None
        return
    cgroup = f"/gpu-dra-selftest-{os.getpid()}"
    host.cgroups.folder(cgroup).mkdir()
    try:
        await hard_limit.apply(host, case.gpu.uuid, cgroup, case.limit_mib)
        yield host.cgroups.folder(cgroup)
    finally:
        await hard_limit.remove_cgroup(host, [case.gpu.uuid], cgroup)


def _environment(host: Host, granted: GrantedDevice, edits: Edits) -> dict[str, str]:
    own = host.driver_root.cuda_environment(host.scratch)
    if pipe := edits.mounts.get(mps.PIPE_IN_CONTAINER):
        return own | edits.env | {"CUDA_MPS_PIPE_DIRECTORY": str(pipe)}
    return own | {"CUDA_VISIBLE_DEVICES": granted.uuid}


async def _observe(host: Host, case: Case) -> Observation:
    name = devices.device_name(case.gpu, case.share.mig)
    grant = Grant.of(case.share, node="", request="", device=name, gpu_uuid=case.gpu.uuid, group="")
    host.checkpoint.set_claim(_CLAIM, PreparedClaim(namespace="", name=_CLAIM, grants=(grant,)))
    granted = await mig.provide(host, grant, case.gpu)
    edits = await sharing.SETUPS[case.share.strategy].apply(host, [granted])
    async with _limited_cgroup(host, case) as cgroup:
        environment = _environment(host, granted, edits)
        return await anyio.to_thread.run_sync(client.observe, case.limit_mib, environment, cgroup)


async def _undo(host: Host, gpu: Gpu) -> str | None:
    """Returns what keeps the GPU from being as it was."""
    host.checkpoint.set_claim(_CLAIM, None)
    with contextlib.suppress(NodeError):
        await sharing.release(host, gpu.uuid)
    if (left := host.checkpoint.changes(gpu.uuid)) == Changes():
        return None
    cause = host.stuck_settings.get(gpu.uuid) or host.stuck_migs.get(gpu.uuid)
    return (
        f"this could not be undone: {left.model_dump(mode='json', exclude_defaults=True)} ({cause})"
    )


async def _run(host: Host, case: Case) -> Result:
    if case.suspends:
        return cases.judge_suspending(case, await suspending.Proof.on(host, case.gpu.uuid).run())
    # Shielded, so that an interrupt waits for the client to end and the GPU to be put back.
    with anyio.CancelScope(shield=True):
        try:
            seen = await _observe(host, case)
        except (NodeError, OSError) as error:
            seen = Observation.failure(str(error))
        finally:
            left = await _undo(host, case.gpu)
    return cases.judge(case, Observation.failure(left) if left else seen)


def _reason_to_skip(host: Host, case: Case, *, no_changes: bool) -> str | None:
    if case.share.strategy is Strategy.CGPU:
        return "it needs a container; use `kubectl gpu selftest`"
    if no_changes and case.changes_mig:
        return "it would change the GPU's MIG set-up"
    if no_changes and case.share.hard_limit:
        controller = host.cgroups.gpu_controller()
        if not host.cgroups.is_enabled_below("/", controller):
            return f"it would enable the cgroup controller {controller}"
    return None


async def results(
    host: Host, inventory: Inventory, claimed: Collection[str], *, no_changes: bool
) -> AsyncIterator[Result]:
    """`claimed` has the UUIDs of the GPUs that this node's plugin has given to claims."""
    for gpu in inventory.gpus:
        processes = None if gpu.problem else await host.nvml.read(device.processes, gpu.uuid)
        if processes or gpu.uuid in claimed:
            yield Result(gpu.index, "all", "skipped", note="the GPU is in use")
            continue
        for case in cases.for_gpu(inventory, gpu):
            await anyio.lowlevel.checkpoint()
            if isinstance(case, Result):
                yield case
            elif reason := _reason_to_skip(host, case, no_changes=no_changes):
                yield Result.skipped(case, reason)
            else:
                yield await _run(host, case)
