"""Inputs that the API server accepts, and that once stopped the controller for everyone."""

from benchmarks.rig import Json, devices
from gpu_core import names

GPU = f"device.attributes['{names.DRIVER}']"
NIC_CLASS = {
    "kind": "DeviceClass",
    "metadata": {"name": "nic"},
    "spec": {"selectors": [{"cel": {"expression": "device.driver == 'dra.net'"}}]},
}


def _instances(profiles: list[str], *, on_one_gpu: bool = False) -> Json:
    """One request for each. An empty profile is any."""
    rules = (profile and f"{GPU}.profile == '{profile}'" for profile in profiles)
    asks = (devices({}, cel=rule, device_class=names.MIG_CLASS)["requests"][0] for rule in rules)
    constraints = [{"matchAttribute": f"{names.DRIVER}/parentUUID"}] if on_one_gpu else []
    requests = [ask | {"name": f"r{number}"} for number, ask in enumerate(asks)]
    return {"requests": requests, "constraints": constraints}


def _growing_string() -> str:
    rule = "size(s9) < 0"
    for level in range(9, 0, -1):
        parts = ",".join([f"s{level - 1}"] * 10)
        rule = f"cel.bind(s{level}, '{'%s' * 10}'.format([{parts}]), {rule})"
    return f"cel.bind(s0, 'x', {rule})"


def _loops(outer: int, inner: int, result: str) -> str:
    body = f"{list(range(inner))}.all(b, q.compareTo(q) == 0)"
    return f"cel.bind(q, quantity('1'), {list(range(outer))}.all(a, {body})) && {result}"


def claims() -> dict[str, Json]:
    """Each one's `devices`, by the name of its pod."""
    nested: object = []
    for _ in range(600):
        nested = [nested]
    deep = {"opaque": {"driver": "dra.net", "parameters": {"a": nested}}}
    nic = devices({}, cel="device.attributes['dra.net'].numaNode == 0", device_class="nic")
    hard = ["1g.10gb"] * 10 + ["2g.20gb"] * 9 + ["4g.40gb"] * 8 + ["1g.20gb"]
    return {
        "nic": nic,
        "deep": nic | {"config": [deep]},
        "growing-string": devices({}, cel=_growing_string()),
        "slow-selector": devices({}, cel=_loops(90, 100, f"{GPU}.index < 0")),
        "slowest-allowed": devices({}, cel=_loops(6, 8, f"size({GPU}.uuid) == 0")),
        "no-such-uuid": devices({}, cel=f"{GPU}.uuid == 'GPU-0'"),
        "many-on-one-gpu": _instances([""] * 32, on_one_gpu=True),
        "eight-on-one-gpu": _instances(["1g.10gb"] * 8, on_one_gpu=True),
        "hard-to-search": _instances(hard),
    }
