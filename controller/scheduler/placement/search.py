"""Fits all of a pod's requests on one node."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler.placement import likeness, offers, other_matching
from controller.scheduler.placement.counting import Room
from controller.scheduler.placement.demand import Demand, DeviceNeeds, Option, OtherNeeds
from controller.scheduler.placement.likeness import Views
from controller.scheduler.placement.node_state import GpuInfo, NodeState, Occupancy
from controller.scheduler.placement.other_matching import GaveUpError as GaveUpError
from controller.scheduler.placement.other_matching import Matcher, OtherPick, Ties
from controller.scheduler.placement.scoring import Score, Scorer, spread_score
from gpu_core.api import node_labels
from gpu_core.api.parameters import MAX_DEVICES
from gpu_core.api.share import MigPlacement, Share, Strategy
from gpu_core.booking import Refusal, cgpu
from gpu_core.runtime.steps import Steps

MAX_STEPS = 3000
# Each GPU has its own value of these, so they make no two unused GPUs differ.
_UNIQUE = ("uuid", "parentUUID", "index", "parentIndex", "pciBusID")


@dataclass(frozen=True, slots=True)
class Pick:
    """One device that is chosen for an option."""

    claim: int
    option: Option
    gpu: int
    """The index into the node's GPUs."""
    share: Share


@dataclass(frozen=True, slots=True)
class Fit:
    """One way in which a demand fits on a node, and the node's GPUs as they would then be."""

    score: Score
    picks: tuple[Pick, ...]
    occupancies: tuple[Occupancy, ...]
    others: tuple[OtherPick, ...] = ()

    def ranked(self, first: float) -> "Fit":
        """With something that counts for more than its score."""
        return Fit((first, *self.score), self.picks, self.occupancies, self.others)


class _Position(NamedTuple):
    """How far a search has got: the request and option being filled, and the devices it lacks."""

    request: int
    option: Option | None
    missing: int


class _Branch(NamedTuple):
    pick: Pick
    occupancy: Occupancy
    """Of the pick's GPU, with the pick made."""
    position: _Position


def _score(
    scorer: Scorer, node: NodeState, demand: Demand, after: Sequence[Occupancy], gpu: int
) -> Score:
    return spread_score(node, gpu) if demand.spread else scorer.score(node, demand, after, gpu)


def spreads_within(node: NodeState, demand: Demand) -> bool:
    return any(node_labels.spreads(needs.on_gpu, node.labels) for needs in demand.device_needs)


def _fit_single(
    scorer: Scorer, node: NodeState, demand: Demand, option: Option, views: Views
) -> Fit | None:
    """The search, unrolled for one device: most decisions are of this kind."""
    needs, occupancies, tried = option.needs, node.occupancies, set()
    best: Fit | None = None
    for gpu, occupancy in enumerate(occupancies):
        info = views[needs][gpu] if views else occupancy.model
        if (info, occupancy) in tried:
            continue
        tried.add((info, occupancy))
        if not isinstance(moves := offers.moves(needs, info, occupancy), Refusal):
            share, used = moves[0]
            after = (*occupancies[:gpu], used, *occupancies[gpu + 1 :])
            score = _score(scorer, node, demand, after, gpu)
            if best is None or score < best.score:
                best = Fit(score, (Pick(0, option, gpu, share),), after)
    return best


class _Search:
    """A depth-first search that picks one device at a time, the best-scoring first.

    At a dead end it takes back the last pick and tries the next. Two things keep that short: of
    the GPUs that it cannot tell apart it tries only one, and it remembers the states that failed.
    """

    def __init__(
        self, scorer: Scorer, room: Room, gpus: Sequence[int], matcher: Matcher | None
    ) -> None:
        self._matcher = matcher
        self._scorer = scorer
        self._node = node = room.node
        self._demand = demand = room.demand
        self._views = room.views
        self._room = room
        self._gpus = gpus
        self._occupancies = list(node.occupancies)
        self._picks: list[Pick] = []
        self._dead_ends: set[object] = set()
        self._attributes: dict[tuple[int, object, str], object] = {}
        self._spread = demand.spread or spreads_within(node, demand)
        constrained = dict.fromkeys(rule.attribute for rule in demand.constraints)
        self._shared_attributes = [name for name in constrained if not name.endswith(_UNIQUE)]

    def run(self, max_picks: int) -> Steps[Fit | None]:
        """The first complete fit. Raises GaveUpError after `max_picks`."""
        untried, undo = [self._branches(_Position(-1, None, 0))], list[Occupancy]()
        while untried:
            for branch in untried[-1]:
                yield
                if branch:
                    break
            else:
                untried.pop()
                if self._picks:
                    self._occupancies[self._picks.pop().gpu] = undo.pop()
                continue
            if (max_picks := max_picks - 1) < 0:
                raise GaveUpError
            pick, occupancy, position = branch
            undo.append(self._occupancies[pick.gpu])
            self._occupancies[pick.gpu] = occupancy
            self._picks.append(pick)
            is_whole = not position.missing and position.request == len(self._demand.requests) - 1
            others = (yield from self._others(self._matcher, is_whole)) if self._matcher else ()
            if is_whole and others is not None:
                score = _score(self._scorer, self._node, self._demand, self._occupancies, pick.gpu)
                return Fit(score, tuple(self._picks), tuple(self._occupancies), others)
            untried.append(iter(()) if others is None else self._branches(position))
        return None

    def _others(self, matcher: Matcher, is_whole: bool) -> Steps[tuple[OtherPick, ...] | None]:
        """Other drivers' devices to go with the picks so far. Most dead ends show early by this."""
        ties: Ties | None = {}
        for rule in self._demand.others.constraints if self._demand.others else ():
            for pick in self._picks:
                if (
                    ties is not None
                    and pick.claim == rule.claim
                    and pick.option.name in rule.options
                ):
                    device = offers.device_of(self._node.gpus[pick.gpu], pick.share.mig)
                    values = other_matching.values_of(device.attribute(rule.attribute))
                    ties = other_matching.tie(ties, [rule], [values])
        if ties is None:
            return None
        gpus = Counter(pick.claim for pick in self._picks)
        return (yield from matcher.match(ties, gpus, only_tied=not is_whole))

    def _branches(self, position: _Position) -> Iterator[_Branch | None]:
        """The picks that can come next. None stands for one that was looked at and ruled out."""
        if position.option and position.missing:
            yield from self._fill(position.request, position.option, position.missing)
            return
        request = self._demand.requests[position.request + 1]
        left = MAX_DEVICES - sum(pick.claim == request.claim for pick in self._picks)
        for option in request.options:
            count = self._room.needed(option)
            if count <= left and not self._room.rules_out(request, option, self._gpus):
                yield from self._fill(position.request + 1, option, count)

    def _fill(self, index: int, option: Option, missing: int) -> Iterator[_Branch | None]:
        # Picks made in another order lead to the same state, and need not be tried again.
        bound = frozenset(
            (
                pick.claim,
                pick.option.name if self._matcher else pick.option.group,
                pick.gpu,
                pick.share.mig,
            )
            for pick in self._picks
            if self._demand.constraints or pick.option.group == option.group
        )
        here = (index, option.name, missing, tuple(self._occupancies), bound)
        if here in self._dead_ends:
            return
        claim = self._demand.requests[index].claim
        group = [p for p in self._picks if p.claim == claim and p.option.group == option.group]
        ranked = []
        for gpu in {self._likeness(gpu): gpu for gpu in reversed(self._gpus)}.values():
            if moves := self._moves(option.needs, gpu, len(group)):
                ranked.append((self._rank(gpu, moves[0][1]), gpu, moves))
            yield None
        for _, gpu, moves in sorted(ranked):
            for share, occupancy in moves:
                pick = Pick(claim, option, gpu, share)
                is_allowed = self._suits_group(pick, group) and self._meets_constraints(pick)
                after = _Position(index, option, missing - 1)
                yield _Branch(pick, occupancy, after) if is_allowed else None
        self._dead_ends.add(here)

    def _moves(self, needs: DeviceNeeds, gpu: int, position: int) -> Sequence[offers.Move]:
        info = likeness.gpus_for(needs, self._node, self._views)[gpu]
        moves = offers.moves(
            needs, info, self._occupancies[gpu], position if needs.by_device else 0
        )
        return () if isinstance(moves, Refusal) else moves

    def _rank(self, gpu: int, used: Occupancy) -> Score:
        occupancies = self._occupancies
        if self._spread:
            return occupancies[gpu].load, len(occupancies[gpu].shares)
        after = [*occupancies[:gpu], used, *occupancies[gpu + 1 :]]
        return self._scorer.score(self._node, self._demand, after, gpu)

    def _likeness(self, gpu: int) -> object:
        """A key that is equal for GPUs which nothing in this search can tell apart."""
        if any(pick.gpu == gpu for pick in self._picks):
            return gpu
        kinds = (gpus[gpu] for gpus in self._views.values())
        values = (self._attribute(gpu, None, name) for name in self._shared_attributes)
        return self._occupancies[gpu], *kinds, *values

    def _suits_group(self, pick: Pick, group: Sequence[Pick]) -> bool:
        if any(other.gpu == pick.gpu and other.share.mig == pick.share.mig for other in group):
            return False
        if group and pick.share.strategy is Strategy.CGPU:
            # One pair of variables sets the quota on all of a container's GPUs.
            first, this = (self._node.gpus[p.gpu].gpu for p in (group[0], pick))
            return cgpu.card_gib(first) == cgpu.card_gib(this)
        return True

    def _attribute(self, gpu: int, placement: MigPlacement | None, name: str) -> object:
        """A device's attribute with its type, as 1 and true are different values to Kubernetes."""
        key = (gpu, placement, name)
        if key not in self._attributes:
            value = offers.device_of(self._node.gpus[gpu], placement).attribute(name)
            self._attributes[key] = None if value is None else (type(value), value)
        return self._attributes[key]

    def _meets_constraints(self, pick: Pick) -> bool:
        for rule in self._demand.constraints:
            if rule.claim != pick.claim or pick.option.name not in rule.options:
                continue
            value = self._attribute(pick.gpu, pick.share.mig, rule.attribute)
            taken = {
                self._attribute(peer.gpu, peer.share.mig, rule.attribute)
                for peer in self._picks
                if peer.claim == rule.claim and peer.option.name in rule.options
            }
            clashes = value in taken if rule.distinct else taken - {value}
            if value is None or clashes:
                return False
        return True


class Layout(NamedTuple):
    """A node's GPUs in groups, the closest kind of group first."""

    by_nvlink: tuple[tuple[int, ...], ...]
    by_numa_node: tuple[tuple[int, ...], ...]


@functools.lru_cache(maxsize=32768)
def layout(gpus: tuple[GpuInfo, ...]) -> Layout:
    tiers = []
    for name in ("nvlink_group", "numa_node"):
        groups: dict[object, list[int]] = {}
        for index, info in enumerate(gpus):
            groups.setdefault(getattr(info.gpu, name), []).append(index)
        tiers.append(tuple(tuple(group) for key, group in groups.items() if key is not None))
    return Layout(*tiers)


def fit(
    scorer: Scorer, node: NodeState, demand: Demand, views: Views, max_picks: int = MAX_STEPS
) -> Steps[Fit | None]:
    """The best fit. Raises GaveUpError after `max_picks`, and InputError if a selector fails."""
    if demand.others is None:
        return _fit_gpus(scorer, node, demand, views, max_picks, None)
    return _fit_with_others(scorer, node, demand, demand.others, views, max_picks)


def _fit_with_others(
    scorer: Scorer, node: NodeState, demand: Demand, needs: OtherNeeds, views: Views, max_picks: int
) -> Steps[Fit | None]:
    matcher = Matcher(needs, node.others)
    if matcher.shortage() or (others := (yield from matcher.match({}))) is None:
        return None
    if any(wanted.is_mixed for wanted in needs.wanted):
        return (yield from _fit_gpus(scorer, node, demand, views, max_picks, matcher))
    found = yield from _fit_gpus(scorer, node, demand, views, max_picks, None)
    return found and dataclasses.replace(found, others=others)


def _fit_gpus(
    scorer: Scorer,
    node: NodeState,
    demand: Demand,
    views: Views,
    max_picks: int,
    matcher: Matcher | None,
) -> Steps[Fit | None]:
    if demand.single and not matcher and not spreads_within(node, demand):
        return _fit_single(scorer, node, demand, demand.single, views)
    if not demand.requests:  # a pod that only joins claims, or one with no GPU in a replay
        return Fit(scorer.score(node, demand, node.occupancies, 0), (), node.occupancies)
    room = Room(demand, node, views)
    yield from room.measure()
    if room.short_request() or (yield from room.joint_shortage()):
        return None
    anywhere = yield from _Search(scorer, room, range(len(node.gpus)), matcher).run(max_picks)
    if anywhere is None or demand.single:
        return anywhere
    if demand.spread or len({pick.gpu for pick in anywhere.picks}) == 1:
        return anywhere.ranked(0)
    chosen, tiers = [pick.option for pick in anywhere.picks], layout(node.gpus)
    for distance, groups in enumerate(tiers):
        close = []
        for gpus in groups:
            with contextlib.suppress(GaveUpError):
                found = yield from _Search(scorer, room, gpus, matcher).run(max_picks // 10)
                # Closeness never outweighs the order of firstAvailable.
                if found and [pick.option for pick in found.picks] == chosen:
                    close.append(found)
        if close:
            best = min(close, key=lambda found: found.score)
            return best.ranked(distance)
    return anywhere.ranked(len(tiers))
