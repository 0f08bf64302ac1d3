"""Runs the benchmarks, or those named."""

import argparse
import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from benchmarks import (
    autoscaling,
    backfill,
    backlogs,
    cluster,
    console,
    isolation,
    lending,
    organisation,
    packing,
    plain_pods,
    prepare,
    racks,
    soft_rules,
    teams,
)
from benchmarks.idling import activity, notebooks
from benchmarks.kai import comparison

Lines = Iterator[str] | AsyncIterator[str]

BENCHMARKS: dict[str, Callable[[argparse.Namespace], Lines]] = {
    "packing": lambda flags: packing.published(flags.trace),
    "packing-deployed": lambda flags: packing.deployed(flags.trace),
    "packing-departures": lambda flags: packing.departures(flags.trace),
    "packing-mig": lambda _: packing.mig_mix(),
    "decision-time": lambda flags: packing.decision(flags.trace),
    "bind-rate": lambda flags: cluster.throughput(flags.kubernetes),
    "beside-kai": lambda flags: comparison.side_by_side(flags.trace, flags.kubernetes),
    "large-pod-waits": lambda flags: teams.waits(flags.trace),
    "backfill-waits": lambda flags: backfill.backfill(flags.trace),
    "node-hours": lambda flags: autoscaling.autoscaling(flags.trace),
    "borrowed-work": lambda _: lending.lending(),
    "idle-notebooks": lambda _: notebooks.notebooks(),
    "idle-writes": lambda flags: activity.activity(flags.trace),
    "fair-share": lambda _: organisation.fair_share(),
    "victim-search": lambda _: teams.victims(),
    "gang-placement": lambda _: racks.racks(),
    "budget-overhead": lambda flags: cluster.with_budgets(flags.kubernetes),
    "tree-overhead": lambda _: organisation.organisation(),
    "gang-backlog": lambda _: backlogs.sweep(),
    "team-backlog": lambda _: backlogs.crowd(),
    "hostile-stall": lambda _: isolation.hostile_inputs(),
    "full-cluster-stall": lambda _: isolation.full_size(),
    "plain-pod-memory": lambda _: plain_pods.plain_pods(),
    "plain-pod-latency": lambda _: cluster.full_cluster(),
    "claim-memory": lambda _: cluster.memory(),
    "repeated-allocations": lambda _: cluster.kept_apart(),
    "soft-rule-time": lambda _: soft_rules.soft_rules(),
    "console": lambda _: console.console(),
    "prepare-time": lambda _: prepare.prepare(),
}
_NEED_THE_TRACE = (
    "packing",
    "packing-deployed",
    "packing-departures",
    "decision-time",
    "large-pod-waits",
    "backfill-waits",
    "node-hours",
    "idle-writes",
)


async def _show_async(name: str, lines: AsyncIterator[str]) -> None:
    async for line in lines:
        print(f"{name}: {line}", flush=True)


def _show(name: str, lines: Lines) -> None:
    if isinstance(lines, Iterator):
        # Outside any event loop, since a benchmark in virtual time runs its own.
        for line in lines:
            print(f"{name}: {line}", flush=True)
    else:
        asyncio.run(_show_async(name, lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trace", type=Path, default=Path("trace"), help="the folder with Alibaba's CSV files"
    )
    parser.add_argument(
        "--kubernetes", default="", help="the release for bind-rate, beside-kai and budget-overhead"
    )
    parser.add_argument("names", nargs="*", help=", ".join(BENCHMARKS))
    flags = parser.parse_args()
    if unknown := set(flags.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}")
    for name in flags.names or BENCHMARKS:
        if name in _NEED_THE_TRACE and not (flags.trace / packing.NODES).exists():
            print(
                f"{name}: skipped, as {flags.trace} does not hold the trace; see docs/benchmarks.md"
            )
        else:
            _show(name, BENCHMARKS[name](flags))


if __name__ == "__main__":
    main()
