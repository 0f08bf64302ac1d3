"""`kubectl gpu top`: used against granted."""

from collections.abc import Iterator
from typing import Any

import anyio

from gpu_core.api.inventory import GpuNode
from gpu_core.api.usage import GpuUsage, PodUsage
from gpu_core.client.errors import KubeError
from gpu_core.k8s.quantity import format_mib
from kubectl_gpu import text
from kubectl_gpu.session import NoOverviewError, Session
from kubectl_gpu.usage import AT_ONCE, fetch
from kubectl_gpu.views.holders import Holder


async def _measured(session: Session, nodes: list[GpuNode]) -> dict[str, GpuUsage]:
    """What is in use on each GPU, by its UUID. It warns of the nodes that do not answer."""
    slots, by_uuid, errors = anyio.Semaphore(AT_ONCE), dict[str, GpuUsage](), dict[str, KubeError]()

    async def read(node: GpuNode) -> None:
        try:
            async with slots:
                by_uuid.update({gpu.uuid: gpu for gpu in (await fetch(session.client, node)).gpus})
        except KubeError as error:
            errors[node.key] = error

    async with anyio.create_task_group() as tasks:
        for node in nodes:
            tasks.start_soon(read, node)
    if failures := [f"{node.key}: {errors[node.key]}" for node in nodes if node.key in errors]:
        text.warn(f"use is unknown on {len(failures)} of {len(nodes)} nodes, such as {failures[0]}")
    return by_uuid


def _entries(
    where: str, holders: list[Holder], report: GpuUsage | None
) -> Iterator[dict[str, Any]]:
    measured = {(pod.namespace, pod.name): pod for pod in report.pods} if report else {}
    granted = {(h.share.namespace, pod): h.share for h in holders for pod in h.pods}
    for (namespace, name), share in granted.items():
        usage = measured.get((namespace, name)) or PodUsage(
            namespace=namespace, name=name, granted_mib=share.memory_mib
        )
        figures = usage.model_dump(by_alias=True, exclude={"history"})
        yield {
            "gpu": where,
            **figures,
            "grantedPercent": share.compute_percent,
            "overLimit": usage.over_limit,
        }
    if report:
        for pid, mib in report.unowned.items():
            yield {"gpu": where, "pid": pid, "memoryMib": mib}


def _row(entry: dict[str, Any]) -> list[str]:
    used = "?" if entry["memoryMib"] is None else format_mib(entry["memoryMib"])
    if "pid" in entry:
        return [f"! process {entry['pid']}", entry["gpu"], used, "?", "no claim owns it"]
    busy = "?" if entry["computePercent"] is None else f"{entry['computePercent']}%"
    notes = ["over its limit"] if entry["overLimit"] else []
    if entry["computeEstimated"]:
        busy = f"~{busy}"
        notes.append("compute is an estimate")
    return [
        f"{'! ' if entry['overLimit'] else ''}{entry['namespace']}/{entry['name']}",
        entry["gpu"],
        f"{used}/{format_mib(entry['grantedMib']) if entry['grantedMib'] else '-'}",
        f"{busy}/{entry['grantedPercent']}%" if entry["grantedPercent"] else f"{busy}/-",
        "; ".join(notes),
    ]


async def top(session: Session) -> int:
    try:
        nodes, views = await session.overview()
    except NoOverviewError:
        text.warn("you may not read the nodes' figures, so use is shown as ?")
        holders = await session.holders(session.namespace)
        entries = [entry for holder in holders for entry in _entries(holder.node, [holder], None)]
    else:
        by_uuid = await _measured(session, nodes)
        entries = [
            entry
            for view in views
            for entry in _entries(view.name, list(view.holders), by_uuid.get(view.gpu.uuid))
            if session.shows(entry.get("namespace", ""))
        ]
    if not text.structured({"items": entries}, session.flags.output):
        text.table([["POD", "GPU", "MEMORY", "COMPUTE", "NOTE"], *map(_row, entries)])
    return 0
