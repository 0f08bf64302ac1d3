"""Says in kube-scheduler's own language what a claim's parameters ask for."""

import copy
import json
import re
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from dra_driver.api import names
from dra_driver.api.config import Reference, read_config, read_spec
from dra_driver.api.devices import HARD_LIMITS
from dra_driver.api.model import InputError
from dra_driver.api.objects import DeviceConfig
from dra_driver.api.quantity import parse_quantity
from dra_driver.api.scheduler_mode import offer
from dra_driver.api.selector import MemoryComparison, Selector, VersionComparison
from dra_driver.api.settings import Settings
from dra_driver.api.share import Strategy
from dra_driver.api.version import strict_semver

Tree = MutableMapping[str, Any]

_ATTRIBUTES = f"device.attributes['{names.DRIVER}']"
_MEMORY = f"device.capacity['{names.DRIVER}'].memory"
_OPERATORS = {
    "Equals": "==",
    "LessThan": "<",
    "LessThanOrEqualTo": "<=",
    "GreaterThan": ">",
    "GreaterThanOrEqualTo": ">=",
}


def _where(value: str, test: str) -> str:
    """False, and not an error, for a device that lacks it. The server finds optionals too costly."""
    return f"(has({value}) && {value}{test})"


def _is(attribute: str, value: object) -> str:
    return _where(f"{_ATTRIBUTES}.{attribute}", f" == {json.dumps(value)}")


def _cel(tree: Selector, on_mig: bool, where: str) -> str:
    if children := tree.and_expression or tree.or_expression:
        joint = " && " if tree.and_expression else " || "
        return f"({joint.join(_cel(child, on_mig, where) for child in children)})"
    ((key, _),) = tree.to_json().items()
    wanted = getattr(tree, next(iter(tree.model_fields_set)))
    if isinstance(wanted, MemoryComparison):
        if on_mig:
            raise InputError(
                f"{where}: selector.memory cannot choose a MIG instance's GPU here; use gpuType"
            )
        amount = f"quantity('{int(parse_quantity(wanted.value))}')"
        return _where(_MEMORY, f".compareTo({amount}) {_OPERATORS[wanted.operator]} 0")
    if isinstance(wanted, VersionComparison):
        test = (
            f".compareTo(semver('{strict_semver(wanted.value)}')) {_OPERATORS[wanted.operator]} 0"
        )
        return _where(f"{_ATTRIBUTES}.{key.replace('Runtime', 'Driver')}", test)
    if key == "migEnabled":
        return json.dumps(wanted == on_mig)
    if key in ("index", "uuid"):
        return _is({"index": "parentIndex", "uuid": "parentUUID"}[key] if on_mig else key, wanted)
    pattern = ".*".join(re.sub(r"([^\w ])", r"\\\1", part) for part in wanted.lower().split("*"))
    return _where(f"{_ATTRIBUTES}.{key}", f".lowerAscii().matches({json.dumps(pattern)})")


def _capacity(settings: Settings, count: int | None, where: str) -> dict[str, str]:
    """Empty for a whole device."""
    percent, mib, clients = settings.compute_percent, settings.memory_mib_on(0), settings.clients
    if settings.memory_percent not in (None, 100):
        raise InputError(
            f"{where}: kube-scheduler cannot book a percentage of memory; give an amount"
        )
    if settings.whole or settings.memory_percent:
        return {}
    if settings.strategy is Strategy.TIME_SLICING and settings.max_clients:
        return {offer.TIME: f"{100_000 // settings.max_clients}m"}
    if settings.strategy is Strategy.CGPU and (mib or percent):
        if not mib:
            raise InputError(f"{where}: with allocator: scheduler, cgpuConfig needs memory too")
        return {offer.MEMORY: f"{mib}Mi"} | ({offer.COMPUTE: str(percent)} if percent else {})
    if (
        settings.strategy is Strategy.MPS
        and (mib or percent)
        and count == 1
        and (percent or 0) * clients <= 100
    ):
        amounts = {offer.MEMORY: f"{(mib or 1) * clients}Mi", offer.CLIENTS: str(clients)}
        return amounts | ({offer.COMPUTE: str(percent * clients)} if percent else {})
    return {}


def _selectors(settings: Settings, on_mig: bool, shared: bool, where: str) -> Iterator[str]:
    if settings.gpu_type:
        yield _is(offer.GPU_TYPE, settings.gpu_type)
    if settings.selector:
        yield _cel(settings.selector, on_mig, where)
    if settings.mig_profile:
        yield _is("profile", settings.mig_profile)
    if settings.mig_memory_mib:
        yield _where(f"{_ATTRIBUTES}.profile", ".endsWith('gb')")
        yield _where(_MEMORY, f".compareTo(quantity('{settings.mig_memory_mib}Mi')) >= 0")
    if shared or settings.strategy is Strategy.CGPU:
        yield _is(offer.STRATEGY, settings.strategy.value)
    if settings.strategy is Strategy.CGPU and settings.compute_percent:
        yield _is(offer.ENFORCES_COMPUTE, True)
    if settings.enforcement == "Hard" and not on_mig and settings.strategy is not Strategy.CGPU:
        yield _is(HARD_LIMITS, True)


def _rewrite(exact: Tree, settings: Settings, where: str) -> None:
    if settings.parent_claim:
        raise InputError(
            f"{where}: gpuClaimName needs allocator: controller; use one claim with "
            f"matchAttribute: {names.DRIVER}/parentUUID"
        )
    if settings.placement == "Spread":
        raise InputError(
            f"{where}: placement: Spread needs allocator: controller; use topologySpreadConstraints"
        )
    if settings.strategy is Strategy.TIME_SLICING and settings.memory_mib is not None:
        raise InputError(f"{where}: {offer.NO_TIME_SLICED_MEMORY}")
    if settings.wants_mig and exact.get("deviceClassName") == names.GPU_CLASS:
        exact["deviceClassName"] = names.MIG_CLASS
    on_mig = settings.wants_mig or exact.get("deviceClassName") == names.MIG_CLASS
    count = None if exact.get("allocationMode") == "All" else exact.get("count", 1)
    capacity = {} if on_mig else _capacity(settings, count, where)
    given = list(exact.get("selectors") or ())
    added = [
        {"cel": {"expression": rule}}
        for rule in _selectors(settings, on_mig, bool(capacity), where)
    ]
    if missing := [selector for selector in added if selector not in given]:
        exact["selectors"] = given + missing
    if capacity and not exact.get("capacity"):
        exact["capacity"] = {"requests": capacity}


def references(devices: Tree, where: str) -> set[Reference]:
    found = (read_config(parameters, where) for _, parameters in _configs(devices))
    return {entry for entry in found if isinstance(entry, Reference)}


def _configs(devices: Tree) -> Iterator[tuple[DeviceConfig, Tree]]:
    for entry in devices.get("config") or ():
        if (config := DeviceConfig.model_validate(entry)).parameters_for(names.DRIVER):
            yield config, entry["opaque"]["parameters"]


def rewritten(devices: Tree, spec_of: Callable[[Reference], Any], where: str) -> Tree:
    """A claim's `devices` with parameters in place, and selectors and capacity requests to match.

    Doing it twice changes nothing more. `spec_of` raises InputError for a name it cannot resolve.
    """
    devices, configs = copy.deepcopy(devices), []
    for config, parameters in _configs(devices):
        settings = read_config(parameters, where)
        if isinstance(settings, Reference):
            del parameters["name"]
            parameters["spec"] = spec_of(settings) or {}
            settings = read_spec(
                settings.kind, parameters["spec"], f"{settings.kind} {settings.name}"
            )
        configs.append((config, settings))
    for request in devices.get("requests") or ():
        options = {
            f"{request['name']}/{option['name']}": option
            for option in request.get("firstAvailable") or ()
        }
        for name, exact in (options or {request["name"]: request.get("exactly") or {}}).items():
            if applying := [settings for config, settings in configs if config.covers(name)]:
                _rewrite(exact, applying[-1], f"{where}: request {name}")
    return devices


def lost_capacity(devices: Tree, where: str) -> bool:
    """A server with the gate off drops capacity requests silently, and leaves our selector."""
    selectors = [
        {"cel": {"expression": _is(offer.STRATEGY, name)}}
        for name in ("MPS", "TimeSlicing", "CGPU")
    ]
    options = (
        o
        for r in devices.get("requests") or ()
        for o in r.get("firstAvailable") or [r.get("exactly") or {}]
    )
    asked = rewritten(devices, lambda _: {}, where) != devices
    return asked and any(
        s in selectors and not o.get("capacity") for o in options for s in o.get("selectors") or ()
    )
