"""Which claims each container uses. An init container takes the GPUs of those that run after it.

That is what a device plugin does, and why Kubernetes counts the larger of the two, not their sum.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from controller.admission.translation import templates
from controller.admission.translation.context import Ask, Tree
from gpu_core.api.foreign import options
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy


@dataclass(frozen=True, eq=False)
class Asker:
    """A container that asks for GPUs."""

    container: Tree
    ask: Ask
    settings: Settings
    runs_alone: bool
    """It is an init container that ends before the next one starts."""


@dataclass
class SharedClaim:
    """One claim that is to be made, and the containers that use it."""

    ask: Ask
    users: list[Asker] = field(default_factory=list)


def _countable(asker: Asker) -> str | None:
    """The resource, if it counts devices of which any is as good as another."""
    amounts, given = templates.amounts_in(asker.ask), templates.options_in(asker.ask)
    settings = asker.settings
    is_plain = settings.strategy is Strategy.EXCLUSIVE and settings.applies_to == "any"
    counts = list(amounts.values()) == [settings.count] and not options.binds_numa(given)
    return min(amounts) if is_plain and counts else None


def _counted_claims(name: str, askers: Sequence[Asker]) -> Iterator[SharedClaim]:
    """Lays the devices out in a row, and makes a claim of each stretch that has the same users."""
    spans, start = {}, 0
    for asker in askers:
        spans[asker] = range(start, start + int(asker.ask[name]))
        start = start if asker.runs_alone else spans[asker].stop
    edges = sorted({edge for span in spans.values() for edge in (span.start, span.stop)})
    for first, end in itertools.pairwise(edges):
        users = [asker for asker, span in spans.items() if first in span]
        ask = {**users[0].ask, name: end - first}
        if end - first == 1 and any(len(spans[user]) > 1 for user in users):
            ask[options.PART] = "true"
        yield SharedClaim(ask, users)


def covers(lent: Settings, asked: Settings) -> bool:
    """Whether a share is the same as another, but for limits that are no lower."""
    limits = {n: getattr(lent, n) for n in ("memory_mib", "memory_percent", "compute_percent")}
    return dataclasses.replace(asked, **limits) == lent and all(
        getattr(asked, name) == limit or 0 < (getattr(asked, name) or 0) <= (limit or 0)
        for name, limit in limits.items()
    )


def _can_borrow(asker: Asker, lender: Asker) -> bool:
    # An MPS daemon serves one user, so a share is borrowed only by the same one.
    same_user = asker.settings.strategy is not Strategy.MPS or all(
        asker.container.get(key) == lender.container.get(key)
        for key in ("image", "securityContext")
    )
    same_kind = asker.ask.keys() == lender.ask.keys()
    return same_user and same_kind and covers(lender.settings, asker.settings)


def _other_claims(askers: Sequence[Asker]) -> list[SharedClaim]:
    claims: list[SharedClaim] = []
    # From the last, so that only those which start later, or have ended, are lenders.
    for asker in reversed(askers):
        lenders = (c for c in claims if asker.runs_alone and _can_borrow(asker, c.users[0]))
        if (claim := next(lenders, None)) is None:
            claims.append(claim := SharedClaim(asker.ask))
        claim.users.append(asker)
    return claims[::-1]


def claims_for(askers: Sequence[Asker]) -> list[SharedClaim]:
    """The claims that serve these containers, which are in the order in which they start."""
    by_resource: dict[str | None, list[Asker]] = {}
    for asker in askers:
        by_resource.setdefault(_countable(asker), []).append(asker)
    claims = []
    for name, group in by_resource.items():
        claims += list(_counted_claims(name, group)) if name else _other_claims(group)
    return claims
