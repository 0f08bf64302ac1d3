"""Kills the containers of pods whose time is up, and which would otherwise keep their GPUs.

Once the kubelet has begun to stop a container, it waits out the grace period that it began with. It
does so even if that is shortened, or the pod is deleted by force and its GPU given to another. Nor does
it look at a pod's time limit while it waits so, or for a hook.
"""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import anyio
import structlog

from dra_driver.checkpoint import Checkpoint
from dra_driver.plugin import container_processes
from dra_driver.plugin.mps_endings import MpsEndings
from dra_driver.plugin.node_pods import Holding, NodePods, by_pod
from gpu_core.api import time_limits
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.client.evictions import KILL_MARGIN_SECONDS
from gpu_core.client.resources import PODS
from gpu_core.k8s.objects import Metadata
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.tasks import gather

log = structlog.get_logger()

CHECK_SECONDS = 1
# The kubelet goes first. It starts its count a moment late, and adds 2 s after a preStop hook.
MARGIN_SECONDS = KILL_MARGIN_SECONDS
_ASK_SECONDS = 5


@dataclass
class _Holder:
    """A pod that has had a prepared claim. The claim may be unprepared before the pod has ended."""

    holdings: Sequence[Holding]
    missing_since: float = math.inf
    """Since when the watch has not had it, which proves nothing by itself."""

    @property
    def pod(self) -> Pod:
        return self.holdings[0].pod


def is_overdue(pod: Pod, now: float) -> bool:
    """A deletionTimestamp is never put off or taken back, so even a stale one can be trusted."""
    kill_at = pod.metadata.deletion_timestamp
    return kill_at is not None and now > kill_at.timestamp() + MARGIN_SECONDS


class OverduePods:
    """Follows each pod that has had a prepared claim, until its containers have ended."""

    def __init__(
        self,
        node_name: str,
        client: Client,
        checkpoint: Checkpoint,
        node_pods: NodePods,
        mps_endings: MpsEndings,
    ) -> None:
        self._node_name = node_name
        self._client = client
        self._checkpoint = checkpoint
        self._node_pods = node_pods
        self._mps_endings = mps_endings
        self._holders: dict[str, _Holder] = {}
        self._grace_ends: dict[tuple[str, int], float] = {}
        """By UID and grace period, counted from when we first saw that."""
        self._limits_end: dict[str, float] = {}
        """By UID, when its time limit and the grace period after that are over."""
        self._ended: set[str] = set()
        """Those that a prepared claim still has on record, and that need not be looked for again."""

    def _past_their_grace(self) -> set[str]:
        """For a clock that has been set back. The API server can then give no timestamp early enough."""
        now, metas = time.monotonic(), (holder.pod.metadata for holder in self._holders.values())
        graces = [(m.uid, m.deletion_grace_period_seconds) for m in metas]
        self._grace_ends = {
            (uid, seconds): self._grace_ends.get((uid, seconds), now + seconds)
            for uid, seconds in graces
            if seconds is not None
        }
        return {uid for (uid, _), end in self._grace_ends.items() if now > end + MARGIN_SECONDS}

    def _past_their_limit(self, now: float) -> set[str]:
        """A limit that is lowered to a time that is past leaves a grace period, but never a later end."""
        self._limits_end = {
            uid: min(self._limits_end.get(uid, math.inf), time_limits.killed_at(holder.pod, now))
            for uid, holder in self._holders.items()
        }
        return {uid for uid, end in self._limits_end.items() if now > end + MARGIN_SECONDS}

    async def check(self) -> None:
        self.follow()
        now = time.time()
        holders, uid_in = self._holders, self._node_pods.pod_uid_in
        overdue = {uid for uid, holder in holders.items() if is_overdue(holder.pod, now)}
        overdue |= self._past_their_grace() | self._past_their_limit(now)
        missing = {uid for uid, h in holders.items() if now > h.missing_since + MARGIN_SECONDS}
        if not (suspects := overdue | missing):
            return
        running = await self._client.pacer.run(container_processes.find(suspects, uid_in))
        for uid in suspects - running.keys():
            del holders[uid]
            self._ended.add(uid)
        await gather(
            *(self._kill(uid, running[uid]) for uid in running.keys() & overdue),
            self._kill_those_gone({uid: running[uid] for uid in running.keys() - overdue}),
        )

    def follow(self) -> None:
        """Takes note of who holds a claim, and of who is missing."""
        now = time.time()
        present = {pod.metadata.uid for pod in self._node_pods.pods.items.values()}
        for uid, holdings in by_pod(self._node_pods.holdings()).items():
            self._holders[uid] = _Holder(holdings)
        on_record = {uid for c in self._checkpoint.state.claims.values() for uid in c.pod_uids}
        self._ended &= on_record
        for uid in on_record - self._holders.keys() - self._ended - present:
            if holdings := self._on_record(uid):
                self._holders[uid] = _Holder(holdings)
        for pod in self._node_pods.pods.items.values():
            # Its claim may have gone, and its deletionTimestamp have changed since.
            if (holder := self._holders.get(pod.metadata.uid)) and holder.pod is not pod:
                holder.holdings = [held._replace(pod=pod) for held in holder.holdings]
        for uid, holder in self._holders.items():
            holder.missing_since = math.inf if uid in present else min(holder.missing_since, now)
        self._node_pods.remember([holder.pod for holder in self._holders.values()])

    def _on_record(self, uid: str) -> list[Holding]:
        """Of a pod that went while the plugin was down, the checkpoint has only the UID."""
        claims = self._checkpoint.state.claims.values()
        return [
            Holding(Pod(metadata=Metadata(namespace=claim.namespace, uid=uid)), claim, grant)
            for claim in claims
            if uid in claim.pod_uids
            for grant in claim.grants
        ]

    async def _kill_those_gone(self, pids: dict[str, list[int]]) -> None:
        if pids:
            await gather(*(self._kill(uid, pids[uid]) for uid in await self._gone(pids)))

    async def _gone(self, uids: Collection[str]) -> set[str]:
        """Only a whole, fresh list proves it. A "not found" might come from a proxy."""
        gone = set(uids)
        try:
            with anyio.fail_after(_ASK_SECONDS):
                async for page in self._client.pages(
                    PODS, fields=f"spec.nodeName={self._node_name}"
                ):
                    gone -= {pod.metadata.uid for pod in (*page.items, *page.unreadable)}
        except (KubeError, TimeoutError) as error:
            log.info("cannot tell whether a pod is gone", error=str(error))
            return set()
        return gone

    async def _kill(self, uid: str, pids: Sequence[int]) -> None:
        holder = self._holders[uid]
        await self._mps_endings.end_contexts(holder.holdings)
        log.warning("killing a pod whose time is up", pod=holder.pod.key, uid=uid, count=len(pids))
        for pid in pids:
            try:
                container_processes.kill(pid, uid, self._node_pods.pod_uid_in)
            except OSError as error:
                log.warning("a process could not be killed", pid=pid, error=str(error))
        if holder.pod.metadata.name:
            message = (
                "its grace period is over and it still had a GPU, so its containers are killed"
            )
            self._node_pods.events.warn(holder.pod, "GracePeriodOver", message)
