"""Follows the MPS daemons, and tells their pods what happens to them."""

from collections.abc import Mapping

from dra_driver.errors import NodeError
from dra_driver.mps_supervisor.client import SupervisorDownError
from dra_driver.mps_supervisor.protocol import DaemonStatus
from dra_driver.plugin import metrics
from dra_driver.plugin.mps_faults import MpsFaults
from dra_driver.plugin.node_pods import NodePods
from dra_driver.sharing.setup import Host
from gpu_core.api import containers

CHECK_SECONDS = 2


def _was_restarted(before: DaemonStatus | None, now: DaemonStatus) -> bool:
    return now.restarts > 0 and now.started_at != (before.started_at if before else None)


class MpsWatch:
    def __init__(self, host: Host, node_pods: NodePods, faults: MpsFaults) -> None:
        self._host = host
        self._node_pods = node_pods
        self._faults = faults
        self._daemons: dict[str, DaemonStatus] | None = None
        """As last seen. None before the first look, when old restarts must not pass for new."""

    async def check(self) -> None:
        for pod, claim, grant, _ in self._node_pods.mps_users():
            for container in pod.users_of(claim.key, grant.request):
                if warning := containers.shm_warning(container, host_ipc=pod.spec.host_ipc):
                    self._node_pods.events.warn(pod, "ShmReplaced", warning)
        try:
            daemons = (await self._host.supervisor.status()).daemons
        except SupervisorDownError:
            daemons = {}
        except NodeError:
            return
        before, self._daemons = self._daemons, daemons
        if before is not None:
            self._report_restarts(before, daemons)
        await self._faults.follow(daemons)

    def _report_restarts(
        self, before: Mapping[str, DaemonStatus], daemons: Mapping[str, DaemonStatus]
    ) -> None:
        restarted = {key for key, now in daemons.items() if _was_restarted(before.get(key), now)}
        metrics.MPS_RESTARTS.inc(len(restarted))
        for pod, _, grant, key in self._node_pods.mps_users():
            if key in restarted and pod.started:
                message = (
                    f"the MPS daemon of {self._host.name_of(grant.gpu_uuid)} was restarted with the "
                    f"same limits (restart {daemons[key].restarts}); processes that were attached "
                    "must start again"
                )
                self._node_pods.events.warn(pod, "MpsRestarted", message)
