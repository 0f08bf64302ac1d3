"""Whether the copy of a pod's GPU memory fits into RAM.

The driver makes the copy inside each process, so it counts against every cgroup above that. One that
does not fit ends in an OOM kill, which loses just what suspending is meant to keep.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from dra_driver.plugin.node_pods import NodePods
from dra_driver.plugin.suspending.accounting import Accounting
from dra_driver.sharing.cgroup_usage import Cgroup
from gpu_core.k8s.quantity import format_mib

_MARGIN_PART, _MARGIN_MIB = 0.05, 64
# The kubelet evicts pods well before the node has nothing left.
_NODE_RESERVE_MIB = 512
_UNKNOWN = "the plugin cannot read {}, so it cannot tell whether a copy of its GPU memory would fit"
_NODE_IS_FULL = (
    "its node has too little free RAM for a copy of its GPU memory; give the pod a memory request "
    "that covers the copy"
)

Copy = Mapping[int, int | None]
"""The MiB that each process has on the GPU, by pid."""


def with_margin(mib: int) -> int:
    return mib + int(mib * _MARGIN_PART) + _MARGIN_MIB


class RamRule:
    """Judges copies. Its words have no figure that changes, as each change is a write to the API."""

    def __init__(self, accounting: Accounting, node_pods: NodePods) -> None:
        self._accounting = accounting
        self._node_pods = node_pods
        self._under_way: dict[str, Copy] = {}
        """By pod UID. They count in full, though the kernel has counted a part of each already."""

    def begin(self, pod_uid: str, copy: Copy) -> None:
        self._under_way[pod_uid] = copy

    def end(self, pod_uid: str) -> None:
        self._under_way.pop(pod_uid, None)

    def _charges(self, copies: Iterable[Copy]) -> Counter[Cgroup]:
        """A process's own cgroup comes before those above it."""
        charges = Counter[Cgroup]()
        for copy in copies:
            for pid, mib in copy.items():
                own = self._accounting.cgroup_of(pid, "memory")
                charges.update(dict.fromkeys(own.lineage() if own else (), mib or 0))
        return charges

    def problem(self, pod_uid: str, copy: Copy) -> str | None:
        copy = {pid: mib for pid, mib in copy.items() if self._accounting.started(pid)}
        if not copy:
            return None
        if None in copy.values():
            return _UNKNOWN.format("how much GPU memory it uses")
        cgroups = (self._accounting.cgroup_of(pid, "memory") for pid in copy)
        if not all(own and any(map(self._accounting.ram, own.lineage())) for own in cgroups):
            return _UNKNOWN.format("its memory cgroup")
        others = [other for uid, other in self._under_way.items() if uid != pod_uid]
        taken = self._charges(others)
        for cgroup, mib in self._charges([copy]).items():
            ram = self._accounting.ram(cgroup)
            if (
                ram
                and ram.limit_mib
                and ram.used_mib + taken[cgroup] + with_margin(mib) > ram.limit_mib
            ):
                return self._too_low(pod_uid, cgroup, ram.limit_mib)
        if (available := self._accounting.available_mib()) is None:
            return _UNKNOWN.format("the node's free RAM")
        needed = sum(mib or 0 for one in (copy, *others) for mib in one.values())
        return _NODE_IS_FULL if with_margin(needed) > available - _NODE_RESERVE_MIB else None

    def _is_pods(self, pod_uid: str, cgroup: Cgroup) -> bool:
        return self._node_pods.pod_uid_in(str(cgroup.path)) == pod_uid

    def _too_low(self, pod_uid: str, cgroup: Cgroup, limit_mib: int) -> str:
        if not self._is_pods(pod_uid, cgroup):
            return _NODE_IS_FULL
        return (
            f"a copy of its GPU memory would not fit into RAM under its memory limit of "
            f"{format_mib(limit_mib)}; raise that limit by the GPU memory that it uses"
        )

    def warning(self, pod_uid: str, cgroups: Iterable[Cgroup], most_mib: int) -> str | None:
        """For a pod whose limit could not hold all the GPU memory that it may come to use."""
        own = (c for cgroup in cgroups for c in cgroup.lineage() if self._is_pods(pod_uid, c))
        for ram in filter(None, map(self._accounting.ram, own)):
            if ram.limit_mib and ram.used_mib + with_margin(most_mib) > ram.limit_mib:
                return (
                    f"its memory limit of {format_mib(ram.limit_mib)} has no room for a copy of all "
                    f"the {format_mib(most_mib)} of GPU memory that it may use. If it uses more than "
                    "fits, it is evicted and not suspended; raise the limit by what it uses"
                )
        return None
