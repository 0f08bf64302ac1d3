"""The claims that Kueue does not admit, for `doctor` and `fit`."""

from gpu_core.k8s.objects import DeviceClaim


def obstacle(devices: DeviceClaim) -> str | None:
    """What in a claim's template keeps Kueue from admitting the workload."""
    exact = [request.exactly for request in devices.requests if request.exactly]
    found = {
        "firstAvailable": len(exact) < len(devices.requests),
        "selectors": any(request.selectors for request in exact),
        "allocationMode: All": any(request.allocation_mode == "All" for request in exact),
        "constraints": bool(devices.constraints),
        "config": bool(devices.config),
    }
    return next((name for name, is_there in found.items() if is_there), None)


def refusal(claim_name: object, what: str) -> str:
    return f"Kueue 0.17 does not admit it, as {claim_name} has {what}"
