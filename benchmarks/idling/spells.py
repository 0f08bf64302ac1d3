"""How long a notebook computes, and how long it then rests.

No trace of notebooks is public, so this is fitted to the serving pods of Alibaba's
cluster-trace-v2026-GenAI, by the figures in `TRACED`.
"""

import itertools
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MINUTE, _DAY = 60, 86400
AFTER_MINUTES = (5, 10, 30)
# Minutes, and the part of the idle spells that last longer. The trace has a sample every 57 s.
_LONGER = ((0.95, 1), (1.9, 0.5), (5, 0.244), (10, 0.133), (14, 0.1), (30, 0.037), (71, 0.01))
_LONGEST_SECONDS = 22.8 * 3600
_BUSY_SECONDS = 210
"""The mean, which leaves a pod idle for as much of the time as in the trace."""


class Figures(NamedTuple):
    """What the fit is judged by. The last two have a value for each of `AFTER_MINUTES`."""

    idle_percent: float
    minutes: Sequence[float]
    """An idle spell's median, and its 90th and 99th percentile."""
    percent_beyond: Sequence[float]
    returns_a_day: Sequence[float]

    def __str__(self) -> str:
        minutes, beyond, returns = (" / ".join(f"{n:.1f}" for n in row) for row in self[1:])
        return (
            f"idle {self.idle_percent:.0f} % of the time, in spells of {minutes} minutes; "
            f"{beyond} % is beyond {AFTER_MINUTES} minutes, from which it returns {returns} times a day"
        )


TRACED = Figures(67, (1.9, 14, 71), (41.5, 32.3, 17.3), (33, 18, 5))


def idle_seconds(chance: random.Random) -> float:
    """By a power law between each two points. The last one goes on, up to the trace's length."""
    part, pairs = 1 - chance.random(), list(itertools.pairwise(_LONGER))
    (short, more), (long, fewer) = next((pair for pair in pairs if part > pair[1][1]), pairs[-1])
    exponent = math.log(long / short) / math.log(fewer / more)
    return min(_LONGEST_SECONDS, _MINUTE * short * math.pow(part / more, exponent))


def busy_seconds(chance: random.Random) -> float:
    return chance.expovariate(1 / _BUSY_SECONDS)


def of_notebook(seed: int, number: int) -> Iterator[float]:
    """The seconds of each spell, busy and idle in turn."""
    chance = random.Random(f"{seed}/{number}")
    while True:
        yield busy_seconds(chance)
        yield idle_seconds(chance)


def figures(seed: int, notebooks: int, seconds: float) -> Figures:
    """Of so many notebooks over so long, if none ever has to wait."""
    idle = []
    for number in range(notebooks):
        spells, left = of_notebook(seed, number), seconds
        while (left := left - next(spells)) > 0:
            idle.append(min(left, next(spells)))
            left -= idle[-1]
    percentiles, total = statistics.quantiles(idle, n=100), notebooks * seconds
    beyond = [[s - _MINUTE * after for s in idle if s > _MINUTE * after] for after in AFTER_MINUTES]
    return Figures(
        100 * sum(idle) / total,
        [percentiles[n - 1] / _MINUTE for n in (50, 90, 99)],
        [100 * sum(rests) / total for rests in beyond],
        [len(rests) * _DAY / total for rests in beyond],
    )
