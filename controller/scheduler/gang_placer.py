"""The one gang placer. The cycle, preemption and the reasons differ only in where room comes from.

It chooses domains, and has its caller's `MemberPlacer` place the members in them one by one.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from controller.scheduler import domains, gangs
from controller.scheduler.domains import Domain, Site, Survey
from controller.scheduler.gangs import Member, MemberPlacer
from controller.scheduler.repacking import Repacking
from gpu_core.api.topology import Part
from gpu_core.runtime.steps import Steps

_MAX_OTHER_DOMAINS = 16
_NOWHERE = Domain((), frozenset(), 0, 0)

P = TypeVar("P", bound=MemberPlacer)


class Placing(NamedTuple, Generic[P]):
    """One try at placing a gang."""

    placer: P
    members: Sequence[Member]
    """Each with the nodes to which it was confined."""
    domain: Domain | None = None
    """In which the last member was tried. It has no nodes if there was no domain to try."""

    @property
    def is_whole(self) -> bool:
        return len(self.placer.assignments) == len(self.members)


class Effort(NamedTuple):
    """When a caller that makes room stops trying domains, since each costs it a search."""

    choices: int
    """After this many have held the gang."""
    failures: int | None = None


def place_gang(
    members: Sequence[Member],
    begin: Callable[[frozenset[str]], P],
    site: Site,
    effort: Effort | None = None,
) -> Steps[list[Placing[P]]]:
    """Places a gang, or a lone pod. `begin` makes a placer that avoids some nodes.

    Returns the tries in their order. With no `effort`, only free room is used: then there is at
    least one try, and only the last can be whole.
    """
    if len(members) == 1 and not members[0].workload.asks.topology:
        placer = begin(frozenset())
        yield from placer.place(members[0], members[0].demand)
        return [Placing(placer, members)]
    search = _Search(members, begin, site, effort)
    yield from search.run()
    return search.tries


def _confined(members: Iterable[Member], domain: Domain | None) -> list[Member]:
    return [member._replace(among=domain.nodes) if domain else member for member in members]


def _with_labels(found: Iterable[Domain], labels: Iterable[str]) -> list[Domain]:
    needed = set(labels)
    return [d for d in found if all(v is not None for key, v in d.values if key in needed)]


class _Search(Generic[P]):
    def __init__(
        self,
        members: Sequence[Member],
        begin: Callable[[frozenset[str]], P],
        site: Site,
        effort: Effort | None,
    ) -> None:
        self._members = members
        self._begin = begin
        self._site = site
        self._effort = effort
        self._topology = gangs.topology_of(members)
        self._survey = Survey(site)
        self._repacking = Repacking(members)
        confined = (member.workload for member in members if member.workload.asks.topology)
        self._peers = domains.peers_nodes(next(confined, members[0].workload), site.snapshot)
        self.tries: list[Placing[P]] = []

    def run(self) -> Steps[None]:
        topology = self._topology
        # 1. Best is one domain of all the labels, the preferred ones too.
        if topology.preferred:
            found = yield from self._domains(topology.preferred)
            beside = [domain for domain in found if not domain.nodes.isdisjoint(self._peers)]
            yield from self._try_each(beside if self._peers else found)
            # Whoever makes room is also shown what it would cost to be scattered.
            if self._effort is None and self._has_succeeded():
                return
        # 2. Else one domain of the labels that bind. With none, that is the whole cluster.
        if not topology.binding:
            yield from self._try(None)
            return
        found, count = (yield from self._domains(())), len(self.tries)
        yield from self._try_each(found)
        # 3. Of those not worth a try, the nearest shows what it lacks, unless a try came nearer.
        if self._effort is None and not self._has_succeeded():
            tries = self.tries[count:]
            tried = {placing.domain for placing in tries}
            rest = (domain for domain in found if domain not in tried)
            nearest = max(rest, key=lambda domain: domain.room, default=_NOWHERE)
            if all(len(placing.placer.assignments) < nearest.room for placing in tries):
                yield from self._try(nearest)

    def _has_succeeded(self) -> bool:
        return bool(self.tries) and self.tries[-1].is_whole

    def _domains(self, preferred: Sequence[str]) -> Steps[list[Domain]]:
        """Those that the gang may be in. Once some of its pods are placed, that is theirs."""
        binding = self._topology.binding
        found = yield from self._survey.domains((*binding, *preferred), self._members)
        found = _with_labels(found, (*self._topology.required, *preferred))
        home = domains.home_of(self._peers, binding, self._site.snapshot)
        return [domain for domain in found if home in (None, domain.values[: len(binding)])]

    def _try_each(self, found: Sequence[Domain]) -> Steps[None]:
        """Those that promise little come last, and are tried only until one has held the gang."""
        held, unlikely = list[bool](), list[Domain]()
        for domain in found:
            if not (yield from self._survey.could_hold(domain, self._members)):
                continue
            if not (yield from self._survey.is_promising(domain, self._members)):
                unlikely.append(domain)
                continue
            yield from self._try(domain)
            held.append(self._has_succeeded())
            if self._is_enough(held):
                return
        for domain in unlikely:
            if any(held) or self._is_enough(held):
                return
            yield from self._try(domain)
            held.append(self._has_succeeded())

    def _is_enough(self, held: list[bool]) -> bool:
        """`held` says of each domain so far whether it has held the gang."""
        effort = self._effort or Effort(1)
        # With one choice in hand, a failure counts as another.
        return (any(held) and len(held) >= effort.choices) or held.count(False) == effort.failures

    def _try(self, domain: Domain | None) -> Steps[None]:
        if any(member.part for member in self._members):
            yield from self._part_by_part(domain)
            return
        is_scattered = domain is None or len(domain.values) == len(self._topology.binding)
        if self._topology.preferred and is_scattered and self._effort is None:
            yield from self._in_the_fewest(domain)
            if self._has_succeeded():
                return
        yield from self._anywhere_in(domain)
        is_partial = self.tries[-1].placer.assignments and not self._has_succeeded()
        if is_partial and self._effort is None and self._repacking.may_help:
            yield from self._repacked(domain)

    def _anywhere_in(self, domain: Domain | None) -> Steps[None]:
        """Members that attract each other follow the first, maybe to too little room. So try others."""
        members, avoid = _confined(self._members, domain), frozenset[str]()
        terms = (term for m in members for term in m.workload.asks.rules.attracted_by)
        may_stray = any(term.topology_key not in self._topology.binding for term in terms)
        for _ in range(_MAX_OTHER_DOMAINS + 1 if may_stray else 1):
            placer = self._begin(avoid)
            self.tries.append(Placing(placer, members, domain))
            if (yield from gangs.place_members(members, placer)) or not placer.assignments:
                return
            avoid |= {assignment.node for assignment in placer.assignments}

    def _repacked(self, domain: Domain | None) -> Steps[None]:
        (whole,) = [domain] if domain else (yield from self._survey.domains((), self._members))
        if whole.room < len(self._members):
            return
        nodes = list(filter(None, map(self._site.room.node, sorted(whole.nodes))))
        if found := (yield from self._repacking.nodes_among(nodes)):
            each = zip(self._members, found, strict=True)
            members = [member._replace(among=frozenset([node])) for member, node in each]
            placer = self._begin(frozenset())
            if (yield from gangs.place_members(members, placer)):
                self.tries.append(Placing(placer, members, domain))

    def _in_the_fewest(self, within: Domain | None) -> Steps[None]:
        """Fills the roomiest preferred domains, and leaves the rest to the fullest that holds them."""
        labels, placer, placed = self._topology.preferred, self._begin(frozenset()), list[Member]()
        found = _with_labels(
            (yield from self._survey.domains(labels, self._members, within)), labels
        )
        found.sort(key=lambda domain: (domain.room, domain.free_gpus))
        while found and (left := self._members[len(placed) :]):
            position = next((n for n, d in enumerate(found) if d.room >= len(left)), -1)
            domain = found.pop(position)
            for member in (member._replace(among=domain.nodes) for member in left):
                if not (yield from gangs.place_members([member], placer)):
                    break
                placed.append(member)
            yield
        if len(placed) == len(self._members):
            self.tries.append(Placing(placer, placed, within))

    def _part_by_part(self, within: Domain | None) -> Steps[None]:
        """Gives each part, the largest first, the fullest domain that holds it and has no other."""
        placer, placed, taken = self._begin(frozenset()), list[Member](), set[object]()
        domain = within
        for part, group in itertools.groupby(self._members, lambda member: member.part):
            own = list(group)
            choices = (yield from self._domains_for(part, own, within, taken)) if part else [within]
            for domain in choices:
                # A placer cannot take members back, so after a half success it begins again.
                if len(placer.assignments) > len(placed):
                    placer = self._begin(frozenset())
                    if not (yield from gangs.place_members(placed, placer)):
                        break
                if (yield from gangs.place_members(_confined(own, domain), placer)):
                    break
            placed += _confined(own, domain)
            taken.add(domain and domain.values)
            if len(placer.assignments) < len(placed):
                break
        self.tries.append(Placing(placer, [*placed, *self._members[len(placed) :]], domain))

    def _domains_for(
        self, part: Part, own: Sequence[Member], within: Domain | None, taken: set[object]
    ) -> Steps[Sequence[Domain]]:
        """Those that could hold a part. If none could, the nearest, which shows what it lacks."""
        labels, snapshot = [part.node_label], self._site.snapshot
        peers = domains.peers_nodes(own[0].workload, snapshot, part)
        home = domains.home_of(peers, labels, snapshot)
        found = _with_labels((yield from self._survey.domains(labels, own, within)), labels)
        found = [d for d in found if d.values not in taken and home in (None, d.values)]
        promising, unlikely = list[Domain](), list[Domain]()
        for domain in found:
            if (yield from self._survey.could_hold(domain, own)):
                is_promising = yield from self._survey.is_promising(domain, own)
                (promising if is_promising else unlikely).append(domain)
        return promising + unlikely or found[:1] or [_NOWHERE]
