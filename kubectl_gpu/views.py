"""What the commands show of a GPU, worked out by the controller's own booking rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from controller.placement.device_taints import GpuTaint
from dra_driver.api import booking, devices
from dra_driver.api.booking import Target, cgpu, mig, mps, rules, time_slicing, unowned
from dra_driver.api.grant import describe_share
from dra_driver.api.inventory import Gpu, GpuNode
from dra_driver.api.quantity import format_mib
from dra_driver.api.share import Role, Share, Strategy
from dra_driver.api.taints import DeviceTaint


def describe_unowned(gpu: Gpu) -> str:
    return f"{format_mib(gpu.unowned_mib)} is in use by processes that no claim owns"


@dataclass(frozen=True)
class Holder:
    claim: str
    pods: tuple[str, ...]
    node: str
    device: str
    share: Share

    @property
    def label(self) -> str:
        pods = ",".join(self.pods[:2]) + f" +{len(self.pods) - 2}" * (len(self.pods) > 2)
        return f"{self.share.namespace}/{pods}" if pods else f"{self.claim} (no pod yet)"

    def to_json(self) -> dict[str, Any]:
        return {
            "claim": self.claim,
            "pods": self.pods,
            "node": self.node,
            "device": self.device,
            "share": describe_share(self.share),
            "enforcement": self.share.enforcement,
        }


@dataclass(frozen=True)
class GpuView:
    node: GpuNode
    gpu: Gpu
    holders: Sequence[Holder]
    taints: Sequence[GpuTaint] = ()

    @property
    def shares(self) -> list[Share]:
        return [holder.share for holder in self.holders if holder.share.role is not Role.ADMIN]

    @property
    def cordoned(self) -> bool:
        return self.gpu.uuid in self.node.spec.cordoned_gpus

    def describe_taints(self) -> list[str]:
        """One line for each rule."""
        instances: dict[DeviceTaint, list[str]] = {}
        for found in self.taints:
            named = instances.setdefault(found.taint, [])
            if found.placement:
                named.append(f"{found.placement.profile} at {found.placement.start}")
        return [
            f"{taint.describe()} on MIG {', '.join(named)}" if named else taint.describe()
            for taint, named in instances.items()
        ]

    @property
    def strategy(self) -> str:
        if self.shares:
            return booking.mode_of(self.shares[0])
        if not devices.can_run_whole(self.gpu):
            return "MIG"
        return "unowned" if unowned.is_substantial(self.gpu) else "idle"

    @property
    def booked_mib(self) -> int:
        if any(
            share.role is Role.MIG_PARENT or (share.whole and not share.mig)
            for share in self.shares
        ):
            return self.gpu.bookable_mib
        in_instances = sum(
            Target(self.gpu, placement).memory_mib for placement in mig.instances(self.shares)
        )
        return min(self.gpu.bookable_mib, in_instances) or rules.booked_memory_mib(self.shares)

    @property
    def taken_mib(self) -> int:
        return min(self.gpu.bookable_mib, self.booked_mib + self.gpu.unowned_mib)

    @property
    def booked_compute(self) -> float:
        if self.strategy in ("MPS", "CGPU") and not self.shares[0].whole:
            return rules.booked_percent(self.shares) / 100
        if self.strategy == "MIG" and all(share.mig for share in self.shares):
            return sum(p.size for p in mig.instances(self.shares)) / mig.slice_count(self.gpu)
        return booking.load(self.gpu, self.shares)

    @property
    def largest_fit(self) -> str:
        shares, target = self.shares, Target(self.gpu)
        if self.gpu.problem or self.cordoned:
            return "withdrawn" if self.gpu.problem else "cordoned"
        if self.node.status.problem:
            return "maintenance" if self.node.spec.maintenance else "withdrawn"
        if any(taint.covers(None) for taint in self.taints):
            return "tainted"
        if self.strategy == "MIG":
            return self._largest_instance()
        free_mib = target.memory_mib - self.taken_mib
        if not shares and not unowned.is_substantial(self.gpu):
            return "whole GPU"
        if not shares:
            return format_mib(free_mib) if free_mib else "-"
        if shares[0].whole:
            return "-"
        if shares[0].strategy is Strategy.TIME_SLICING:
            return self._free_seats(free_mib)
        if shares[0].strategy is Strategy.CGPU:
            gib = sum(
                cgpu.cap_mib(self.gpu, n) <= free_mib for n in range(1, cgpu.card_gib(self.gpu) + 1)
            )
            return (
                f"{cgpu.free_percent(self.gpu, shares)}% {gib}Gi"
                if gib and cgpu.free_percent(self.gpu, shares)
                else "-"
            )
        full = free_mib <= 0 or rules.booked_clients(shares) >= mps.client_limit(target)
        return (
            "-" if full else f"{max(0, 100 - rules.booked_percent(shares))}% {format_mib(free_mib)}"
        )

    def _free_seats(self, free_mib: int) -> str:
        limit, has_memory = time_slicing.seats(self.shares), self.shares[0].memory_mib is not None
        seats = None if limit is None else limit - rules.booked_clients(self.shares)
        no_memory = not free_mib if has_memory else unowned.is_substantial(self.gpu)
        if no_memory or (seats is not None and seats <= 0):
            return "-"
        parts = [f"{seats} seat{'s' * (seats > 1)}"] if seats else []
        return " ".join(parts + [format_mib(free_mib)] * has_memory)

    def _largest_instance(self) -> str:
        free = [
            p
            for p in devices.placements(self.gpu)
            if not booking.conflict(self.gpu, self.shares, Share("", mig=p))
            and not any(taint.covers(p) for taint in self.taints)
        ]
        best = max(free, key=lambda p: (p.size, int(p.profile.partition("g")[0])), default=None)
        return best.profile if best else "-"

    def mig_map(self) -> str:
        """One cell for each memory slice."""
        standing = mig.instances(self.shares) | set(self.gpu.mig.instances if self.gpu.mig else ())
        starts, cells, position = {p.start: p for p in standing}, [], 0
        while position < mig.slice_count(self.gpu):
            placement = starts.get(position)
            size = placement.size if placement else 1
            cells.append(
                (placement.profile.partition("+")[0] if placement else ".").center(8 * size - 1)
            )
            position += size
        return f"[{'|'.join(cells)}]"

    def to_json(self) -> dict[str, Any]:
        return {
            "node": self.node.key,
            "index": self.gpu.index,
            "name": self.gpu.name,
            "uuid": self.gpu.uuid,
            "model": self.gpu.product_name,
            "strategy": self.strategy,
            "problem": self.gpu.problem,
            "cordoned": self.cordoned,
            "taints": [
                {"rule": found.taint.rule, "device": devices.device_name(self.gpu, found.placement)}
                | found.taint.taint.to_json()
                for found in self.taints
            ],
            "memoryMib": self.gpu.bookable_mib,
            "bookedMemoryMib": self.booked_mib,
            "unownedMemoryMib": self.gpu.unowned_mib,
            "hardLimits": self.gpu.hard_limits,
            "bookedComputePercent": round(self.booked_compute * 100),
            "largestFit": self.largest_fit,
            "holders": [holder.to_json() for holder in self.holders],
        }
