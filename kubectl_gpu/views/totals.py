"""Sums over GPUs, for `kubectl gpu list` and the console."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from kubectl_gpu.views.gpus import GpuView


@dataclass
class Totals:
    """Sums over some GPUs. Each counts as exactly one of in use, held, idle and closed."""

    gpus: int = 0
    in_use: int = 0
    held: int = 0
    idle: int = 0
    closed: int = 0
    booked_gpus: float = 0
    memory_mib: int = 0
    booked_mib: int = 0
    suspended_pods: int = 0
    suspended_gpus: float = 0
    won_back_gpus: float = 0
    """The part of `suspended_gpus` that others have booked."""

    def add(self, view: GpuView) -> None:
        self.gpus += 1
        if view.state == "closed":
            self.closed += 1
        elif view.state == "in use":
            self.in_use += 1
        elif view.state == "held":
            self.held += 1
        else:
            self.idle += 1
        self.booked_gpus += view.load
        self.memory_mib += view.gpu.bookable_mib
        self.booked_mib += view.booked_mib
        for given_up in view.given_up:
            self.suspended_pods += 1
            self.suspended_gpus += float(given_up.suspended)
            self.won_back_gpus += float(given_up.won_back)

    def describe_suspended(self) -> str:
        pods = (
            "1 suspended pod has"
            if self.suspended_pods == 1
            else f"{self.suspended_pods:,} suspended pods have"
        )
        return (
            f"{pods} given up {self.suspended_gpus:,.2f} GPUs. Others have booked "
            f"{self.won_back_gpus:,.2f} of that, which is won back."
        )

    @property
    def memory_gib(self) -> int:
        return self.memory_mib // 1024

    @property
    def booked_gib(self) -> int:
        """What is booked, rounded up as the whole is rounded down, so as to promise no false room."""
        return min(self.memory_gib, -(-self.booked_mib // 1024))

    def to_json(self) -> dict[str, float]:
        return {
            "gpus": self.gpus,
            "inUse": self.in_use,
            "held": self.held,
            "idle": self.idle,
            "closed": self.closed,
            "bookedGpus": round(self.booked_gpus, 3),
            "memoryMib": self.memory_mib,
            "bookedMemoryMib": self.booked_mib,
            "suspendedPods": self.suspended_pods,
            "suspendedGpus": round(self.suspended_gpus, 3),
            "wonBackGpus": round(self.won_back_gpus, 3),
        }


def add_up(views: Iterable[GpuView]) -> tuple[dict[str, Totals], Totals]:
    """The totals by product name, in order, and those of all the GPUs."""
    by_model: defaultdict[str, Totals] = defaultdict(Totals)
    for view in views:
        by_model[view.gpu.product_name].add(view)
    columns = zip(*map(astuple, by_model.values()), strict=True)
    return dict(sorted(by_model.items())), Totals(*map(sum, columns))
