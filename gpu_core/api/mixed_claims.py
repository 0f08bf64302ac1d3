"""Claims that hold another driver's devices beside GPUs. We allocate all of such a claim."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from gpu_core import names
from gpu_core.k8s import taints
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, DeviceClaim, DeviceClass, DeviceConfig, ExactRequest, Result

REMEDY = "move that request to a claim of its own"


class Additions(NamedTuple):
    """The other driver's part of an allocation."""

    results: Sequence[dict[str, Any]] = ()
    config: Sequence[dict[str, Any]] = ()


def check(devices: DeviceClaim, others: Container[str], where: str) -> None:
    """Raises InputError for what we cannot allocate. `others` names the options that are not for GPUs."""
    for request in devices.requests:
        options = dict(request.options())
        for name, exact in ((n, exact) for n, exact in options.items() if n in others):
            if not all(other in others for other in options):
                raise InputError(
                    f"{where}: request {request.name}: firstAvailable cannot choose between a GPU "
                    f"and DeviceClass {exact.device_class_name}; ask for each in a request of its own"
                )
            given = {
                "adminAccess": exact.admin_access,
                "capacity.requests": exact.capacity and exact.capacity.requests,
                "derivedAttributes": exact.derived_attributes,
            }
            for field in filter(given.get, given):
                raise InputError(
                    f"{where}: request {name}: {field} is not supported for another driver's "
                    f"device in a claim with a GPU; {REMEDY}"
                )


def maybe_for_gpus(claim: Claim, classes: Mapping[str, DeviceClass]) -> dict[str, ExactRequest]:
    """The claim's options, but for those whose class is plainly another driver's."""
    return {
        name: exact
        for name, exact in claim.options().items()
        if not classes.get(exact.device_class_name, DeviceClass()).rules_out(names.DRIVER)
    }


def with_requests(claim: Claim, kept: Container[str]) -> Claim:
    """The claim with only those requests that have one of these options."""
    devices = claim.spec.devices
    requests = tuple(r for r in devices.requests if any(name in kept for name, _ in r.options()))
    spec = claim.spec.model_copy(
        update={"devices": devices.model_copy(update={"requests": requests})}
    )
    return claim.model_copy(update={"spec": spec})


def _entry(config: DeviceConfig, source: str, requests: Sequence[str]) -> list[dict[str, Any]]:
    # Our plugin trusts what an allocation has for it, so nothing of that is ever copied.
    if config.opaque is None or config.opaque.driver == names.DRIVER:
        return []
    opaque = {"driver": config.opaque.driver, "parameters": config.opaque.parameters}
    return [{"source": source, "requests": list(requests), "opaque": opaque}]


def additions(
    claim: Claim, results: Sequence[Result], classes: Mapping[str, DeviceClass]
) -> Additions:
    """These results, with the config that kube-scheduler would give them: the classes' first."""
    if not results:
        return Additions()
    options, written, by_class = claim.options(), [], dict[str, dict[str, None]]()
    for result in results:
        exact = options[result.request]
        entry = result.model_dump(include={"request", "driver", "pool", "device"})
        if exact.tolerations:
            entry["tolerations"] = taints.for_result(exact.tolerations)
        written.append(entry)
        by_class.setdefault(exact.device_class_name, {})[result.request] = None
    config = []
    for name, requests in by_class.items():
        for given in classes.get(name, DeviceClass()).spec.config:
            config += _entry(given, "FromClass", list(requests))
    for given in claim.spec.devices.config:
        if any(given.covers(result.request) for result in results):
            config += _entry(given, "FromClaim", given.requests)
    return Additions(written, config)
