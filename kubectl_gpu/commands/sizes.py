"""`kubectl gpu sizes`: the names that a pod can put in the annotation."""

from collections.abc import Iterator
from typing import Any

from controller.admission import suspending
from controller.admission.translation import Context, one_line
from gpu_core import names
from gpu_core.api import suspension
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.client import resources
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import KubeObject
from gpu_core.k8s.quantity import format_mib
from kubectl_gpu import text
from kubectl_gpu.session import Session


def _words(settings: Settings) -> Iterator[str]:
    if (settings.count or 1) > 1:
        yield f"{settings.count} x"
    if settings.wants_mig:
        yield f"MIG {settings.mig_profile or format_mib(settings.mig_memory_mib or 0)}"
    elif not (settings.compute_percent or settings.memory_mib or settings.max_clients):
        yield "whole GPU"
    if settings.strategy is not Strategy.EXCLUSIVE:
        yield settings.strategy.value
    if settings.compute_percent:
        yield f"{settings.compute_percent}%"
    if settings.memory_mib:
        yield format_mib(settings.memory_mib)
    if settings.max_clients:
        yield f"1 of {settings.max_clients} seats"
    if settings.neighbours:
        yield "(capped neighbours)"
    if settings.gpu_type or settings.selector:
        yield f"on {settings.gpu_type or 'selected GPUs'}"


def _entry(kind: str, item: KubeObject, context: Context) -> dict[str, Any]:
    meta, gives, problem = item.metadata, None, None
    suspends = bool(suspension.said_in(meta.annotations))
    try:
        settings = one_line.named_settings(kind, meta.name, context)
        gives = " ".join(_words(settings))
        if suspends and (obstacle := suspending.obstacle_of_size(settings)):
            problem = f"its pods are evicted and never suspended: {obstacle}"
    except InputError as error:
        problem = str(error)
    if one_line.is_literal(meta.name):
        problem = f"the annotation reads {meta.name} as an amount; give it another name"
    return {
        "name": meta.name,
        "namespace": meta.namespace or None,
        "gives": gives,
        "suspend": suspends,
        "description": meta.annotations.get(names.DESCRIPTION, ""),
        "problem": problem,
    }


async def sizes(session: Session) -> int:
    classes, every = await session.classes(), session.flags.all_namespaces
    kind = resources.PARAMETERS[one_line.PARAMETERS]
    own = await session.visible(kind, "" if every else session.namespace)
    hidden = set() if every else {item.metadata.name for item in own}
    entries = [
        _entry(one_line.CLASS, found, Context(classes=classes))
        for name, found in classes.items()
        if found.metadata.labels.get(names.SIZE_LABEL) == "true" and name not in hidden
    ]
    entries += [
        _entry(one_line.PARAMETERS, item, Context(parameters={item.metadata.name: item.spec}))
        for item in own
    ]
    if text.structured({"sizes": entries}, session.flags.output):
        return 0
    if not entries:
        text.paragraph(
            "There are no named sizes; an administrator makes them with the chart value `sizes`. "
            f'A pod can still have the annotation {names.GPU}: 8Gi, 25%, 1g.10gb or "2".'
        )
        return 0
    rows: list[text.Row] = [["NAME", "GIVES", "FROM", "DESCRIPTION"]]
    for entry in entries:
        gives = (entry["gives"] or "?") + (", suspend" if entry["suspend"] else "")
        cells = entry["name"], gives, entry["namespace"] or "cluster"
        rows.append([*map(str, cells), entry["description"] or ""])
        rows += [f"  ! {entry['problem']}"] if entry["problem"] else []
    text.table(rows)
    return 0
