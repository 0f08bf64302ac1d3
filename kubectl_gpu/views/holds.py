"""Room that is held for workloads which wait. No view may offer it to others."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpu_core.api import hold
from gpu_core.api.budget import Standing
from gpu_core.api.hold import HoldRecord
from gpu_core.api.share import Share
from gpu_core.k8s.pod import Pod


class Hold(NamedTuple):
    """One pod's part of a hold."""

    namespace: str
    pod: str
    """Empty if it does not exist yet, or the reader may not know it."""
    record: HoldRecord

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.pod}" if self.pod else f"a pod of {self.namespace}"

    @property
    def terms(self) -> str:
        """What follows its label. The room of a planned start is open to pods that end in time."""
        if self.record.purpose != hold.PLANNED:
            return ""
        return f" from {hold.start_text(self.record.until)}; pods that end by then may use it"

    def shares_on(self, gpu: str) -> list[Share]:
        return [held.share for held in self.record.shares if held.gpu == gpu]


def holds_of(pods: Iterable[Pod]) -> Iterator[Hold]:
    for pod in pods:
        if not pod.finished and (record := hold.read(pod)):
            name = "" if hold.is_stand_in(pod) else pod.metadata.name
            yield Hold(pod.metadata.namespace, name, record)


def awaited_pods(standings: Mapping[str, Standing]) -> list[Pod]:
    """Stand-ins for the pods that have room held, and do not exist yet."""
    return [
        hold.stand_in(namespace, stored)
        for namespace, standing in standings.items()
        for stored in standing.holds or ()
    ]
