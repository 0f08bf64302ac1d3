"""Ends MPS clients safely where it can, and warns their neighbours where it could not.

A client that a signal ends in mid-kernel can hang or corrupt the server's other clients. That is
safe only once the daemon has ended the client's CUDA context.
"""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import anyio

from dra_driver.errors import NodeError
from dra_driver.gpu.calls import device
from dra_driver.plugin.node_pods import Holding, NodePods
from dra_driver.plugin.usage_meter import Measured
from dra_driver.sharing.setup import Host
from gpu_core import names
from gpu_core.api.share import Strategy
from gpu_core.k8s.model import quoted
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.tasks import gather

CHECK_SECONDS = 0.5
_BEFORE_THE_KILL_SECONDS = 5
_RETRY_SECONDS = 2
# A container's exit code comes into its pod's status some time after its processes have gone.
_STATUS_SECONDS = 30
_FIRST_SIGNAL_CODE = 129
_EARLY, _LATE = "Early", "Late"


def is_due(pod: Pod, now: float) -> bool:
    """Whether its contexts should end. It has most of its grace period to save its work first."""
    meta = pod.metadata
    if meta.deletion_timestamp is None:
        return False
    if meta.annotations.get(names.MPS_TERMINATION) == _EARLY:
        return True
    grace = meta.deletion_grace_period_seconds or pod.spec.termination_grace_period_seconds
    return now > meta.deletion_timestamp.timestamp() - min(_BEFORE_THE_KILL_SECONDS, grace / 3)


def _was_killed(pod: Pod, container_ids: Collection[str]) -> bool:
    """Whether a signal has ended one of these containers, as at an OOM kill or a failed probe."""
    states = (state for c in pod.status.all_containers() for state in (c.state, c.last_state))
    ends = filter(None, (state.terminated for state in states))
    return any(e.container_id in container_ids and e.exit_code >= _FIRST_SIGNAL_CODE for e in ends)


@dataclass(frozen=True)
class _Client:
    """A process that is attached to an MPS server, as it was last seen."""

    user: Holding
    container_ids: frozenset[str]
    """Its pod's containers that were running when it was first seen."""
    seen_at: float


class MpsEndings:
    """Follows MPS clients, and ends the CUDA contexts of pods that are about to be killed."""

    def __init__(self, host: Host, node_pods: NodePods, measured: Callable[[], Measured]) -> None:
        self._host = host
        self._node_pods = node_pods
        self._measured = measured
        self._clients: dict[int, _Client] = {}
        self._vanished: list[_Client] = []
        self._terminated: set[int] = set()
        self._tried_at: dict[tuple[str, str], float] = {}
        self._under_way: dict[tuple[str, str], anyio.Event] = {}
        """Both are by pod UID and GPU UUID."""

    async def check(self) -> None:
        now, users = time.time(), self._node_pods.mps_users()
        for user in users:
            self._check_annotation(user.pod)
        self._follow_clients(users, now)
        due = {(u.pod.metadata.uid, u.grant.gpu_uuid): u for u in users if is_due(u.pod, now)}
        self._tried_at = {k: at for k, at in self._tried_at.items() if now - at < _RETRY_SECONDS}
        untried = due.keys() - self._tried_at.keys()
        self._tried_at |= dict.fromkeys(untried, now)
        await gather(*(self._terminate(due[key]) for key in untried))

    async def end_contexts(self, holdings: Sequence[Holding]) -> None:
        """For a pod that we are about to kill. If that cannot be made safe, its neighbours are told."""
        users = [held for held in holdings if held.grant.share.strategy is Strategy.MPS]
        for user, is_safe in zip(users, await gather(*map(self._terminate, users)), strict=True):
            if not is_safe:
                self._warn_neighbours(user)

    def _check_annotation(self, pod: Pod) -> None:
        given = pod.metadata.annotations.get(names.MPS_TERMINATION, _LATE)
        if given not in (_EARLY, _LATE):
            message = (
                f"annotation {names.MPS_TERMINATION}: {quoted(given)} is not valid, and counts as "
                f"{_LATE}; write {_EARLY} or {_LATE}"
            )
            self._node_pods.events.warn(pod, "InvalidAnnotation", message)

    async def _terminate(self, user: Holding) -> bool:
        """Returns whether a kill is now safe. A context is ended only once, so callers take turns."""
        key = (user.pod.metadata.uid, user.grant.gpu_uuid)
        while earlier := self._under_way.get(key):
            await earlier.wait()
        self._under_way[key] = anyio.Event()
        try:
            return await self._ask_daemon(user)
        finally:
            self._under_way.pop(key).set()

    async def _ask_daemon(self, user: Holding) -> bool:
        pod, node_pods = user.pod, self._node_pods
        try:
            processes = await self._host.nvml.read(device.processes, user.grant.gpu_uuid) or ()
        except NodeError:
            return True  # a GPU that does not answer has no work left to protect
        own = {p.pid for p in processes if node_pods.pod_uid_of(p.pid) == pod.metadata.uid}
        if pids := sorted(own - self._terminated):
            try:
                await self._host.supervisor.terminate(user.daemon_key, pids)
            except NodeError as error:
                message = f"its CUDA context was not ended, so killing it can harm others: {error}"
                if pod.metadata.name:
                    node_pods.events.warn(pod, "MpsTerminateFailed", message)
                return False
            self._terminated.update(pids)
        return True

    def _follow_clients(self, users: Sequence[Holding], now: float) -> None:
        before, measured, self._clients = self._clients, self._measured(), {}
        for user in users:
            statuses = user.pod.status.all_containers()
            running = frozenset(c.container_id for c in statuses if c.state.running is not None)
            for process in measured.get((user.pod.metadata.uid, user.grant.gpu_uuid), ()):
                known = before[process.pid].container_ids if process.pid in before else None
                self._clients[process.pid] = _Client(user, known or running, now)
        gone = before.keys() - self._clients.keys()
        for pid in gone - self._terminated:
            # An unanswered measurement must not pass for the end of every process.
            if not self._node_pods.can_trace(pid):
                self._vanished.append(before[pid])
        self._terminated = {
            pid
            for pid in self._terminated
            if pid in self._clients or self._node_pods.can_trace(pid)
        }
        undecided = [client for client in self._vanished if not self._warn_if_unsafe(client)]
        self._vanished = [client for client in undecided if now - client.seen_at < _STATUS_SECONDS]

    def _warn_if_unsafe(self, client: _Client) -> bool:
        """A process that simply finished is no danger. Returns whether this one may have been one."""
        last = client.user.pod
        pod = self._node_pods.pods.get(last.key)
        if not (
            last.metadata.deletion_timestamp or (pod and _was_killed(pod, client.container_ids))
        ):
            return False
        self._warn_neighbours(client.user)
        return True

    def _warn_neighbours(self, user: Holding) -> None:
        last = user.pod
        for other in self._clients.values():
            neighbour = other.user.pod
            if other.user.daemon_key == user.daemon_key and neighbour.key != last.key:
                is_near = neighbour.metadata.namespace == last.metadata.namespace
                near = f"pod {last.metadata.name}" if last.metadata.name else "a deleted pod"
                who = near if is_near else "a pod of another namespace"
                message = (
                    f"{who} was stopped while it was attached to the same MPS server; if it was "
                    "computing, this pod's CUDA work may hang or go wrong, and has to be restarted"
                )
                self._node_pods.events.warn(neighbour, "MpsNeighbourEnded", message)
