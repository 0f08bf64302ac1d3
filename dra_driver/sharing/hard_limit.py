"""The GPU driver's limit on a cgroup's memory, which the processes in it cannot lift."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from dra_driver.errors import NodeError
from dra_driver.gpu.calls import cgroup_limits
from dra_driver.gpu.nvml import GPU_IS_LOST, TIMEOUT, UNKNOWN, NvmlError
from dra_driver.sharing.setup import Host
from gpu_core.k8s.quantity import MIB, format_mib
from gpu_core.runtime.files import read_or_none

SHELL = "/bin/sh"
_REMEDIES = {
    "dmem": 'load the GPU driver with NVreg_RegistryDwords="RmMemacctMode=1", which needs no dmem',
    "misc": "the kernel and the container runtime must provide that controller",
}


class LimitRefusedError(NodeError):
    """The node cannot hold a container to its limit, and trying again will not change that."""


def may_pass(error: NodeError) -> bool:
    """Whether a failure leaves open that the node can set limits, as one with no cause given does."""
    cause = error.__cause__
    is_vague = isinstance(cause, NvmlError) and cause.code in (TIMEOUT, UNKNOWN)
    return is_vague or not isinstance(error, LimitRefusedError)


def obstacle(host: Host) -> str | None:
    """What keeps the node from offering hard limits, even with a driver that has them."""
    if not host.offers_hard_limits:
        return "they are turned off by the chart value sharing.hardLimits"
    if not host.cgroups.is_version_2():
        return "the node does not use cgroup v2"
    if not (host.root.resolve(SHELL) and host.root.program("mkfifo")):
        return f"the node has no {SHELL} or no mkfifo, which the containers' hook needs"
    return host.checkpoint.state.faults.hard_limits


def cgroup_of(host: Host, pid: int) -> str | None:
    """The process's cgroup v2, as `/proc` names it. None if the process is gone."""
    listed = read_or_none(host.proc_root / str(pid) / "cgroup")
    if not listed:
        return None
    found = re.search(r"(?m)^0::(/.+)$", listed)
    # A limit on the root would hit the whole node, and `..` means that we see another namespace.
    if found is None or ".." in PurePosixPath(found[1]).parts:
        raise LimitRefusedError("the container has no cgroup v2 of its own that the plugin can see")
    return found[1]


def _enable_controller(host: Host, cgroup: str) -> None:
    """runc has done this already, and crun has not.

    Without the controller, dmem refuses a limit. misc keeps it and reports it, but never applies it.
    """
    controller, cause = host.cgroups.gpu_controller(), "it is still not listed"
    try:
        if not host.cgroups.has(cgroup, controller):
            host.cgroups.enable_down_to(cgroup, controller)
    except OSError as error:
        cause = error.strerror or str(error)
    if not host.cgroups.has(cgroup, controller):
        raise LimitRefusedError(
            f"the cgroup controller {controller} cannot be enabled ({cause}); {_REMEDIES[controller]}"
        )


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    """A GPU that is silent or lost has refused nothing."""
    try:
        yield
    except NvmlError as error:
        if error.code in (0, GPU_IS_LOST):
            raise
        raise LimitRefusedError(f"the GPU driver refuses a memory limit ({error})") from error


async def _is_reported(host: Host, gpu_uuid: str, cgroup: str, mib: int) -> bool:
    folder = str(host.cgroups.folder(cgroup))
    with _as_refusal():
        return await host.nvml.read(cgroup_limits.limit_bytes, gpu_uuid, folder) == mib * MIB


async def apply(host: Host, gpu_uuid: str, cgroup: str, mib: int) -> None:
    """Sets the limit, and returns only once the driver has reported it back.

    It does not read first, since the answer could be an ancestor's limit, which others share.
    """
    _enable_controller(host, cgroup)
    folder = str(host.cgroups.folder(cgroup))
    with _as_refusal():
        await host.nvml.change(cgroup_limits.set_limit, gpu_uuid, folder, mib * MIB)
    if not await _is_reported(host, gpu_uuid, cgroup, mib):
        raise LimitRefusedError(f"the GPU driver did not keep a memory limit of {format_mib(mib)}")


async def keep(host: Host, gpu_uuid: str, cgroup: str, mib: int) -> None:
    """Checks a limit that was applied earlier, and applies it again only if it is gone."""
    has_controller = host.cgroups.has(cgroup, host.cgroups.gpu_controller())
    if not (has_controller and await _is_reported(host, gpu_uuid, cgroup, mib)):
        await apply(host, gpu_uuid, cgroup, mib)


async def remove_cgroup(host: Host, gpu_uuids: Iterable[str], cgroup: str) -> None:
    """For an empty cgroup of our own. Under misc, its limits would outlast it in the driver."""
    folder = host.cgroups.folder(cgroup)
    for uuid in gpu_uuids:
        with contextlib.suppress(NodeError):  # it may never have taken a limit
            await host.nvml.change(cgroup_limits.lift_limit, uuid, str(folder))
    folder.rmdir()
