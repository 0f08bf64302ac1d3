"""What the driver's counters gained in a period.

A series begins at 0, at the moment in its label `since`, and never falls. So its gain is its last
value in the period, less its last value before it. Unlike `increase()`, that estimates nothing.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kubectl_gpu.commands.hours.periods import Period
from kubectl_gpu.commands.hours.prometheus import Prometheus

# How far a sample may lie outside the period, and the longest time with no leader that is filled.
_REACH_SECONDS = 600
_COUNTED = "gpu_dra_counted_seconds_total"
_INHERITED = {
    "held": "gpu_dra_inherited_gpus",
    "suspended": "gpu_dra_inherited_suspended_gpus",
    "won_back": "gpu_dra_inherited_won_back_gpus",
}


class Series(NamedTuple):
    """One counter's labels, less those that Prometheus adds, so that two scrapes of it count once."""

    since: float
    team: str = ""
    namespace: str = ""
    model: str = ""
    node: str = ""


Values = dict[Series, float]


@dataclass(frozen=True)
class Count:
    """What the counters gained, in GPU-seconds. Use and idleness are the plugins', and have no teams."""

    held: Values
    used: Values
    idle: Values
    lost: Values
    """Time on dead GPUs, which is no part of `held`."""
    suspended: Values
    """What suspended pods have given up, which is no part of `held` either."""
    won_back: Values
    """The part of that which others have booked, under the suspended pods' labels."""
    covered_seconds: float
    """How much of the period a leader's counters tell of."""


def _series(labels: Mapping[str, str]) -> Series:
    # Without honor_labels, Prometheus renames a label of ours that it has one of its own for.
    names = (labels.get(f"exported_{name}", labels.get(name, "")) for name in Series._fields[1:])
    return Series(float(labels.get("since", 0)), *names)


async def _over(source: Prometheus, function: str, metric: str, period: Period) -> Values:
    labels = ",".join(f"{name},exported_{name}" for name in Series._fields)
    window = f"{metric}{{{source.matchers}}}[{math.ceil(period.seconds * 1000)}ms]"
    samples = await source.query(
        f"{function} by ({labels}) ({function}_over_time({window}))", period.end
    )
    return {_series(sample.metric): sample.value[1] for sample in samples}


async def _gains(source: Prometheus, metric: str, period: Period) -> tuple[Values, Values]:
    """Each series' gain, and the last value of each, those from just before the period included."""
    before = await _over(source, "max", metric, Period(period.start - _REACH_SECONDS, period.start))
    last = dict(before)
    # While others were being scraped, a new series that is missing has not had its first scrape yet.
    horizon = period.start - _REACH_SECONDS if before else period.start
    for day in period.days():
        found = await _over(source, "max", metric, day)
        # Prometheus met these late. Nobody knows how much of their first value is of this period.
        if late := [s for s in found if s.since < horizon and s not in before]:
            first = await _over(source, "min", metric, day)
            before |= {series: first.get(series, found[series]) for series in late}
        last |= found
    return {series: value - before.get(series, 0) for series, value in last.items()}, last


def _gaps(counted: Values, period: Period) -> dict[float, float]:
    """By when each leader began: how much of the period lies between that and the end of the last.

    Nothing is allocated without a leader, so what a leader inherits was held throughout that gap.
    """
    found = {}
    leaders = sorted((series.since, series.since + seconds) for series, seconds in counted.items())
    for (_, ended), (began, _) in itertools.pairwise(leaders):
        within = min(began, period.end) - max(ended, period.start)
        if within > 0 and began - ended <= _REACH_SECONDS:
            found[began] = within
    return found


async def _seconds(
    source: Prometheus, kind: str, period: Period, unled: Mapping[float, float]
) -> Values:
    """One kind of GPU time, with the gaps between leaders filled if they tell what they inherit."""
    gained, _ = await _gains(source, f"gpu_dra_{kind}_gpu_seconds_total", period)
    filled = defaultdict(float, gained)
    for began, seconds in unled.items() if kind in _INHERITED else ():
        first = Period(began, began + _REACH_SECONDS)
        inherited = await _over(source, "max", _INHERITED[kind], first)
        for series in (series for series in inherited if series.since == began):
            filled[series] += inherited[series] * seconds
    return filled


async def read(source: Prometheus, period: Period) -> Count:
    counted, leaders = await _gains(source, _COUNTED, period)
    # The period may end in a gap, which only the next leader can fill.
    later = await _over(source, "max", _COUNTED, Period(period.end, period.end + _REACH_SECONDS))
    unled = _gaps({**leaders, **later}, period)
    kinds = ("held", "used", "idle", "lost", "suspended", "won_back")
    seconds = {kind: await _seconds(source, kind, period, unled) for kind in kinds}
    covered = sum(counted.values()) + sum(unled.values())
    return Count(**seconds, covered_seconds=min(period.seconds, covered))
