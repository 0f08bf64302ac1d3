"""What a container gets for one group of grants: its device nodes, and its strategy's edits."""

from collections.abc import Iterator, Sequence

from dra_driver.errors import TransientError
from dra_driver.gpu import device_numbers
from dra_driver.gpu.device_numbers import DeviceNumber
from dra_driver.gpu.driver_root import Root
from dra_driver.plugin.cdi import specs
from dra_driver.plugin.cdi.specs import Json
from dra_driver.sharing.setup import Edits, GrantedDevice, Host

_FOR_EVERYONE = {"fileMode": 0o666}


def _existing(host: Host, name: str) -> Json | None:
    roots: tuple[Root, ...] = (host.driver_root, host.root)
    for root in roots:
        if found := root.resolve(f"dev/{name}"):
            return {"path": f"/dev/{name}", "hostPath": root.host_path(found)}
    return None


def _by_number(number: DeviceNumber) -> Json:
    numbers = {"type": "c", "major": number.major, "minor": number.minor}
    return {"path": f"/dev/{number.name}", **numbers, **_FOR_EVERYONE}


def _capability(host: Host, path: str) -> Json:
    file = host.proc_root / device_numbers.CAPABILITIES / path / "access"
    if (number := device_numbers.of_capability(host.proc_root, file)) is None:
        raise TransientError(f"the MIG capability {file} or its device major is missing")
    return _by_number(number)


def _graphics_nodes(host: Host, bus_id: str | None) -> Iterator[Json]:
    for entry in sorted((host.sys_root / f"bus/pci/devices/{bus_id}/drm").glob("*")):
        if node := _existing(host, f"dri/{entry.name}"):
            # On the host they belong to groups that a container's user is not in.
            yield node | _FOR_EVERYONE


def _device_nodes(host: Host, device: GrantedDevice) -> list[Json]:
    uvm = device_numbers.of_uvm(host.proc_root)
    if device.gpu.minor is None or not uvm:
        raise TransientError(
            f"{host.name_of(device.gpu.uuid)} has no minor number, or nvidia-uvm is not loaded"
        )
    numbers = (*device_numbers.of_gpu(device.gpu.minor), *uvm)
    nodes = [_existing(host, number.name) or _by_number(number) for number in numbers]
    if modeset := _existing(host, "nvidia-modeset"):
        nodes.append(modeset)
    if device.instance is None:
        return [*nodes, *_graphics_nodes(host, device.gpu.pci_bus_id)]
    path = f"gpu{device.gpu.minor}/mig/gi{device.instance.gpu_instance_id}"
    compute_path = f"{path}/ci{device.instance.compute_instance_id}"
    return [*nodes, _capability(host, path), _capability(host, compute_path)]


def group_edits(
    host: Host, devices: Sequence[GrantedDevice], edits: Edits, hooks: Sequence[Json]
) -> Json:
    # `void` keeps NVIDIA's legacy runtime from injecting the GPUs that the image asks for.
    env = {"NVIDIA_VISIBLE_DEVICES": "void", **edits.env}
    nodes = {
        n["path"]: n for device in devices if edits.raw_devices for n in _device_nodes(host, device)
    }
    mounts = [specs.mount(path, at, specs.WRITABLE) for at, path in edits.mounts.items()]
    return specs.without_empty_parts(
        {
            "env": [f"{name}={value}" for name, value in env.items()],
            "deviceNodes": list(nodes.values()),
            "mounts": mounts,
            "hooks": list(hooks),
        }
    )
