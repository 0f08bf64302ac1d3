"""Turns objects of earlier DRA APIs into resource.k8s.io/v1."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_core import names
from gpu_core.api import budget, cel_text
from gpu_core.api.config import PARAMETER_KINDS, read_spec
from gpu_core.api.policy import Policy
from gpu_core.k8s.model import InputError, printable, quoted, suggest
from gpu_core.k8s.objects import DeviceClass
from kubectl_gpu.commands.convert.documents import maps_in, plain, replace_keys, require_map

Note = Callable[[str], None]

V1 = "resource.k8s.io/v1"
_CLASSIC = ("resource.k8s.io/v1alpha1", "resource.k8s.io/v1alpha2")
_BETAS = ("resource.k8s.io/v1alpha3", "resource.k8s.io/v1beta1", "resource.k8s.io/v1beta2")
_CLASSIC_FIELDS = ("resourceClassName", "parametersRef", "allocationMode")
_RENAMED = {
    "activeThreadPercentage": "defaultActiveThreadPercentage",
    "pinnedDeviceMemoryLimit": "defaultPerDevicePinnedMemoryLimit",
}
_NUMBERS = (
    "count",
    "index",
    "clients",
    "maxClients",
    "computePercentage",
    "defaultActiveThreadPercentage",
)


@dataclass(frozen=True)
class Context:
    """What converting one object needs to know of the whole input."""

    specs: Mapping[tuple[str, str, str], dict[str, Any]]
    """Of each parameters object in the input, by namespace, kind and name."""
    note: Note
    policy: Policy
    classes: Mapping[str, DeviceClass]

    @property
    def for_scheduler(self) -> bool:
        return self.policy.allocator == "scheduler"

    def find(self, namespace: str, kind: str, name: str) -> dict[str, Any] | None:
        # An object with no namespace lands in whichever one kubectl is given.
        near = (
            s
            for key, s in self.specs.items()
            if key[1:] == (kind, name) and "" in (namespace, key[0])
        )
        return self.specs.get((namespace, kind, name), next(near, None))


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turns what a field of the wrong type causes in the block into an InputError."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, TypeError, KeyError, ValueError) as error:
        remedy = "`kubectl apply --dry-run=server` names it"
        raise InputError(f"{where}: a field has the wrong type; {remedy}") from error


def refuse_unknown_fields(spec: Any, fields: Sequence[str], where: str) -> None:
    if unknown := [printable(str(key)) for key in spec if key not in fields]:
        hint = suggest(unknown[0], fields, "fields")
        raise InputError(f"{where}.{unknown[0]}: unknown field; {hint}")


def fields_of(value: Any, fields: Sequence[str], where: str) -> dict[str, Any]:
    """Those that are set, in a map of another project's that may be left out."""
    given = {} if value is None else require_map(value, where)
    refuse_unknown_fields(given, fields, where)
    return {key: found for key, found in given.items() if found is not None}


def tidy_parameters(item: Any, where: str) -> dict[str, Any]:
    """Brings a parameters object into today's spelling, checks it, and returns its spec."""
    for part in maps_in(item.get("spec")):
        for key, value in list(part.items()):
            if key in _RENAMED and _RENAMED[key] not in part:
                replace_keys(part, [key], {_RENAMED[key]: value})
                key = _RENAMED[key]
            if key in _NUMBERS and isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value):
                part[key] = int(value)
            elif isinstance(key, int) and str(key) not in part:
                replace_keys(part, [key], {str(key): value})
    read_spec(item["kind"], plain(item.get("spec")), where)
    return dict(plain(item.get("spec") or {}))


def _parameters(
    reference: Any, namespace: str, context: Context, where: str
) -> tuple[dict[str, Any], int]:
    require_map(reference, where)
    kind, name = str(reference.get("kind")), reference.get("name")
    if reference.get("apiGroup") != names.GROUP:
        raise InputError(
            f"{where}.apiGroup: only {names.GROUP} can be converted, not {quoted(reference.get('apiGroup'))}"
        )
    if kind not in PARAMETER_KINDS:
        raise InputError(
            f"{where}.kind: {quoted(kind)} is not supported; {suggest(kind, PARAMETER_KINDS, 'kinds')}"
        )
    if not name or not isinstance(name, str):
        raise InputError(f"{where}.name: is required, as text")
    spec = context.find(namespace, kind, name)
    if spec is None and kind == "GpuClaimParameters":
        context.note(f"{where}: {kind} {name} is not in the input, so its count is taken to be 1")
    parameters = {"apiVersion": names.API_VERSION, "kind": kind, "name": name}
    count = int((spec or {}).get("count", 1))
    return {"opaque": {"driver": names.DRIVER, "parameters": parameters}}, count


def _classic_claim(spec: Any, namespace: str, context: Context, where: str) -> None:
    if "devices" in spec:
        return  # an alias of a spec that has been converted
    refuse_unknown_fields(spec, _CLASSIC_FIELDS, where)
    if not spec.get("resourceClassName"):
        raise InputError(f"{where}.resourceClassName: is required; write {names.GPU_CLASS}")
    if spec.get("allocationMode") == "Immediate":
        context.note(
            f"{where}.allocationMode: Immediate is gone; the claim is allocated with its first pod"
        )
    exactly = {"deviceClassName": spec["resourceClassName"]}
    devices: dict[str, Any] = {"requests": [{"name": "gpu", "exactly": exactly}]}
    if "parametersRef" in spec:
        config, count = _parameters(
            spec["parametersRef"], namespace, context, f"{where}.parametersRef"
        )
        devices["config"] = [config]
        exactly |= {"count": count} if count > 1 else {}
    replace_keys(spec, _CLASSIC_FIELDS, {"devices": devices})


def _beta_claim(spec: Any, where: str) -> None:
    for request in require_map(spec.get("devices", {}), f"{where}.devices").get("requests") or ():
        if "deviceClassName" in require_map(request, f"{where}.devices.requests[]"):
            fields = [key for key in request if key != "name"]
            replace_keys(request, fields, {"exactly": {key: request[key] for key in fields}})


def _resource_class(item: Any, context: Context, where: str) -> bool:
    if item.get("driverName") != names.GROUP:
        raise InputError(f"{where}: driverName: only classes of {names.GROUP} can be converted")
    if item["metadata"].get("name") == names.GPU_CLASS:
        context.note(f"{where} is left out: the chart installs that class")
        return False
    if "suitableNodes" in item:
        raise InputError(f"{where}: suitableNodes has no counterpart; give the pods a nodeSelector")
    rules = (
        f"device.driver == '{names.DRIVER}' && {cel_text.ATTRIBUTES}.type == 'gpu'",
        f"{cel_text.ATTRIBUTES}.allocator == 'scheduler'",
    )
    item["kind"] = "DeviceClass"
    spec = {"selectors": [{"cel": {"expression": rule}} for rule in rules]}
    replace_keys(item, ["driverName", "parametersRef", "structuredParameters"], {"spec": spec})
    return True


def _pod_claims(item: Any, where: str) -> None:
    """Converts resourceClaims wherever a pod spec stands, so that any workload kind is covered."""
    for part in maps_in(item):
        entries = part.get("resourceClaims")
        if not isinstance(entries, list):
            continue
        for entry in entries:
            if isinstance(entry, Mapping) and "source" in entry:
                source = require_map(entry["source"], f"{where}: resourceClaims[].source")
                replace_keys(entry, ["source"], dict(source.items()))  # type: ignore[arg-type]
        if part.get("apiVersion") == "gpu.nvidia.com/v1alpha1":
            part["apiVersion"] = names.NVIDIA_API_VERSION


def convert(item: Any, context: Context, where: str) -> bool:
    """Changes `item` in place. False means that it has no counterpart and is to be left out."""
    kind, version = item["kind"], item.get("apiVersion")
    if version == names.API_VERSION and kind not in (*PARAMETER_KINDS, "GpuNode", budget.KIND):
        if kind != "DeviceClassParameters":
            raise InputError(
                f"{where}: this kind is not supported; {suggest(kind, PARAMETER_KINDS, 'kinds')}"
            )
        context.note(f"{where} is left out: every claim can be shared now")
        return False
    if version in _CLASSIC + _BETAS:
        item["apiVersion"] = V1
        if kind in ("ResourceClaim", "ResourceClaimTemplate"):
            spec, path = require_map(item.get("spec"), f"{where}: spec"), f"{where}: spec"
            if kind == "ResourceClaimTemplate":
                spec, path = require_map(spec.get("spec"), f"{path}.spec"), f"{path}.spec"
            if version in _CLASSIC:
                _classic_claim(spec, str(item["metadata"].get("namespace", "")), context, path)
            else:
                _beta_claim(spec, path)
            item.pop("status", None)
        elif kind == "ResourceClass":
            return _resource_class(item, context, where)
        elif kind != "DeviceClass":
            raise InputError(f"{where}: this kind has no counterpart in {V1}; remove it")
    _pod_claims(item, where)
    return True
