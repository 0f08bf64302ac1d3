"""What `cordon`, `drain` and `uncordon` make of a GpuNode's spec.

A maintenance records which cordons are its own, so that its end leaves all others and their notes.
"""

from collections.abc import Set

from gpu_core.api.inventory import GpuNodeSpec


def _with_cordons(
    spec: GpuNodeSpec, cordoned: Set[str], noted: Set[str] = frozenset(), reason: str | None = None
) -> GpuNodeSpec:
    """Sets the cordons. Those in `noted` get the reason: None keeps theirs, and "" removes it."""
    stored = spec.cordon_reasons or {}
    # Someone may have ended a cordon by editing the list, and its reason must not come back.
    reasons = {uuid: stored.get(uuid, "") for uuid in cordoned & set(spec.cordoned_gpus)}
    if reason is not None:
        reasons |= dict.fromkeys(noted, reason)
    kept = {uuid: words for uuid, words in reasons.items() if words}
    return spec.model_copy(
        update={"cordoned_gpus": tuple(sorted(cordoned)), "cordon_reasons": kept or None}
    )


def _with_record(spec: GpuNodeSpec, own: Set[str] | None) -> GpuNodeSpec:
    record = None if own is None else tuple(sorted(own))
    return spec.model_copy(update={"maintenance_cordons": record})


def closed(spec: GpuNodeSpec, uuids: Set[str], reason: str | None) -> GpuNodeSpec:
    """Cordons these GPUs. A cordon that is set during a maintenance outlasts it."""
    if spec.maintenance_cordons is not None:
        spec = _with_record(spec, set(spec.maintenance_cordons) - uuids)
    return _with_cordons(spec, {*spec.cordoned_gpus, *uuids}, uuids, reason)


def closed_for_maintenance(spec: GpuNodeSpec, uuids: Set[str], reason: str | None) -> GpuNodeSpec:
    own = {*(spec.maintenance_cordons or ()), *(uuids - set(spec.cordoned_gpus))}
    spec = _with_cordons(spec, {*spec.cordoned_gpus, *uuids}, own & uuids, reason)
    return _with_record(spec, own)


def opened(spec: GpuNodeSpec, uuids: Set[str], *, whole_node: bool) -> GpuNodeSpec:
    """Uncordons these GPUs, and ends any maintenance. One that is named opens, whoever closed it."""
    own = set(spec.maintenance_cordons or ())
    if whole_node and spec.maintenance_cordons is not None:
        uuids = own
    spec = _with_cordons(spec, set(spec.cordoned_gpus) - uuids)
    return _with_record(spec, own - uuids or None).model_copy(update={"maintenance": False})
