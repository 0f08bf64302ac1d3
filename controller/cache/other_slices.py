"""Other drivers' ResourceSlices, of which only the number of devices is kept."""

from typing import Annotated

from pydantic import BeforeValidator

from gpu_core.client import resources
from gpu_core.client.resources import Resource
from gpu_core.k8s.model import Record
from gpu_core.k8s.objects import KubeObject

# More than one pod could ask for.
_ANY_NUMBER = 2**31


def _count(devices: object) -> int:
    listed = devices if isinstance(devices, list) else []
    is_shared = any(isinstance(d, dict) and d.get("allowMultipleAllocations") for d in listed)
    return _ANY_NUMBER if is_shared else len(listed)


class OtherSliceSpec(Record):
    """How many devices a driver has in one place."""

    driver: str
    node_name: str = ""
    """Empty for devices that are not of one node."""
    devices: Annotated[int, BeforeValidator(_count)] = 0


class OtherSlice(KubeObject):
    """A ResourceSlice of another driver."""

    spec: OtherSliceSpec


OTHER_SLICES = Resource(resources.SLICES.api_version, resources.SLICES.plural, OtherSlice)
