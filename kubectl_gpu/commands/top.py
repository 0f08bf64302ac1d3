"""`kubectl gpu top`: used against granted."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import anyio

from gpu_core.api import idleness
from gpu_core.api.inventory import GpuNode
from gpu_core.api.share import Role
from gpu_core.api.usage import GpuUsage, PodUsage
from gpu_core.client.errors import KubeError
from gpu_core.k8s import duration
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import format_mib
from kubectl_gpu import text
from kubectl_gpu.session import NoOverviewError, Session
from kubectl_gpu.usage import AT_ONCE, fetch
from kubectl_gpu.views import suspensions
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder

IdleSince = Mapping[tuple[str, str], datetime]
"""By the pod's namespace and name."""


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


def _by_pod(report: GpuUsage | None) -> dict[tuple[str, str], PodUsage]:
    return {(pod.namespace, pod.name): pod for pod in report.pods} if report else {}


def _idle_on_one(holder: Holder, usage: PodUsage | None, now: datetime) -> datetime | None:
    """A node that does not answer may have published its word long ago, so that counts as busy."""
    if usage is None or usage.suspended or holder.suspension:
        return None
    seconds = usage.history.idle_seconds if usage.history else 0
    measured = now - timedelta(seconds=seconds) if seconds else None
    return holder.idle_since.get(usage.name, measured)


def idle_pods(
    views: Sequence[GpuView], by_uuid: Mapping[str, GpuUsage], now: datetime
) -> IdleSince:
    """Since when each pod has been idle on all its GPUs. A suspended pod holds none, and is left out."""
    found: dict[tuple[str, str], list[datetime | None]] = {}
    for view in views:
        measured = _by_pod(by_uuid.get(view.gpu.uuid))
        for holder in view.holders:
            for key in ((holder.share.namespace, pod) for pod in holder.pods):
                found.setdefault(key, []).append(_idle_on_one(holder, measured.get(key), now))
    return {key: max(filter(None, each)) for key, each in found.items() if all(each)}


def _entries(
    where: str, holders: Sequence[Holder], report: GpuUsage | None, idle: IdleSince, now: datetime
) -> Iterator[dict[str, Any]]:
    measured = _by_pod(report)
    granted = {(h.share.namespace, pod): h for h in holders for pod in h.pods}
    for (namespace, name), holder in granted.items():
        share, idle_since = holder.share, idle.get((namespace, name))
        usage = measured.get((namespace, name)) or PodUsage(
            namespace=namespace, name=name, granted_mib=share.memory_mib
        )
        figures = usage.model_dump(by_alias=True, exclude={"history"})
        yield {
            "gpu": where,
            **figures,
            "grantedPercent": share.compute_percent,
            "overLimit": usage.over_limit,
            "suspended": usage.suspended or share.role is Role.SUSPENDED,
            "idleSince": suspensions.stamp(idle_since) if idle_since else None,
            "idleSeconds": max(0, int((now - idle_since).total_seconds())) if idle_since else None,
        }
    if report:
        for pid, mib in report.unowned.items():
            yield {"gpu": where, "pid": pid, "memoryMib": mib}


def _is_idle(entry: dict[str, Any], least_seconds: float) -> bool:
    return entry.get("idleSeconds") is not None and entry["idleSeconds"] >= least_seconds


def _row(entry: dict[str, Any], least_idle_seconds: float) -> list[str]:
    used = "?" if entry["memoryMib"] is None else format_mib(entry["memoryMib"])
    if "pid" in entry:
        return [f"! process {entry['pid']}", entry["gpu"], used, "?", "no claim owns it"]
    busy = "?" if entry["computePercent"] is None else f"{entry['computePercent']}%"
    notes = ["over its limit"] if entry["overLimit"] else []
    if entry["computeEstimated"]:
        busy = f"~{busy}"
        notes.append("compute is an estimate")
    if entry["suspended"]:
        notes.append("suspended")
    elif _is_idle(entry, least_idle_seconds):
        notes.append(f"idle {duration.rough(entry['idleSeconds'])}, since {entry['idleSince']}")
    return [
        f"{'! ' if entry['overLimit'] else ''}{entry['namespace']}/{entry['name']}",
        entry["gpu"],
        f"{used}/{format_mib(entry['grantedMib']) if entry['grantedMib'] else '-'}",
        f"{busy}/{entry['grantedPercent']}%" if entry["grantedPercent"] else f"{busy}/-",
        "; ".join(notes),
    ]


async def top(session: Session) -> int:
    least = session.flags.idle
    try:
        nodes, views = await session.overview()
    except NoOverviewError as error:
        if least is not None:  # a script would take an empty list to mean that no pod is idle
            raise InputError(f"--idle: {error}") from error
        text.warn("you may not read the nodes' figures, so use is shown as ?")
        holders = await session.holders(session.namespace)
        now = datetime.now(UTC)
        entries = [entry for h in holders for entry in _entries(h.node, [h], None, {}, now)]
    else:
        by_uuid = await _measured(session, nodes)
        now = datetime.now(UTC)
        idle = idle_pods(views, by_uuid, now)
        entries = [
            entry
            for view in views
            for entry in _entries(view.name, view.holders, by_uuid.get(view.gpu.uuid), idle, now)
            if session.shows(entry.get("namespace", ""))
        ]
    if least is not None:
        entries = [entry for entry in entries if _is_idle(entry, least)]
    if not text.structured({"items": entries}, session.flags.output):
        rows = (_row(e, idleness.REPORT_AFTER_SECONDS if least is None else least) for e in entries)
        text.table([["POD", "GPU", "MEMORY", "COMPUTE", "NOTE"], *rows])
    return 0
