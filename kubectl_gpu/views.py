"""What the commands show of a GPU, worked out by the controller's own booking rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from controller.placement import state
from controller.placement.device_taints import GpuTaint
from controller.report import free_room
from dra_driver.api import booking, devices
from dra_driver.api.booking import Target, mig, unowned
from dra_driver.api.inventory import Gpu, GpuNode
from dra_driver.api.quantity import format_mib
from dra_driver.api.share import Role, Share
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
        pods = ",".join(self.pods[:2]) + (f" +{len(self.pods) - 2}" if len(self.pods) > 2 else "")
        return f"{self.share.namespace}/{pods}" if pods else f"{self.claim} (no pod yet)"

    def to_json(self) -> dict[str, Any]:
        return {
            "claim": self.claim,
            "pods": self.pods,
            "node": self.node,
            "device": self.device,
            "share": booking.describe(self.share),
            "enforcement": booking.enforcement(self.share),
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
        return booking.booked_mib(self.gpu, self.shares)

    @property
    def taken_mib(self) -> int:
        return min(self.gpu.bookable_mib, self.booked_mib + self.gpu.unowned_mib)

    @property
    def booked_compute(self) -> float:
        shares = self.shares
        if shares and all(share.mig for share in shares):
            return sum(p.size for p in mig.instances(shares)) / mig.slice_count(self.gpu)
        if shares and not any(share.whole for share in shares):
            return booking.RULES[shares[0].strategy].compute_load(Target(self.gpu), shares)
        return booking.load(self.gpu, shares)

    @property
    def largest_fit(self) -> str:
        if self.gpu.problem or self.cordoned:
            return "withdrawn" if self.gpu.problem else "cordoned"
        if self.node.status.problem:
            return "maintenance" if self.node.spec.maintenance else "withdrawn"
        if any(taint.covers(None) for taint in self.taints):
            return "tainted"
        alone = self.node.status.model_copy(update={"gpus": (self.gpu,)})
        (card,) = state.cards_of(alone, self.node.spec, {}, lambda _: tuple(self.taints))
        return free_room.largest_fit(card.model, state.usage_of(card.model, self.shares)) or "-"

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
