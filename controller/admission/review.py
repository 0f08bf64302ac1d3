"""The webhook's decisions on claims, parameters and budgets, as pure functions."""

from collections.abc import Iterable, Mapping
from typing import Any

from controller.scheduler.placement import resolve
from gpu_core import names
from gpu_core.api import budget, precedence
from gpu_core.api.config import PARAMETER_KINDS, Reference, read_spec
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import InputError, printable
from gpu_core.k8s.objects import (
    ClassSpec,
    DeviceClaim,
    DeviceClass,
    DeviceConfig,
    ExactRequest,
    Unparsed,
)
from gpu_core.scheduler_mode import offer, requests

Json = dict[str, Any]


def describe(item: Json) -> str:
    metadata = item.get("metadata") or {}
    return printable(
        f"{item.get('kind')} {metadata.get('name') or metadata.get('generateName', '')}"
    )


def annotation_patch(item: Json, name: str, value: str) -> Json:
    annotations = {**(item["metadata"].get("annotations") or {}), name: value}
    return {"op": "add", "path": "/metadata/annotations", "value": annotations}


def devices_of(item: Json) -> Json:
    """Of a claim or a template."""
    spec = item.get("spec") or {}
    spec = spec if item.get("kind") == "ResourceClaim" else spec.get("spec") or {}
    # The API server writes an empty list of requests as null.
    return {field: value for field, value in (spec.get("devices") or {}).items() if value}


def references(claim: Json) -> set[Reference]:
    return requests.references(claim["spec"].get("devices") or {}, describe(claim))


def claim_patch(
    claim: Json, specs: Mapping[Reference, Any], around: requests.ClaimContext
) -> list[Json]:
    """For kube-scheduler. A claim's spec is immutable, so this is the only chance."""

    def spec_of(reference: Reference) -> Any:
        if reference not in specs:
            raise InputError(
                f"{describe(claim)}: {reference.kind} {reference.name} does not exist; with "
                "allocator: scheduler, create it before the claim or put its spec in place"
            )
        return specs[reference]

    devices = claim["spec"].get("devices") or {}
    changed = requests.rewritten(devices, spec_of, describe(claim), around)
    # Entry by entry, so that another driver's config is never written back.
    return [
        {"op": "replace", "path": f"/spec/devices/{field}/{index}", "value": entry}
        for field in ("requests", "config")
        for index, entry in enumerate(changed.get(field) or ())
        if entry != devices[field][index]
    ]


def capacity_patch(item: Json, classes: Mapping[str, DeviceClass], policy: Policy) -> list[Json]:
    """A server with the gate off drops capacity requests silently, just after this step.

    Where they are supported, the object is marked, so that `validate` notices if they have gone.
    """
    for option in requests.options_in(devices_of(item)):
        name = option.get("deviceClassName", "")
        device_class = classes.get(name, DeviceClass())
        is_ours = name in names.OWN_CLASSES or device_class.names_driver(names.DRIVER)
        if not is_ours or not (option.get("capacity") or {}).get("requests"):
            continue
        if policy.allocator == "scheduler":
            return [annotation_patch(item, names.ASKS_CAPACITY, "true")]
        raise InputError(
            f"{describe(item)}: capacity.requests is not supported with allocator: controller; use "
            f"GpuClaimParameters, or give the pod the annotation {names.GPU}: 4Gi or the like"
        )
    return []


def _check_capacity_is_kept(item: Json, where: str) -> None:
    annotations = (item.get("metadata") or {}).get("annotations") or {}
    if names.ASKS_CAPACITY in annotations and not requests.asks_capacity(devices_of(item)):
        raise InputError(
            f"{where}: a share of a GPU needs the feature gate {offer.GATES['MPS']} for its "
            "capacity.requests, and that is off; turn it on, or install the driver with allocator: "
            "controller"
        )


def _read(configs: tuple[DeviceConfig, ...], where: str) -> list[precedence.Config]:
    """A name stands for no settings here, since its object is checked when that is written."""
    return list(precedence.read(configs, f"{where}.", lambda _: Settings()))


def _check_claim(
    devices: DeviceClaim, policy: Policy, classes: Mapping[str, DeviceClass], where: str
) -> None:
    configs = _read(devices.config, where)
    for request in devices.requests:
        for name, exact in request.options():
            found = classes.get(exact.device_class_name, DeviceClass())
            sizes = [c for c in precedence.of_class(found) if c.settings.is_size]
            # The parameters behind a name are not known here, so the controller judges those.
            own = [c for c in configs if not sizes or not precedence.references([c.given], "")]
            winners = precedence.winners([*sizes, *own], name)
            for settings in (winners.on_gpu, winners.on_mig):
                resolve.check_settings(settings, exact, policy, f"{where}: request {name}")


def validate(
    item: Json,
    policy: Policy | None = None,
    where: str = "",
    classes: Mapping[str, DeviceClass] | None = None,
) -> None:
    """Raises InputError. Names of parameter objects pass, since objects come in any order."""
    kind, spec = item.get("kind"), item.get("spec") or {}
    policy, where = policy or Policy(), where or describe(item)
    if kind in PARAMETER_KINDS:
        settings = read_spec(kind, spec, where)
        resolve.check_settings(settings, ExactRequest(count=settings.count or 1), policy, where)
    elif kind == budget.KIND:
        if policy.allocator == "scheduler":
            raise InputError(f"{where}: budgets need the chart value allocator: controller")
        budget.read_spec(spec, where)
    elif kind == "DeviceClass":
        _read(ClassSpec.model_validate(spec).config, f"{where}: spec")
    elif kind in ("ResourceClaim", "ResourceClaimTemplate"):
        path = "spec" if kind == "ResourceClaim" else "spec.spec"
        devices = DeviceClaim.model_validate(devices_of(item))
        _check_claim(devices, policy, classes or {}, f"{where}: {path}.devices")
        _check_capacity_is_kept(item, where)


def check_overlap(item: Json, stored: Iterable[Unparsed]) -> None:
    """For a GpuBudget that is valid in itself. Raises InputError."""
    where, own_name = describe(item), item["metadata"].get("name")
    wanted = set(budget.read_spec(item.get("spec"), where).namespaces)
    for other in stored:
        if other.key != own_name and (
            both := wanted.intersection(budget.namespaces_in(other.spec))
        ):
            raise InputError(
                f"{where}: spec.namespaces: {min(both)} belongs to GpuBudget {other.key} already; "
                "take it out of one of them"
            )
