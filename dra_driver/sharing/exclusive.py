"""No sharing: the device is handed over as it is."""

from collections.abc import Sequence

from dra_driver.sharing.setup import Edits, GrantedDevice, Host
from gpu_core.api.grant import Grant


async def apply(host: Host, devices: Sequence[GrantedDevice]) -> Edits:
    return Edits()


async def release(host: Host, gpu_uuid: str, remaining: Sequence[Grant]) -> None:
    """Nothing was changed."""


def adopt(host: Host, group: Sequence[Grant]) -> None:
    """Nothing was changed."""
