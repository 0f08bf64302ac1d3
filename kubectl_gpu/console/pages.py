"""What each view shows, as the values for its template."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from controller.report import totals, waste
from controller.report.gpus import GpuView
from controller.report.standings import InLine, KnownTeam
from dra_driver.api import node_labels
from dra_driver.api.budget import Amount
from dra_driver.api.quantity import parse_quantity
from kubectl_gpu import listing
from kubectl_gpu.console import bars, line
from kubectl_gpu.console.board import Board, Entry
from kubectl_gpu.console.meter import Meter
from kubectl_gpu.console.query import Page, Query, number
from kubectl_gpu.why import answers
from kubectl_gpu.why.answers import Answer

Values = dict[str, Any]

_WORST = 10
# Nodes are asked at different moments, and rows that were ordered by the second would jump about.
_COARSE_SECONDS = 600


def _has_fault(view: GpuView) -> bool:
    return view.barred == "withdrawn" or bool(view.gpu.instance_faults)


STATES: Mapping[str, Callable[[Entry], object]] = {
    "in use": lambda entry: entry.view.state == "in use",
    "idle": lambda entry: entry.view.state == "idle",
    "closed": lambda entry: entry.view.barred,
    "faulty": lambda entry: _has_fault(entry.view),
    "cordoned": lambda entry: entry.view.cordoned,
    "held": lambda entry: entry.held_for,
}


def _bytes(amount: Amount) -> int | None:
    return None if amount.memory is None else int(parse_quantity(amount.memory))


def _by_team(entries: Iterable[Entry]) -> dict[str, float]:
    sums: defaultdict[str, float] = defaultdict(float)
    for entry in entries:
        for team, part in entry.by_team.items():
            sums[team] += part
    return dict(sorted(sums.items()))


@dataclass(frozen=True)
class Pages:
    board: Board
    meter: Meter
    query: Query

    def _matching(self) -> list[Entry]:
        """The GPUs that pass every filter but that of their state."""
        query, by_node = self.query, self.board.by_node
        found = [entry for name in query.nodes_among(by_node) for entry in by_node[name]]
        if query.team:
            found = [entry for entry in found if query.team in entry.by_team]
        if query.namespace:
            found = [entry for entry in found if query.namespace in entry.namespaces]
        if query.model:
            found = [entry for entry in found if query.model == entry.view.gpu.product_name]
        return [entry for entry in found if query.finds(entry.text)] if query.q else found

    def _takes_pod(self, namespace: str, *words: str) -> bool:
        team = self.board.team_of(namespace)
        text = " ".join((team, *words)).lower()
        return self.query.takes_holder(team, namespace) and self.query.finds(text)

    def _bar(self, entry: Entry) -> tuple[Entry, list[bars.Segment]]:
        return entry, bars.segments_of(entry.view, self.meter.of(entry.view.node.key))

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
        nodes = {name: list(map(self._bar, group)) for name, group in by_node}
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

    def gpu(self) -> Values:
        node, _, wanted = self.query.gpu.partition("/")
        entries = self.board.by_node.get(node, ())
        entry = next((e for e in entries if e.view.is_called(wanted)), None)
        if entry is None:
            return {"entry": None}
        self.meter.look_at([node])
        view, stored = entry.view, self.board.sources.nodes.get(node)
        gpu_type = node_labels.gpu_type(view.gpu, stored.metadata.labels) if stored else "unknown"
        return {
            "entry": entry,
            "segments": self._bar(entry)[1],
            "facts": listing.facts_of(view, gpu_type),
            "holders": [(h, bars.use_of(view.gpu, h, self.meter.of(node))) for h in view.holders],
        }

    def _answer(self, key: str) -> Answer | None:
        pod = self.board.sources.pods.get(key)
        if pod is None or not (pod.spec.resource_claims or pod.spec.containers):
            return None
        return answers.answer_for(pod, self.board.sources.classes.items)

    def pod(self) -> Values:
        board, key = self.board, self.query.pod
        namespace, _, name = key.partition("/")
        answer = self._answer(key)
        pod = board.sources.pods.get(key) if answer else None
        if pod:
            claims = [board.sources.claims.get(claim) for claim in sorted(pod.used_claim_keys())]
        else:  # the user may not list pods, or it has ended
            claims = [
                claim
                for claim in board.sources.claims.items.values()
                if claim.metadata.namespace == namespace
                and any(consumer.name == name for consumer in claim.status.reserved_for)
            ]
        holders = [holder for claim in claims for holder in board.holders_of(claim)]
        node = holders[0].node if holders else ""
        self.meter.look_at([node])
        entries = {entry.view.gpu.name: entry for entry in board.by_node.get(node, ())}
        measured = self.meter.of(node)
        found = waste.on_node([entry.view for entry in entries.values()], measured)
        waiting = board.standings().get(namespace)
        return {
            "namespace": namespace,
            "pod": pod,
            "answer": answer,
            "holders": holders,
            "bars": {
                h.gpu_name: self._bar(entries[h.gpu_name]) for h in holders if h.gpu_name in entries
            },
            "usages": {
                uuid: usage
                for (uuid, *whose), usage in measured.items()
                if whose == [namespace, name]
            },
            "findings": [
                f
                for f in (*found.idle, *found.oversized)
                if (f.usage.namespace, f.usage.name) == (namespace, name)
            ],
            "workload": next(
                (
                    w
                    for w in (waiting.waiting if waiting else ())
                    if name == w.pod or name in w.gang
                ),
                None,
            ),
        }

    def _takes_team(self, team: KnownTeam) -> bool:
        query, name = self.query, team.figures.name
        is_named = query.team in ("", name) and query.namespace in ("", *team.namespaces)
        return is_named and query.finds(" ".join((name, *team.namespaces)))

    def teams(self) -> Values:
        page = Page.of(list(filter(self._takes_team, self.board.teams)), self.query)
        rows = [
            (team, _bytes(team.figures.used), _bytes(team.figures.guaranteed) or 0)
            for team in page.items
        ]
        standings_without = (s for s in self.board.standings().values() if s.team is None)
        return {
            "page": page,
            "rows": rows,
            # One scale for all, so that the bars can be compared.
            "scale": 1.25 * max([1, *(max(used or 0, guaranteed) for _, used, guaranteed in rows)]),
            "gpus": _by_team(itertools.chain.from_iterable(self.board.by_node.values())),
            "waiting_without": sum(standing.waiting_pods for standing in standings_without),
        }

    def _takes_waiter(self, waiter: InLine) -> bool:
        workload = waiter.workload
        names = (f"{waiter.namespace}/{pod}" for pod in (workload.pod, *workload.gang))
        return self._takes_pod(waiter.namespace, workload.reason, *names)

    def queue(self) -> Values:
        entries = line.of(self.board)
        listed = sum(len(entry.workload.gang) or 1 for entry in entries)
        page = Page.of(list(filter(self._takes_waiter, entries)), self.query)
        return {
            "page": page,
            "rows": [(w, self._answer(f"{w.namespace}/{w.workload.pod}")) for w in page.items],
            "left_out": max(0, self.board.waiting_count() - listed),
        }

    def _takes_use(self, view: GpuView, namespace: str, pod: str) -> bool:
        model = view.gpu.product_name
        is_model = self.query.model in ("", model)
        return is_model and self._takes_pod(namespace, f"{namespace}/{pod}", view.name, model)

    def waste(self) -> Values:
        found, least = waste.Waste(), number(self.query.least, 0)
        for name in filter(self.board.nodes_in_use.get, self.query.nodes_among(self.board.by_node)):
            on_node = self.meter.waste_on(name, self.board.by_node[name])
            found.idle += on_node.idle
            found.oversized += on_node.oversized
            found.unknown += on_node.unknown

        def worst_first(findings: Iterable[waste.Finding]) -> list[waste.Finding]:
            lasting = (finding for finding in findings if finding.seconds >= least)
            taken = (f for f in lasting if self._takes_use(f.view, f.usage.namespace, f.usage.name))
            return sorted(
                taken,
                key=lambda f: (
                    -f.spare,
                    -(f.seconds // _COARSE_SECONDS),
                    f.usage.namespace,
                    f.usage.name,
                ),
            )

        idle, oversized = worst_first(found.idle), worst_first(found.oversized)
        alone = self.query.state if self.query.state in ("idle", "oversized") else ""
        self.meter.look_at(())
        return {
            "alone": alone,
            "idle": Page.of(idle, self.query) if alone else Page.of(idle, Query(), _WORST),
            "oversized": Page.of(oversized, self.query)
            if alone
            else Page.of(oversized, Query(), _WORST),
            "idle_gpus": sum(finding.spare for finding in idle),
            "spare_gpus": sum(finding.spare for finding in oversized),
            "unknown": len(
                {
                    (h.share.namespace, pod)
                    for view, h, pod in found.unknown
                    if self._takes_use(view, h.share.namespace, pod)
                }
            ),
        }
