"""Looks after running MPS clients: tells their pods what happens, and ends them safely."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import structlog

from dra_driver.api import containers
from dra_driver.api.grant import Grant
from dra_driver.api.pod import Pod
from dra_driver.api.share import Strategy
from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError
from dra_driver.gpu.calls import device
from dra_driver.mps_supervisor.client import SupervisorDownError
from dra_driver.mps_supervisor.protocol import DaemonStatus
from dra_driver.plugin import metrics
from dra_driver.plugin.node_pods import NodePods
from dra_driver.sharing import mps
from dra_driver.sharing.setup import Host

log = structlog.get_logger()

CHECK_SECONDS = 2
# At least one check falls between this and the kubelet's SIGKILL.
_BEFORE_THE_KILL = timedelta(seconds=2 * CHECK_SECONDS + 1)


def _was_restarted(before: DaemonStatus | None, now: DaemonStatus) -> bool:
    before = before or DaemonStatus()
    if now.started_at is None:  # the first release's supervisor only counts
        return now.restarts > before.restarts
    return now.restarts > 0 and now.started_at != before.started_at


class MpsWatch:
    def __init__(self, host: Host, node_pods: NodePods) -> None:
        self._host = host
        self._node_pods = node_pods
        self._daemons: dict[str, DaemonStatus] | None = None
        """As last seen. None before the first look, when old restarts must not pass for new."""

    def _clients(self) -> Iterator[tuple[Pod, PreparedClaim, Grant, str]]:
        for pod, claim, grant in self._node_pods.holdings():
            if grant.share.strategy is Strategy.MPS:
                yield pod, claim, grant, mps.daemon_key(claim.groups()[grant.group])

    async def check(self) -> None:
        await self._report_restarts()
        for pod, claim, grant, key in list(self._clients()):
            for container in pod.users_of(claim.key, grant.request):
                if warning := containers.shm_warning(container, host_ipc=pod.spec.host_ipc):
                    self._node_pods.events.warn(pod, "ShmReplaced", warning)
            kill_at = pod.metadata.deletion_timestamp
            if kill_at and datetime.now(UTC) > kill_at - _BEFORE_THE_KILL:
                await self._terminate(pod, grant, key)

    async def _report_restarts(self) -> None:
        before = self._daemons
        try:
            daemons = self._daemons = (await self._host.supervisor.status()).daemons
        except SupervisorDownError:
            self._daemons = {}
            return
        except NodeError:
            return
        if before is None:
            return
        restarted = {key for key, now in daemons.items() if _was_restarted(before.get(key), now)}
        metrics.MPS_RESTARTS.inc(len(restarted))
        for pod, _, grant, key in self._clients():
            if key in restarted and pod.started:
                message = (
                    f"the MPS daemon of {self._host.name_of(grant.gpu_uuid)} was restarted with the "
                    f"same limits (restart {daemons[key].restarts}); processes that were attached "
                    "must start again"
                )
                self._node_pods.events.warn(pod, "MpsRestarted", message)

    async def _terminate(self, pod: Pod, grant: Grant, key: str) -> None:
        """A client that a signal ends in mid-kernel can take the daemon's other clients with it."""
        try:
            processes = await self._host.nvml.read(device.processes, grant.gpu_uuid) or ()
            pids = [
                p.pid for p in processes if self._node_pods.pod_uid_of(p.pid) == pod.metadata.uid
            ]
            if pids:
                await self._host.supervisor.terminate(key, pids)
        except NodeError as error:
            log.info("MPS clients were not terminated", pod=pod.key, error=str(error))
