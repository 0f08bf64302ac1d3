"""The webhook's decisions on claims, parameters and budgets, as pure functions."""

from collections.abc import Mapping

from controller.admission import allocators, keys
from controller.admission.translation import annotations_of
from controller.admission.translation.context import Json
from controller.scheduler.placement import resolve
from gpu_core import names
from gpu_core.api import budget, mixed_claims, precedence, vfio
from gpu_core.api.config import PARAMETER_KINDS, read_spec
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import InputError, printable
from gpu_core.k8s.objects import (
    ClassSpec,
    DeviceClaim,
    DeviceClass,
    DeviceConfig,
    ExactRequest,
)
from gpu_core.scheduler_mode import requests


def describe(item: Json) -> str:
    metadata = item.get("metadata") or {}
    return printable(
        f"{item.get('kind')} {metadata.get('name') or metadata.get('generateName', '')}"
    )


def devices_of(item: Json) -> Json:
    """The `devices` of a claim or a template."""
    spec = item.get("spec") or {}
    spec = spec if item.get("kind") == "ResourceClaim" else spec.get("spec") or {}
    # The API server writes an empty list of requests as null.
    return {field: value for field, value in (spec.get("devices") or {}).items() if value}


def capacity_patch(item: Json, classes: Mapping[str, DeviceClass], policy: Policy) -> list[Json]:
    """The patch for a claim or a template that asks for our devices' capacity. Raises InputError."""
    for option in requests.options_in(devices_of(item)):
        name = option.get("deviceClassName", "")
        device_class = classes.get(name, DeviceClass())
        is_ours = name in names.OWN_CLASSES or device_class.names_driver(names.DRIVER)
        if is_ours and (option.get("capacity") or {}).get("requests"):
            return allocators.of(policy).capacity_patch(item, describe(item))
    return []


def _read(configs: tuple[DeviceConfig, ...], where: str) -> list[precedence.Config]:
    """Parses configs. A name stands for no settings, since its object is checked when that is written."""
    return list(precedence.read(configs, f"{where}.", lambda _: Settings()))


def _check_claim(
    devices: DeviceClaim, policy: Policy, classes: Mapping[str, DeviceClass], where: str
) -> None:
    configs, others, has_gpus = _read(devices.config, where), set(), False
    for request in devices.requests:
        for name, exact in request.options():
            if exact.device_class_name == names.VFIO_CLASS:
                raise InputError(f"{where}: request {name}: {vfio.UNSUPPORTED}")
            found = classes.get(exact.device_class_name, DeviceClass())
            if found.rules_out(names.DRIVER):
                others.add(name)
                continue
            has_gpus |= exact.device_class_name in names.OWN_CLASSES or found.names_driver(
                names.DRIVER
            )
            sizes = [c for c in precedence.of_class(found) if c.settings.is_size]
            # The parameters behind a name are not known here, so the controller judges those.
            own = [c for c in configs if not sizes or not precedence.references([c.given], "")]
            winners = precedence.winners([*sizes, *own], name)
            for settings in (winners.on_gpu, winners.on_mig):
                resolve.check_settings(settings, exact, policy, f"{where}: request {name}")
    if has_gpus and policy.allocator == "controller":
        mixed_claims.check(devices, others, where)


def validate(
    item: Json,
    policy: Policy | None = None,
    where: str = "",
    classes: Mapping[str, DeviceClass] | None = None,
) -> None:
    """Raises InputError for a bad object. Names of parameters pass, since objects come in any order."""
    kind, spec = item.get("kind"), item.get("spec") or {}
    policy, where = policy or Policy(), where or describe(item)
    if kind in ("DeviceClass", *PARAMETER_KINDS):
        for problem in keys.bad_switches(annotations_of(item), (names.SUSPEND,)):
            raise InputError(f"{where}: {problem}")
    if kind in PARAMETER_KINDS:
        settings = read_spec(kind, spec, where)
        resolve.check_settings(settings, ExactRequest(count=settings.count or 1), policy, where)
    elif kind == budget.KIND:
        allocators.of(policy).check_budget(where)
        budget.read_spec(spec, where)
    elif kind == "DeviceClass":
        _read(ClassSpec.model_validate(spec).config, f"{where}: spec")
    elif kind in ("ResourceClaim", "ResourceClaimTemplate"):
        path = "spec" if kind == "ResourceClaim" else "spec.spec"
        devices = DeviceClaim.model_validate(devices_of(item))
        _check_claim(devices, policy, classes or {}, f"{where}: {path}.devices")
        allocators.check_capacity_is_kept(item, devices_of(item), where)
