"""What each of the four views shows, as the values for its template."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_core import booking, names
from gpu_core.api.policy import Policy
from gpu_core.k8s.model import InputError
from kubectl_gpu.commands.fit.surroundings import installation_of
from kubectl_gpu.console import bars, budget_bars
from kubectl_gpu.console.board import NO_BUDGET, Board
from kubectl_gpu.console.entries import OVER_LIMIT, Entry
from kubectl_gpu.console.meter import Meter
from kubectl_gpu.console.query import Page, Query, number
from kubectl_gpu.views import standings, tenants, totals
from kubectl_gpu.views.fitting import Fitting
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder
from kubectl_gpu.views.standings import InLine, KnownTeam, with_departments
from kubectl_gpu.views.waiting import Waiter
from kubectl_gpu.views.waste import Finding

Values = dict[str, Any]

_WORST = 10
# Nodes are asked at different moments, and rows that were ordered by the second would jump about.
_COARSE_SECONDS = 600


STATES: Mapping[str, Callable[[Entry], object]] = {
    "in use": lambda entry: entry.view.state == "in use",
    "held": lambda entry: entry.view.state == "held",
    "idle": lambda entry: entry.view.state == "idle",
    "closed": lambda entry: entry.view.state == "closed",
    "faulty": lambda entry: entry.view.is_faulty,
    "cordoned": lambda entry: entry.view.cordoned,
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


def _words_of(waiter: Waiter) -> list[str]:
    """All that its row in the queue says."""
    workload, answer = waiter.workload, waiter.answer
    words = [waiter.reason, waiter.gang, workload.start_unknown or "", workload.new_node or ""]
    words += ["suspended"] if workload.suspended else []
    words += ["within its guarantee"] if workload.within_guarantee else []
    words += ["room is held on", *waiter.held_on] if workload.holds else []
    return [*words, *answer.details, answer.outlook] if answer else words


@dataclass(frozen=True)
class Pages:
    """The views for one query."""

    board: Board
    meter: Meter
    query: Query

    def bar(self, entry: Entry) -> tuple[Entry, list[bars.Segment]]:
        return entry, bars.segments_of(entry.view, self.meter.of(entry.view.node.key))

    def _fitting(self, namespace: str) -> tuple[list[Entry], str | None]:
        """The GPUs that would take the size, and what else the user should know."""
        board, classes = self.board, self.board.sources.classes.items
        policy = installation_of(classes).policy if names.GPU_CLASS in classes else Policy()
        try:
            fitting = Fitting(self.query.fits, namespace, policy, board.limits_of(namespace))
        except InputError as error:
            return [], str(error)
        found = []
        for name in self.query.nodes_among(board.by_node):
            entries = {entry.view.gpu.name: entry for entry in board.by_node[name]}
            views = fitting.on_node([entry.view for entry in entries.values()])
            found += [entries[view.gpu.name] for view in views]
        return found, fitting.refusal

    def _matching(self) -> tuple[list[Entry], str | None]:
        """The GPUs that pass every filter but that of their state, and a note on the size."""
        query, by_node = self.query, self.board.by_node
        found, note = (
            [entry for name in query.nodes_among(by_node) for entry in by_node[name]],
            None,
        )
        if query.fits:
            found, note = self._fitting(query.namespace)
        elif query.namespace:
            found = [entry for entry in found if query.namespace in entry.namespaces]
        if query.team:
            under = {t for e in found for t in e.by_team if query.team in self.board.path_of(t)}
            found = [entry for entry in found if not under.isdisjoint(entry.by_team)]
        if query.model:
            found = [entry for entry in found if query.model == entry.view.gpu.product_name]
        if query.q:
            more = dict.fromkeys(self.meter.gpus_with_a_pod_over_limit(), f" {OVER_LIMIT}")
            found = [e for e in found if query.finds(e.text + more.get(e.view.gpu.uuid, ""))]
        return found, note

    def _takes_pod(self, namespace: str, *words: str) -> bool:
        team = self.board.team_of(namespace)
        text = " ".join((team, *words)).lower()
        return self.query.takes_holder(self.board.path_of(team), namespace) and self.query.finds(
            text
        )

    def _use_of(self, holder: Holder) -> bars.Use | None:
        for entry in self.board.by_node.get(holder.node, ()):
            if entry.view.gpu.name == holder.gpu_name:
                return bars.use_of(entry.view.gpu, holder, self.meter.of(holder.node))
        return None

    def own_claims(self) -> Values:
        """A tenant's fleet."""
        board, query, namespace = self.board, self.query, self.board.sources.rights.tenant_of
        claims = (claim for _, claim in sorted(board.sources.claims.items.items()))
        holders = [holder for claim in claims for holder in board.holders_of(claim)]
        nodes = set(query.nodes_among({holder.node for holder in holders}))
        found = [
            h
            for h in holders
            if h.node in nodes
            and self._takes_pod(namespace, h.label, h.node, h.describe(), *h.pods)
        ]
        page, limits = Page.of(found, query), board.limits_of(namespace)
        self.meter.look_at({holder.node for holder in page.items})
        fitting, note = self._fitting(namespace) if query.fits else ([], None)
        return {
            "page": page,
            "rows": [(holder, self._use_of(holder)) for holder in page.items],
            "types": tenants.by_type(board.views(), namespace, limits.team),
            "limits": limits.describe(),
            "fitting": Counter(tenants.kind_of(entry.view) for entry in fitting),
            "fits_note": note,
        }

    def fleet(self) -> Values:
        entries, fits_note = self._matching()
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
            "fits_note": fits_note,
            "teams_shown": _by_team(page.items),
            "page": page,
            "nodes": nodes,
            "without_gpus": [node for node in silent if node.status.problem],
        }

    def _takes_team(self, team: KnownTeam) -> bool:
        query = self.query
        is_named = query.team in ("", *team.path) and query.namespace in ("", *team.namespaces)
        figures = team.figures
        words = [*team.path, *team.namespaces, standings.guarantee_of(figures)]
        words += [standings.limits_of(figures)]
        words += [found.message for found in figures.conditions if found.status == "False"]
        return is_named and query.finds(" ".join(words).lower())

    def teams(self) -> Values:
        known, waiting = self.board.teams, self.board.waiting_by_namespace()
        # A tenant does not see the pods of their team's other namespaces.
        if not self.board.sources.rights.tenant_of:
            counts = standings.waiting_by_team(known, waiting)
            known = [team.with_waiting(counts[team.figures.name]) for team in known]
        page = Page.of(with_departments(filter(self._takes_team, known), known), self.query)
        rows = [(team, budget_bars.bars_of(team.figures)) for team in page.items]
        without = (n for name, n in waiting.items() if self.board.team_of(name) == NO_BUDGET)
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
            "waiting_without": sum(without),
        }

    def _takes_waiter(self, entry: InLine) -> bool:
        words = _words_of(self.board.waiting.waiter(entry)) if self.query.q else []
        return self._takes_pod(entry.namespace, *entry.pod_keys, *words)

    def queue(self) -> Values:
        entries = self.board.line()
        listed = sum(len(entry.workload.pods) for entry in entries)
        page = Page.of(list(filter(self._takes_waiter, entries)), self.query)
        return {
            "page": page,
            "rows": list(map(self.board.waiting.waiter, page.items)),
            "left_out": max(0, self.board.waiting_by_namespace().total() - listed),
        }

    def _takes_use(self, view: GpuView, namespace: str, pod: str, *words: str) -> bool:
        model = view.gpu.product_name
        is_model = self.query.model in ("", model)
        return is_model and self._takes_pod(
            namespace, f"{namespace}/{pod}", view.name, model, *words
        )

    def _takes_finding(self, found: Finding) -> bool:
        words = []
        if self.query.q:
            words = [booking.describe(found.holder.share), found.advice]
            words += ["idle"] if found.is_idle else []
        return self._takes_use(found.view, found.usage.namespace, found.usage.name, *words)

    def _worst_first(self, findings: Iterable[Finding]) -> list[Finding]:
        least = number(self.query.least, 0)
        lasting = (finding for finding in findings if finding.seconds >= least)
        return sorted(filter(self._takes_finding, lasting), key=_badness)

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
