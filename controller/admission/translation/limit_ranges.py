"""Holds a pod to its namespace's LimitRanges, which Kubernetes checks only after translation."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from controller.admission.translation import templates
from controller.admission.translation.reuse import Asker
from gpu_core.api import resource_names
from gpu_core.k8s.model import InputError, printable
from gpu_core.k8s.objects import Unparsed
from gpu_core.k8s.pod import Container, peak
from gpu_core.k8s.quantity import stored_quantity

_NOTE = "kubernetes.io/limit-ranger"
_DEFAULTED = re.compile(r"(?:set: |; )([^;:]+) (?:limit|request) for (?:init )?container ([^;]+)")
_BOUNDS = ("max", "min", "default", "defaultRequest", "maxLimitRequestRatio")


def _limits(ranges: Sequence[Unparsed]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for item in ranges:
        for limit in (item.spec or {}).get("limits") or ():
            if limit.get("type") in ("Container", "Pod"):
                yield f"LimitRange {item.metadata.name}", limit


def named_in(ranges: Sequence[Unparsed], resources: Collection[str]) -> set[str]:
    """The resources that a range names. They stay as 0, or Kubernetes would put its default back."""
    bounds = (limit.get(bound) or () for _, limit in _limits(ranges) for bound in _BOUNDS)
    return {name for named in bounds if named for name in resources if name in named}


def defaulted(annotations: Mapping[str, str], container: str) -> set[str]:
    """The resources that a LimitRange has put into the container, by Kubernetes' note of that."""
    found = _DEFAULTED.findall(str(annotations.get(_NOTE, "")))
    return {name for listed, where in found if where == container for name in listed.split(", ")}


def _amounts(asker: Asker) -> dict[str, int]:
    if written := templates.amounts_in(asker.ask):
        return resource_names.counted(written) | written
    return {
        resource_names.GPU: asker.settings.count or 1,
        resource_names.HAMI_MEMORY: asker.settings.memory_mib or 0,
        resource_names.HAMI_CORES: asker.settings.compute_percent or 0,
    }


def _most(askers: Sequence[Asker]) -> dict[str, dict[str, int]]:
    """By the type of a limit and by resource, the amount that it has to allow."""
    each = [(Container(name=str(a.container.get("name"))), _amounts(a)) for a in askers]
    alone = {str(asker.container.get("name")) for asker in askers if asker.runs_alone}
    asked = {name for _, amounts in each for name in amounts}
    by_name = {name: [(c, amounts.get(name, 0)) for c, amounts in each] for name in asked}
    return {
        "Container": {name: max(n for _, n in found) for name, found in by_name.items()},
        "Pod": {name: peak(found, alone) for name, found in by_name.items()},
    }


def check(ranges: Sequence[Unparsed], askers: Sequence[Asker], where: str) -> None:
    most = _most(askers) if ranges else {}
    for source, limit in _limits(ranges):
        asked = most[limit["type"]]
        for bound in ("min", "maxLimitRequestRatio"):
            for name, amount in (limit.get(bound) or {}).items():
                if name in asked and stored_quantity(str(amount)):
                    raise InputError(
                        f"{where}: {source} has a {bound} for {printable(name)}, which no pod meets "
                        f"once its GPUs are claims; an administrator has to remove that {bound}"
                    )
        for name, allowed in (limit.get("max") or {}).items():
            if name in asked and asked[name] > stored_quantity(str(allowed)):
                raise InputError(
                    f"{where}: {source}: the maximum {printable(name)} usage per {limit['type']} is "
                    f"{allowed}, but it asks for {asked[name]}; ask for less"
                )
