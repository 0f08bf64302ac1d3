"""What the driver's counters gained in a period.

A series begins at 0, at the moment in its label `since`. So its gain is its total at the end of the
period, less that at the start. Unlike `increase()`, that estimates nothing.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kubectl_gpu.commands.hours.periods import Period
from kubectl_gpu.commands.hours.prometheus import Prometheus
from kubectl_gpu.commands.hours.totals import Totals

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
    user: str = ""
    terms: str = ""


Values = dict[Series, float]


@dataclass(frozen=True)
class Count:
    """What the counters gained, in GPU-seconds. Use and idleness are the plugins', and have no teams."""

    held: Values
    used: Values
    idle: Values
    lost: Values
    """Time on faulty GPUs, which is no part of `held`."""
    suspended: Values
    """What suspended pods have given up, which is no part of `held` either."""
    won_back: Values
    """The part of that which others have booked, under the suspended pods' labels."""
    covered_seconds: float
    """How much of the period a leader's counters tell of. More than all of it means several leaders."""
    restarts: Sequence[Period]
    """In each, a counter began again from 0."""


def _series(labels: Mapping[str, str]) -> Series:
    # Without honor_labels, Prometheus renames a label of ours that it has one of its own for.
    names = (labels.get(f"exported_{name}", labels.get(name, "")) for name in Series._fields[1:])
    return Series(float(labels.get("since", 0)), *names)


async def _over(source: Prometheus, metric: str, function: str, period: Period) -> Values:
    labels = ",".join(f"{name},exported_{name}" for name in Series._fields)
    window = f"{metric}{{{source.matchers}}}[{math.ceil(period.seconds * 1000)}ms]"
    samples = await source.query(f"max by ({labels}) ({function}({window}))", period.end)
    return {_series(sample.metric): sample.value[1] for sample in samples}


class _Gains(NamedTuple):
    gained: Values
    last: Values
    """Each series' total, those from just before the period included."""
    restarts: Sequence[Period]


async def _gains(source: Prometheus, metric: str, period: Period) -> _Gains:
    totals = Totals[Series](functools.partial(_over, source, metric))
    await totals.add(Period(period.start - _REACH_SECONDS, period.start))
    before = totals.values()
    for day in period.days():
        await totals.add(day)
    # While others were being scraped, a new series that is missing has not had its first scrape yet.
    horizon = period.start - _REACH_SECONDS if before else period.start
    # Prometheus met these late. Nobody knows how much of their first value is of this period.
    before = {s: first for s, first in totals.first.items() if s.since < horizon} | before
    last = totals.values()
    gained = {series: value - before.get(series, 0) for series, value in last.items()}
    return _Gains(gained, last, [found for found in totals.restarts if found.end > period.start])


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
) -> _Gains:
    """One kind of GPU time, with the gaps between leaders filled if they tell what they inherit."""
    gains = await _gains(source, f"gpu_dra_{kind}_gpu_seconds_total", period)
    filled = defaultdict(float, gains.gained)
    for began, seconds in unled.items() if kind in _INHERITED else ():
        first = Period(began, began + _REACH_SECONDS)
        inherited = await _over(source, _INHERITED[kind], "max_over_time", first)
        for series in (series for series in inherited if series.since == began):
            filled[series] += inherited[series] * seconds
    return gains._replace(gained=filled)


async def read(source: Prometheus, period: Period) -> Count:
    counted = await _gains(source, _COUNTED, period)
    # The period may end in a gap, which only the next leader can fill.
    after = Period(period.end, period.end + _REACH_SECONDS)
    later = await _over(source, _COUNTED, "max_over_time", after)
    leaders = {s: max(seconds, later.get(s, 0)) for s, seconds in (later | counted.last).items()}
    # What a restarted collector has missed would be taken for time with no leader.
    unled = {} if counted.restarts else _gaps(leaders, period)
    kinds = ("held", "used", "idle", "lost", "suspended", "won_back")
    found = {kind: await _seconds(source, kind, period, unled) for kind in kinds}
    return Count(
        **{kind: gains.gained for kind, gains in found.items()},
        covered_seconds=sum(counted.gained.values()) + sum(unled.values()),
        restarts=[restart for gains in (counted, *found.values()) for restart in gains.restarts],
    )
