"""`kubectl gpu simulate --timed`: its flags in, and its figures out."""

import argparse
import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from controller.engine import EvictionReason, Tuning
from kubectl_gpu import text
from kubectl_gpu.commands.simulate import budgets, replay, timed, trace
from kubectl_gpu.commands.simulate.timed import Ending, Job, Outcome

_NONE = "(none)"
_HEADINGS = {"size": "GPUS", "team": "TEAM", "namespace": "NAMESPACE", "user": "USER"}
_HOUR = 3600
_EVICTIONS = {
    "move": EvictionReason.MOVED,
    "reclaim": EvictionReason.RECLAIMED,
    "rebalance": EvictionReason.REBALANCED,
    "preempt": EvictionReason.PREEMPTED,
}


def _waits(jobs: Sequence[Job], all_gpu_seconds: float) -> dict[str, float]:
    hours = sorted(job.waited_seconds / _HOUR for job in jobs if job.ending is not Ending.REFUSED)
    hours, gpu_seconds = hours or [0], sum(job.gpus * job.ran_seconds for job in jobs)
    return {
        "pods": len(jobs),
        "unfinished": sum(not job.is_done for job in jobs),
        "mean_hours": round(statistics.fmean(hours), 3),
        "p95_hours": round(hours[len(hours) * 95 // 100], 3),
        "longest_hours": round(hours[-1], 3),
        "gpu_hours": round(gpu_seconds / _HOUR, 1),
        "share_percent": round(100 * gpu_seconds / (all_gpu_seconds or 1), 1),
    }


def _groups(jobs: Sequence[Job]) -> dict[str, dict[str, list[Job]]]:
    """By size, team, namespace and user. A parent has its children's jobs too."""
    by_size, by_team, by_namespace, by_user = (defaultdict[str, list[Job]](list) for _ in range(4))
    for job in sorted(jobs, key=lambda job: job.gpus):
        by_size["share" if job.gpus < 1 else f"{job.gpus:g}"].append(job)
    for job in sorted(jobs, key=lambda job: (not job.teams, job.teams)):
        for name in itertools.accumulate(job.teams or [_NONE], "{}/{}".format):
            by_team[name].append(job)
    for job in sorted(jobs, key=lambda job: job.row.namespace):
        by_namespace[job.row.namespace].append(job)
    for job in sorted(jobs, key=lambda job: (not job.row.user, job.row.user)):
        by_user[job.row.user or _NONE].append(job)
    return {"size": by_size, "team": by_team, "namespace": by_namespace, "user": by_user}


def _start_times(slacks: Sequence[float]) -> dict[str, float | None]:
    return {
        "given": len(slacks),
        "held": sum(slack >= 0 for slack in slacks),
        "median_slack_minutes": round(statistics.median(slacks) / 60, 1) if slacks else None,
    }


def figures(outcome: Outcome, gpus: int) -> dict[str, Any]:
    waits = {
        f"waits_by_{key}": {n: _waits(jobs, outcome.busy_gpu_seconds) for n, jobs in groups.items()}
        for key, groups in _groups(outcome.jobs).items()
    }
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
        "start_times": _start_times(outcome.slack_seconds),
        **waits,
    }


def _print_waits(heading: str, waits: dict[str, dict[str, float]]) -> None:
    text.say()
    titles = [heading, "PODS", "UNFINISHED", "MEAN WAIT", "95%", "LONGEST", "GPU-HOURS", "SHARE"]
    rows = (
        [
            name,
            str(w["pods"]),
            str(w["unfinished"]),
            *(f"{w[key]:.2f}h" for key in ("mean_hours", "p95_hours", "longest_hours")),
            f"{w['gpu_hours']:.1f}",
            f"{w['share_percent']:.1f}%",
        ]
        for name, w in waits.items()
    )
    text.table([titles, *rows])


def _tuning(flags: argparse.Namespace) -> Tuning:
    tuning = Tuning(not flags.no_preemption, flags.movable)
    if flags.hold_after is not None:
        tuning = replace(tuning, hold_after_seconds=flags.hold_after)
    if flags.half_life is not None:
        tuning = replace(tuning, fair_share_half_life_hours=flags.half_life / _HOUR)
    return tuning


def simulate(flags: argparse.Namespace) -> int:
    nodes = trace.read_nodes(flags.nodes, text.warn)
    rows = trace.read_timed_pods(flags.pods, text.warn)
    namespaces = {row.namespace for row in rows}
    teams = budgets.read(flags.budgets, nodes, namespaces, text.warn) if flags.budgets else ()
    method = timed.Method(_tuning(flags), teams, flags.restart)
    outcome = timed.replay(nodes, rows, replay.POLICIES[flags.policy](), method)
    data = figures(outcome, replay.capacity_milli(nodes) // 1000)
    if text.structured(data, flags.output):
        return 0
    tables = {heading: data.pop(f"waits_by_{key}") for key, heading in _HEADINGS.items()}
    data["evictions"] = ", ".join(f"{count} {means}" for means, count in data["evictions"].items())
    told = "{given} given, {held} held, with a median slack of {median_slack_minutes} min"
    data["start_times"] = (
        told.format(**data["start_times"]) if outcome.slack_seconds else "none given"
    )
    text.figures(data)
    for heading, waits in tables.items():
        if len(waits) > 1 or heading == _HEADINGS["size"]:
            _print_waits(heading, waits)
    return 0
