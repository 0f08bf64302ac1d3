"""Chooses the node. For each demand it remembers every node's verdict, and redoes only those of
nodes that have changed, so a decision costs about the same in a cluster of any size."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from controller.placement import node_filters, search
from controller.placement.demand import Demand
from controller.placement.explain import NoFit, explain
from controller.placement.pod_filters import Veto
from controller.placement.scoring import Score, Scorer
from controller.placement.search import Fit
from controller.placement.state import NodeState
from dra_driver.api import devices
from dra_driver.api.grant import Grant

_MAX_DEMANDS = 512
# After this many nodes have used up the search's bound, the rest get a tenth of it.
_FULL_SEARCHES = 10


@dataclass(frozen=True)
class Plan:
    node: NodeState
    fit: Fit

    def grants(self, claim: int) -> tuple[Grant, ...]:
        return tuple(
            Grant.of(
                pick.share,
                node=self.node.name,
                request=pick.option.name,
                device=devices.device_name(self.node.cards[pick.gpu].gpu, pick.share.mig),
                gpu_uuid=self.node.cards[pick.gpu].gpu.uuid,
                group=pick.option.group,
            )
            for pick in self.fit.picks
            if pick.claim == claim
        )


@dataclass
class _Verdicts:
    demand: Demand
    epoch: int
    as_of: int = -1
    fits: dict[str, Fit] = field(default_factory=dict)
    best: list[tuple[Score, int, int, str, Fit]] = field(default_factory=list)
    """A heap. An entry counts only while `fits` still holds its Fit."""
    gave_up: set[str] = field(default_factory=set)
    explained: tuple[int, NoFit] | None = None


class Placer:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.nodes: dict[str, NodeState] = {}
        self._rank: dict[str, int] = {}
        self._changed_at: OrderedDict[str, int] = OrderedDict()
        # Every change must come later than `_now`, or verdicts as of `_now` would miss it.
        self._ticks = itertools.count()
        self._now = next(self._ticks)
        self._verdicts: OrderedDict[Demand, _Verdicts] = OrderedDict()

    def update(self, node: NodeState) -> None:
        self.nodes[node.name] = node
        self._now = self._changed_at[node.name] = next(self._ticks)
        self._changed_at.move_to_end(node.name)
        self._rank.setdefault(node.name, self._now)

    def remove(self, name: str) -> None:
        if self.nodes.pop(name, None):
            del self._rank[name], self._changed_at[name]
            self._now = next(self._ticks)
            for verdicts in self._verdicts.values():
                verdicts.fits.pop(name, None)

    def place(self, demand: Demand, vetoes: Sequence[Veto] = ()) -> Plan | None:
        """Raises InputError if a selector of the demand fails."""
        verdicts, passed, plan = self._current(demand), [], None
        heap = verdicts.best
        while heap and plan is None:
            *_, name, fit = heap[0]
            if verdicts.fits.get(name) is not fit:
                heapq.heappop(heap)
            elif any(veto(name) for veto in vetoes):
                passed.append(heapq.heappop(heap))
            else:
                plan = Plan(self.nodes[name], fit)
        for entry in passed:
            heapq.heappush(heap, entry)
        return plan

    def explain(self, demand: Demand, vetoes: Sequence[Veto] = ()) -> NoFit:
        verdicts = self._current(demand)
        if not vetoes and verdicts.explained and verdicts.explained[0] == self._now:
            return verdicts.explained[1]
        nodes = [self.nodes[name] for name in self._in_scope(demand, self.nodes)]
        no_fit = explain(demand, nodes, vetoes, verdicts.gave_up)
        verdicts.explained = None if vetoes else (self._now, no_fit)
        return no_fit

    def _in_scope(self, demand: Demand, names: Iterable[str]) -> Iterable[str]:
        pinned = demand.node.pinned_to
        return ([pinned] if pinned in self.nodes else []) if pinned else names

    def _current(self, demand: Demand) -> _Verdicts:
        verdicts = self._verdicts.pop(demand, None)
        if verdicts is None or verdicts.epoch != self.scorer.epoch:
            verdicts = _Verdicts(demand, self.scorer.epoch)
        as_of = verdicts.as_of
        newer = itertools.takewhile(
            lambda name: self._changed_at[name] > as_of, reversed(self._changed_at)
        )
        self._judge(verdicts, self._in_scope(demand, newer))
        verdicts.as_of = self._now
        if len(verdicts.best) > 2 * len(verdicts.fits) + 16:
            live = {e[3]: e for e in verdicts.best if verdicts.fits.get(e[3]) is e[4]}
            verdicts.best = sorted(live.values())
        # These hold a claim's UID or a node's name, and would only push useful entries out.
        if not demand.node.pinned_to and not any(want.family for want in demand.wants):
            self._verdicts[verdicts.demand] = verdicts
            if len(self._verdicts) > _MAX_DEMANDS:
                self._verdicts.popitem(last=False)
        return verdicts

    def _judge(self, verdicts: _Verdicts, names: Iterable[str]) -> None:
        demand, alike = verdicts.demand, dict[object, Fit | None]()
        comparable = not demand.reads_identity and not demand.constraints
        for name in names:
            node, fit = self.nodes[name], None
            verdicts.gave_up.discard(name)
            if node_filters.refusal(node, demand.node) is None:
                shape = search.layout(node.cards) if demand.requests and not demand.single else None
                likeness = (
                    node.usages,
                    node.free.get("cpu"),
                    node.free.get("memory"),
                    shape,
                    search.spreads_within(node, demand),
                )
                if comparable and likeness in alike:
                    fit = alike[likeness]
                else:
                    fit = alike[likeness] = self._fit(verdicts, node)
            if fit is None:
                verdicts.fits.pop(name, None)
            else:
                verdicts.fits[name] = fit
                heapq.heappush(
                    verdicts.best, (fit.score, self._rank[name], next(self._ticks), name, fit)
                )

    def _fit(self, verdicts: _Verdicts, node: NodeState) -> Fit | None:
        steps = search.MAX_STEPS // (10 if len(verdicts.gave_up) >= _FULL_SEARCHES else 1)
        try:
            return search.fit(self.scorer, node, verdicts.demand, steps)
        except search.GaveUpError:
            verdicts.gave_up.add(node.name)
            return None
