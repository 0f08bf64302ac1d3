"""cGPU: the vendor's hook applies the quota that it finds in the container's environment."""

from collections.abc import Sequence

from dra_driver.errors import NodeError
from dra_driver.sharing import compute_mode
from dra_driver.sharing.setup import Edits, GrantedDevice, Host
from gpu_core.api.grant import Grant
from gpu_core.booking import cgpu as rules


async def apply(host: Host, devices: Sequence[GrantedDevice]) -> Edits:
    share = devices[0].grant.share
    for device in devices:
        module = host.cgpu.settings(device.gpu.minor)
        if module is None:
            raise NodeError(
                f"{host.name_of(device.gpu.uuid)} is not under the cGPU module; install the module"
            )
        if share.compute_percent is not None and module.policy not in rules.WEIGHTED_POLICIES:
            raise NodeError(
                f"cGPU policy {module.policy} cannot enforce computePercentage; use 2 or 3"
            )
        await compute_mode.ensure(host, device.gpu.uuid, compute_mode.DEFAULT)
    if host.root.resolve(host.cgpu_hook) is None:
        raise NodeError(f"the cGPU hook {host.cgpu_hook} is not on this node; set cgpu.hook")
    uuids = ",".join(device.uuid for device in devices)
    # Every variable is always set: one left out would be the image's to choose.
    env = {
        "ALIYUN_COM_GPU_MEM_DEV": str(rules.card_gib(devices[0].gpu)),
        "ALIYUN_COM_GPU_MEM_CONTAINER": str(share.cgpu_memory_gib),
        "ALIYUN_COM_GPU_SCHD_WEIGHT": str(share.cgpu_weight),
        "ALIYUN_COM_GPU_HIGH_PRIO": "0",
        "ALIYUN_COM_GPU_VISIBLE_DEVICES": uuids,
        "NVIDIA_VISIBLE_DEVICES": uuids,
        "CGPU_DISABLE": "false",
    }
    return Edits(env=env, prestart_hook=host.cgpu_hook, raw_devices=False)


async def release(host: Host, gpu_uuid: str, remaining: Sequence[Grant]) -> None:
    """The hook removes its instance when the container ends."""
    await compute_mode.restore(host, gpu_uuid, remaining)


def adopt(host: Host, group: Sequence[Grant]) -> None:
    """The instances are the hook's, and a compute mode that we changed can no longer be known."""
