"""Finds the pods whose excess over their share reaches into memory that is booked for others."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from dra_driver.gpu.facts import Process
from dra_driver.plugin.node_pods import Holding, NodePods, by_pod
from dra_driver.plugin.usage_meter import Measured
from gpu_core.api import healing
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Gpu, Inventory, PodFault
from gpu_core.api.share import MigPlacement, Role
from gpu_core.booking import Target
from gpu_core.booking.rules import booked_memory_mib
from gpu_core.k8s.quantity import format_mib

CONTEXT_MARGIN_MIB = 1024
# With no bound, a pod could take any amount by spreading it over enough processes.
_PROCESSES_WITH_A_MARGIN = 4
_FORGIVE_SECONDS = 60


@dataclass(frozen=True)
class Use:
    """The memory that one pod uses and was granted, on one GPU or MIG instance."""

    pod_uid: str
    used_mib: int
    processes: int
    granted_mib: int
    clients: int = 1

    @property
    def excess_mib(self) -> int:
        return self.used_mib - self.granted_mib

    def is_past_margin(self, margin_mib: int) -> bool:
        contexts = min(self.processes, max(_PROCESSES_WITH_A_MARGIN, self.clients))
        return self.excess_mib > contexts * margin_mib


def offenders(uses: Iterable[Use], unbooked_mib: int, margin_mib: int) -> list[Use]:
    """The fewest pods without whose excess the others' would fit into what nobody has booked."""
    over = [use for use in uses if use.is_past_margin(margin_mib)]
    over.sort(key=lambda use: (use.excess_mib, use.pod_uid))
    found = []
    while sum(use.excess_mib for use in over) > max(0, unbooked_mib):
        found.append(over.pop())
    return found


def _use(pod_uid: str, held: Sequence[Holding], processes: Sequence[Process]) -> Use:
    return Use(
        pod_uid,
        used_mib=sum(process.memory_mib or 0 for process in processes),
        processes=len(processes),
        granted_mib=sum(claim.pod_mib(pod, grant) for pod, claim, grant in held),
        clients=sum(grant.share.clients for _, _, grant in held),
    )


def _booked_mib(holdings: Iterable[Holding]) -> int:
    """A claim has booked its clients' memory, or more if more pods than that have joined it."""
    granted: Counter[tuple[str, Grant]] = Counter()
    for pod, claim, grant in holdings:
        granted[claim.key, grant] += claim.pod_mib(pod, grant)
    return sum(max(mib, booked_memory_mib([grant.share])) for (_, grant), mib in granted.items())


def _accusation(gpu: Gpu, use: Use, now: float) -> PodFault:
    message = (
        f"it has taken {format_mib(use.used_mib)} of GPU {gpu.index} with a share of "
        f"{format_mib(use.granted_mib)}, and the rest is booked for others; ask for more, or run fewer "
        "processes"
    )
    since = datetime.fromtimestamp(int(now), UTC)
    return PodFault(
        pod_uid=use.pod_uid, reason=healing.MEMORY_OVERRUN, message=message, since=since
    )


class _Sighting(NamedTuple):
    fault: PodFault
    at: float


class Overruns:
    """Reports pods that use memory booked for others. The controller does the evicting."""

    def __init__(self, node_pods: NodePods, margin_mib: int, changed: Callable[[], None]) -> None:
        self._node_pods = node_pods
        self._margin_mib = margin_mib
        self._changed = changed
        self._recent: dict[str, _Sighting] = {}
        """By UID. A short dip does not set a pod's clock back."""
        self.pod_faults: list[PodFault] = []

    def remember(self, published: Inventory) -> None:
        """So that a restart of the plugin sets no clock back either."""
        ours = (fault for fault in published.pod_faults if fault.reason == healing.MEMORY_OVERRUN)
        self._recent = {fault.pod_uid: _Sighting(fault, time.time()) for fault in ours}

    def judge(self, gpus: Sequence[Gpu], measured: Measured, now: float) -> None:
        recent = {uid: e for uid, e in self._recent.items() if now - e.at < _FORGIVE_SECONDS}
        accused = {}
        for gpu in gpus:
            for use in self._offenders_on(gpu, measured):
                # The first words are kept, since each change would be a write to the API.
                known = recent.get(use.pod_uid)
                accused[use.pod_uid] = known.fault if known else _accusation(gpu, use, now)
        self._recent = recent | {uid: _Sighting(fault, now) for uid, fault in accused.items()}
        pod_faults = [accused[uid] for uid in sorted(accused)]
        if pod_faults != self.pod_faults:
            self.pod_faults = pod_faults
            self._changed()

    def _offenders_on(self, gpu: Gpu, measured: Measured) -> Iterator[Use]:
        by_instance: defaultdict[MigPlacement | None, list[Holding]] = defaultdict(list)
        for held in self._node_pods.on_their_gpus():
            if held.grant.gpu_uuid == gpu.uuid and held.grant.share.role is Role.USE:
                by_instance[held.grant.share.mig].append(held)
        # Memory is measured for a pod on a whole GPU, so one with two MIG instances is not judged.
        counts = Counter(uid for some in by_instance.values() for uid in by_pod(some))
        for instance, holdings in by_instance.items():
            pods = by_pod(holdings)
            if len(pods) < 2:
                continue  # a pod that is alone takes nothing from anyone
            uses = (
                _use(uid, held, measured.get((uid, gpu.uuid), ()))
                for uid, held in pods.items()
                if counts[uid] == 1 and all(grant.share.memory_mib for _, _, grant in held)
            )
            unbooked = Target(gpu, instance).memory_mib - _booked_mib(holdings)
            yield from offenders(
                uses, unbooked - (0 if instance else gpu.unowned_mib), self._margin_mib
            )
