"""Turns nos's ElasticQuotas and CompositeElasticQuotas into GpuBudgets."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from gpu_core import names
from gpu_core.api import budget
from gpu_core.k8s.model import InputError, printable, quoted, suggest
from gpu_core.k8s.quantity import parse_quantity
from kubectl_gpu.commands.convert.classic import Note, refuse_unknown_fields
from kubectl_gpu.commands.convert.documents import plain, replace_keys, require_map

_GROUP = "nos.nebuly.com/"
_KINDS = ("ElasticQuota", "CompositeElasticQuota")
_FIELDS = ("min", "max", "namespaces")
_MEMORY = "nos.nebuly.com/gpu-memory"
_GB_OF_A_GPU = 32
# Kubernetes stores 1000 as 1k, and 0.5 as 500m. Any other suffix is a unit, written by mistake.
_AMOUNT = re.compile(r"[0-9]{1,9}(\.[0-9]{1,3})?[km]?")
_SLICE = re.compile(r"nvidia\.com/(?:mig-[0-9]+g\.|gpu-)([0-9]{1,4})gb")


def _number(value: object, where: str) -> Fraction:
    text = str(value).strip()
    if not _AMOUNT.fullmatch(text):
        raise InputError(f"{where}: {quoted(value)} is not a plain number; nos counts GB as 64")
    return parse_quantity(text)


def _gb_each(resource: str) -> int | None:
    if resource == names.GPU_TAINT:
        return _GB_OF_A_GPU
    found = _SLICE.fullmatch(resource)
    return int(found[1]) if found else None


def _gib(resources: Any, where: str, note: Note) -> int | None:
    """The GPU memory that a list of resources stands for. None if it says nothing of GPUs."""
    listed: Mapping[Any, Any] = {} if resources is None else require_map(resources, where)
    sizes = {name: size for name in listed if (size := _gb_each(str(name)))}
    counted = {_MEMORY: 1} if _MEMORY in listed else sizes
    for name in listed:
        if (
            name != _MEMORY
            and name not in sizes
            and re.search("gpu|nvidia|nebuly", str(name), re.I)
        ):
            raise InputError(
                f"{where}.{printable(str(name))}: cannot be converted; write {_MEMORY}"
            )
    if dropped := [printable(str(name)) for name in listed if name not in counted]:
        note(f"{where}: {', '.join(dropped)} is dropped; a ResourceQuota can limit that")
    if names.GPU_TAINT in counted:
        note(
            f"{where}: each {names.GPU_TAINT} is taken as {_GB_OF_A_GPU}Gi, which is nos's default"
        )
    amounts = [_number(listed[name], f"{where}.{name}") * size for name, size in counted.items()]
    return math.ceil(sum(amounts)) if amounts else None


def _budget_for(item: Any, where: str, note: Note) -> tuple[str, dict[str, Any], int]:
    """The name, the spec and the guarantee in Gi of the budget that takes a quota's place."""
    if (kind := printable(str(item["kind"]))) not in _KINDS:
        raise InputError(f"{where}: kind: is not one of nos's; {suggest(kind, _KINDS, 'kinds')}")
    meta, spec = item.get("metadata", {}), require_map(item.get("spec"), f"{where}: spec")
    is_composite = item["kind"] == _KINDS[1]
    refuse_unknown_fields(spec, _FIELDS if is_composite else _FIELDS[:2], f"{where}: spec")
    # Plain quotas often have one name in every namespace, and budgets belong to none.
    field = "name" if is_composite else "namespace"
    if not (name := meta.get(field)):
        raise InputError(
            f"{where}: metadata.{field}: is required, since the budget is named after it"
        )
    least = _gib(spec.get("min"), f"{where}: spec.min", note) or 0
    most = _gib(spec.get("max"), f"{where}: spec.max", note)
    made = {"namespaces": plain(spec.get("namespaces", [])) if is_composite else [name]}
    made |= {"guaranteed": {"memory": f"{least}Gi"}} if least else {}
    made |= {} if most is None else {"limit": {"memory": f"{most}Gi"}}
    budget.read_spec(made, f"{where}, as a {budget.KIND}")
    return str(name), made, least


def _refuse_overlaps(budgets: Sequence[tuple[Any, str]]) -> None:
    taken: dict[tuple[str, str], str] = {}
    for item, where in budgets:
        keys = [("the name", str(item.get("metadata", {}).get("name")))]
        keys += [("namespace", name) for name in budget.namespaces_in(plain(item.get("spec")))]
        for key in keys:
            if key in taken:
                what = printable(" ".join(key))
                raise InputError(f"{where}: {what} is also in {taken[key]}; keep it in only one")
            taken[key] = where


def convert(objects: Sequence[tuple[Any, str]], note: Note) -> None:
    """Changes the quotas among these objects in place."""
    quotas = [
        (item, where) for item, where in objects if str(item.get("apiVersion")).startswith(_GROUP)
    ]
    made = [_budget_for(item, where, note) for item, where in quotas]
    # nos lends in proportion to the minimums.
    scale = max(1, math.ceil(max((least for _, _, least in made), default=0) / budget.MAX_WEIGHT))
    for (item, _), (name, spec, least) in zip(quotas, made, strict=True):
        kept = {k: v for k, v in item.get("metadata", {}).items() if k == "labels"}
        new = {
            "apiVersion": names.API_VERSION,
            "kind": budget.KIND,
            "metadata": {"name": name, **kept},
            "spec": spec | {"weight": max(1, least // scale)},
        }
        replace_keys(item, [key for key in (*new, "status") if key in item], new)
    if quotas:
        _refuse_overlaps([(item, where) for item, where in objects if item["kind"] == budget.KIND])
        note(
            "budgets charge a whole GPU its real size and count MPS shares, where nos charged 32 and "
            "nothing; they also lend GPUs that are guaranteed to nobody. Check the amounts."
        )
