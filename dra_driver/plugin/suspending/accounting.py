"""What the kernel counts for pods' processes: their identity, RAM and CPU time."""

from collections.abc import Collection
from pathlib import Path

import anyio.lowlevel

from dra_driver.plugin.node_pods import NodePods
from dra_driver.sharing.cgroup_usage import CgroupUsage
from dra_driver.sharing.setup import Host
from gpu_core.runtime.files import read_or_none
from gpu_core.runtime.steps import batches


class Accounting(CgroupUsage):
    """Also finds the processes of pods."""

    def __init__(self, host: Host, node_pods: NodePods) -> None:
        self._node_pods = node_pods
        # Under version 1 even a privileged container has only its own cgroups in its /sys.
        trees = (host.sys_root / "fs/cgroup", host.root.path / "sys/fs/cgroup")
        super().__init__(host.proc_root, trees)

    def started(self, pid: int) -> str | None:
        """When the process began, unless it has ended."""
        fields = (read_or_none(self._proc / f"{pid}/stat") or "").rpartition(")")[2].split()
        return fields[19] if len(fields) > 19 and fields[0] != "Z" else None

    async def pids_of(self, pod_uids: Collection[str]) -> dict[str, list[int]]:
        """All of these pods' processes. It reads a file for every process of the node."""
        names = {entry.name for proc in {self._proc, Path("/proc")} for entry in proc.iterdir()}
        found: dict[str, list[int]] = {uid: [] for uid in pod_uids}
        for some in batches(int(name) for name in names if name.isdigit()):
            for pid in some:
                if (uid := self._node_pods.pod_uid_of(pid)) in found:
                    found[uid].append(pid)
            await anyio.lowlevel.checkpoint()
        return found
