"""Follows the MPS daemons, and tells their pods what happens to them."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime

import structlog

from dra_driver.errors import NodeError
from dra_driver.mps_supervisor.client import SupervisorDownError
from dra_driver.mps_supervisor.protocol import DaemonStatus, Fault
from dra_driver.plugin import metrics
from dra_driver.plugin.node_pods import Holding, NodePods
from dra_driver.sharing.setup import Host
from gpu_core.api import containers, healing
from gpu_core.api.inventory import Inventory, PodFault
from gpu_core.k8s.model import some
from gpu_core.k8s.pod import Pod

log = structlog.get_logger()

CHECK_SECONDS = 2
_PROBLEM = "its MPS server is in FAULT"
_TIME_TO_LEAVE_SECONDS = 60


def _named_for(reader: Pod, attached: Collection[Pod]) -> str:
    """A tenant does not learn the names of another's pods."""
    namespace = reader.metadata.namespace
    own = sorted(pod.metadata.name for pod in attached if pod.metadata.namespace == namespace)
    others = len(attached) - len(own)
    parts = [some(own, 10), f"{others} of other namespaces" if others else ""]
    return " and ".join(filter(None, parts)) or "none that is known"


def _was_restarted(before: DaemonStatus | None, now: DaemonStatus) -> bool:
    return now.restarts > 0 and now.started_at != (before.started_at if before else None)


class MpsWatch:
    """Reports restarts, and servers in FAULT, which take no new client until the old ones exit.

    The controller evicts the pods that are attached to such a server. If that is no help, this
    restarts it.
    """

    def __init__(
        self,
        host: Host,
        node_pods: NodePods,
        heal_after_seconds: float | None,
        changed: Callable[[], None],
    ) -> None:
        self._host = host
        self._node_pods = node_pods
        self._changed = changed
        if heal_after_seconds is None:
            heal_after_seconds = healing.EVICT_AFTER_SECONDS
        self._restart_after_seconds = heal_after_seconds + _TIME_TO_LEAVE_SECONDS
        self._daemons: dict[str, DaemonStatus] | None = None
        """As last seen. None before the first look, when old restarts must not pass for new."""
        self._shut_gpus: set[str] = set()
        self.pod_faults: list[PodFault] = []

    def annotate(self, inventory: Inventory) -> Inventory:
        gpus = (
            gpu.model_copy(update={"mps_problem": _PROBLEM}) if gpu.uuid in self._shut_gpus else gpu
            for gpu in inventory.gpus
        )
        return inventory.model_copy(update={"gpus": tuple(gpus)})

    async def check(self) -> None:
        for pod, claim, grant in self._node_pods.mps_users():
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
        await self._follow_faults(daemons)

    def _report_restarts(
        self, before: Mapping[str, DaemonStatus], daemons: Mapping[str, DaemonStatus]
    ) -> None:
        restarted = {key for key, now in daemons.items() if _was_restarted(before.get(key), now)}
        metrics.MPS_RESTARTS.inc(len(restarted))
        for user in self._node_pods.mps_users():
            pod, _, grant = user
            if (key := user.daemon_key) in restarted and pod.started:
                message = (
                    f"the MPS daemon of {self._host.name_of(grant.gpu_uuid)} was restarted with the "
                    f"same limits (restart {daemons[key].restarts}); processes that were attached "
                    "must start again"
                )
                self._node_pods.events.warn(pod, "MpsRestarted", message)

    async def _follow_faults(self, daemons: Mapping[str, DaemonStatus]) -> None:
        faults = {key: daemon.fault for key, daemon in daemons.items() if daemon.fault}
        users = [user for user in self._node_pods.mps_users() if user.daemon_key in faults]
        pod_faults = [
            pod_fault
            for key, fault in faults.items()
            for pod_fault in self._report(fault, [u for u in users if u.daemon_key == key])
        ]
        shut_gpus = {user.grant.gpu_uuid for user in users}
        if (shut_gpus, pod_faults) != (self._shut_gpus, self.pod_faults):
            self._shut_gpus, self.pod_faults = shut_gpus, pod_faults
            self._changed()
        for key, fault in faults.items():
            if time.time() - fault.since > self._restart_after_seconds:
                try:
                    await self._host.supervisor.recover(key)
                except NodeError as error:
                    log.warning("a faulted MPS server was not restarted", key=key, error=str(error))

    def _report(self, fault: Fault, users: Sequence[Holding]) -> list[PodFault]:
        """Warns all the server's pods. Returns a fault for each that is still attached."""
        uids = set(map(self._node_pods.pod_uid_of, fault.client_pids))
        # A tenant can forge the daemon's answers, so only this server's own pods are accused.
        attached = {u.pod.metadata.uid: u.pod for u in users if u.pod.metadata.uid in uids}
        for pod, _, grant in users:
            message = (
                f"after a client's fault, the MPS server of {self._host.name_of(grant.gpu_uuid)} takes "
                f"no new process until those of these pods have exited: {_named_for(pod, attached.values())}"
            )
            self._node_pods.events.warn(pod, healing.MPS_FAULT, message)
        since = datetime.fromtimestamp(int(fault.since), UTC)
        message = "a fault has broken its CUDA context, and its MPS server is shut until it exits"
        return [
            PodFault(pod_uid=uid, reason=healing.MPS_FAULT, message=message, since=since)
            for uid in sorted(attached)
        ]
