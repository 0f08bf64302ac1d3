"""`kubectl gpu report`: GPU-hours held, used and idle, from the counters in Prometheus."""

import argparse
import time
from collections.abc import Iterator

import anyio

from gpu_core.k8s.model import InputError, quoted, suggest
from kubectl_gpu import text
from kubectl_gpu.commands.hours import counters, output, periods, prices, prometheus, rows
from kubectl_gpu.commands.hours.counters import Count
from kubectl_gpu.commands.hours.periods import Period

# The ends of a period fall between two scrapes, which is no cause for a warning.
_SLACK_SECONDS = 120
_OVERLAP_SECONDS = 600


def _keys(given: str) -> list[str]:
    keys = list(dict.fromkeys(key.strip().lower() for key in given.split(",")))
    for key in keys:
        if key not in rows.KEYS:
            raise InputError(f"--by: {quoted(key)} is not valid; {suggest(key, rows.KEYS)}")
    return keys


async def _count(flags: argparse.Namespace, period: Period) -> Count:
    async with prometheus.connect(flags) as source:
        count = await counters.read(source, period)
    if not count.covered_seconds:
        raise InputError(
            f"the Prometheus at {source.name} has no GPU counters for this period; it has to scrape "
            "the driver, which the chart value monitoring.podMonitor sets up"
        )
    return count


def _doubts(count: Count, period: Period) -> Iterator[str]:
    covered, hours = count.covered_seconds / 3600, period.seconds / 3600
    if count.covered_seconds < period.seconds - _SLACK_SECONDS:
        yield (
            f"Prometheus has counters for only {covered:.1f} of the period's {hours:.1f} hours; "
            "the rest is missing from these figures"
        )
    if count.covered_seconds > period.seconds + _OVERLAP_SECONDS:
        yield (
            f"the counters cover {covered:.1f} hours of a period of {hours:.1f}, so they are of "
            "several clusters; choose one with --match"
        )
    if count.restarts:
        first = min(restart.end for restart in count.restarts)
        yield (
            f"counters began again from 0, first by {output.stamp(first)}, as after a collector's "
            "restart; the pieces are added up, and what passed in between is missing"
        )


def report(flags: argparse.Namespace) -> int:
    if flags.selector:
        raise InputError("-l does not apply, as hours are not counted by node; leave it out")
    period = periods.read(flags.since, flags.until, time.time())
    keys, price_list = _keys(flags.by), prices.read(flags.price)
    count = anyio.run(_count, flags, period)
    for doubt in _doubts(count, period):
        text.warn(doubt)
    namespace = None if flags.all_namespaces else flags.namespace
    entries = [
        entry
        for entry in rows.entries(count, by_user="user" in keys)
        if namespace in (None, entry.namespace)
    ]
    for warning in price_list.warnings({entry.model for entry in entries}):
        text.warn(warning)
    table = rows.Table.of(entries, keys, price_list)
    output.show(table, period, min(period.seconds, count.covered_seconds), flags.output)
    return 0
