"""Deals with MPS servers in FAULT, which take no new client until all the old ones have exited."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime

import structlog

from dra_driver.errors import NodeError
from dra_driver.mps_supervisor.protocol import DaemonStatus, Fault
from dra_driver.plugin.node_pods import MpsUser, NodePods
from dra_driver.sharing.setup import Host
from gpu_core.api import healing
from gpu_core.api.inventory import Inventory, PodFault
from gpu_core.k8s.model import some
from gpu_core.k8s.pod import Pod

log = structlog.get_logger()

_PROBLEM = "its MPS server is in FAULT"
_TIME_TO_LEAVE_SECONDS = 60


def _named_for(reader: Pod, attached: Collection[Pod]) -> str:
    """A tenant does not learn the names of another's pods."""
    namespace = reader.metadata.namespace
    own = sorted(pod.metadata.name for pod in attached if pod.metadata.namespace == namespace)
    others = len(attached) - len(own)
    parts = [some(own, 10), f"{others} of other namespaces" if others else ""]
    return " and ".join(filter(None, parts)) or "none that is known"


class MpsFaults:
    """It reports the attached pods, which the controller evicts. If that is no help, it restarts."""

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
        self._shut_gpus: set[str] = set()
        self.pod_faults: list[PodFault] = []

    def annotate(self, inventory: Inventory) -> Inventory:
        gpus = (
            gpu.model_copy(update={"mps_problem": _PROBLEM}) if gpu.uuid in self._shut_gpus else gpu
            for gpu in inventory.gpus
        )
        return inventory.model_copy(update={"gpus": tuple(gpus)})

    async def follow(self, daemons: Mapping[str, DaemonStatus]) -> None:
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

    def _report(self, fault: Fault, users: Sequence[MpsUser]) -> list[PodFault]:
        """Warns all the server's pods. Returns a fault for each that is still attached."""
        uids = set(map(self._node_pods.pod_uid_of, fault.client_pids))
        # A tenant can forge the daemon's answers, so only this server's own pods are accused.
        attached = {u.pod.metadata.uid: u.pod for u in users if u.pod.metadata.uid in uids}
        for pod, _, grant, _ in users:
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
