"""What the pages are made from: each GPU with its holders, kept in step with the sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from controller.engine import Organisation
from gpu_core import names
from gpu_core.api import hold, suspension
from gpu_core.api.budget import Standing, WaitingWorkload, team_in, teams_in
from gpu_core.api.inventory import GpuNode
from gpu_core.booking import parts
from gpu_core.cel.device_taints import TaintRules
from gpu_core.client.informer import Index
from gpu_core.k8s.objects import Claim, KubeObject, Node, Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps
from gpu_core.scheduler_mode.results import allocated_claim_of
from kubectl_gpu.commands.why import answers
from kubectl_gpu.commands.why.answers import Answer
from kubectl_gpu.console.sources import Sources
from kubectl_gpu.views import gpus, standings
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder, holders_of
from kubectl_gpu.views.standings import InLine, KnownTeam

NO_BUDGET = "-"
"""Stands for the team of the namespaces that have none. No budget can have this name."""


@dataclass(frozen=True)
class Entry:
    """One GPU, with what filters and sums need of it worked out."""

    view: GpuView
    held_for: tuple[str, ...]
    """The keys of the waiting pods for which room is held on it."""
    namespaces: frozenset[str]
    by_team: Mapping[str, float]
    """How much of the GPU each team on it is charged for."""
    text: str
    """All that a search finds it by, in lower case."""


def _node_of_hold(pod: Pod) -> str | None:
    record = hold.read(pod)
    return record.node if record else None


def _nodes_of(claim: Claim | None) -> list[str]:
    """The one node on which the claim has our devices, if it has any."""
    return [result.pool for result in claim.results_of(names.DRIVER)[:1]] if claim else []


def _waits(pod: Pod) -> bool:
    if pod.finished:
        return False
    if pod.spec.node_name:
        found = suspension.current(pod)
        return found is not None and found.is_waiting
    ours = pod.condition(names.POD_CONDITION)
    if ours is None:
        return pod.gated
    return ours.status == "False" or ours.reason == names.DELEGATED


class Board:
    """The cluster as the pages show it. Handlers note the stale nodes, and `refresh` redoes those."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.by_node: dict[str, list[Entry]] = {}
        self.nodes_in_use: dict[str, GpuNode] = {}
        self.teams: list[KnownTeam] = []
        self._team_names: dict[str, str] = {}
        self._paths: dict[str, tuple[str, ...]] = {}
        self._claims_by_node = Index(sources.claims, _nodes_of)
        self._pods_by_claim = Index(sources.pods, Pod.used_claim_keys)
        self._pods_by_hold = Index(sources.pods, lambda pod: [_node_of_hold(pod)])
        self._pods_by_state = Index(sources.pods, lambda pod: ["waiting"] if _waits(pod) else [])
        self._rules: TaintRules | None = None
        self._stale: set[str] = set()
        self._are_teams_stale = True
        sources.claims.subscribe(self._on_claim)
        sources.pods.subscribe(self._on_pod)
        sources.gpu_nodes.subscribe(self._on_gpu_node)
        sources.nodes.subscribe(self._on_node)
        for store in (sources.taint_rules, sources.classes):
            store.subscribe(self._on_taints)
        self._organisation = Organisation(self._published_team)
        sources.budgets.subscribe(self._on_budget)
        sources.namespaces.subscribe(self._on_namespace)
        sources.standings.subscribe(self._on_standing)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        self._stale.update(_nodes_of(old), _nodes_of(new))

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            for key in pod.used_claim_keys():
                self._stale.update(_nodes_of(self.sources.claims.get(key)))
            if node := _node_of_hold(pod):
                self._stale.add(node)

    def _on_gpu_node(self, old: GpuNode | None, new: GpuNode | None) -> None:
        self._stale.update(node.key for node in (old, new) if node)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if not (old and new) or gpus.why_closed(old) != gpus.why_closed(new):
            self._stale.update(node.key for node in (old, new) if node)

    def _on_taints(self, *_: object) -> None:
        self._rules = None
        self._stale.update(self.by_node)

    def _on_budget(self, old: Unparsed | None, new: Unparsed | None) -> None:
        self._organisation.follow_budget(old, new)
        self._are_teams_stale = True

    def _on_namespace(self, old: KubeObject | None, new: KubeObject | None) -> None:
        self._organisation.follow_namespace(old, new)
        self._are_teams_stale |= self._organisation.is_stale

    def _on_standing(self, *_: object) -> None:
        self._are_teams_stale = True

    def _published_team(self, namespace: str) -> str:
        return team_in(self.sources.standings.items, namespace)

    def team_of(self, namespace: str) -> str:
        return self._team_names.get(namespace, NO_BUDGET)

    def path_of(self, team: str) -> tuple[str, ...]:
        return self._paths.get(team, (team,))

    def standings(self) -> dict[str, Standing]:
        return {s.metadata.namespace: s.status for s in self.sources.standings.items.values()}

    def pod_with_gpus(self, key: str) -> Pod | None:
        """The pod, if it has GPUs. Of any other, the store has only the name."""
        pod = self.sources.pods.get(key)
        return pod if pod and pod.spec.containers else None

    def answer_for(self, key: str) -> Answer | None:
        pod = self.pod_with_gpus(key)
        return answers.answer_for(pod, self.sources.classes.items) if pod else None

    def _without_place(self, pod: Pod) -> InLine:
        meta, suspended = pod.metadata, suspension.current(pod)
        since = (suspended and suspended.waits_since) or meta.creation_timestamp
        workload = WaitingWorkload(
            pod=meta.name,
            place=0,
            place_in_team=0,
            priority=pod.spec.priority,
            since=since.isoformat() if since else "",
            suspended=suspended is not None,
            reason=answers.answer_for(pod, {}).reason,
        )
        return InLine(meta.namespace, self.team_of(meta.namespace), workload)

    def line(self) -> list[InLine]:
        """Who waits: the controller's order, brought up to date from the pods themselves.

        The order is published a second or so late, only for the first workloads of each namespace,
        and not at all while the controller is down.
        """
        published = standings.line_of(self.standings())
        if "pods" not in self.sources.rights.readable:
            return published
        waiting = {pod.key: pod for pod in self._pods_by_state["waiting"]}
        current = [entry for entry in published if any(key in waiting for key in entry.pod_keys)]
        listed = {key for entry in current for key in entry.pod_keys}
        rest = (pod for key, pod in waiting.items() if key not in listed)
        oldest_first = sorted(rest, key=lambda pod: (pod.metadata.created_at, pod.key))
        return [*current, *map(self._without_place, oldest_first)]

    def waiting_count(self) -> int:
        if "pods" in self.sources.rights.readable:
            return len(self._pods_by_state["waiting"])
        return sum(standing.waiting_pods for standing in self.standings().values())

    def holders_of(self, claim: Claim | None) -> list[Holder]:
        allocated = allocated_claim_of(claim, self.sources.gpu_nodes.items) if claim else None
        if claim is None or allocated is None:
            return []
        node = self.sources.gpu_nodes.get(allocated.node)
        return holders_of(claim, allocated, self._pods_by_claim[claim.key], node)

    def _refresh_teams(self) -> None:
        self._are_teams_stale = False
        sources = self.sources
        published = {} if sources.namespaces.items else teams_in(sources.standings.items.values())
        self.teams = standings.teams_of_budgets(
            self._organisation.teams(), sources.budgets.items, published
        ) or standings.teams_of_standings(self.standings())
        self._paths = {team.figures.name: team.path for team in self.teams}
        teams = {name: team.figures.name for team in self.teams for name in team.namespaces}
        if teams != self._team_names:
            self._team_names = teams
            self._stale.update(self.by_node)

    def _entry(self, view: GpuView, held_for: Sequence[str]) -> Entry:
        gpu, by_team = view.gpu, dict[str, float]()
        for share in (holder.share for holder in view.holders):
            team = self.team_of(share.namespace)
            part = float(parts.part_of(gpu, share)) if parts.is_charged(share) else 0
            by_team[team] = by_team.get(team, 0) + part
        words = [
            view.name,
            gpu.name,
            gpu.uuid,
            gpu.product_name,
            gpus.short_model(gpu.product_name),
        ]
        words += [view.strategy, view.barred or "", gpu.problem or "", view.cordon_reason or ""]
        words += [*by_team, *held_for, *(holder.claim for holder in view.holders)]
        words += [f"{h.share.namespace}/{pod}" for h in view.holders for pod in h.pods]
        words += ["suspended" for holder in view.holders if holder.suspension]
        namespaces = frozenset(holder.share.namespace for holder in view.holders)
        return Entry(view, tuple(held_for), namespaces, by_team, " ".join(words).lower())

    def _entries(self, name: str) -> list[Entry]:
        sources = self.sources
        gpu_node, node = sources.gpu_nodes.get(name), sources.nodes.get(name)
        if gpu_node is None or (sources.selects_nodes and node is None):
            return []
        if self._rules is None:
            self._rules = TaintRules(sources.taint_rules.items.values(), sources.classes.items)
        claims = sorted(self._claims_by_node[name], key=lambda claim: claim.key)
        holders = (holder for claim in claims for holder in self.holders_of(claim))
        held_for: dict[str, set[str]] = {}
        for pod in self._pods_by_hold[name]:
            if record := hold.read(pod):
                for share in record.shares:
                    held_for.setdefault(share.gpu, set()).add(pod.key)
        views = gpus.views_of(
            gpu_node, holders, self._rules, gpus.why_closed(node) if node else None
        )
        return [self._entry(view, sorted(held_for.get(view.gpu.name, ()))) for view in views]

    def refresh(self) -> Steps[None]:
        if self._are_teams_stale:
            self._refresh_teams()
        for _ in range(len(self._stale)):
            if not self._stale:
                break  # another caller has done the rest
            name = self._stale.pop()
            self.by_node.pop(name, None)
            self.nodes_in_use.pop(name, None)
            if entries := self._entries(name):
                self.by_node[name] = entries
                if any(entry.view.holders for entry in entries):
                    self.nodes_in_use[name] = entries[0].view.node
            yield
