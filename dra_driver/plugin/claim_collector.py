"""Brings the node back to what the grants say, whatever the kubelet or a crash has missed."""

import dataclasses

import structlog

from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError, TransientError
from dra_driver.gpu.calls import device
from dra_driver.plugin.cdi.specs import SpecFolder
from dra_driver.plugin.claims import ClaimReader
from dra_driver.plugin.node_pods import NodePods
from dra_driver.plugin.preparer import Preparer
from dra_driver.plugin.suspending import orders
from dra_driver.sharing.setup import Host
from gpu_core import names
from gpu_core.api import devices, suspension
from gpu_core.api.grant import assumed_grants
from gpu_core.api.inventory import Inventory
from gpu_core.api.share import Strategy
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.client.resources import CLAIMS
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.service import Ticker
from gpu_core.runtime.tasks import gather

log = structlog.get_logger()

_SWEEP_SECONDS = 10
_REPAIR_SECONDS = 60


@dataclasses.dataclass(eq=False)
class ClaimCollector:
    """Removes claims that nobody holds, repairs the others, and rebuilds a lost checkpoint."""

    _reader: ClaimReader
    _host: Host
    _client: Client
    _node_pods: NodePods
    _preparer: Preparer

    def __post_init__(self) -> None:
        self.sweeps = Ticker(self.sweep, _SWEEP_SECONDS)
        self.repairs = Ticker(self.repair, _REPAIR_SECONDS)

    async def rebuild(self, specs: SpecFolder, published: Inventory) -> None:
        """Finds the claims of a lost checkpoint again, through the pods on this node."""
        prepared = specs.claim_uids()
        for pod in list(self._node_pods.pods.items.values()):
            if pod.finished:
                continue
            for key in pod.used_claim_keys():
                claim = await self._client.get(CLAIMS, key)
                if claim is None or not claim.results_of(names.DRIVER):
                    continue
                if pod.started or claim.metadata.uid in prepared:
                    found = await self._as_prepared(claim, pod, published)
                    self._preparer.adopt(claim.metadata.uid, found, published.gpus)
                    self._adopt_suspension(pod, claim.metadata.uid, published)
        self._host.checkpoint.update(incomplete=False)

    def _adopt_suspension(self, pod: Pod, claim_uid: str, published: Inventory) -> None:
        uid, checkpoint = pod.metadata.uid, self._host.checkpoint
        if suspension.obstacle_in(checkpoint.state.claims[claim_uid].grants) is None:
            answer = next((one for one in published.activity if one.pod_uid == uid), None)
            checkpoint.set_suspension(
                uid, orders.recover(suspension.current(pod), answer, claim_uid)
            )

    async def _as_prepared(self, claim: Claim, pod: Pod, published: Inventory) -> PreparedClaim:
        try:
            return (await self._reader.read(claim)).model_copy(update={"ready": True})
        except TransientError:
            raise
        except NodeError as error:
            log.warning("a claim is kept as whole GPUs", claim=claim.key, error=str(error))
            message = f"claim {claim.key} is kept as whole GPUs, and not repaired: {error}"
            self._node_pods.events.warn(pod, "ClaimUnreadable", message)
        uuids = {gpu.name: gpu.uuid for gpu in published.gpus}
        daemons = self._host.supervisor.daemon_keys()
        grants = []
        for grant in assumed_grants(claim):
            # Its daemon, if it has one, would otherwise be stopped as a leftover.
            strategy = Strategy.MPS if grant.device in daemons else grant.share.strategy
            known = {
                "gpu_uuid": uuids.get(devices.gpu_name_of(grant.device), ""),
                "share": dataclasses.replace(grant.share, strategy=strategy),
            }
            grants.append(grant.model_copy(update=known))
        return PreparedClaim(
            namespace=claim.metadata.namespace,
            name=claim.metadata.name,
            grants=tuple(grants),
            pod_uids=(pod.metadata.uid,),
        )

    async def sweep(self) -> None:
        """A claim is dropped only on the API server's word, never for want of an answer."""
        for uid, claim in list(self._host.checkpoint.state.claims.items()):
            pod_uids = [pod.metadata.uid for pod in self._node_pods.pods_of(claim.key)]
            held = any(pod_uid in claim.pod_uids for pod_uid in pod_uids)
            try:
                if held or await self._is_allocated(uid, claim):
                    self._note_pods(uid, claim, pod_uids)
                    continue
                if await self._in_use(uid, claim):
                    continue
            except (KubeError, NodeError, OSError) as error:
                log.info("cannot tell whether a claim is held", claim=claim.key, error=str(error))
                continue
            if self._host.checkpoint.state.claims.get(uid) == claim:
                log.info("removing a claim that nobody holds", claim=claim.key)
                await self._preparer.unprepare(uid)
        await self._preparer.tidy()

    def _note_pods(self, uid: str, claim: PreparedClaim, pod_uids: list[str]) -> None:
        """The kubelet prepares a claim for its first pod only, and `_in_use` must know them all."""
        if self._host.checkpoint.state.claims.get(uid) == claim:
            self._host.checkpoint.set_claim(uid, claim.used_by(pod_uids))

    async def _is_allocated(self, uid: str, claim: PreparedClaim) -> bool:
        current = await self._client.get(CLAIMS, claim.key)
        results = (
            current.results_of(names.DRIVER) if current and current.metadata.uid == uid else []
        )
        return [(r.pool, r.device) for r in results] == [(g.node, g.device) for g in claim.grants]

    async def _in_use(self, uid: str, claim: PreparedClaim) -> bool:
        """After a forced deletion the containers may still be running."""
        is_off = self._host.checkpoint.state.is_off_the_gpu(uid)
        for grant in (grant for grant in claim.grants if grant.gpu_uuid):
            for process in await self._host.nvml.read(device.processes, grant.gpu_uuid) or ():
                owner = self._node_pods.pod_uid_of(process.pid)
                alone = grant.share.whole and grant.share.mig is None and not is_off
                if owner in claim.pod_uids or (
                    alone and not self._node_pods.is_mps_server(process.pid)
                ):
                    return True
        return False

    async def repair(self) -> None:
        async def repair_one(uid: str) -> None:
            try:
                await self._preparer.repair(uid)
            except (NodeError, OSError) as error:
                log.warning("a prepared claim could not be checked", uid=uid, error=str(error))

        if not self._host.nvml.in_maintenance:
            await gather(*map(repair_one, list(self._host.checkpoint.state.claims)))
