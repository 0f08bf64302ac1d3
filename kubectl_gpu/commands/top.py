"""`kubectl gpu top`: used against granted."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import anyio

from gpu_core.api import idleness
from gpu_core.api.inventory import GpuNode
from gpu_core.api.share import Role
from gpu_core.api.usage import GpuUsage, NodeUsage, PodUsage, UsageReport
from gpu_core.client.usage import AT_ONCE, ask
from gpu_core.k8s import duration
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import format_mib
from kubectl_gpu import text
from kubectl_gpu.reading import fleet
from kubectl_gpu.reading.controller import Controller, UnansweredError
from kubectl_gpu.session import Session
from kubectl_gpu.views import suspensions, waste
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder
from kubectl_gpu.views.waste import Finding

IdleSince = Mapping[tuple[str, str], datetime]
"""By the pod's namespace and name."""


_OLD_SECONDS = 15
_MAX_ADVISED = 5


async def _ask_plugins(session: Session, nodes: Sequence[GpuNode]) -> list[NodeUsage]:
    slots, found = anyio.Semaphore(AT_ONCE), list[NodeUsage]()

    async def read(node: GpuNode) -> None:
        async with slots:
            found.append(await ask(session.client, node))

    async with anyio.create_task_group() as tasks:
        for node in nodes:
            tasks.start_soon(read, node)
    return sorted(found, key=lambda usage: usage.node)


async def _read(session: Session) -> tuple[list[GpuView], list[NodeUsage]]:
    """Raises UnansweredError for a tenant whom the controller does not answer."""
    try:
        nodes, views = await fleet.read(session)
    except fleet.NoOverviewError:
        controller = await Controller.of(session)
        own = await fleet.of_tenant(session, await controller.overview())
        return own.views, await controller.usage()
    return views, await _ask_plugins(session, nodes)


def _warn_of_gaps(answers: Sequence[NodeUsage]) -> None:
    if failures := [f"{answer.node}: {answer.problem}" for answer in answers if answer.problem]:
        text.warn(
            f"use is unknown on {len(failures)} of {len(answers)} nodes, such as {failures[0]}"
        )
    if (age := max((answer.age_seconds for answer in answers), default=0)) > _OLD_SECONDS:
        text.warn(f"some of these figures are {duration.rough(age)} old")


def _findings(views: Sequence[GpuView], report: UsageReport) -> dict[tuple[str, str, str], Finding]:
    """By the GPU's name, and the pod's namespace and name."""
    measured, found = waste.measured_in(report), list[Finding]()
    for _, on_node in itertools.groupby(views, key=lambda view: view.node.key):
        wasted = waste.on_node(list(on_node), measured)
        found += [*wasted.idle, *wasted.oversized]
    return {(f.view.name, f.usage.namespace, f.usage.name): f for f in found}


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
        return [f"! process {entry['pid']}", entry["gpu"], used, "?", "-", "no claim owns it"]
    busy = "?" if entry["computePercent"] is None else f"{entry['computePercent']}%"
    notes = ["over its limit"] if entry["overLimit"] else []
    if entry["computeEstimated"]:
        busy = f"~{busy}"
        notes.append("compute is an estimate")
    if entry["suspended"]:
        notes.append("suspended")
    elif _is_idle(entry, least_idle_seconds):
        notes.append(f"idle {duration.rough(entry['idleSeconds'])}, since {entry['idleSince']}")
    elif entry.get("ask") and entry["idleSince"] is None:
        notes.append(f"{entry['ask']} may do")
    return [
        f"{'! ' if entry['overLimit'] else ''}{entry['namespace']}/{entry['name']}",
        entry["gpu"],
        f"{used}/{format_mib(own) if (own := entry['grantedMib'] or entry['shareMib']) else '-'}",
        busy,
        f"{entry['grantedPercent']}%" if entry["grantedPercent"] else "-",
        "; ".join(notes),
    ]


def _of_gpus(
    session: Session, views: Sequence[GpuView], answers: Sequence[NodeUsage]
) -> Iterator[dict[str, Any]]:
    report, now = (
        UsageReport(gpus=tuple(g for a in answers for g in a.report.gpus)),
        datetime.now(UTC),
    )
    by_uuid = {gpu.uuid: gpu for gpu in report.gpus}
    idle, findings = idle_pods(views, by_uuid, now), _findings(views, report)
    for view in views:
        for entry in _entries(view.name, view.holders, by_uuid.get(view.gpu.uuid), idle, now):
            key = (view.name, entry.get("namespace", ""), entry.get("name", ""))
            if session.shows(key[1]):
                yield entry | _advice(findings.get(key))


def _advice(found: Finding | None) -> dict[str, Any]:
    if found is None:
        return {}
    return {"ask": found.ask, "spareGpus": round(found.spare, 3), "advice": found.advice}


def _show(entries: Sequence[dict[str, Any]], least_idle_seconds: float) -> None:
    rows = (_row(entry, least_idle_seconds) for entry in entries)
    text.table([["POD", "GPU", "MEMORY", "BUSY", "CAP", "NOTE"], *rows])
    # A pod that has only paused is not told to stop.
    advised = (e for e in entries if e.get("advice"))
    lasting = (e for e in advised if e["idleSince"] is None or _is_idle(e, least_idle_seconds))
    worst = sorted(lasting, key=lambda entry: -entry["spareGpus"])[:_MAX_ADVISED]
    for line in dict.fromkeys(f"{e['namespace']}/{e['name']}: {e['advice']}" for e in worst):
        text.paragraph(line)


async def top(session: Session) -> int:
    least = session.flags.idle
    try:
        views, answers = await _read(session)
    except UnansweredError as error:
        if least is not None:  # a script would take an empty list to mean that no pod is idle
            raise InputError(f"--idle: {error}") from error
        text.warn(f"use is shown as ?, since {error}")
        holders, now = await fleet.holders_in(session, session.namespace), datetime.now(UTC)
        entries = [entry for h in holders for entry in _entries(h.node, [h], None, {}, now)]
    else:
        _warn_of_gaps(answers)
        entries = list(_of_gpus(session, views, answers))
    if least is not None:
        entries = [entry for entry in entries if _is_idle(entry, least)]
    if not text.structured({"items": entries}, session.flags.output):
        _show(entries, idleness.REPORT_AFTER_SECONDS if least is None else least)
    return 0
