"""What to try on a GPU, and what each outcome means."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from dra_driver.selftest import proofs
from dra_driver.selftest.client import Attempt, Observation
from gpu_core import booking
from gpu_core.api import devices
from gpu_core.api.config import read_spec
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.share import MigPlacement, Share, Strategy
from gpu_core.booking import Refusal, Target
from gpu_core.k8s.quantity import format_mib

_SUSPENDING = "suspend and resume"
_MEMORY = "2Gi"
_PERCENT = 25
# The driver rounds a thread cap to whole groups of multiprocessors.
_PERCENT_TOLERATED = 10
_ON_THE_GPU: dict[str, dict[str, Any]] = {
    "whole GPU": {},
    "time slicing": {"sharing": {"timeSlicingConfig": {"maxClients": 2}}},
    "time slicing, hard": {"sharing": {"timeSlicingConfig": {"memory": _MEMORY}}},
    "MPS": {
        "sharing": {
            "strategy": "MPS",
            "mpsConfig": {
                "defaultActiveThreadPercentage": _PERCENT,
                "defaultPinnedDeviceMemoryLimit": _MEMORY,
            },
        }
    },
    "cGPU": {"sharing": {"strategy": "CGPU", "cgpuConfig": {"memory": _MEMORY}}},
}


@dataclass(frozen=True)
class Case:
    """One strategy to try on one GPU."""

    name: str
    gpu: Gpu
    parameters: dict[str, Any]
    """The spec of the GpuClaimParameters that ask for `share`."""
    share: Share

    @property
    def suspends(self) -> bool:
        """It is the proof of suspending, which has the whole GPU and tries no limit."""
        return self.name == _SUSPENDING

    @property
    def limit_mib(self) -> int:
        return self.share.memory_mib or Target(self.gpu, self.share.mig).memory_mib

    @property
    def changes_mig(self) -> bool:
        """It makes an instance, or takes the GPU out of MIG mode."""
        if self.share.mig:
            return self.share.mig.uuid is None
        return self.gpu.mig is not None and self.gpu.mig.enabled


@dataclass(frozen=True)
class Result:
    """One line of the selftest's table."""

    gpu: int
    strategy: str
    outcome: Literal["ok", "FAIL", "skipped"]
    memory: str = "-"
    threads: str = "-"
    note: str = ""

    @classmethod
    def skipped(cls, case: Case, why: str) -> "Result":
        return cls(case.gpu.index, case.name, "skipped", note=why)


def _smallest_instance(gpu: Gpu) -> MigPlacement | None:
    places = [p for p in devices.placements(gpu) if p.uuid or p.profile.endswith("gb")]
    return min(places, key=lambda place: (not place.uuid, place.size), default=None)


def for_gpu(inventory: Inventory, gpu: Gpu) -> Iterator[Case | Result]:
    """A case for each strategy that the GPU has, or the reason why it cannot be tried now."""
    if gpu.problem:
        yield Result(gpu.index, "all", "FAIL", note=f"withdrawn, as {gpu.problem}")
        return
    asked: list[tuple[str, dict[str, Any], MigPlacement | None]] = []
    if devices.can_run_whole(gpu):
        asked += [(n, spec, None) for n, spec in _ON_THE_GPU.items() if n != "cGPU" or gpu.cgpu]
    if place := _smallest_instance(gpu):
        asked.append((f"MIG {place.profile}", {"mig": {"profile": place.profile}}, place))
    if not (obstacle := proofs.obstacle_on(inventory, gpu)):
        asked.append((_SUSPENDING, {}, None))
    for name, spec, place in asked:
        settings = read_spec("GpuClaimParameters", spec, name)
        base = Share("selftest", settings.strategy, mig=place, user="selftest")
        share = booking.size(base, settings, Target(gpu, place), inventory)
        if not isinstance(share, Refusal):
            yield Case(name, gpu, spec, share)
        elif settings.strategy is Strategy.TIME_SLICING:
            cause = inventory.hard_limits.problem if inventory.hard_limits else None
            yield Result(gpu.index, name, "skipped", note=cause or "needs driver R615 or later")
        else:
            yield Result(gpu.index, name, "skipped", note=share.text)
    if obstacle:
        yield Result(gpu.index, _SUSPENDING, "skipped", note=obstacle)


def _memory_fault(case: Case, seen: Observation) -> str | None:
    limit = format_mib(case.limit_mib)
    if not case.limit_mib:
        return None  # its memory is the host's, and NVML reports no size
    if not seen.as_given.allocates_within:
        return f"a quarter of its {limit} could not be allocated"
    if seen.as_given.allocates_past:
        return f"more than its {limit} was allocated"
    if case.share.hard_limit and seen.without_variables.allocates_past:
        return f"more than its {limit} was allocated once MPS's variables were dropped"
    return None


def _thread_fault(case: Case, capped: Attempt, uncapped: Attempt) -> str | None:
    share, seen = case.share, capped.multiprocessors
    profile = case.gpu.mig.profile(share.mig.profile) if case.gpu.mig and share.mig else None
    if profile and seen != profile.multiprocessors:
        return f"it has {seen} multiprocessors, and its profile {profile.multiprocessors}"
    percent = share.compute_percent
    if percent and seen * 100 > uncapped.multiprocessors * (percent + _PERCENT_TOLERATED):
        return f"the cap of {percent}% of the threads is not in force"
    return None


def judge(case: Case, seen: Observation) -> Result:
    given, bare = seen.as_given, seen.without_variables
    if error := given.error or bare.error:
        return Result(case.gpu.index, case.name, "FAIL", note=error)
    faults = [
        None if given.computes_rightly else "the kernel's results are wrong",
        _memory_fault(case, seen),
        _thread_fault(case, given, bare),
    ]
    fault = "; ".join(filter(None, faults))
    memory = "not held to" if given.allocates_past else "held to"
    of_all = f" of {bare.multiprocessors}" if case.share.compute_percent else ""
    enforcement = booking.enforcement(case.share)
    return Result(
        case.gpu.index,
        case.name,
        "FAIL" if fault else "ok",
        memory=f"{memory} {format_mib(case.limit_mib)}" if case.limit_mib else "-",
        threads=f"{given.multiprocessors}{of_all} SMs",
        note=fault or ("" if enforcement == "none" else enforcement),
    )


def judge_suspending(case: Case, seen: proofs.Outcome) -> Result:
    if seen.obstacle:
        return Result.skipped(case, seen.obstacle)
    if seen.error is not None:
        return Result(case.gpu.index, case.name, "FAIL", note=seen.error)
    memory, note = f"kept {format_mib(seen.size_mib)}", "the memory was freed, and came back whole"
    return Result(case.gpu.index, case.name, "ok", memory=memory, note=note)
