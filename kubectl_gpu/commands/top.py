"""`kubectl gpu top`: used against granted."""

import asyncio
from collections.abc import Iterator
from typing import Any

from gpu_core.api.inventory import GpuNode
from gpu_core.api.usage import GpuUsage, PodUsage, UsageReport
from gpu_core.client.errors import KubeError
from gpu_core.k8s.quantity import format_mib
from kubectl_gpu import text
from kubectl_gpu.session import NoOverviewError, Session
from kubectl_gpu.usage import AT_ONCE, fetch
from kubectl_gpu.views.holders import Holder


async def _fetch(session: Session, node: GpuNode, slots: asyncio.Semaphore) -> UsageReport | str:
    try:
        async with slots:
            return await fetch(session.client, node)
    except KubeError as error:
        return f"{node.key}: {error}"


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
        entries = [
            e for h in await session.holders(session.namespace) for e in _entries(h.node, [h], None)
        ]
    else:
        slots = asyncio.Semaphore(AT_ONCE)
        reports = await asyncio.gather(*(_fetch(session, node, slots) for node in nodes))
        by_uuid = {
            gpu.uuid: gpu
            for report in reports
            if isinstance(report, UsageReport)
            for gpu in report.gpus
        }
        if failures := [report for report in reports if isinstance(report, str)]:
            text.warn(
                f"use is unknown on {len(failures)} of {len(nodes)} nodes, such as {failures[0]}"
            )
        entries = [
            entry
            for view in views
            for entry in _entries(view.name, list(view.holders), by_uuid.get(view.gpu.uuid))
            if session.shows(entry.get("namespace", ""))
        ]
    if not text.structured({"items": entries}, session.flags.output):
        text.table([["POD", "GPU", "MEMORY", "COMPUTE", "NOTE"], *map(_row, entries)])
    return 0
