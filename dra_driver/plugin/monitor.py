"""Keeps the inventory current, withdraws faulty GPUs, and tells the pods on them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection

import anyio
import structlog

from dra_driver.api.inventory import Gpu, Inventory
from dra_driver.errors import NodeError
from dra_driver.gpu.health import XidFault
from dra_driver.plugin.discovery import Discovery
from dra_driver.plugin.tenants import Tenants
from dra_driver.service import Ticker
from dra_driver.sharing.setup import Host

log = structlog.get_logger()

_SCAN_SECONDS = 5
_XID_WAIT_MS = 1000


class Monitor:
    def __init__(
        self, host: Host, discovery: Discovery, tenants: Tenants, harmless_xids: Collection[int]
    ) -> None:
        self._host = host
        self._discovery = discovery
        self._tenants = tenants
        self._harmless_xids = harmless_xids
        self.inventory = Inventory(problem="the plugin is starting")
        self.scanned = asyncio.Event()
        self.scanned_at = time.monotonic()
        self.ticker = Ticker(self.scan, _SCAN_SECONDS)
        self.listeners: list[Callable[[], None]] = []

    def clear_faults(self, token: str) -> None:
        checkpoint = self._host.checkpoint
        if token != checkpoint.state.faults.cleared_by and self.scanned.is_set():
            checkpoint.note_faults(xids={}, unswitchable=(), cgpu=None, cleared_by=token)
            self._host.mps_failures.clear()
            self._discovery.forget_absent()
            self.ticker.poke()

    async def scan(self) -> None:
        inventory = await self._discovery.scan()
        if self._discovery.apply_cgpu_policy(inventory):
            inventory = await self._discovery.scan()
        faults = self._age_faults(driver_answers=bool(inventory.gpus))
        gpus = tuple(self._judged(gpu, faults.get(gpu.uuid)) for gpu in inventory.gpus)
        for gpu in gpus:
            if gpu.problem:
                self._tenants.warn_on(
                    gpu.uuid, "GpuUnhealthy", f"{gpu.name} is withdrawn: {gpu.problem}"
                )
        previous, self.inventory = self.inventory, inventory.model_copy(update={"gpus": gpus})
        self.scanned_at = time.monotonic()
        self.scanned.set()
        if self.inventory != previous:
            log.info("inventory changed", gpus=len(gpus), problem=inventory.problem)
            for listener in self.listeners:
                listener()
        watching = (
            self._host.nvml.read("watch_xids", uuid) for uuid in self._discovery.needs_recovery
        )
        await asyncio.gather(*watching, return_exceptions=True)

    def _age_faults(self, *, driver_answers: bool) -> dict[str, XidFault]:
        checkpoint, answers = self._host.checkpoint, self._discovery.needs_recovery
        faults = checkpoint.state.faults.xids
        if driver_answers:
            aged = {
                uuid: fault.after(
                    answers=uuid in answers, needs_recovery=answers.get(uuid), now=time.time()
                )
                for uuid, fault in faults.items()
            }
            faults = {uuid: fault for uuid, fault in aged.items() if fault}
            checkpoint.note_faults(xids=faults)
        return faults

    def _judged(self, gpu: Gpu, fault: XidFault | None) -> Gpu:
        if fault:
            return gpu.model_copy(update={"problem": f"it raised Xid {fault.xid}"})
        if self._discovery.needs_recovery.get(gpu.uuid):
            return gpu.model_copy(update={"problem": "the driver asks for its recovery"})
        return gpu

    async def watch_xids(self) -> None:
        await self.scanned.wait()
        while True:
            started, event = time.monotonic(), None
            if self._discovery.needs_recovery:
                with contextlib.suppress(NodeError):
                    event = await self._host.nvml.read("next_xid", _XID_WAIT_MS)
            if event:
                self._on_xid(event["uuid"], event["xid"])
            else:
                await anyio.sleep(max(0, started + _XID_WAIT_MS / 1000 - time.monotonic()))

    def _on_xid(self, gpu_uuid: str, xid: int) -> None:
        log.warning("Xid", gpu=gpu_uuid, xid=xid)
        if xid in self._harmless_xids:
            message = f"{gpu_uuid} reported Xid {xid}, an application's fault; the GPU stays in use"
            self._tenants.warn_on(gpu_uuid, "GpuApplicationError", message)
            return
        checkpoint = self._host.checkpoint
        checkpoint.note_faults(
            xids={gpu_uuid: XidFault(xid=xid, at=time.time()), **checkpoint.state.faults.xids}
        )
        self.ticker.poke()
