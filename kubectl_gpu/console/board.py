"""What the pages are made from: each GPU with its holders, kept in step with the sources."""

from collections import Counter

from controller.engine import Organisation, teams_of
from gpu_core import names
from gpu_core.api import devices, hold
from gpu_core.api.budget import Standing, team_in, teams_in
from gpu_core.api.inventory import GpuNode
from gpu_core.api.overview import NodeOverview, Overview
from gpu_core.booking import parts
from gpu_core.cel.device_taints import TaintRules
from gpu_core.client.informer import Index
from gpu_core.k8s.objects import Claim, KubeObject, Node, Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps
from gpu_core.scheduler_mode.results import allocated_claim_of
from kubectl_gpu.console.entries import Entry
from kubectl_gpu.console.sources import Sources
from kubectl_gpu.views import gpus, standings, tenants
from kubectl_gpu.views.fitting import Limits
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder, holders_of
from kubectl_gpu.views.holds import Hold, awaited_pods, holds_of
from kubectl_gpu.views.hosts import Host, host_of
from kubectl_gpu.views.standings import InLine, KnownTeam
from kubectl_gpu.views.waiting import Around, Waiting

NO_BUDGET = "-"
"""Stands for the team of the namespaces that have none. No budget can have this name."""
_ON_BUDGET = "-"
"""Stands for the node of a hold that keeps only budget."""


def _node_of_hold(pod: Pod) -> str | None:
    record = hold.read(pod)
    return (record.node or _ON_BUDGET) if record else None


def _nodes_of(claim: Claim | None) -> list[str]:
    """The one node on which the claim has our devices, if it has any."""
    return [result.pool for result in claim.results_of(names.DRIVER)[:1]] if claim else []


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
        around = Around(
            sources.classes.items,
            sources.namespaces.items,
            sources.deployments.items,
            lambda key: key not in sources.claims.items,
        )
        self.waiting = Waiting(sources.pods, around)
        self.overview = Overview()
        """What the controller has told a tenant."""
        self._told: dict[str, NodeOverview] = {}
        self._unlisted_holds: dict[str, list[Hold]] = {}
        """By node, those whose pods do not exist yet, or are another namespace's."""
        self._slice_nodes: dict[str, str] = {}
        self._rules: TaintRules | None = None
        self._stale: set[str] = set()
        self._are_teams_stale = True
        sources.claims.subscribe(self._on_claim)
        sources.pods.subscribe(self._on_pod)
        sources.gpu_nodes.subscribe(self._on_gpu_node)
        sources.nodes.subscribe(self._on_node)
        sources.slices.subscribe(self._on_slice)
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
        if new and not old:
            self._slice_nodes[devices.slice_name(new.key, 0)] = new.key
        elif old and not new:
            del self._slice_nodes[devices.slice_name(old.key, 0)]

    def _on_slice(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if (item := old or new) and not (old and new) and item.key in self._slice_nodes:
            self._stale.add(self._slice_nodes[item.key])

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if not (old and new) or host_of(old, is_served=True) != host_of(new, is_served=True):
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

    def take(self, overview: Overview) -> None:
        """For a tenant, in the place of the nodes and of other namespaces' objects."""
        told, gpu_nodes = {node.node.key: node for node in overview.nodes}, self.sources.gpu_nodes
        for name in told.keys() | self._told.keys():
            if told.get(name) != self._told.get(name):
                if stored := gpu_nodes.get(name):
                    gpu_nodes.remove(stored)
                if name in told:
                    gpu_nodes.put(told[name].gpu_node)
        if overview.taint_rules != self.overview.taint_rules:
            self._on_taints()
        self.overview, self._told, self._are_teams_stale = overview, told, True

    def _published_team(self, namespace: str) -> str:
        return team_in(self.sources.standings.items, namespace)

    def team_of(self, namespace: str) -> str:
        return self._team_names.get(namespace, NO_BUDGET)

    def teams_by_age(self) -> list[str]:
        ages = {name: item.metadata.created_at for name, item in self.sources.budgets.items.items()}
        return sorted(self._paths, key=lambda name: (ages.get(name, 0), name))

    def path_of(self, team: str) -> tuple[str, ...]:
        return self._paths.get(team, (team,))

    def standings(self) -> dict[str, Standing]:
        return {s.metadata.namespace: s.status for s in self.sources.standings.items.values()}

    def pod_with_gpus(self, key: str) -> Pod | None:
        """The pod, if it has GPUs. Of any other, the store has only the name."""
        pod = self.sources.pods.get(key)
        return pod if pod and pod.spec.containers else None

    @property
    def knows_pods(self) -> bool:
        return "pods" in self.sources.rights.readable

    def line(self) -> list[InLine]:
        published = self.standings()
        return self.waiting.line(published) if self.knows_pods else standings.line_of(published)

    def waiting_by_namespace(self) -> Counter[str]:
        if self.knows_pods:
            return self.waiting.by_namespace()
        return Counter({name: found.waiting_pods for name, found in self.standings().items()})

    def views(self) -> list[GpuView]:
        return [entry.view for entries in self.by_node.values() for entry in entries]

    def limits_of(self, namespace: str) -> Limits:
        teams, overview = self._organisation.teams(), self.overview
        if self.sources.rights.tenant_of:
            teams = teams_of(overview.budgets)
        holds = self._holds_on(_ON_BUDGET)
        return Limits(namespace, teams, self.views(), holds, overview.budget_problem)

    def _holds_on(self, node: str) -> list[Hold]:
        return [*holds_of(self._pods_by_hold[node]), *self._unlisted_holds.get(node, ())]

    def _refresh_unlisted_holds(self) -> None:
        before, found = self._unlisted_holds, dict[str, list[Hold]]()
        awaited = holds_of(awaited_pods(self.standings()))
        for held in (*awaited, *tenants.foreign_holds(self.overview)):
            found.setdefault(held.record.node or _ON_BUDGET, []).append(held)
        self._stale.update(n for n in before.keys() | found.keys() if before.get(n) != found.get(n))
        self._unlisted_holds = found

    def holders_of(self, claim: Claim | None) -> list[Holder]:
        allocated = allocated_claim_of(claim, self.sources.gpu_nodes.items) if claim else None
        if claim is None or allocated is None:
            return []
        node = self.sources.gpu_nodes.get(allocated.node)
        return holders_of(claim, allocated, self._pods_by_claim[claim.key], node)

    def _refresh_teams(self) -> None:
        self._are_teams_stale = False
        self._refresh_unlisted_holds()
        sources = self.sources
        knows_labels = "namespaces" in sources.rights.readable
        published = {} if knows_labels else teams_in(sources.standings.items.values())
        self.teams = standings.teams_of_budgets(
            self._organisation.teams(), sources.budgets.items, published
        ) or standings.teams_of_standings(self.standings())
        self._paths = {team.figures.name: team.path for team in self.teams}
        teams = {name: team.figures.name for team in self.teams for name in team.namespaces}
        if teams != self._team_names:
            self._team_names = teams
            self._stale.update(self.by_node)

    def _entry(self, view: GpuView) -> Entry:
        shares, by_team = [holder.share for holder in view.holders], dict[str, float]()
        charged = [float(parts.part_of(view.gpu, s)) if parts.is_charged(s) else 0 for s in shares]
        scale = parts.scale_for(charged)
        for share, part in zip(shares, charged, strict=True):
            team = self.team_of(share.namespace)
            by_team[team] = by_team.get(team, 0) + part * scale
        return Entry(view, frozenset(share.namespace for share in shares), by_team)

    def _host(self, name: str) -> Host:
        sources, readable = self.sources, self.sources.rights.readable
        if "nodes" not in readable:
            return Host()
        has_slice = devices.slice_name(name, 0) in sources.slices.items
        is_served = has_slice or "resourceslices" not in readable
        return host_of(sources.nodes.get(name), is_served=is_served)

    def _views(self, name: str) -> list[GpuView]:
        sources = self.sources
        gpu_node = sources.gpu_nodes.get(name)
        if gpu_node is None or (sources.selects_nodes and name not in sources.nodes.items):
            return []
        if self._rules is None:
            rules = [*sources.taint_rules.items.values(), *self.overview.taint_rules]
            self._rules = TaintRules(rules, sources.classes.items)
        claims = sorted(self._claims_by_node[name], key=lambda claim: claim.key)
        holders = (holder for claim in claims for holder in self.holders_of(claim))
        if told := self._told.get(name):
            return tenants.views_of(told, holders, self._holds_on(name), self._rules)
        return gpus.views_of(gpu_node, holders, self._holds_on(name), self._rules, self._host(name))

    def prepare_search(self) -> Steps[None]:
        """Works out every row's words ahead, which the first search would otherwise wait for."""
        for name in list(self.by_node):
            for entry in self.by_node.get(name, ()):
                _ = entry.text
            yield

    def refresh(self) -> Steps[None]:
        if self._are_teams_stale:
            self._refresh_teams()
        for _ in range(len(self._stale)):
            if not self._stale:
                break  # another caller has done the rest
            name = self._stale.pop()
            self.by_node.pop(name, None)
            self.nodes_in_use.pop(name, None)
            if entries := list(map(self._entry, self._views(name))):
                self.by_node[name] = entries
                if any(holder.claim for entry in entries for holder in entry.view.holders):
                    self.nodes_in_use[name] = entries[0].view.node
            yield
