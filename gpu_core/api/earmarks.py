"""Notes on a GpuNode that another driver's device is for one of our claims.

The controller writes one before it allocates the device. From then on the webhook refuses anyone
else's allocation of it, however long ago that was chosen. Tenants cannot write GpuNodes.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import ValidationError

from gpu_core import names
from gpu_core.k8s.model import Record
from gpu_core.k8s.objects import Claim

SECONDS = 60
"""For the allocation to follow."""
_PREFIX = f"{names.GROUP}/earmark-"


class Earmark(Record):
    """The claim that a device is for."""

    version: Literal[1] = 1
    claim: str
    uid: str
    until: int
    """In seconds since the epoch. After that it counts only while the claim has the device."""

    def holds(self, claim: Claim | None, device: tuple[str, str, str], now: float) -> bool:
        if claim is None or claim.metadata.uid != self.uid:
            return False
        if claim.status.allocation is None:
            return now < self.until
        return device in ((r.driver, r.pool, r.device) for r in claim.results_of(device[0]))


def key_of(device: Iterable[str]) -> str:
    """The annotation for a device, which is given by its driver, pool and name."""
    return _PREFIX + hashlib.sha256("/".join(device).encode()).hexdigest()[:32]


def read(annotations: Mapping[str, str]) -> dict[str, Earmark]:
    found = {}
    for key in (key for key in annotations if key.startswith(_PREFIX)):
        try:
            found[key] = Earmark.model_validate_json(annotations[key])
        except ValidationError:
            continue  # the controller's own check after its write still stands
    return found
