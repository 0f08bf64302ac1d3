"""Brings the node back to what the grants say, whatever the kubelet or a crash has missed."""

import asyncio

import structlog

from dra_driver.api import names
from dra_driver.api.inventory import Inventory
from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError
from dra_driver.gpu.calls import device
from dra_driver.kube.client import Client
from dra_driver.kube.errors import KubeError
from dra_driver.kube.resources import CLAIMS
from dra_driver.plugin.cdi.specs import SpecFolder
from dra_driver.plugin.claims import ClaimReader
from dra_driver.plugin.preparer import Preparer
from dra_driver.plugin.tenants import Tenants
from dra_driver.service import Ticker
from dra_driver.sharing.setup import Host

log = structlog.get_logger()

_SWEEP_SECONDS = 10
_REPAIR_SECONDS = 60


class Sweeper:
    def __init__(
        self, reader: ClaimReader, host: Host, client: Client, tenants: Tenants, preparer: Preparer
    ) -> None:
        self._reader = reader
        self._host = host
        self._client = client
        self._tenants = tenants
        self._preparer = preparer
        self.sweeps = Ticker(self.sweep, _SWEEP_SECONDS)
        self.repairs = Ticker(self.repair, _REPAIR_SECONDS)

    async def _granted(self, key: str) -> tuple[str, PreparedClaim] | None:
        claim = await self._client.get(CLAIMS, key)
        try:
            return (claim.metadata.uid, await self._reader.read(claim)) if claim else None
        except NodeError:
            return None

    async def rebuild(self, specs: SpecFolder, published: Inventory) -> None:
        """Finds the claims of a lost checkpoint again, through the pods on this node."""
        prepared = specs.claim_uids()
        for pod in list(self._tenants.pods.items.values()):
            for key in () if pod.finished else pod.used_claim_keys():
                found = await self._granted(key)
                if found and (pod.started or found[0] in prepared):
                    claim = found[1].model_copy(update={"ready": True})
                    self._preparer.adopt(found[0], claim, published.gpus)
        self._host.checkpoint.update(incomplete=False)

    async def sweep(self) -> None:
        """A claim is dropped only on the API server's word, never for want of an answer."""
        for uid, claim in list(self._host.checkpoint.state.claims.items()):
            pod_uids = [pod.metadata.uid for pod in self._tenants.pods_of(claim.key)]
            held = any(pod_uid in claim.pod_uids for pod_uid in pod_uids)
            try:
                if held or await self._is_allocated(uid, claim):
                    self._note_pods(uid, claim, pod_uids)
                    continue
                if await self._in_use(claim):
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

    async def _in_use(self, claim: PreparedClaim) -> bool:
        """After a forced deletion the containers may still be running."""
        for grant in claim.grants:
            for process in await self._host.nvml.read(device.processes, grant.gpu_uuid) or ():
                owner = self._tenants.pod_uid_of(process.pid)
                alone = grant.share.whole and grant.share.mig is None
                if owner in claim.pod_uids or (
                    alone and not self._tenants.is_mps_server(process.pid)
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
            await asyncio.gather(*map(repair_one, list(self._host.checkpoint.state.claims)))
