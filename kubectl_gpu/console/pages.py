"""What each of the four views shows, as the values for its template."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kubectl_gpu.console import bars, budget_bars
from kubectl_gpu.console.board import Board, Entry
from kubectl_gpu.console.meter import Meter
from kubectl_gpu.console.query import Page, Query, number
from kubectl_gpu.views import totals
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.standings import InLine, KnownTeam, with_departments
from kubectl_gpu.views.waste import Finding

Values = dict[str, Any]

_WORST = 10
# Nodes are asked at different moments, and rows that were ordered by the second would jump about.
_COARSE_SECONDS = 600


STATES: Mapping[str, Callable[[Entry], object]] = {
    "in use": lambda entry: entry.view.state == "in use",
    "idle": lambda entry: entry.view.state == "idle",
    "closed": lambda entry: entry.view.barred,
    "faulty": lambda entry: entry.view.barred == "withdrawn" or entry.view.gpu.instance_faults,
    "cordoned": lambda entry: entry.view.cordoned,
    "held": lambda entry: entry.held_for,
    "suspended": lambda entry: any(holder.suspension for holder in entry.view.holders),
}


class _Badness(NamedTuple):
    """The lowest is the worst."""

    minus_spare: float
    minus_lasted: int
    namespace: str
    name: str


def _badness(finding: Finding) -> _Badness:
    lasted = finding.seconds // _COARSE_SECONDS
    return _Badness(-finding.spare, -lasted, finding.usage.namespace, finding.usage.name)


def _by_team(entries: Iterable[Entry]) -> dict[str, float]:
    sums: defaultdict[str, float] = defaultdict(float)
    for entry in entries:
        for team, part in entry.by_team.items():
            sums[team] += part
    return dict(sorted(sums.items()))


@dataclass(frozen=True)
class Pages:
    """The views for one query."""

    board: Board
    meter: Meter
    query: Query

    def bar(self, entry: Entry) -> tuple[Entry, list[bars.Segment]]:
        return entry, bars.segments_of(entry.view, self.meter.of(entry.view.node.key))

    def _matching(self) -> list[Entry]:
        """The GPUs that pass every filter but that of their state."""
        query, by_node = self.query, self.board.by_node
        found = [entry for name in query.nodes_among(by_node) for entry in by_node[name]]
        if query.team:
            under = {t for e in found for t in e.by_team if query.team in self.board.path_of(t)}
            found = [entry for entry in found if not under.isdisjoint(entry.by_team)]
        if query.namespace:
            found = [entry for entry in found if query.namespace in entry.namespaces]
        if query.model:
            found = [entry for entry in found if query.model == entry.view.gpu.product_name]
        return [entry for entry in found if query.finds(entry.text)] if query.q else found

    def _takes_pod(self, namespace: str, *words: str) -> bool:
        team = self.board.team_of(namespace)
        text = " ".join((team, *words)).lower()
        return self.query.takes_holder(self.board.path_of(team), namespace) and self.query.finds(
            text
        )

    def own_claims(self) -> Values:
        claims = (claim for _, claim in sorted(self.board.sources.claims.items.items()))
        holders = [holder for claim in claims for holder in self.board.holders_of(claim)]
        nodes = set(self.query.nodes_among({holder.node for holder in holders}))
        found = [
            h
            for h in holders
            if h.node in nodes and self._takes_pod(h.share.namespace, h.label, h.node, *h.pods)
        ]
        return {"page": Page.of(found, self.query)}

    def fleet(self) -> Values:
        entries = self._matching()
        by_state = {name: list(filter(applies, entries)) for name, applies in STATES.items()}
        entries = by_state.get(self.query.state, entries)
        by_model, overall = totals.add_up(entry.view for entry in entries)
        of_model: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            of_model[entry.view.gpu.product_name].append(entry)
        page = Page.of(entries, self.query)
        by_node = itertools.groupby(page.items, key=lambda entry: entry.view.node.key)
        nodes = {name: [self.bar(entry) for entry in group] for name, group in by_node}
        self.meter.look_at(nodes.keys())
        silent = (
            n for _, n in sorted(self.board.sources.gpu_nodes.items.items()) if not n.status.gpus
        )
        return {
            "counts": {name: len(found) for name, found in by_state.items()},
            "models": [
                (model, sums, _by_team(of_model[model])) for model, sums in by_model.items()
            ],
            "overall": overall,
            "teams_shown": _by_team(page.items),
            "page": page,
            "nodes": nodes,
            "without_gpus": [node for node in silent if node.status.problem],
        }

    def _takes_team(self, team: KnownTeam) -> bool:
        query = self.query
        is_named = query.team in ("", *team.path) and query.namespace in ("", *team.namespaces)
        return is_named and query.finds(" ".join((*team.path, *team.namespaces)))

    def teams(self) -> Values:
        known = self.board.teams
        page = Page.of(with_departments(filter(self._takes_team, known), known), self.query)
        rows = [(team, budget_bars.bars_of(team.figures)) for team in page.items]
        standings_without = (s for s in self.board.standings().values() if s.team is None)
        gpus: defaultdict[str, float] = defaultdict(float)
        for name, part in _by_team(itertools.chain(*self.board.by_node.values())).items():
            for level in self.board.path_of(name):
                gpus[level] += part
        return {
            "page": page,
            "rows": rows,
            "scales": budget_bars.scales_of(bar for _, found in rows for bar in found),
            "has_departments": any(team.figures.above for team in known),
            "gpus": gpus,
            "waiting_without": sum(standing.waiting_pods for standing in standings_without),
        }

    def _takes_waiter(self, waiter: InLine) -> bool:
        return self._takes_pod(waiter.namespace, waiter.workload.reason, *waiter.pod_keys)

    def queue(self) -> Values:
        entries = self.board.line()
        listed = sum(len(entry.workload.pods) for entry in entries)
        page = Page.of(list(filter(self._takes_waiter, entries)), self.query)
        return {
            "page": page,
            "rows": [
                (w, self.board.answer_for(f"{w.namespace}/{w.workload.pod}")) for w in page.items
            ],
            "left_out": max(0, self.board.waiting_count() - listed),
        }

    def _takes_use(self, view: GpuView, namespace: str, pod: str) -> bool:
        model = view.gpu.product_name
        is_model = self.query.model in ("", model)
        return is_model and self._takes_pod(namespace, f"{namespace}/{pod}", view.name, model)

    def _worst_first(self, findings: Iterable[Finding]) -> list[Finding]:
        least = number(self.query.least, 0)
        lasting = (finding for finding in findings if finding.seconds >= least)
        taken = (f for f in lasting if self._takes_use(f.view, f.usage.namespace, f.usage.name))
        return sorted(taken, key=_badness)

    def waste(self) -> Values:
        query, by_node = self.query, self.board.by_node
        self.meter.look_at(())
        in_use = filter(self.board.nodes_in_use.get, query.nodes_among(by_node))
        found = [self.meter.waste_on(name, by_node[name]) for name in in_use]
        idle = self._worst_first(finding for node in found for finding in node.idle)
        oversized = self._worst_first(finding for node in found for finding in node.oversized)
        unknown = {
            (holder.share.namespace, pod)
            for node in found
            for view, holder, pod in node.unknown
            if self._takes_use(view, holder.share.namespace, pod)
        }
        # Together, the two lists show only their worst. Each can be opened alone, in full.
        alone = query.state if query.state in ("idle", "oversized") else ""

        def page_of(findings: list[Finding]) -> Page[Finding]:
            return Page.of(findings, query) if alone else Page.of(findings, Query(), _WORST)

        return {
            "alone": alone,
            "idle": page_of(idle),
            "oversized": page_of(oversized),
            "idle_gpus": sum(finding.spare for finding in idle),
            "spare_gpus": sum(finding.spare for finding in oversized),
            "unknown": len(unknown),
        }
