"""The GPU driver's limit on a cgroup's memory, which the processes in it cannot lift."""

import re
from pathlib import PurePosixPath

from dra_driver.api.quantity import MIB, format_mib
from dra_driver.errors import NodeError
from dra_driver.files import read_or_none
from dra_driver.gpu.calls import cgroup_limits
from dra_driver.gpu.nvml import GPU_IS_LOST, NvmlError
from dra_driver.sharing.setup import Host

SHELL = "/bin/sh"


class LimitRefusedError(NodeError):
    """The node cannot hold a container to its limit, and trying again will not change that."""


def obstacle(host: Host) -> str | None:
    """What keeps the node from offering hard limits, even with a driver that has them."""
    if not host.offers_hard_limits:
        return "they are turned off by the chart value sharing.hardLimits"
    if not (host.sys_root / "fs/cgroup/cgroup.controllers").exists():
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


async def ensure(host: Host, gpu_uuid: str, cgroup: str, mib: int) -> None:
    """Returns only once the driver has reported this very limit."""
    where = (gpu_uuid, f"{host.sys_root}/fs/cgroup{cgroup}")
    try:
        if await host.nvml.read(cgroup_limits.limit_bytes, *where) == mib * MIB:
            return
        await host.nvml.change(cgroup_limits.set_limit, *where, mib * MIB)
        kept = await host.nvml.read(cgroup_limits.limit_bytes, *where)
    except NvmlError as error:
        if error.code in (0, GPU_IS_LOST):
            raise
        raise LimitRefusedError(f"the GPU driver refuses a memory limit ({error})") from error
    if kept != mib * MIB:
        raise LimitRefusedError(f"the GPU driver did not keep a memory limit of {format_mib(mib)}")
