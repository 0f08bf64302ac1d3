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

_BENCHMARKS: dict[str, Callable[[argparse.Namespace], Lines]] = {
    "packing": lambda flags: packing.published(flags.trace),
    "deployed": lambda flags: packing.deployed(flags.trace),
    "departures": lambda flags: packing.departures(flags.trace),
    "mig": lambda _: packing.mig_mix(),
    "decision": lambda flags: packing.decision(flags.trace),
    "throughput": lambda flags: cluster.throughput(flags.kubernetes),
    "kai": lambda flags: comparison.side_by_side(flags.trace, flags.kubernetes),
    "waits": lambda flags: teams.waits(flags.trace),
    "backfill": lambda flags: backfill.backfill(flags.trace),
    "autoscaling": lambda flags: autoscaling.autoscaling(flags.trace),
    "lending": lambda _: lending.lending(),
    "notebooks": lambda _: notebooks.notebooks(),
    "activity": lambda flags: activity.activity(flags.trace),
    "turns": lambda _: organisation.fair_share(),
    "victims": lambda _: teams.victims(),
    "racks": lambda _: racks.racks(),
    "budgets": lambda flags: cluster.with_budgets(flags.kubernetes),
    "organisation": lambda _: organisation.organisation(),
    "sweep": lambda _: backlogs.sweep(),
    "crowd": lambda _: backlogs.crowd(),
    "hostile": lambda _: isolation.hostile_inputs(),
    "size": lambda _: isolation.full_size(),
    "plain": lambda _: plain_pods.plain_pods(),
    "full": lambda _: cluster.full_cluster(),
    "memory": lambda _: cluster.memory(),
    "apart": lambda _: cluster.kept_apart(),
    "soft": lambda _: soft_rules.soft_rules(),
    "console": lambda _: console.console(),
    "prepare": lambda _: prepare.prepare(),
}
_NEED_THE_TRACE = (
    "packing",
    "deployed",
    "departures",
    "decision",
    "waits",
    "backfill",
    "autoscaling",
    "activity",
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
        "--kubernetes", default="", help="the release that `throughput`, `kai` and `budgets` run on"
    )
    parser.add_argument("names", nargs="*", help=", ".join(_BENCHMARKS))
    flags = parser.parse_args()
    if unknown := set(flags.names) - _BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}")
    for name in flags.names or _BENCHMARKS:
        if name in _NEED_THE_TRACE and not (flags.trace / packing.NODES).exists():
            print(
                f"{name}: skipped, as {flags.trace} does not hold the trace; see docs/benchmarks.md"
            )
        else:
            _show(name, _BENCHMARKS[name](flags))


if __name__ == "__main__":
    main()
