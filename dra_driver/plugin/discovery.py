"""Builds the node's inventory. One GPU that fails or hangs is withdrawn; the others go on."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from dra_driver.api import devices
from dra_driver.api.inventory import Cgpu, Gpu, Inventory, Mig, Mps, gpu_name
from dra_driver.api.version import parse_version
from dra_driver.checkpoint import Changes
from dra_driver.errors import NodeError
from dra_driver.gpu import topology
from dra_driver.gpu.nvml import MigState
from dra_driver.sharing.setup import Host

_HOPPER = (9, 0, 0)
_MPS_PAUSE_SECONDS = 120


@dataclass(frozen=True)
class CgpuChoices:
    policy: int | None = None
    mix_strategies: bool = False


class Discovery:
    def __init__(self, host: Host, cgpu: CgpuChoices) -> None:
        self._host = host
        self._cgpu = cgpu
        self.known: dict[str, Gpu] = {}
        """Every GPU seen so far, since one that is lost cannot even tell its UUID."""
        self.needs_recovery: dict[str, bool | None] = {}
        """Has an entry for each GPU that answered the last time."""

    async def scan(self) -> Inventory:
        host = self._host
        host.nvml.follow_driver()
        self.needs_recovery = {}
        try:
            system = await host.nvml.read("system")
        except NodeError as error:
            return Inventory(problem=str(error), mps=await self.mps())
        before = host.checkpoint.state.changes
        calls = (host.nvml.read("describe", index) for index in range(system["count"]))
        answers = await asyncio.gather(*calls, return_exceptions=True)
        found = [answer for answer in answers if isinstance(answer, dict)]
        errors = [str(answer) for answer in answers if not isinstance(answer, dict)]
        if errors:
            host.nvml.restart()  # handles of a GPU that was lost stay dead after its repair
        links = topology.nvlink_groups(
            {f["pci_bus_id"]: f["nvlink_peers"] for f in found if f["pci_bus_id"]}
        )
        for facts in found:
            gpu = self._gpu(facts, before.get(facts["uuid"], Changes()), links)
            self.known[gpu.uuid] = gpu
            self.needs_recovery[gpu.uuid] = facts["needs_recovery"]
        self._forget_replaced()
        lost = f"it does not answer ({errors[0]})" if errors else "NVML no longer lists it"
        gpus = [
            gpu if uuid in self.needs_recovery else gpu.model_copy(update={"problem": lost})
            for uuid, gpu in self.known.items()
        ]
        return Inventory(
            driver_version=system["driver_version"],
            cuda_driver_version=system["cuda_driver_version"],
            problem=None if found else (errors[0] if errors else "NVML finds no GPU"),
            gpus=tuple(sorted(gpus, key=lambda gpu: (gpu.index, gpu.uuid))),
            mps=await self.mps(),
            cgpu=self._module(gpus),
        )

    def forget_absent(self) -> None:
        """Drops the GPUs that an administrator has declared gone for good."""
        self.known = {uuid: gpu for uuid, gpu in self.known.items() if uuid in self.needs_recovery}

    def _forget_replaced(self) -> None:
        slots = {self.known[uuid].pci_bus_id for uuid in self.needs_recovery}
        self.known = {
            uuid: gpu
            for uuid, gpu in self.known.items()
            if uuid in self.needs_recovery or gpu.pci_bus_id not in slots
        }

    def _gpu(self, facts: dict[str, Any], before: Changes, links: dict[str, str]) -> Gpu:
        host, uuid = self._host, facts["uuid"]
        failure, failed_at = host.mps_failures.get(uuid, (None, 0))
        return Gpu.model_validate(
            {
                **facts,
                **topology.pci_position(host.sys_root, facts["pci_bus_id"]),
                "name": gpu_name(uuid),
                "nvlink_group": links.get(facts["pci_bus_id"]),
                "mig": self._mig(facts, before) if facts["mig"] else None,
                "cgpu": host.cgpu.settings(facts["minor"]),
                "problem": "its minor number is unknown" if facts["minor"] is None else None,
                "mps_problem": failure
                if time.monotonic() - failed_at < _MPS_PAUSE_SECONDS
                else None,
            }
        )

    def _mig(self, facts: dict[str, Any], before: Changes) -> Mig:
        """As found: without our own changes, on record before or after NVML was read."""
        checkpoint, state = self._host.checkpoint, MigState.model_validate(facts["mig"])
        after = checkpoint.changes(facts["uuid"])
        modes = (before.mig_mode_before, after.mig_mode_before, state.enabled)
        switchable = (
            parse_version(facts["compute_capability"] or "0") >= _HOPPER
            and not state.pending
            and facts["uuid"] not in checkpoint.state.faults.unswitchable
        )
        enabled = next(mode for mode in modes if mode is not None)
        return state.as_found(enabled, switchable, {*before.instances, *after.instances})

    async def mps(self) -> Mps:
        try:
            reply = await self._host.supervisor.status()
        except NodeError as error:
            return Mps(problem=str(error))
        return Mps(problem=reply.problem, multi_user=reply.multi_user)

    def _module(self, gpus: list[Gpu]) -> Cgpu | None:
        host, wanted = self._host, self._cgpu.policy
        if (version := host.cgpu.version()) is None:
            return None
        problem = host.checkpoint.state.faults.cgpu
        if host.root.resolve(host.cgpu_hook) is None:
            problem = f"its hook {host.cgpu_hook} is not on the node; set cgpu.hook"
        differing = [gpu for gpu in gpus if gpu.cgpu and wanted not in (None, gpu.cgpu.policy)]
        return Cgpu(
            version=version,
            mix_strategies=self._cgpu.mix_strategies,
            restart_required=any(map(self._is_idle, differing)),
            problem=problem,
        )

    def _is_idle(self, gpu: Gpu) -> bool:
        held = self._host.checkpoint.state.grants_on(gpu.uuid)
        return not held and devices.can_run_whole(gpu) and self._host.cgpu.is_idle(gpu.minor)

    def apply_cgpu_policy(self, inventory: Inventory) -> bool:
        """Only on idle GPUs: what a change does to live instances is undocumented."""
        wanted, changed = self._cgpu.policy, False
        for gpu in inventory.gpus:
            if wanted is not None and gpu.cgpu and gpu.cgpu.policy != wanted and self._is_idle(gpu):
                self._host.cgpu.request_policy(gpu.minor, wanted)
                changed |= self._host.cgpu.settings(gpu.minor) != gpu.cgpu
        return changed
