"""`kubectl gpu simulate --timed`: its flags in, and its figures out."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from controller.engine import EvictionReason, Team, Tuning, teams_of
from gpu_core.api import budget
from gpu_core.k8s.model import InputError, printable
from gpu_core.k8s.objects import Metadata, Unparsed
from kubectl_gpu import text
from kubectl_gpu.commands.convert import documents
from kubectl_gpu.commands.simulate import replay, timed, trace
from kubectl_gpu.commands.simulate.timed import Ending, Job, Outcome

_HOUR = 3600
_EVICTIONS = {
    "move": EvictionReason.MOVED,
    "reclaim": EvictionReason.RECLAIMED,
    "rebalance": EvictionReason.REBALANCED,
    "preempt": EvictionReason.PREEMPTED,
}


def _read_teams(path: Path) -> list[Team]:
    with path.open("rb") as file:
        read = list(documents.read(file.read(documents.MAX_BYTES + 1), str(path)))
    items = [item for document in read for item, _ in document.objects()]
    budgets = [
        Unparsed(
            metadata=Metadata(name=str(item.get("metadata", {}).get("name", number))),
            spec=documents.plain(item.get("spec")),
        )
        for number, item in enumerate(items)
        if item["kind"] == budget.KIND
    ]
    found, name = teams_of(budgets), printable(str(path))
    if not found:
        raise InputError(
            f"{name} holds no {budget.KIND}; `kubectl gpu convert` makes them of nos's quotas"
        )
    if len({team.name for team in found}) < len(found):
        raise InputError(f"{name}: two budgets have one name; rename one")
    for team in found:
        if team.problem:
            raise InputError(f"{name}: {team.problem}")
        if team.lost:
            raise InputError(
                f"{name}: namespace {min(team.lost)} is in two budgets; keep it in one"
            )
    return found


def _waits(jobs: Sequence[Job]) -> dict[str, float]:
    hours = sorted(job.waited_seconds / _HOUR for job in jobs)
    return {
        "pods": len(jobs),
        "unfinished": sum(not job.is_done for job in jobs),
        "mean_hours": round(statistics.fmean(hours), 3),
        "p95_hours": round(hours[len(hours) * 95 // 100], 3),
        "longest_hours": round(hours[-1], 3),
    }


def figures(outcome: Outcome, gpus: int) -> dict[str, Any]:
    by_size: dict[str, list[Job]] = {}
    by_namespace: dict[str, list[Job]] = {}
    admitted = (job for job in outcome.jobs if job.ending is not Ending.REFUSED)
    for job in sorted(admitted, key=lambda job: job.gpus):
        by_size.setdefault("share" if job.gpus < 1 else f"{job.gpus:g}", []).append(job)
        by_namespace.setdefault(job.row.namespace, []).append(job)
    return {
        "gpus": gpus,
        "hours": round(outcome.seconds / _HOUR, 1),
        "gpu_hours_served": round(outcome.busy_gpu_seconds / _HOUR, 1),
        "utilization_percent": round(
            100 * outcome.busy_gpu_seconds / (gpus * outcome.seconds or 1), 1
        ),
        "evictions": {name: outcome.evictions[reason] for name, reason in _EVICTIONS.items()},
        "gpu_hours_lost": round(outcome.lost_gpu_seconds / _HOUR, 1),
        "ended_at_time_limit": sum(job.ending is Ending.TIMED_OUT for job in outcome.jobs),
        "refused": sum(job.ending is Ending.REFUSED for job in outcome.jobs),
        "waits_by_size": {size: _waits(jobs) for size, jobs in by_size.items()},
        "waits_by_namespace": {name: _waits(by_namespace[name]) for name in sorted(by_namespace)},
    }


def _print_waits(heading: str, waits: dict[str, dict[str, float]]) -> None:
    text.say()
    titles = [heading, "PODS", "UNFINISHED", "MEAN WAIT", "95%", "LONGEST"]
    rows = (
        [
            name,
            str(w["pods"]),
            str(w["unfinished"]),
            *(f"{w[k]:.2f}h" for k in w if k.endswith("hours")),
        ]
        for name, w in waits.items()
    )
    text.table([titles, *rows])


def simulate(flags: argparse.Namespace) -> int:
    nodes = trace.read_nodes(flags.nodes, text.warn)
    rows = trace.read_timed_pods(flags.pods, text.warn)
    hold_after = Tuning.hold_after_seconds if flags.hold_after is None else flags.hold_after
    tuning = Tuning(not flags.no_preemption, flags.movable, hold_after_seconds=hold_after)
    method = timed.Method(
        tuning, _read_teams(flags.budgets) if flags.budgets else (), flags.restart
    )
    outcome = timed.replay(nodes, rows, replay.POLICIES[flags.policy](), method)
    data = figures(outcome, replay.capacity_milli(nodes) // 1000)
    if text.structured(data, flags.output):
        return 0
    by_size, by_namespace = data.pop("waits_by_size"), data.pop("waits_by_namespace")
    data["evictions"] = ", ".join(f"{count} {means}" for means, count in data["evictions"].items())
    text.figures(data)
    _print_waits("GPUS", by_size)
    if len(by_namespace) > 1:
        _print_waits("NAMESPACE", by_namespace)
    return 0
