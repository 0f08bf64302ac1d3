"""The webhook's decisions, as pure functions of the object under review."""

import copy
import json
from collections.abc import Iterable, Mapping
from typing import Any

from controller.placement import resolve
from dra_driver.api import budget, gangs, names, precedence, translation
from dra_driver.api.config import PARAMETER_KINDS, Reference, read_spec
from dra_driver.api.model import InputError, printable
from dra_driver.api.objects import (
    ClassSpec,
    DeviceClaim,
    DeviceConfig,
    ExactRequest,
    Metadata,
    Unparsed,
)
from dra_driver.api.policy import Policy
from dra_driver.api.scheduler_mode import offer, requests
from dra_driver.api.settings import Settings

Json = dict[str, Any]


def _describe(item: Json) -> str:
    metadata = item.get("metadata") or {}
    return printable(
        f"{item.get('kind')} {metadata.get('name') or metadata.get('generateName', '')}"
    )


def pod_patch(pod: Json, *, translate: bool) -> list[Json]:
    """Gates every pod that has claims. The controller knows whose they are, and lets it go.

    Raises InputError for GPU resources that cannot be translated.
    """
    spec, metadata, patch = pod["spec"], pod.get("metadata") or {}, []
    annotations = metadata.get("annotations") or {}
    if names.GANG_SIZE in annotations:
        gangs.annotated_size(
            Metadata.model_validate({k: v for k, v in metadata.items() if v}), _describe(pod)
        )
    # A static pod's mirror only reports what the kubelet runs anyway.
    if translate and "kubernetes.io/config.mirror" not in annotations:
        spec = copy.deepcopy(spec)
        claims = translation.translate(spec, metadata.get("labels") or {}, _describe(pod))
        changed = [key for key, value in spec.items() if value != pod["spec"].get(key)]
        patch += [{"op": "add", "path": f"/spec/{key}", "value": spec[key]} for key in changed]
        if claims:
            value = {**annotations, names.TRANSLATED: json.dumps(claims)}
            patch.append({"op": "add", "path": "/metadata/annotations", "value": value})
    gates, ours = spec.get("schedulingGates") or [], {"name": names.SCHEDULING_GATE}
    if spec.get("resourceClaims") and not spec.get("nodeName") and ours not in gates:
        patch.append({"op": "add", "path": "/spec/schedulingGates", "value": [*gates, ours]})
    return patch


def references(claim: Json) -> set[Reference]:
    return requests.references(claim["spec"].get("devices") or {}, _describe(claim))


def claim_patch(claim: Json, specs: Mapping[Reference, Any]) -> list[Json]:
    """For kube-scheduler. A claim's spec is immutable, so this is the only chance."""

    def spec_of(reference: Reference) -> Any:
        if reference not in specs:
            raise InputError(
                f"{_describe(claim)}: {reference.kind} {reference.name} does not exist; with "
                "allocator: scheduler, create it before the claim or put its spec in place"
            )
        return specs[reference]

    devices = claim["spec"].get("devices") or {}
    changed = requests.rewritten(devices, spec_of, _describe(claim))
    # Entry by entry, so that another driver's config is never written back.
    return [
        {"op": "replace", "path": f"/spec/devices/{field}/{index}", "value": entry}
        for field in ("requests", "config")
        for index, entry in enumerate(changed.get(field) or ())
        if entry != devices[field][index]
    ]


def _check_for_scheduler(devices: Json, where: str) -> None:
    if requests.lost_capacity(devices, where):
        raise InputError(
            f"{where}: a share of a GPU needs the feature gate {offer.GATES['MPS']}, which is off; "
            "turn it on, or install the driver with allocator: controller"
        )


def _read(configs: tuple[DeviceConfig, ...], where: str) -> list[precedence.Config]:
    """A name stands for no settings here, since its object is checked when that is written."""
    return list(precedence.read(configs, f"{where}.", lambda _: Settings()))


def _check_claim(devices: DeviceClaim, policy: Policy, where: str) -> None:
    configs = _read(devices.config, where)
    for request in devices.requests:
        for name, exact in request.options():
            winners = precedence.winners(configs, name)
            for settings in (winners.on_gpu, winners.on_mig):
                resolve.check_settings(settings, exact, policy, f"{where}: request {name}")


def validate(item: Json, policy: Policy | None = None, where: str = "") -> None:
    """Raises InputError. Names of parameter objects pass, since objects come in any order."""
    kind, spec = item.get("kind"), item.get("spec") or {}
    policy, where = policy or Policy(), where or _describe(item)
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
        devices = (spec if kind == "ResourceClaim" else spec.get("spec") or {}).get("devices") or {}
        _check_claim(DeviceClaim.model_validate(devices), policy, f"{where}: {path}.devices")
        if policy.allocator == "scheduler":
            _check_for_scheduler(devices, where)


def check_overlap(item: Json, stored: Iterable[Unparsed]) -> None:
    """For a GpuBudget that is valid in itself. Raises InputError."""
    where, own_name = _describe(item), item["metadata"].get("name")
    wanted = set(budget.read_spec(item.get("spec"), where).namespaces)
    for other in stored:
        if other.key != own_name and (
            both := wanted.intersection(budget.namespaces_in(other.spec))
        ):
            raise InputError(
                f"{where}: spec.namespaces: {min(both)} belongs to GpuBudget {other.key} already; "
                "take it out of one of them"
            )
