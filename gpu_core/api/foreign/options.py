"""The annotations and node selectors that shape a translated request. They travel in its claim."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gpu_core import names
from gpu_core.api import cel_text, devices, node_labels, resource_names
from gpu_core.api.foreign import kai
from gpu_core.api.resource_names import Amounts
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.booking import Refusal
from gpu_core.k8s.model import InputError, quoted

Options = Mapping[str, str]

USE_TYPE, AVOID_TYPE = "nvidia.com/use-gputype", "nvidia.com/nouse-gputype"
USE_UUID = ("nvidia.com/use-gpuuuid", "volcano.sh/vgpu-use-gpuuuid")
AVOID_UUID = ("nvidia.com/nouse-gpuuuid", "volcano.sh/vgpu-nouse-gpuuuid")
MODE = ("nvidia.com/vgpu-mode", "volcano.sh/vgpu-mode")
NUMA = "nvidia.com/numa-bind"
POLICY = "hami.io/gpu-scheduler-policy"
SELECTING = (USE_TYPE, AVOID_TYPE, *USE_UUID, *AVOID_UUID, NUMA)
ANNOTATIONS = (*SELECTING, *MODE, POLICY)
PROFILE = f"{names.GROUP}/profile"
"""The MIG profile that the pod's node selector makes of each GPU that it asks for."""
PART = f"{names.GROUP}/part"

_MAX_TYPES = 16
_MAX_UUIDS = 200
_MAX_LABEL = 63
_MAX_TEXT = 10_000
_MIG_LABELS = {
    names.GFD_PRODUCT: re.compile(r".*-MIG-(.+?)(-SHARED)?"),
    names.MIG_CONFIG: re.compile(r"all-([0-9]g\..+)"),
}


def _selected(spec: Mapping[str, Any], label: str) -> set[str | None]:
    """The values that a pod lets this node label have. None stands for any."""
    if label in (selector := spec.get("nodeSelector") or {}):
        return {str(selector[label])}
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    values: set[str | None] = set()
    for term in required.get("nodeSelectorTerms") or [{}]:
        rules = term.get("matchExpressions") or ()
        own = [r for r in rules if (r.get("key"), r.get("operator")) == (label, "In")]
        values.update(map(str, own[0].get("values") or ()) if own else [None])
    return values


def _profile(spec: Mapping[str, Any]) -> str | None:
    """Only the pod's own selector counts. NVIDIA's labels also follow the instances that we make,
    and must not turn a request for a whole GPU into one of those."""
    for label, pattern in _MIG_LABELS.items():
        matches = [
            pattern.fullmatch((value or "")[:_MAX_LABEL]) for value in _selected(spec, label)
        ]
        profiles = {found and found[1] for found in matches}
        if len(profiles) > 1:
            raise ValueError(
                f"the node label {label} is allowed values with different MIG profiles; allow one"
            )
        if profile := next(iter(profiles), None):
            return resource_names.profile_in(profile)
    is_single = _selected(spec, names.GFD_MIG_STRATEGY) == {"single"}
    if is_single and None in _selected(spec, names.GFD_PRODUCT):
        raise ValueError(
            f"the node selector {names.GFD_MIG_STRATEGY}=single does not say which MIG profile; "
            f"select {names.GFD_PRODUCT} too, or ask for nvidia.com/mig-1g.10gb or the like"
        )
    return None


def of_nodes(spec: Mapping[str, Any], whose: str | None, *, for_scheduler: bool) -> dict[str, str]:
    """What the pod's choice of nodes means for a request that follows `whose` node labels.

    Raises ValueError. kube-scheduler cannot fit a request to each node's labels, so those that the
    pod selects stand in.
    """
    options = {}
    if whose == "GKE" and (profile := _profile(spec)):
        options[PROFILE] = profile
    for label in node_labels.ABOUT_SHARING if for_scheduler and whose else ():
        values = _selected(spec, label)
        if label == names.GFD_PRODUCT and not any(v and v.endswith("-SHARED") for v in values):
            continue
        if len(values) > 1:
            raise ValueError(
                f"with allocator: scheduler, the node label {label} must have one value; put it in "
                "the nodeSelector"
            )
        if value := next(iter(values), None):
            options[label] = value
    if names.GKE_MAX_CLIENTS in options and names.GKE_STRATEGY not in options:
        raise ValueError(f"with allocator: scheduler, select {names.GKE_STRATEGY} too")
    return options


def _items(options: Options, key: str) -> list[str]:
    if len(options.get(key, "")) > _MAX_TEXT:
        raise ValueError(f"annotation {key} has more than {_MAX_TEXT:,} characters; shorten it")
    return [item.strip() for item in options.get(key, "").split(",") if item.strip()]


def _in_mode(settings: Settings, key: str, modes: list[str]) -> Settings:
    if not modes or not set(modes) <= {"hami-core", "mps", "mig"}:
        raise ValueError(f"annotation {key}: write hami-core, mps or mig")
    if "mig" not in modes and settings.wants_mig:
        raise ValueError(
            f"annotation {key} rules out the MIG instance that is asked for; remove it"
        )
    if set(modes) != {"mig"} or settings.wants_mig:
        return settings
    if settings.memory_mib is None or settings.compute_percent:
        raise ValueError(
            f"annotation {key}: mig needs an amount of memory, and a profile has its own cores; "
            "ask for memory alone, or for nvidia.com/mig-1g.10gb or the like"
        )
    return Settings(count=settings.count, mig_memory_mib=settings.memory_mib)


def _under_policies(settings: Settings, policies: list[str]) -> Settings:
    if unknown := [p for p in policies if p not in ("binpack", "spread", "mutex")]:
        raise ValueError(
            f"annotation {POLICY}: {quoted(unknown[0])} is not supported; write binpack, spread "
            f"or mutex. For GPUs that are close, use {NUMA}, or a claim with matchAttribute"
        )
    if "mutex" in policies:
        keeps_labels = settings.strategy is not Strategy.EXCLUSIVE
        labels = settings.node_labels if keeps_labels else None
        settings = replace(settings, whole=True, node_labels=labels)
    is_spread = [policy for policy in policies if policy != "mutex"][:1] == ["spread"]
    return replace(settings, placement="Spread") if is_spread else settings


def _shaped(settings: Settings, options: Options) -> Settings:
    settings = replace(settings, is_part=PART in options)
    if PROFILE in options:
        settings = replace(settings, mig_profile=resource_names.profile_in(options[PROFILE]))
    for key in MODE:
        if key in options:
            settings = _in_mode(settings, key, _items(options, key))
    settings = _under_policies(settings, _items(options, POLICY))
    labels = {key: options[key] for key in node_labels.ABOUT_SHARING if key in options}
    if not labels:
        return settings
    found = node_labels.settings_on(settings, labels)
    if isinstance(found, Refusal):
        raise ValueError(
            f"with allocator: scheduler, the pod's nodeSelector must say how GPUs are shared: {found.text}"
        )
    return replace(found, node_labels=None)


def settings_for(amounts: Amounts, options: Options, where: str) -> Settings:
    of_kai = options.keys() & set(kai.OPTIONS)
    settings = resource_names.settings_for(amounts, where) if amounts or not of_kai else None
    try:
        if settings and of_kai:
            raise ValueError(f"it asks with {min(amounts)} and with {min(of_kai)}; keep one")
        if settings and settings.applies_to == "none" and (own := options.keys() & {*MODE, POLICY}):
            raise ValueError(f"annotation {min(own)} cannot change {min(amounts)}; remove it")
        return _shaped(settings or kai.settings_for(options), options)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error


def _checked_items(options: Options, key: str, pattern: str, most: int, example: str) -> list[str]:
    items = _items(options, key)
    if bad := [item for item in items if not re.fullmatch(pattern, item)]:
        raise ValueError(f"annotation {key}: {quoted(bad[0])} is not like {example}")
    if len(items) > most or (options.get(key, "").strip() and not items):
        raise ValueError(f"annotation {key}: list from 1 to {most}, with commas between")
    return items


def _type_test(options: Options, key: str) -> str:
    types = _checked_items(options, key, r"[A-Za-z0-9 ._-]{1,64}", _MAX_TYPES, "A100 or Tesla T4")
    # HAMi puts NVIDIA- before a model's name.
    parts = [name.lower().removeprefix("nvidia-") for name in types]
    product = f"{cel_text.ATTRIBUTES}.productName.lowerAscii()"
    return f"{json.dumps(parts)}.exists(part, {product}.contains(part))" if types else ""


def _uuid_test(options: Options, key: str) -> str:
    uuids = _checked_items(options, key, r"GPU-[0-9a-f-]{1,36}", _MAX_UUIDS, "GPU-1f2e3d4c-...")
    of = cel_text.ATTRIBUTES
    return (
        f"(has({of}.parentUUID) ? {of}.parentUUID : {of}.uuid) in {json.dumps(uuids)}"
        if uuids
        else ""
    )


def selectors(options: Options) -> Iterator[str]:
    """In CEL. Raises ValueError."""
    wanted = [_type_test(options, USE_TYPE), *(_uuid_test(options, key) for key in USE_UUID)]
    avoided = [_type_test(options, AVOID_TYPE), *(_uuid_test(options, key) for key in AVOID_UUID)]
    yield from filter(None, wanted)
    yield from (f"!({test})" for test in avoided if test)


def binds_numa(options: Options) -> bool:
    """Raises ValueError."""
    text = options.get(NUMA, "false").lower()
    if text not in ("1", "t", "true", "0", "f", "false"):
        raise ValueError(f'annotation {NUMA}: write "true" or "false"')
    return text in ("1", "t", "true")


def constraints(options: Options, count: int) -> list[dict[str, str]]:
    return [{"matchAttribute": devices.NUMA_NODE}] if binds_numa(options) and count > 1 else []
