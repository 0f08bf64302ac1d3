"""Chooses the node.

For each recent demand it remembers every node's verdict, and redoes only those of nodes that have
changed. So the first decision for a demand costs a look at each node, and later ones far less.
"""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler.placement import likeness, node_filters, offers, search
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.node_state import Booked, GpuInfo, NodeState, Spot
from controller.scheduler.placement.other_state import DeviceId
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.placement.scoring import Score, Scorer
from controller.scheduler.placement.search import Fit
from gpu_core.api import devices
from gpu_core.api.grant import Grant
from gpu_core.runtime.steps import Steps

_MAX_DEMANDS = 512
# After this many nodes have used up the search's bound, the rest get a tenth of it.
_FULL_SEARCHES = 10


@dataclass(frozen=True)
class Plan:
    """Where a demand goes. `node` is as it was before."""

    demand: Demand
    node: NodeState
    fit: Fit

    def booked(self, claim: int | None = None) -> tuple[Booked, ...]:
        """The shares of one claim, or of all."""
        picks = (pick for pick in self.fit.picks if claim in (None, pick.claim))
        return tuple(Booked(self.node.gpus[pick.gpu].gpu.name, pick.share) for pick in picks)

    @property
    def spot(self) -> Spot:
        needs = self.demand.node
        resources = () if needs.bound else needs.resources
        return Spot(self.node.name, self.booked(), resources, self.other_devices)

    @property
    def other_devices(self) -> tuple[DeviceId, ...]:
        stock, picks = self.node.others.stock.devices, self.fit.others
        return tuple(stock[p.device].id for p in picks if not p.option.wanted.is_admin)

    def grants(self, claim: int) -> tuple[Grant, ...]:
        return tuple(
            Grant.of(
                pick.share,
                node=self.node.name,
                request=pick.option.name,
                device=devices.device_name(self.node.gpus[pick.gpu].gpu, pick.share.mig),
                gpu_uuid=self.node.gpus[pick.gpu].gpu.uuid,
                group=pick.option.group,
            )
            for pick in self.fit.picks
            if pick.claim == claim
        )


class _Candidate(NamedTuple):
    """A node that fits. Candidates are ordered by score, and then as the nodes came."""

    score: Score
    node_rank: int
    serial: int
    node: str
    fit: Fit


class _Verdicts:
    """Where one demand fits, as of one tick of the placer."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.as_of = -1
        self._fits: dict[str, Fit] = {}
        self._heap: list[_Candidate] = []
        """A candidate counts only while `_fits` still holds its Fit."""

    def advance_to(self, tick: int) -> int:
        """Returns the tick that they were of. The caller judges the nodes that have changed since."""
        since, self.as_of = self.as_of, tick
        return since

    def put(self, candidate: _Candidate) -> None:
        self._fits[candidate.node] = candidate.fit
        heapq.heappush(self._heap, candidate)

    def drop(self, node: str) -> None:
        self._fits.pop(node, None)

    def scores(self) -> dict[str, Score]:
        return {name: fit.score for name, fit in self._fits.items()}

    def best(self, vetoes: Sequence[Veto]) -> _Candidate | None:
        if len(self._heap) > 2 * len(self._fits) + 16:
            self._heap = sorted({c.node: c for c in self._heap if self._counts(c)}.values())
        vetoed, best = [], None
        while self._heap and best is None:
            if not self._counts(self._heap[0]):
                heapq.heappop(self._heap)
            elif any(veto(self._heap[0].node) for veto in vetoes):
                vetoed.append(heapq.heappop(self._heap))
            else:
                best = self._heap[0]
        for candidate in vetoed:
            heapq.heappush(self._heap, candidate)
        return best

    def _counts(self, candidate: _Candidate) -> bool:
        return self._fits.get(candidate.node) is candidate.fit


class _Judge:
    """Fits one demand on many nodes, and searches only one of those that are alike."""

    def __init__(self, scorer: Scorer, demand: Demand) -> None:
        self._scorer = scorer
        self._demand = demand
        self._fits: dict[Hashable, Fit] = {}
        self._hopeless: set[Hashable] = set()
        self._given_up = 0
        options = demand.requests[0].options if demand.requests else ()
        is_plain = len(options) == 1 and not options[0].needs.reads_identity
        self._first_needs = options[0].needs if is_plain else None
        self._gpus_needed = (options[0].count or 1) if is_plain else 0
        self._least_mib: dict[GpuInfo, float] = {}

    def _lacks_memory(self, node: NodeState) -> bool:
        """The quickest way to rule a node out, which on a full cluster rules out nearly all."""
        if (needs := self._first_needs) is None:
            return False
        roomy, least_mib = 0, self._least_mib
        for occupancy in node.occupancies:
            if occupancy.model not in least_mib:
                least_mib[occupancy.model] = offers.least_mib(needs, occupancy.model)
            if occupancy.free_mib >= least_mib[occupancy.model]:
                roomy += 1
        # Where no memory is needed, one GPU may hold several MIG instances.
        return roomy < self._gpus_needed and 0 not in least_mib.values()

    def fit(self, node: NodeState) -> Steps[Fit | None]:
        demand = self._demand
        if node_filters.refusal(node, demand.node) or self._lacks_memory(node):
            return None
        views = yield from likeness.views_of(demand, node)
        gpus = likeness.of_gpus(demand, node, views)
        if gpus in self._hopeless:
            return None
        # These change which fit is the best, and not whether there is one.
        layout = None if demand.single else search.layout(node.gpus)
        spreads = search.spreads_within(node, demand)
        free, whole = node.free, node.capacity or node.free
        sizes = (free.get("cpu"), free.get("memory"), whole.get("cpu"), whole.get("memory"))
        alike = (gpus, sizes, layout, spreads, node.tenure)
        if alike in self._fits:
            return self._fits[alike]
        max_picks = search.MAX_STEPS // (1 if self._given_up < _FULL_SEARCHES else 10)
        try:
            fit = yield from search.fit(self._scorer, node, demand, views, max_picks)
        except search.GaveUpError:
            self._given_up, fit = self._given_up + 1, None
        if fit is None:
            self._hopeless.add(gpus)
        else:
            fit = self._fits[alike] = fit.ranked(node.reluctance)
        return fit


def place_on(scorer: Scorer, node: NodeState, demand: Demand) -> Steps[Plan | None]:
    """The best plan on one state of a node, which may be only imagined."""
    if demand.node.pinned_to not in ("", node.name):
        return None
    fit = yield from _Judge(scorer, demand).fit(node)
    return Plan(demand, node, fit) if fit else None


class Placer:
    """A set of nodes, and the verdicts on them. The nodes may change while a placing is paused."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.nodes: dict[str, NodeState] = {}
        self.models: Counter[GpuInfo] = Counter()
        self._rank: dict[str, int] = {}
        self._changed_at: OrderedDict[str, int] = OrderedDict()
        # Every change must come later than `_now`, or verdicts as of `_now` would miss it.
        self._ticks = itertools.count()
        self._now = next(self._ticks)
        self._verdicts: OrderedDict[Demand, _Verdicts] = OrderedDict()
        self._in_domain: dict[tuple[Demand, frozenset[str]], _Verdicts] = {}
        """Only the last, which a gang's next member asks for again. A frozenset marks a domain."""

    def update(self, node: NodeState) -> None:
        before, self.nodes[node.name] = self.nodes.get(node.name), node
        if before and node.is_like(before):
            return  # as when a pod begins or ceases to give way, which changes no verdict
        if before is None or before.gpus is not node.gpus:
            self._count_models(before.gpus if before else (), node.gpus)
        self._now = self._changed_at[node.name] = next(self._ticks)
        self._changed_at.move_to_end(node.name)
        self._rank.setdefault(node.name, self._now)

    def remove(self, name: str) -> None:
        if node := self.nodes.pop(name, None):
            self._count_models(node.gpus, ())
            del self._rank[name], self._changed_at[name]

    def _count_models(self, gone: Iterable[GpuInfo], come: Iterable[GpuInfo]) -> None:
        self.models.update(info.model for info in come)
        for info in gone:
            self.models[info.model] -= 1
            if not self.models[info.model]:
                del self.models[info.model]

    def place(
        self, demand: Demand, vetoes: Sequence[Veto] = (), among: Collection[str] | None = None
    ) -> Steps[Plan | None]:
        """The best plan, which holds at the moment that it is returned.

        `among` names the only nodes to look at. Raises InputError if a selector fails.
        """
        if pinned := demand.node.pinned_to:
            among = (pinned,) if among is None or pinned in among else ()
        verdicts = self._take_verdicts(demand, among)
        while True:
            yield from self._judge(demand, verdicts, among)
            while (best := verdicts.best(vetoes)) and best.node not in self.nodes:
                verdicts.drop(best.node)
            if best is None or self._changed_at[best.node] <= verdicts.as_of:
                break
        self._keep_verdicts(demand, among, verdicts)
        return Plan(demand, self.nodes[best.node], best.fit) if best else None

    def scores(self, demand: Demand, among: Collection[str] | None) -> Steps[dict[str, Score]]:
        """The nodes on which an unpinned demand fits. Some may have changed, or gone, meanwhile."""
        verdicts = self._take_verdicts(demand, among)
        yield from self._judge(demand, verdicts, among)
        self._keep_verdicts(demand, among, verdicts)
        return verdicts.scores()

    def _take_verdicts(self, demand: Demand, among: Collection[str] | None) -> _Verdicts:
        """They are taken out while in use, so that two placings never share half-done verdicts."""
        verdicts = self._verdicts.pop(demand, None) if among is None else None
        if isinstance(among, frozenset):
            verdicts = self._in_domain.pop((demand, among), None)
        if verdicts is None or verdicts.epoch != self.scorer.epoch:
            return _Verdicts(self.scorer.epoch)
        return verdicts

    def _keep_verdicts(
        self, demand: Demand, among: Collection[str] | None, verdicts: _Verdicts
    ) -> None:
        if isinstance(among, frozenset):
            self._in_domain = {(demand, among): verdicts}
        # A family is a claim's UID, and such entries would only push useful ones out.
        if among is None and not any(needs.family for needs in demand.device_needs):
            self._verdicts[demand] = verdicts
            if len(self._verdicts) > _MAX_DEMANDS:
                self._verdicts.popitem(last=False)

    def _judge(
        self, demand: Demand, verdicts: _Verdicts, among: Collection[str] | None
    ) -> Steps[None]:
        since = verdicts.advance_to(self._now)
        if among is None:
            newest_first = reversed(self._changed_at)
            names = list(itertools.takewhile(lambda n: self._changed_at[n] > since, newest_first))
        else:
            names = [name for name in among if self._changed_at.get(name, since) > since]
        judge = _Judge(self.scorer, demand)
        for name in names:
            node = self.nodes.get(name)
            fit = (yield from judge.fit(node)) if node else None
            if fit is None or name not in self.nodes:
                verdicts.drop(name)
            else:
                verdicts.put(_Candidate(fit.score, self._rank[name], next(self._ticks), name, fit))
            yield
