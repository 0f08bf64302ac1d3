"""Says in kube-scheduler's own language what a claim's parameters ask for."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from gpu_core import booking, names
from gpu_core.api import cel_text, node_labels, precedence
from gpu_core.api.config import Reference, read_config, read_spec
from gpu_core.api.devices import HARD_LIMITS
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.booking.rules import ENFORCES_COMPUTE, MEMORY
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass, DeviceConfig
from gpu_core.scheduler_mode import offer, scopes

Tree = MutableMapping[str, Any]

_WHOLE = "-whole"
_MAX_OPTIONS = 8


@dataclass(frozen=True)
class ClaimContext:
    """What only the webhook knows of a claim."""

    classes: Mapping[str, DeviceClass] = field(default_factory=dict)
    namespace: str = ""
    """If it is given, shares are kept off GPUs that their scope does not let them join."""
    policy: Policy = field(default_factory=Policy)


def _memory_is(comparison: str, amount: str) -> str:
    return cel_text.where(cel_text.MEMORY, f".compareTo(quantity('{amount}')) {comparison} 0")


def _selectors(settings: Settings, on_mig: bool) -> Iterator[str]:
    if types := list(map(node_labels.type_key, settings.gpu_types)):
        is_one_of = cel_text.equals(types[0]) if len(types) == 1 else f" in {json.dumps(types)}"
        test = f".lowerAscii(){is_one_of}"
        yield cel_text.where(f"{cel_text.ATTRIBUTES}.{offer.GPU_TYPE}", test)
    if settings.selector:
        yield settings.selector.to_cel(on_mig=on_mig)
    if settings.mig_profile:
        yield cel_text.attribute_is("profile", settings.mig_profile)
    if settings.mig_memory_mib:
        yield cel_text.where(f"{cel_text.ATTRIBUTES}.profile", ".endsWith('gb')")
        yield _memory_is(">=", f"{settings.mig_memory_mib}Mi")
    if settings.strategy is Strategy.CGPU:
        yield cel_text.attribute_is(offer.STRATEGY, settings.strategy.value)
        if settings.compute_percent:
            yield cel_text.attribute_is(ENFORCES_COMPUTE, True)
    elif settings.enforcement == "Hard" and not on_mig:
        yield cel_text.attribute_is(HARD_LIMITS, True)


def _select(exact: Tree, *rules: str) -> None:
    given = list(exact.get("selectors") or ())
    added = ({"cel": {"expression": rule}} for rule in rules)
    if missing := [selector for selector in added if selector not in given]:
        exact["selectors"] = given + missing


def _refuse_what_needs_the_controller(settings: Settings) -> None:
    if settings.parent_claim:
        raise InputError(
            "gpuClaimName needs allocator: controller; use one claim with "
            f"matchAttribute: {names.DRIVER}/parentUUID"
        )
    if settings.placement == "Spread":
        raise InputError(
            "placement: Spread needs allocator: controller; use topologySpreadConstraints"
        )
    if settings.neighbours:
        raise InputError(
            "capped neighbours need allocator: controller, as kube-scheduler cannot keep pods that "
            "book no threads off a GPU; remove neighbours, and ask for a MIG instance or a whole GPU"
        )
    if settings.scope == "Team":
        raise InputError(
            "sharing.scope: Team needs allocator: controller, as budgets do; write Namespace or Cluster"
        )
    if settings.memory_percent not in (None, 100):
        raise InputError("kube-scheduler cannot book a percentage of memory; give an amount")


def _rewrite(exact: Tree, settings: Settings, around: ClaimContext) -> Tree | None:
    """Changes `exact` in place. Returns the alternative that the request needs, if any.

    The controller gives a claim the whole GPU where each of its clients fits and all together do
    not. kube-scheduler can do that only through a second option.
    """
    _refuse_what_needs_the_controller(settings)
    if settings.wants_mig and exact.get("deviceClassName") == names.GPU_CLASS:
        exact["deviceClassName"] = names.MIG_CLASS
    on_mig = settings.wants_mig or exact.get("deviceClassName") == names.MIG_CLASS
    count = None if exact.get("allocationMode") == "All" else exact.get("count", 1)
    amounts = booking.RULES[settings.strategy].capacity_request(settings, count)
    _select(exact, *_selectors(settings, on_mig))
    if not amounts or on_mig or settings.whole or settings.memory_percent:
        return None
    whole, is_shared = dict(exact), cel_text.attribute_is(offer.STRATEGY, settings.strategy.value)
    _select(exact, is_shared)
    if around.namespace:
        _select(exact, scopes.selector(around.namespace, around.policy.scope_for(settings)))
    if exact.get("capacity"):
        return None
    exact["capacity"] = {"requests": amounts}
    if settings.clients == 1 or not (mib := settings.memory_mib_on(0)):
        return None
    sizes = (_memory_is(">=", f"{mib}Mi"), _memory_is("<", amounts[MEMORY]))
    _select(whole, " && ".join((is_shared, *sizes)))
    return copy.deepcopy(whole)


def _rewrite_request(request: Tree, configs: list[precedence.Config], around: ClaimContext) -> None:
    def rewrite(exact: Tree, name: str) -> Tree | None:
        class_name = exact.get("deviceClassName", "")
        if (found := around.classes.get(class_name, DeviceClass())).rules_out(names.DRIVER):
            return None  # a config that names no request is still only for our devices
        defaults = precedence.of_class(found)
        winners = precedence.winners([*defaults, *configs], name)
        settings = winners.on(mig=class_name == names.MIG_CLASS)
        is_all = exact.get("allocationMode") == "All"
        if settings.is_size and (is_all or exact.get("count", 1) != settings.count):
            raise InputError(f"the size {class_name} has count: {settings.count}; ask for that")
        return _rewrite(exact, settings, around)

    if not request.get("firstAvailable"):
        exact = request.get("exactly") or {}
        if (whole := rewrite(exact, request["name"])) and not exact.get("adminAccess"):
            del request["exactly"]
            options = [{**exact, "name": "share"}, {**whole, "name": f"share{_WHOLE}"}]
            request["firstAvailable"] = options
        return
    options = request["firstAvailable"]
    given = {option["name"] for option in options}
    for option in list(options):
        name = option["name"]
        if name.endswith(_WHOLE) and name.removesuffix(_WHOLE) in given:
            continue
        whole = rewrite(option, f"{request['name']}/{name}")
        # A config that names the option would not cover the new one, which would have no limits.
        is_named = any(f"{request['name']}/{name}" in c.given.requests for c in configs)
        if whole and not is_named and len(options) < _MAX_OPTIONS:
            options.insert(options.index(option) + 1, {**whole, "name": name + _WHOLE})


def _configs(devices: Tree) -> list[DeviceConfig]:
    return [DeviceConfig.model_validate(entry) for entry in devices.get("config") or ()]


def references(devices: Tree, where: str) -> set[Reference]:
    return precedence.references(_configs(devices), f"{where}: ")


def rewritten(
    devices: Tree,
    spec_of: Callable[[Reference], Any],
    where: str,
    around: ClaimContext | None = None,
) -> Tree:
    """A claim's `devices` with parameters in place, and selectors and capacity requests to match.

    Doing it twice changes nothing more. `spec_of` raises InputError for a name it cannot resolve.
    """

    def look_up(found: Reference) -> Settings:
        return read_spec(found.kind, spec_of(found) or {}, f"{found.kind} {found.name}")

    configs = list(precedence.read(_configs(devices), f"{where}: ", look_up))
    if not configs and around is None:
        return devices
    devices = copy.deepcopy(devices)
    for entry, config in zip(devices.get("config") or (), _configs(devices), strict=True):
        given = config.parameters_for(names.DRIVER)
        if given and isinstance(found := read_config(given, where), Reference):
            parameters = entry["opaque"]["parameters"]
            del parameters["name"]
            parameters["spec"] = spec_of(found) or {}
    for request in devices.get("requests") or ():
        try:
            _rewrite_request(request, configs, around or ClaimContext())
        except InputError as error:
            raise InputError(f"{where}: request {request['name']}: {error}") from error
    return devices


def options_in(devices: Tree) -> list[Tree]:
    requests = devices.get("requests") or ()
    return [o for r in requests for o in r.get("firstAvailable") or [r.get("exactly") or {}]]


def asks_capacity(devices: Tree) -> bool:
    return any((option.get("capacity") or {}).get("requests") for option in options_in(devices))
