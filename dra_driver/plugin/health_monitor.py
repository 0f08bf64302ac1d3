"""Keeps the inventory current, withdraws faulty GPUs, and tells the pods on them."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime

import anyio
import structlog

from dra_driver.checkpoint import Faults
from dra_driver.errors import NodeError
from dra_driver.gpu import health
from dra_driver.gpu.calls import device
from dra_driver.gpu.facts import Xid
from dra_driver.gpu.health import XidFault
from dra_driver.gpu.nvml import IN_MAINTENANCE
from dra_driver.plugin import checks
from dra_driver.plugin.discovery import Discovery
from dra_driver.plugin.node_pods import NodePods
from dra_driver.sharing import mig
from dra_driver.sharing.setup import Host
from gpu_core.api.inventory import Gpu, GpuNodeSpec, InstanceFault, Inventory, Mig
from gpu_core.runtime.service import Ticker
from gpu_core.runtime.tasks import gather
from gpu_core.runtime.wakeup import Wakeup

log = structlog.get_logger()

_SCAN_SECONDS = 5
_XID_WAIT_MS = 1000


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)


@dataclass(eq=False)
class HealthMonitor:
    """Judges each GPU. Xids are kept in the checkpoint, so that a restart brings no GPU back."""

    _host: Host
    _discovery: Discovery
    _node_pods: NodePods
    _harmless_xids: Collection[int]
    _changed: Callable[[], None]

    def __post_init__(self) -> None:
        self._uvm = checks.UvmLoader(self._host)
        self._verdicts: dict[str, Gpu] = {}
        """The last ones, by UUID, which say since when a GPU is withdrawn or dead."""
        self._cordoned_gpus: Collection[str] = ()
        self.inventory = Inventory(problem="the plugin is starting")
        self.scanned = Wakeup()
        self.scanned_at = time.monotonic()
        self.ticker = Ticker(self.scan, _SCAN_SECONDS)

    def remember(self, published: Inventory) -> None:
        """Goes on from what the plugin had published before it restarted."""
        self._verdicts = {gpu.uuid: gpu for gpu in published.gpus}
        self._discovery.remember(published)

    def clear_faults(self, token: str) -> None:
        """`token` is any word, and then the UUIDs of the GPUs. With none, it is for the whole node."""
        checkpoint, named = self._host.checkpoint, token.split()[1:]
        if token == checkpoint.state.faults.cleared_by or not self.scanned.is_set():
            return
        kept = checkpoint.state.faults.without(named) if named else Faults()
        checkpoint.note_faults(**dict(kept) | {"cleared_by": token})
        uuids = named or list(self._discovery.known)
        self._host.mps_failures.clear(uuids)
        self._discovery.forget_absent(uuids)
        self.ticker.poke()

    def follow_maintenance(self, spec: GpuNodeSpec) -> None:
        self._cordoned_gpus = spec.cordoned_gpus
        if spec.maintenance != self._host.nvml.in_maintenance:
            self._host.nvml.set_maintenance(spec.maintenance)
            self.ticker.poke()

    async def scan(self) -> None:
        nvml = self._host.nvml
        inventory = None if nvml.in_maintenance else await self._look()
        if inventory is None or nvml.in_maintenance:
            inventory = await self._let_go()
        previous, self.inventory = self.inventory, inventory
        self.scanned_at = time.monotonic()
        self.scanned.set()
        if self.inventory != previous:
            log.info("inventory changed", gpus=len(inventory.gpus), problem=inventory.problem)
            self._changed()
        watching = (nvml.read(device.watch_xids, uuid) for uuid in self._discovery.recovery_actions)
        with contextlib.suppress(NodeError):
            await gather(*watching)

    async def _let_go(self) -> Inventory:
        """The GPUs stay listed as they were last seen, so that commands can still name them."""
        await self._host.nvml.close()
        gpus = sorted(self._discovery.known.values(), key=lambda gpu: gpu.index)
        is_in_use = self._host.nvml.attached or self._would_ruin_a_suspended_pod()
        return Inventory(
            problem=IN_MAINTENANCE,
            in_maintenance=not is_in_use,
            gpus=tuple(map(self._judged, gpus)),
            mps=await self._discovery.mps(),
            hard_limits=self.inventory.hard_limits,
        )

    def _would_ruin_a_suspended_pod(self) -> bool:
        """It has no device open, so nothing else would hold back a reset of its GPU.

        The work is on the cordoned GPUs. With none, it may be on any.
        """
        state = self._host.checkpoint.state
        claims = (s.claim_uid for uid, s in state.suspensions.items() if state.is_interrupted(uid))
        gpus = {grant.gpu_uuid for uid in claims for grant in state.claims[uid].grants}
        return not gpus.isdisjoint(self._cordoned_gpus or gpus)

    async def _look(self) -> Inventory:
        inventory = await self._discovery.scan()
        if self._discovery.apply_cgpu_policy(inventory):
            inventory = await self._discovery.scan()
        self._age_faults()
        gpus = tuple(map(self._judged, inventory.gpus))
        for gpu in gpus:
            if gpu.problem:
                message = f"{self._host.name_of(gpu.uuid)} is withdrawn: {gpu.problem}"
                self._node_pods.warn_on(gpu.uuid, "GpuUnhealthy", message)
        problem = inventory.problem
        if problem and not gpus:
            # As in a maintenance, they stay listed, so that users still see them and their pods.
            known = sorted(self._discovery.known.values(), key=lambda gpu: gpu.index)
            gpus = tuple(self._verdicts.get(gpu.uuid, gpu) for gpu in known)
        if problem is None and not await self._uvm.ensure_loaded():
            problem = checks.NO_UVM
        return inventory.model_copy(update={"gpus": gpus, "problem": problem})

    def _age_faults(self) -> None:
        """A GPU that is merely silent says nothing of a repair, so its fault stays as it is."""
        checkpoint, answers = self._host.checkpoint, self._discovery.recovery_actions
        kept = {}
        for key, fault in checkpoint.state.faults.xids.items():
            uuid = health.gpu_of(key)
            lost = uuid in self._discovery.lost
            if not lost and uuid not in answers:
                kept[key] = fault
            elif aged := fault.after(lost=lost, recovery_action=answers.get(uuid), now=time.time()):
                kept[key] = aged
        checkpoint.note_faults(xids=kept)

    def _judged(self, gpu: Gpu) -> Gpu:
        before = self._verdicts.get(gpu.uuid, gpu)
        fault = self._host.checkpoint.state.faults.xids.get(gpu.uuid)
        action, problem = self._discovery.recovery_actions.get(gpu.uuid), gpu.problem
        if fault:
            problem = f"it raised Xid {fault.xid}"
        elif action:
            problem = "the driver asks for its recovery"
        elif gpu.mig:
            gpu = self._with_instance_faults(gpu, gpu.mig)
        xid = fault.xid if fault else None
        is_dead = self._discovery.is_gone(gpu) or health.is_fatal(xid, action)
        began = _moment(fault.at if fault else time.time())
        verdict = {
            "problem": problem,
            "problem_since": (before.problem_since or began) if problem else None,
            "dead_since": (before.dead_since or _moment(time.time())) if is_dead else None,
        }
        self._verdicts[gpu.uuid] = gpu.model_copy(update=verdict)
        return self._verdicts[gpu.uuid]

    def _with_instance_faults(self, gpu: Gpu, state: Mig) -> Gpu:
        faults = self._host.checkpoint.state.faults.xids
        closed = {
            fault.instance: fault
            for key, fault in faults.items()
            if fault.instance and health.gpu_of(key) == gpu.uuid
        }
        noted = tuple(
            InstanceFault(
                profile=place.profile,
                start=place.start,
                xid=fault.xid,
                since=_moment(fault.at),
                dead_since=_moment(fault.at) if health.is_fatal(fault.xid) else None,
            )
            for place, fault in closed.items()
        )
        return gpu.model_copy(update={"mig": state.closing(closed), "instance_faults": noted})

    async def watch_xids(self) -> None:
        await self.scanned.wait()
        while True:
            started, xid = time.monotonic(), None
            if self._discovery.recovery_actions:
                with contextlib.suppress(NodeError):
                    xid = await self._host.nvml.read(device.next_xid, _XID_WAIT_MS)
            if xid:
                await self._on_xid(xid)
            else:
                await anyio.sleep(max(0, started + _XID_WAIT_MS / 1000 - time.monotonic()))

    async def _on_xid(self, xid: Xid) -> None:
        uuid, instance = xid.gpu_uuid, None
        if xid.gpu_instance_id is not None:
            instance = (await mig.placements_by_id(self._host, uuid)).get(xid.gpu_instance_id)
        name = self._host.name_of(uuid)
        log.warning("Xid", gpu=uuid, xid=xid.number, instance=xid.gpu_instance_id)
        if xid.number in self._harmless_xids:
            message = (
                f"{name} reported Xid {xid.number}, an application's fault; the GPU stays in use"
            )
            self._node_pods.warn_on(uuid, "GpuApplicationError", message, instance)
            return
        if instance:
            message = f"its MIG instance on {name} is withdrawn: it raised Xid {xid.number}"
            self._node_pods.warn_on(uuid, "GpuUnhealthy", message, instance)
        checkpoint = self._host.checkpoint
        fault = XidFault(xid=xid.number, at=time.time(), instance=instance)
        key, known = health.fault_key(uuid, instance), checkpoint.state.faults.xids
        # The first Xid is the telling one, unless a worse one follows it.
        if key not in known or (
            health.is_fatal(xid.number) and not health.is_fatal(known[key].xid)
        ):
            checkpoint.note_faults(xids=known | {key: fault})
        self.ticker.poke()
