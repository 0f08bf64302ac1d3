"""Sets each container's hard limit when its hook asks, and keeps a record of what was set."""

import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import structlog
from pydantic import Field, ValidationError

from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError
from dra_driver.plugin import hook_server
from dra_driver.plugin.cdi import specs
from dra_driver.plugin.hook_server import RuntimeState, refusal
from dra_driver.plugin.node_pods import NodePods
from dra_driver.sharing import hard_limit
from dra_driver.sharing.hard_limit import LimitRefusedError
from dra_driver.sharing.setup import Host
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Inventory
from gpu_core.k8s.model import Record
from gpu_core.runtime.files import read_or_none, write_atomically

log = structlog.get_logger()

_KEEP_SECONDS = 300


class Limits(Record):
    """What was set for one container."""

    pid: int
    cgroup: str
    mib_by_device: dict[str, dict[str, int]] = Field(default_factory=dict)
    """By CDI device, then by GPU UUID. The hook runs once for each CDI device."""

    def mib_by_gpu(self) -> Counter[str]:
        return sum(map(Counter, self.mib_by_device.values()), Counter[str]())


@dataclass(eq=False)
class Limiter:
    """Sets and keeps containers' hard limits, and withdraws them from a node that refuses one."""

    _host: Host
    _node_pods: NodePods
    _inventory: Callable[[], Inventory]
    _changed: Callable[[], None]
    refused_claims: set[str] = field(init=False, default_factory=set)
    """The UIDs of claims that had a container turned away for good."""

    def _record_file(self, container_id: str) -> Path:
        return self._host.limits_folder / f"{container_id.rpartition('/')[2]}.json"

    def limits_of(self, container_id: str) -> Limits | None:
        try:
            return Limits.model_validate_json(read_or_none(self._record_file(container_id)) or "")
        except ValidationError:
            return None

    def _is_running(self, limits: Limits | None) -> bool:
        if limits is None:
            return False
        listed = read_or_none(self._host.proc_root / str(limits.pid) / "cgroup") or ""
        # A process that has ended but is not yet reaped still names its cgroup.
        return limits.cgroup in listed and "(deleted)" not in listed

    def forget_all_but(self, container_ids: Collection[str]) -> None:
        """Also what a hook that was killed has left. A new container is in no pod's status yet."""
        kept = set(map(self._record_file, container_ids))
        for file in set(self._host.limits_folder.glob("*.*")) - kept:
            with contextlib.suppress(FileNotFoundError):
                is_old = time.time() - file.stat().st_mtime > _KEEP_SECONDS
                if is_old and not self._is_running(self.limits_of(file.stem)):
                    file.unlink()
        self.refused_claims &= self._host.checkpoint.state.claims.keys()

    async def keep(self, limits: Limits) -> None:
        """Reads a running container's limits, and sets any that is gone. Raises NodeError."""
        await self._enforce(limits, hard_limit.keep)

    async def _enforce(
        self, limits: Limits, step: Callable[[Host, str, str, int], Awaitable[None]]
    ) -> None:
        """A refusal also withdraws hard limits from the node."""
        sizes = {gpu.uuid: gpu.bookable_mib for gpu in self._inventory().gpus}
        try:
            for uuid, mib in limits.mib_by_gpu().items():
                # The clients of a claim that holds its GPU whole may add up to more than there is.
                await step(self._host, uuid, limits.cgroup, min(mib, sizes.get(uuid) or mib))
        except LimitRefusedError as error:
            if not self._is_running(limits):
                raise NodeError("the container has ended") from error
            self.withdraw(str(error))
            raise

    def withdraw(self, cause: str) -> None:
        if self._host.checkpoint.state.faults.hard_limits is None:
            log.warning("hard limits are withdrawn", cause=cause)
            self._host.checkpoint.note_faults(hard_limits=cause)
            self._changed()

    def _group_of(self, cdi_device: str) -> tuple[str, PreparedClaim, Sequence[Grant]]:
        for uid, claim in self._host.checkpoint.state.claims.items():
            for position, group in enumerate(claim.groups().values()):
                if specs.device_name(uid, position) == cdi_device:
                    return uid, claim, group
        raise NodeError("its claim is not prepared on this node")

    async def _limit(self, cdi_device: str, container: RuntimeState) -> None:
        uid, claim, group = self._group_of(cdi_device)
        wanted = {g.gpu_uuid: claim.container_mib(g) for g in group if g.share.hard_limit}
        try:
            cgroup = hard_limit.cgroup_of(self._host, container.pid)
            if cgroup is None:
                raise NodeError("the plugin cannot see its process; the plugin needs hostPID")
            earlier = self.limits_of(container.id)
            by_device = (earlier.mib_by_device if earlier else {}) | {cdi_device: wanted}
            limits = Limits(pid=container.pid, cgroup=cgroup, mib_by_device=by_device)
            await self._enforce(limits, hard_limit.apply)
        except LimitRefusedError as error:
            self.refused_claims.add(uid)
            self.withdraw(str(error))
            raise
        self.refused_claims.discard(uid)
        write_atomically(self._record_file(container.id), limits.model_dump_json())

    def _warn_refused(self, cdi_device: str, pid: int, error: Exception) -> None:
        """crun drops what a hook prints, so the kubelet's own event may give no cause."""
        pods = self._node_pods.pods.items.values()
        uid = self._node_pods.pod_uid_of(pid)
        concerned = [pod for pod in pods if pod.metadata.uid == uid]
        with contextlib.suppress(NodeError):
            concerned = concerned or self._node_pods.pods_of(self._group_of(cdi_device)[1].key)
        for pod in concerned:
            self._node_pods.events.warn(pod, "HardLimitRefused", refusal(error))

    async def _on_hook(self, cdi_device: str, container: RuntimeState) -> None:
        try:
            await self._limit(cdi_device, container)
        except (NodeError, OSError) as error:
            self._warn_refused(cdi_device, container.pid, error)
            raise

    async def serve(self) -> None:
        await hook_server.serve(self._host.limits_folder, self._on_hook)
