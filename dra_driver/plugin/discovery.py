"""Builds the node's inventory. One GPU that fails or hangs is withdrawn; the others go on."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from dra_driver.checkpoint import Changes
from dra_driver.errors import NodeError
from dra_driver.gpu import topology
from dra_driver.gpu.calls import device, library
from dra_driver.gpu.facts import GpuFacts, MigState
from dra_driver.gpu.nvml import GPU_IS_LOST, NvmlError
from dra_driver.plugin.limit_offer import Judge
from dra_driver.sharing import hard_limit, mig
from dra_driver.sharing.setup import Host
from gpu_core.api import devices
from gpu_core.api.inventory import Cgpu, Gpu, HardLimits, Inventory, Mig, MigProfile, Mps, gpu_name
from gpu_core.k8s.version import parse_version
from gpu_core.runtime.tasks import gather

_HOPPER = (9, 0, 0)
_MPS_PAUSE_SECONDS = 120
_MISSES_BEFORE_WITHDRAWAL = 3


def _is_lost(error: NodeError) -> bool:
    return isinstance(error, NvmlError) and error.code == GPU_IS_LOST


def _with_problem(gpu: Gpu, problem: str) -> Gpu:
    return gpu.model_copy(update={"problem": problem})


def _without_name_clashes(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Two GPUs under one device name would be booked as one, so only the first is offered."""
    first = {gpu.name: gpu.uuid for gpu in reversed(gpus)}
    return tuple(
        gpu
        if first[gpu.name] == gpu.uuid
        else _with_problem(gpu, f"its UUID begins like {first[gpu.name]}, so both have one name")
        for gpu in gpus
    )


class Discovery:
    """Scans the GPUs. It remembers each, so that one which drops out can still be named."""

    def __init__(self, host: Host, judge_limits: Judge) -> None:
        self._host = host
        self._judge_limits = judge_limits
        self._misses: Counter[str] = Counter()
        self.known: dict[str, Gpu] = {}
        """Every GPU seen so far, since one that is lost cannot even tell its UUID."""
        self.recovery_actions: dict[str, int | None] = {}
        """Has an entry for each GPU that answered the last time."""
        self.lost: set[str] = set()
        """The GPUs that the driver has given up. One that is merely silent is not among them."""

    def remember(self, published: Inventory) -> None:
        self.known = {gpu.uuid: gpu for gpu in published.gpus}

    async def _describe(self, index: int) -> GpuFacts | NodeError:
        try:
            return await self._host.nvml.read(device.describe, index)
        except NodeError as error:
            return error

    async def scan(self) -> Inventory:
        host = self._host
        host.nvml.follow_driver()
        try:
            system = await host.nvml.read(library.system)
        except NodeError as error:
            self.recovery_actions, self.lost = {}, set()
            return Inventory(problem=str(error), mps=await self.mps())
        before = host.checkpoint.state.changes
        answers = await gather(*map(self._describe, range(system.gpu_count)))
        found = [answer for answer in answers if isinstance(answer, GpuFacts)]
        errors = {index: a for index, a in enumerate(answers) if isinstance(a, NodeError)}
        links = topology.nvlink_groups(
            {f.pci_bus_id: f.nvlink_peers for f in found if f.pci_bus_id}
        )
        hard = await self._hard_limits(system.driver_version, found)
        for facts in found:
            self.known[facts.uuid] = self._gpu(
                facts, before.get(facts.uuid, Changes()), links, hard
            )
        self.recovery_actions = {facts.uuid: facts.recovery_action for facts in found}
        self._forget_replaced()
        self._withdraw_missing(errors)
        # The handles of a GPU that was lost stay dead after its repair.
        host.nvml.refresh(needed=bool(self.lost) or any(map(_is_lost, errors.values())))
        gpus = sorted(self.known.values(), key=lambda gpu: (gpu.index, gpu.uuid))
        host.note_indexes(gpus)
        serving = found or any(gpu.problem is None for gpu in gpus)
        return Inventory(
            driver_version=system.driver_version,
            cuda_driver_version=system.cuda_driver_version,
            problem=None if serving else str(next(iter(errors.values()), "NVML finds no GPU")),
            gpus=_without_name_clashes(gpus),
            mps=await self.mps(),
            cgpu=self._module(gpus),
            hard_limits=hard,
        )

    async def _hard_limits(
        self, driver_version: str | None, found: Sequence[GpuFacts]
    ) -> HardLimits | None:
        """The scan waits for any trial, so that no inventory shows an undecided node as lacking."""
        if not any(facts.has_cgroup_limits for facts in found):
            return None
        was_offering = any(gpu.hard_limits for gpu in self.known.values())
        problem = hard_limit.obstacle(self._host) or await self._judge_limits(
            driver_version, found, was_offering
        )
        return HardLimits(problem=problem)

    def _withdraw_missing(self, errors: Mapping[int, NodeError]) -> None:
        """A GPU that is only slow keeps its last description for a few scans."""
        missing = [gpu for uuid, gpu in self.known.items() if uuid not in self.recovery_actions]
        self._misses = Counter({gpu.uuid: self._misses[gpu.uuid] + 1 for gpu in missing})
        self.lost = set()
        for gpu in missing:
            error = errors.get(gpu.index) or next(iter(errors.values()), None)
            if error is None or _is_lost(error):
                self.lost.add(gpu.uuid)
            elif self._misses[gpu.uuid] < _MISSES_BEFORE_WITHDRAWAL:
                continue
            problem = f"it does not answer ({error})" if error else "NVML no longer lists it"
            self.known[gpu.uuid] = _with_problem(gpu, problem)

    def is_gone(self, gpu: Gpu) -> bool:
        """Whether it is lost, or has been silent for too long, perhaps since before our restart."""
        if gpu.uuid in self.recovery_actions:
            return False
        is_silent = self._misses[gpu.uuid] >= _MISSES_BEFORE_WITHDRAWAL
        return gpu.uuid in self.lost or is_silent or gpu.dead_since is not None

    def forget_absent(self, uuids: Iterable[str]) -> None:
        """Drops those of these GPUs that do not answer. An administrator has declared them gone."""
        if self.recovery_actions:
            for uuid in set(uuids) - self.recovery_actions.keys():
                self.known.pop(uuid, None)

    def _forget_replaced(self) -> None:
        slots = {self.known[uuid].pci_bus_id for uuid in self.recovery_actions}
        self.known = {
            uuid: gpu
            for uuid, gpu in self.known.items()
            if uuid in self.recovery_actions or gpu.pci_bus_id not in slots
        }

    def _problem(self, facts: GpuFacts) -> str | None:
        if facts.minor is None:
            return "its minor number is unknown"
        if cause := self._host.stuck_settings.get(facts.uuid):
            return f"what its last claim changed cannot be undone yet ({cause})"
        return None

    def _gpu(
        self, facts: GpuFacts, before: Changes, links: Mapping[str, str], hard: HardLimits | None
    ) -> Gpu:
        host = self._host
        position = topology.pci_position(host.sys_root, facts.pci_bus_id)
        return Gpu(
            name=gpu_name(facts.uuid),
            uuid=facts.uuid,
            index=facts.index,
            minor=facts.minor,
            product_name=facts.product_name,
            brand=facts.brand,
            architecture=facts.architecture,
            compute_capability=facts.compute_capability,
            memory_mib=facts.memory_mib,
            reserved_mib=facts.reserved_mib,
            pci_bus_id=facts.pci_bus_id,
            pcie_root=position.root,
            numa_node=position.numa_node,
            nvlink_group=links.get(facts.pci_bus_id or ""),
            mig=self._mig(facts, facts.mig, before) if facts.mig else None,
            cgpu=host.cgpu.settings(facts.minor),
            problem=self._problem(facts),
            mps_problem=host.mps_failures.get(facts.uuid, _MPS_PAUSE_SECONDS),
            fixed_time_slice=facts.uuid in host.checkpoint.state.faults.fixed_time_slice,
            hard_limits=facts.has_cgroup_limits and hard is not None and hard.problem is None,
        )

    def _mig(self, facts: GpuFacts, state: MigState, before: Changes) -> Mig:
        """As found: without our own changes, on record before or after NVML was read."""
        host, after = self._host, self._host.checkpoint.changes(facts.uuid)
        modes = (before.mig_mode_before, after.mig_mode_before, state.enabled)
        ours = {*before.instances, *after.instances}
        theirs = [i for i in state.instances if not any(mig.is_at(i, place) for place in ours)]
        found = Mig(
            enabled=next(mode for mode in modes if mode is not None),
            pending=state.pending,
            switchable=parse_version(facts.compute_capability or "0") >= _HOPPER
            and not (state.pending or facts.is_vgpu)
            and facts.uuid not in host.checkpoint.state.faults.unswitchable,
            profiles=tuple(MigProfile(**dataclasses.asdict(p)) for p in state.profiles),
            instances=tuple(map(mig.placement_of, theirs)),
        )
        if host.stuck_migs.get(facts.uuid) is not None:
            as_it_is = found.model_copy(update={"enabled": state.enabled, "switchable": False})
            return as_it_is.closing(mig.leftovers(host, facts.uuid))
        return found

    async def mps(self) -> Mps:
        try:
            reply = await self._host.supervisor.status()
        except NodeError as error:
            return Mps(problem=str(error))
        return Mps(problem=reply.problem, multi_user=reply.multi_user)

    def _module(self, gpus: list[Gpu]) -> Cgpu | None:
        host = self._host
        if (version := host.cgpu.version()) is None:
            return None
        problem = host.checkpoint.state.faults.cgpu
        if host.root.resolve(host.cgpu_hook) is None:
            problem = f"its hook {host.cgpu_hook} is not on the node; set cgpu.hook"
        return Cgpu(
            version=version,
            mix_strategies=host.cgpu_mix_strategies,
            restart_required=any(map(self._awaits_cgpu_policy, gpus)),
            problem=problem,
        )

    def _awaits_cgpu_policy(self, gpu: Gpu) -> bool:
        """Whether it is idle, and has another policy than the one that is wanted."""
        if gpu.cgpu is None or self._host.cgpu_policy in (None, gpu.cgpu.policy):
            return False
        held = self._host.checkpoint.state.grants_on(gpu.uuid)
        return not held and devices.can_run_whole(gpu) and self._host.cgpu.is_idle(gpu.minor)

    def apply_cgpu_policy(self, inventory: Inventory) -> bool:
        """Only on idle GPUs: what a change does to live instances is undocumented."""
        wanted, changed = self._host.cgpu_policy, False
        for gpu in inventory.gpus:
            if wanted is not None and self._awaits_cgpu_policy(gpu):
                self._host.cgpu.request_policy(gpu.minor, wanted)
                changed |= self._host.cgpu.settings(gpu.minor) != gpu.cgpu
        return changed
