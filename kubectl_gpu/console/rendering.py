"""Turns a query into a page. Every value that a template prints is escaped."""

import functools
import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from gpu_core import booking
from gpu_core.api.budget import Amount, Terms
from gpu_core.api.reasons import START_UNKNOWN, STARTS_BY
from gpu_core.api.usage import PodUsage
from gpu_core.k8s import duration
from gpu_core.k8s.model import printable
from gpu_core.k8s.quantity import MIB, format_mib, parse_quantity
from kubectl_gpu.commands import queue
from kubectl_gpu.console import details
from kubectl_gpu.console.bars import Use
from kubectl_gpu.console.board import NO_BUDGET, Board
from kubectl_gpu.console.entries import OVER_LIMIT
from kubectl_gpu.console.feed import Feed
from kubectl_gpu.console.pages import Pages, Values
from kubectl_gpu.console.query import Query
from kubectl_gpu.reading.controller import DOWN
from kubectl_gpu.views import gpus, standings, suspensions, tenants

_COLOURS = 7
# The content policy allows no style attribute, so each width is a class.
_WIDTH_STEPS = 1000
WIDTHS_CSS = "".join(f".w{n}{{width:{100 * n / _WIDTH_STEPS:g}%}}" for n in range(_WIDTH_STEPS + 1))

_VIEWS: dict[str, Callable[[Pages], Values]] = {
    "teams": Pages.teams,
    "queue": Pages.queue,
    "waste": Pages.waste,
}


class Badge(NamedTuple):
    """A team's colour, and the letters that say the same to a reader who cannot tell colours apart."""

    letters: str
    colour: str
    """A class of the style sheet."""
    title: str


def _candidates(name: str) -> Iterator[str]:
    words = re.findall(r"[a-z0-9]+", name.lower()) or ["x"]
    first, rest = words[0][0], "".join(words)[1:]
    if len(words) > 1:
        yield first + words[-1][0]
    yield from (first + letter for letter in rest)
    yield from (f"{first}{number}" for number in itertools.count(1))


@functools.lru_cache(maxsize=1)
def badges_of(teams: tuple[str, ...]) -> Mapping[str, Badge]:
    """Each team's badge. Colours repeat from the eighth team on. Letters never do."""
    found, taken = {NO_BUDGET: Badge("\u2013", "none", "no budget")}, set[str]()
    for position, name in enumerate(teams):
        letters = next(option for option in _candidates(name) if option not in taken)
        taken.add(letters)
        found[name] = Badge(letters.upper(), f"c{position % _COLOURS}", name)
    return found


def _width(part: float) -> str:
    return f"w{round(min(1, max(0, part)) * _WIDTH_STEPS)}"


def _grouped(amounts: str) -> str:
    return re.sub(r"[0-9]{4,}(?=(\.[0-9])?Gi)", lambda digits: f"{int(digits[0]):,}", amounts)


def _rounded(quantity: str) -> str:
    mib = int(parse_quantity(quantity)) // MIB
    return _grouped(format_mib(mib)) if mib else "0"


def _guarantee(terms: Terms) -> str:
    rounded = _rounded(terms.guaranteed.memory or "0")
    amount = Amount(memory=rounded, gpus=terms.guaranteed.gpus)
    return standings.guarantee_of(Terms(name=terms.name, guaranteed=amount))


def _compute(use: Use | PodUsage | None) -> str:
    if use is None or use.compute_percent is None:
        return "unknown"
    if use.compute_estimated:
        return f"~{use.compute_percent}% (an estimate)"
    return f"{use.compute_percent}%"


def _with_code(text: str) -> Markup:
    """What the commands print between backticks is set as code."""
    parts = re.split(r"`([^`]*)`", printable(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts)
    )


def _as_text(value: object) -> object:
    """Spells control characters out, or one that reverses the text could forge a name."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_as_text,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "width": _width,
    "code": _with_code,
    "room": tenants.describe,
    "model": gpus.short_model,
    "mib": lambda mib: "unknown" if mib is None else format_mib(int(mib)),
    "percent": lambda percent: "unknown" if percent is None else f"{percent:.0f}%",
    "compute": _compute,
    "count": lambda count: f"{count:,}",
    "gpus": lambda amount: f"{amount:,.2f}".rstrip("0").rstrip("."),
    "duration": duration.rough,
    "age": queue.age,
    "start": queue.start,
    "share": booking.describe,
    "suspension": suspensions.summary,
    "enforcement": booking.enforcement,
    "quantity": lambda text: "unknown" if text is None else _rounded(text),
    "guarantee": _guarantee,
    "limit": lambda team: _grouped(standings.limits_of(team)),
}
_TEMPLATES.globals |= {"OVER_LIMIT": OVER_LIMIT, "DOWN": DOWN}
_TEMPLATES.tests["about_start"] = lambda line: line.startswith((STARTS_BY, START_UNKNOWN))


def _chosen(query: Query, board: Board) -> tuple[str, Callable[[Pages], Values]]:
    if query.pod:
        return "pod", details.pod
    if query.gpu:
        return "gpu", details.gpu
    if query.view in _VIEWS:
        return query.view, _VIEWS[query.view]
    return ("own", Pages.own_claims) if board.sources.rights.tenant_of else ("fleet", Pages.fleet)


def _choices(board: Board, badges: Mapping[str, Badge]) -> Values:
    """What the filters offer, as values with their labels."""
    entries = [entry for on_node in board.by_node.values() for entry in on_node]
    namespaces = {*board.standings(), *board.sources.namespaces.items}
    namespaces.update(*(entry.namespaces for entry in entries))
    products = {entry.view.gpu.product_name for entry in entries}
    return {
        "team": [(name, badges[name].title) for name in (NO_BUDGET, *sorted(board.teams_by_age()))],
        "namespace": [(name, name) for name in sorted(namespaces)],
        "model": [(name, gpus.short_model(name)) for name in sorted(products)],
    }


def render(feed: Feed, query: Query) -> str:
    board = feed.board
    common = {
        "feed": feed,
        "query": query,
        "tab": query.view if query.view in _VIEWS else "",
        "silent_seconds": time.time() - feed.heard_at,
    }
    if board is None:
        return _TEMPLATES.get_template("base.html").render(common, board=None)
    name, values_of = _chosen(query, board)
    badges = badges_of(tuple(feed.teams_seen))
    return _TEMPLATES.get_template(f"{name}.html").render(
        common | values_of(Pages(board, feed.meter, query)),
        board=board,
        badges=badges,
        choices=_choices(board, badges),
        tenant_of=board.sources.rights.tenant_of,
        waiting=board.waiting_by_namespace().total(),
    )
