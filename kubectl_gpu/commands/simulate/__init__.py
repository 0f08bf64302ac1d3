"""`kubectl gpu simulate`: how well a workload packs, worked out offline."""

import argparse

from gpu_core.k8s.model import InputError
from kubectl_gpu import text
from kubectl_gpu.commands.simulate import chart, replay, timed_report, trace


def _check_flags(flags: argparse.Namespace) -> None:
    timed_only = {
        "--movable": flags.movable,
        "--no-preemption": flags.no_preemption,
        "--hold-after": flags.hold_after is not None,
        "--restart": flags.restart,
        "--budgets": flags.budgets,
        "--half-life": flags.half_life is not None,
    }
    untimed_only = {
        "--as-listed": flags.as_listed,
        "--plot": flags.plot,
        "--namespaces": flags.namespaces != 1,
        "--cpu-pods": flags.cpu_pods != "policy",
    }
    for name, is_given in (untimed_only if flags.timed else timed_only).items():
        if is_given:
            raise InputError(
                f"{name} does not go with --timed" if flags.timed else f"{name} needs --timed"
            )


def simulate(flags: argparse.Namespace) -> int:
    _check_flags(flags)
    if flags.timed:
        return timed_report.simulate(flags)
    nodes, pods = trace.read_nodes(flags.nodes, text.warn), trace.read_pods(flags.pods, text.warn)
    policies = list(replay.POLICIES) if flags.plot else [flags.policy]
    method = (flags.seed, flags.as_listed, flags.cpu_pods, flags.namespaces)
    outcomes = {p: replay.replay(nodes, pods, replay.Method(p, *method)) for p in policies}
    if flags.plot:
        flags.plot.write_text(
            chart.svg({name: outcome.curve for name, outcome in outcomes.items()})
        )
    outcome = outcomes[flags.policy]
    data = {
        "policy": flags.policy,
        "seed": flags.seed,
        "gpus": replay.capacity_milli(nodes) // 1000,
        "gpus_used": outcome.gpus_used,
        "pods_arrived": outcome.arrived,
        "pods_placed": outcome.placed,
        "demand_percent": max(outcome.curve),
        "allocated_percent": round(outcome.allocated_percent, 2),
    }
    curve = {percent: round(allocated, 2) for percent, allocated in outcome.curve.items()}
    if not text.structured(data | {"curve": curve}, flags.output):
        text.figures(data)
    return 0
