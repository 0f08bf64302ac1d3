"""Another driver's devices, in few words. No such driver runs: the slices are made up."""

from tests.support import make

DRIVER = "dra.net"
ROOT = "resource.kubernetes.io/pcieRoot"
CLASS = make.device_class("nic", f"device.driver == '{DRIVER}'")


def device(name, root=None, **attributes):
    kinds = {str: "string", bool: "bool", int: "int", list: "strings"}
    given = attributes | ({ROOT: root} if root else {})
    return {"name": name, "attributes": {k: {kinds[type(v)]: v} for k, v in given.items()}}


def slice_of(node, devices=1, driver=DRIVER, **spec):
    """With no node, the devices are on the network."""
    listed = [device(f"nic-{n}") for n in range(devices)] if isinstance(devices, int) else devices
    where = {"nodeName": node} if node else {"allNodes": True}
    pool = {"name": node or "network", "generation": 1, "resourceSliceCount": 1}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": f"{driver}-{pool['name']}"},
        "spec": {"driver": driver, "pool": pool, "devices": listed, **where, **spec},
    }


def request(name="nic", device_class="nic", **fields):
    return {"name": name, "exactly": make.exactly(device_class, **fields)}


def alone(**fields):
    return {"requests": [request(**fields)]}


def with_gpu(spec=None, **fields):
    """A GPU and a NIC under one PCIe root, as in DraNet's examples."""
    devices = make.devices(spec)
    requests = [*devices["requests"], request(**fields)]
    return devices | {"requests": requests, "constraints": [{"matchAttribute": ROOT}]}


def results(claim, driver=DRIVER):
    found = (claim.get("status", {}).get("allocation") or {}).get("devices", {}).get("results", ())
    return [f"{r['pool']}/{r['device']}" for r in found if r["driver"] == driver]
