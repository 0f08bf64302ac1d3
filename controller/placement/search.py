"""Fits all of a pod's requests on one node: best first, with backtracking, in bounded time."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from controller.placement import offers
from controller.placement.demand import Demand, Option, Request, Want
from controller.placement.scoring import Score, Scorer, spread_score
from controller.placement.state import Card, NodeState, Usage
from dra_driver.api import names
from dra_driver.api.booking import Refusal, cgpu
from dra_driver.api.parameters import MAX_DEVICES
from dra_driver.api.share import Share, Strategy

MAX_STEPS = 3000
# Each GPU has its own value of these, so they make no two unused GPUs differ.
_UNIQUE = ("uuid", "parentUUID", "index", "parentIndex", "pciBusID")


@dataclass(frozen=True, slots=True)
class Pick:
    claim: int
    option: Option
    gpu: int
    """The index into the node's cards."""
    share: Share


@dataclass(frozen=True, slots=True)
class Fit:
    score: Score
    picks: tuple[Pick, ...]
    usages: tuple[Usage, ...]


class GaveUpError(Exception):
    """The bound on the search was reached."""


def seen_as(want: Want, card: Card) -> Card:
    return card if want.reads_identity else card.model


def _score(
    scorer: Scorer, node: NodeState, demand: Demand, after: Sequence[Usage], gpu: int
) -> Score:
    return (
        spread_score(node, after, gpu) if demand.spread else scorer.score(node, demand, after, gpu)
    )


def spreads_within(node: NodeState, demand: Demand) -> bool:
    by_label = node.labels.get(names.ACK_PLACEMENT) == "spread"
    return by_label and any(want.on_gpu.node_labels == "ACK" for want in demand.wants)


def _fit_single(scorer: Scorer, node: NodeState, demand: Demand, option: Option) -> Fit | None:
    """The search, unrolled for one device: most decisions are of this kind."""
    want, usages, tried = option.want, node.usages, set()
    best: tuple[Score, int, Share, tuple[Usage, ...]] | None = None
    for gpu, usage in enumerate(usages):
        if want.reads_identity or usage not in tried:
            tried.add(usage)
            moves = offers.moves(
                want, node.cards[gpu] if want.reads_identity else usage.model, usage
            )
            if not isinstance(moves, Refusal):
                after = (*usages[:gpu], moves[0][1], *usages[gpu + 1 :])
                score = _score(scorer, node, demand, after, gpu)
                if best is None or score < best[0]:
                    best = (score, gpu, moves[0][0], after)
    return Fit(best[0], (Pick(0, option, best[1], best[2]),), best[3]) if best else None


class _Search:
    def __init__(
        self, scorer: Scorer, node: NodeState, demand: Demand, gpus: Sequence[int], steps: int
    ) -> None:
        self._scorer = scorer
        self._node = node
        self._demand = demand
        self._gpus = gpus
        self._steps = steps
        self._usages = list(node.usages)
        self._picks: list[Pick] = []
        self._dead_ends: set[object] = set()
        self._spread = demand.spread or spreads_within(node, demand)
        self._shared_attributes = [
            c.attribute for c in demand.constraints if not c.attribute.endswith(_UNIQUE)
        ]

    def run(self) -> Fit | None:
        requests = self._demand.requests
        if not all(any(map(self._is_plausible, r.options)) for r in requests) or not self._request(
            0
        ):
            return None
        touched = self._picks[-1].gpu
        score = _score(self._scorer, self._node, self._demand, self._usages, touched)
        return Fit(score, tuple(self._picks), tuple(self._usages))

    def _moves(self, want: Want, gpu: int, position: int) -> Sequence[offers.Move]:
        card = seen_as(want, self._node.cards[gpu])
        moves = offers.moves(want, card, self._usages[gpu], position * want.by_device)
        return () if isinstance(moves, Refusal) else moves

    def _is_plausible(self, option: Option) -> bool:
        """Enough devices fit one by one, which most hopeless requests already fail."""
        if option.want.family or option.want.by_device:
            return True
        return (
            sum(len(self._moves(option.want, gpu, 0)) for gpu in self._gpus)
            >= self._count(option)
            > 0
        )

    def _count(self, option: Option) -> int:
        if option.count is not None:
            return option.count
        offered = (offers.offers(option.want, seen_as(option.want, c), 0) for c in self._node.cards)
        return sum(len(shares) for shares in offered if not isinstance(shares, Refusal))

    def _request(self, index: int) -> bool:
        if index == len(self._demand.requests):
            return True
        request = self._demand.requests[index]
        room = MAX_DEVICES - sum(pick.claim == request.claim for pick in self._picks)
        return any(
            0 < (count := self._count(option)) <= room and self._fill(index, request, option, count)
            for option in request.options
        )

    def _fill(self, index: int, request: Request, option: Option, missing: int) -> bool:
        if not missing:
            return self._request(index + 1)
        # Picks made in another order lead to the same place, and need not be tried again.
        bound = frozenset(
            (pick.claim, pick.option.group, pick.gpu, pick.share.mig)
            for pick in self._picks
            if self._demand.constraints or pick.option.group == option.group
        )
        here = (index, option.name, missing, tuple(self._usages), bound)
        if here in self._dead_ends:
            return False
        for pick, after in self._choices(request, option):
            self._steps -= 1
            if self._steps < 0:
                raise GaveUpError
            before, self._usages[pick.gpu] = self._usages[pick.gpu], after
            self._picks.append(pick)
            if self._fill(index, request, option, missing - 1):
                return True
            self._usages[self._picks.pop().gpu] = before
        self._dead_ends.add(here)
        return False

    def _likeness(self, gpu: int) -> object:
        """Equal for GPUs that nothing in this search can tell apart."""
        if self._demand.reads_identity or any(pick.gpu == gpu for pick in self._picks):
            return gpu
        device = offers.device_of(self._node.cards[gpu], None) if self._shared_attributes else None
        return self._usages[gpu], *(device and device.attribute(a) for a in self._shared_attributes)

    def _choices(self, request: Request, option: Option) -> Iterator[tuple[Pick, Usage]]:
        group = [
            p for p in self._picks if p.claim == request.claim and p.option.group == option.group
        ]
        ranked, usages = [], self._usages
        for gpu in {self._likeness(gpu): gpu for gpu in reversed(self._gpus)}.values():
            if moves := self._moves(option.want, gpu, len(group)):
                after = [*usages[:gpu], moves[0][1], *usages[gpu + 1 :]]
                score: Score = (usages[gpu].load, len(usages[gpu].held))
                if not self._spread:
                    score = self._scorer.score(self._node, self._demand, after, gpu)
                ranked.append((score, gpu, moves))
        for _, gpu, moves in sorted(ranked, key=lambda entry: entry[:2]):
            for share, usage in moves:
                pick = Pick(request.claim, option, gpu, share)
                if self._suits_group(pick, group) and self._meets_constraints(pick):
                    yield pick, usage

    def _suits_group(self, pick: Pick, group: Sequence[Pick]) -> bool:
        if any(other.gpu == pick.gpu and other.share.mig == pick.share.mig for other in group):
            return False
        if group and pick.share.strategy is Strategy.CGPU:
            # One pair of variables sets the quota on all of a container's GPUs.
            first, this = (self._node.cards[p.gpu].gpu for p in (group[0], pick))
            return cgpu.card_gib(first) == cgpu.card_gib(this)
        return True

    def _attribute(self, pick: Pick, name: str) -> tuple[type, object] | None:
        value = offers.device_of(self._node.cards[pick.gpu], pick.share.mig).attribute(name)
        return None if value is None else (type(value), value)

    def _meets_constraints(self, pick: Pick) -> bool:
        for rule in self._demand.constraints:
            if rule.claim == pick.claim and pick.option.name in rule.options:
                value = self._attribute(pick, rule.attribute)
                peers = (
                    p
                    for p in self._picks
                    if p.claim == rule.claim and p.option.name in rule.options
                )
                if value is None or any(
                    (self._attribute(peer, rule.attribute) == value) == rule.distinct
                    for peer in peers
                ):
                    return False
        return True


@functools.lru_cache(maxsize=32768)
def layout(cards: tuple[Card, ...]) -> tuple[tuple[tuple[int, ...], ...], ...]:
    """The node's GPUs by NVLink group, by NUMA node, and all together: the closest first."""
    tiers = []
    for name in ("nvlink_group", "numa_node"):
        groups: dict[object, list[int]] = {}
        for index, card in enumerate(cards):
            groups.setdefault(getattr(card.gpu, name), []).append(index)
        tiers.append(tuple(tuple(gpus) for key, gpus in groups.items() if key is not None))
    return (*tiers, (tuple(range(len(cards))),))


def fit(scorer: Scorer, node: NodeState, demand: Demand, steps: int = MAX_STEPS) -> Fit | None:
    """Raises GaveUpError after `steps` picks, and InputError if a selector fails."""
    if demand.single and not spreads_within(node, demand):
        return _fit_single(scorer, node, demand, demand.single)
    if not demand.requests:  # only in a replay: in a cluster such pods are kube-scheduler's
        return Fit(scorer.score(node, demand, node.usages, 0), (), node.usages)
    tiers = layout(node.cards)
    anywhere = _Search(scorer, node, demand, tiers[-1][0], steps).run()
    if anywhere is None or demand.single:
        return anywhere
    chosen = [pick.option for pick in anywhere.picks]
    several = len({pick.gpu for pick in anywhere.picks}) > 1 and not demand.spread
    for distance, groups in enumerate(tiers[:-1] if several else ()):
        fits = []
        for gpus in groups:
            try:
                fits.append(_Search(scorer, node, demand, gpus, steps // 10).run())
            except GaveUpError:
                continue
        # Closeness never outweighs the order of firstAvailable.
        if close := [f for f in fits if f and [pick.option for pick in f.picks] == chosen]:
            best = min(close, key=lambda f: f.score)
            return Fit((distance, *best.score), best.picks, best.usages)
    return Fit((len(tiers) * several, *anywhere.score), anywhere.picks, anywhere.usages)
