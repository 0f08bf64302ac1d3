"""From the counters' gains to the rows of a report. None always means unknown."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu_core.runtime.gpu_seconds import GUARANTEED
from kubectl_gpu.commands.hours.counters import Count, Values
from kubectl_gpu.commands.hours.prices import Prices

KEYS = ("team", "namespace", "user", "model")


@dataclass(frozen=True)
class Entry:
    """The GPU-hours of one team, namespace and user on one model."""

    team: str
    namespace: str
    model: str
    user: str
    terms: str
    """Of its held hours. A release before 0.3.0 counted neither them nor users."""
    held: float = 0
    used: float = 0
    idle: float = 0
    lost: float = 0
    suspended: float = 0
    won_back: float = 0


def _hours(values: Values) -> Mapping[tuple[str, str], float]:
    """Sums in hours, by namespace and model."""
    sums: defaultdict[tuple[str, str], float] = defaultdict(float)
    for series, seconds in values.items():
        sums[series.namespace, series.model] += seconds / 3600
    return sums


def entries(count: Count, *, by_user: bool) -> Iterator[Entry]:
    """The report's entries. A namespace that changed teams has its use divided as its held time is.

    The nodes measure use by namespace. So where that has several users, each one's is unknown.
    """
    held, used, idle = map(_hours, (count.held, count.used, count.idle))
    holdings = {series: seconds for series, seconds in count.held.items() if seconds > 0}
    users = Counter(key[:2] for key in {(s.namespace, s.model, s.user) for s in holdings})
    for series, seconds in holdings.items():
        key, hours = (series.namespace, series.model), seconds / 3600
        # Nodes are scraped at other moments than the leader, and may seem to have a bit more.
        part = 0 if by_user and users[key] > 1 else hours / max(held[key], used[key] + idle[key])
        whose = (series.team, *key, series.user, series.terms)
        yield Entry(*whose, hours, used[key] * part, idle[key] * part)
    apart = {"lost": count.lost, "suspended": count.suspended, "won_back": count.won_back}
    for kind, values in apart.items():
        for series, seconds in values.items():
            if seconds > 0:
                amount = {kind: seconds / 3600}
                yield Entry(series.team, series.namespace, series.model, series.user, "", **amount)


@dataclass(frozen=True)
class Figures:
    """One row's sums. Held is used, idle and unmeasured together. The rest is apart, and has no price."""

    held: float
    used: float | None
    idle: float | None
    unmeasured: float
    cost: float | None
    idle_cost: float | None
    lost: float
    suspended: float
    won_back: float
    guaranteed: float | None
    borrowed: float | None
    """These two make up `held` as well."""

    @classmethod
    def of(cls, entries: Sequence[Entry], prices: Mapping[str, float | None]) -> "Figures":
        held = sum(entry.held for entry in entries)
        used, idle = sum(entry.used for entry in entries), sum(entry.idle for entry in entries)
        charged = [entry for entry in entries if entry.held]
        priced = [(entry, price) for entry in charged if (price := prices[entry.model]) is not None]
        is_priced, is_measured = len(priced) == len(charged), used + idle > 0 or not held
        has_terms = all(entry.terms for entry in charged)
        guaranteed = sum(entry.held for entry in charged if entry.terms == GUARANTEED)
        return cls(
            held,
            used if is_measured else None,
            idle if is_measured else None,
            max(0, held - used - idle),
            sum(entry.held * price for entry, price in priced) if is_priced else None,
            sum(e.idle * price for e, price in priced) if is_priced and is_measured else None,
            sum(entry.lost for entry in entries),
            sum(entry.suspended for entry in entries),
            sum(entry.won_back for entry in entries),
            guaranteed if has_terms else None,
            max(0, held - guaranteed) if has_terms else None,
        )


@dataclass(frozen=True)
class Table:
    """The whole report."""

    keys: Sequence[str]
    rows: Mapping[tuple[str, ...], Figures]
    """By the values of the keys, in order."""
    total: Figures
    has_prices: bool

    @classmethod
    def of(cls, entries: Sequence[Entry], keys: Sequence[str], prices: Prices) -> "Table":
        by_model = {model: prices.of(model) for model in {entry.model for entry in entries}}
        groups: dict[tuple[str, ...], list[Entry]] = {}
        for entry in entries:
            groups.setdefault(tuple(getattr(entry, key) for key in keys), []).append(entry)
        rows = {names: Figures.of(groups[names], by_model) for names in sorted(groups)}
        return cls(keys, rows, Figures.of(entries, by_model), bool(prices.by_name))
