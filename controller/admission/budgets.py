"""What the webhook can tell of budgets from stored objects alone, as pure functions."""

import difflib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from controller.scheduler.placement import node_state
from controller.scheduler.quota import ceilings, costs, faults
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.organisation import limits_on, organisation_of
from controller.scheduler.quota.shortfalls import Shortfalls
from controller.scheduler.quota.teams import Fault, Team
from gpu_core.api import budget, node_labels
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.budget import BudgetStatus
from gpu_core.api.inventory import GpuNode
from gpu_core.api.namespace_selector import labels_for_both
from gpu_core.k8s import duration
from gpu_core.k8s.model import InputError, printable, some
from gpu_core.k8s.objects import Claim, Node, Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import MIB, stored_quantity

_ROUNDING = Fraction(1, 2000)
_MAX_WARNINGS = 5
_MAX_NAMES = 5
_WAIT_ITS_TURN = (
    "leave out nodeName, and select the node with nodeSelector, so that the pod waits its turn"
)


class Around(NamedTuple):
    """The stored budgets, and what decides between them for some namespaces."""

    budgets: Sequence[Unparsed]
    labels: Mapping[str, Mapping[str, str]]
    had: Mapping[str, str]
    """The team in each namespace's GpuStanding."""


def _gpus_of(gpu_node: GpuNode, node: Node | None) -> tuple[node_state.GpuInfo, ...]:
    labels = node.metadata.labels if node else {}
    return node_state.gpu_infos_of(gpu_node.status, gpu_node.spec, labels)


def _check_lists(new: Unparsed, others: Iterable[Unparsed], where: str) -> None:
    wanted = set(budget.namespaces_in(new.spec))
    for other in others:
        if both := wanted.intersection(budget.namespaces_in(other.spec)):
            raise InputError(
                f"{where}: spec.namespaces: {min(both)} belongs to {budget.KIND} {other.key} "
                "already; take it out of one of them"
            )


def _warning(team: Team, fault: Fault, parent: str, names: Iterable[str]) -> str:
    text = fault.message if team.fault else f"{budget.KIND} {team.name}: {fault.message}"
    if parent and fault.reason == "MissingParent":
        close = difflib.get_close_matches(parent, names, n=1, cutoff=0.8)
        text += f" Did you mean {close[0]}?" if close else ""
    return printable(text)


def _overlaps_to_come(new: Unparsed, others: Iterable[Unparsed]) -> Iterator[str]:
    own = budget.selector_in(new.spec)
    for other in others if own else ():
        if (labels := labels_for_both(own, budget.selector_in(other.spec))) is not None:
            text = ",".join(f"{key}={value}" for key, value in labels.items()) or "none"
            yield (
                f"{budget.KIND} {new.key}: spec.namespaceSelector: a namespace with the labels "
                f"{text} would be in {budget.KIND} {other.key} too; narrow one of the selectors"
            )


def _needless_time(teams: Iterable[Team]) -> Iterator[str]:
    for team in teams:
        own, ceiling = team.max_runtime_seconds, ceilings.of_team(team)
        if own and ceiling and ceiling.seconds < own:
            yield (
                f"{budget.KIND} {team.name}: spec.maxRuntime: its pods will not get "
                f"{duration.exact(own)}, as {ceiling}; lower this, or raise that"
            )


def review(name: str, new: Unparsed | None, around: Around) -> tuple[list[Team], list[str]]:
    """The teams once this budget is stored, or deleted, and the warnings for that. Raises InputError.

    Budgets are applied in any order, and some tools try them all before they store one. So what a
    change to another budget could mend is only warned of.
    """
    others = [item for item in around.budgets if item.key != name]
    if new:
        _check_lists(new, others, f"{budget.KIND} {name}")
    organisation = organisation_of(around.budgets, around.labels, around.had)
    before = {team.name: faults.of(team) for team in organisation.teams()}
    if new:
        organisation.put_budget(new)
    else:
        organisation.remove_budget(name)
    teams, found = organisation.teams(), dict[str, list[str]]()
    for team in sorted(teams, key=lambda team: team.name != name):
        fault = faults.of(team)
        if fault and team.name == name and fault.reason == "Loop":
            raise InputError(printable(team.problem or ""))
        if fault and (team.name == name or fault != before[team.name]):
            # One overdrawn parent, or one missing, is the same news for each child.
            key = fault.message.removeprefix(f"{budget.KIND} {team.name}: ").partition(". ")[0]
            parent = budget.parent_in(new.spec) if new and team.name == name else ""
            if key in found:
                found[key].append(team.name)
            else:
                found[key] = [_warning(team, fault, parent, (other.key for other in others))]
    rivals = {rival for team in teams if team.name == name for rival in team.lost.values()}
    rivals |= {team.name for team in teams if name in team.lost.values()}
    later = _overlaps_to_come(new, (o for o in others if o.key not in rivals)) if new else ()
    told = (
        f"{text.removesuffix('.')}. This also concerns {some(rest, _MAX_NAMES)}." if rest else text
        for text, *rest in found.values()
    )
    on_time = _needless_time(team for team in teams if team.name == name)
    return teams, list(itertools.islice(itertools.chain(told, on_time, later), _MAX_WARNINGS))


def gpu_warnings(
    team: Team,
    teams: Iterable[Team],
    gpu_nodes: Iterable[GpuNode],
    nodes: Mapping[str, Node],
) -> list[str]:
    """For a type that no GPU has, or a guarantee that cannot be met. GPUs may come, so neither is refused."""
    types, gpus = set[str](), Counter[tuple[str, int]]()
    for gpu_node in gpu_nodes:
        node = nodes.get(gpu_node.key)
        for info in _gpus_of(gpu_node, node):
            types.add(name := node_labels.type_key(info.settings.gpu_type))
            if node and node.ready and not node.spec.unschedulable and info.is_usable:
                gpus[name, costs.size_of(info)] += 1
    if types and (fault := faults.of_types(team, types)):
        return [printable(f"{budget.KIND} {team.name}: {fault.message}")]
    found = Shortfalls(teams, gpus).of(team)
    return (
        [f"{budget.KIND} {team.name}: its guarantee cannot be met: {found.message}"]
        if found
        else []
    )


def growth(
    pod: Pod, claim: Claim, allocated: AllocatedClaim, gpu_node: GpuNode, node: Node | None
) -> Cost:
    """The least that an allocated claim costs more once this pod has joined its others."""
    models = {info.gpu.name: info.model for info in _gpus_of(gpu_node, node)}
    others, cost = len(claim.status.reserved_for), FREE
    for gpu, grant in allocated.on_gpus():
        if model := models.get(gpu):
            before = grant.share.with_clients(others)
            after = grant.share.with_clients(others + pod.clients_of(claim.key, grant.request))
            cost += costs.of_share(model, after) - costs.of_share(model, before)
    return cost


def _least_used(item: Unparsed) -> Cost:
    """A status is rounded, which must not refuse a pod that just fits. The leader has the last word."""
    used = BudgetStatus.model_validate(item.status or {}).used
    gpus = {
        name: int((stored_quantity(text) - _ROUNDING) * budget.PARTS_PER_GPU)
        for name, text in (used.gpus or {}).items()
    }
    return Cost(max(0, int(stored_quantity(used.memory or "0")) - MIB + 1), gpus)


def check_limit(namespace: str, cost: Cost, around: Around, where: str) -> None:
    """Raises InputError if the cost would pass a limit on the namespace, by the last statuses."""
    stored = {item.key: item for item in around.budgets}
    for limited in limits_on(namespace, *around).limited:
        if no_fit := limited.refusal(_least_used(stored[limited.name]), cost):
            raise InputError(
                f"{where}: spec.nodeName: it would join a claim in use, past {no_fit.message}; "
                f"{_WAIT_ITS_TURN}"
            )


def check_halted(namespace: str, around: Around, where: str) -> None:
    """Raises InputError if a mistake hides some of the namespace's limits, for a pod that cannot wait."""
    for team in limits_on(namespace, *around).path:
        if team.fault and team.fault.reason in ("Invalid", "MissingParent", "Loop"):
            raise InputError(
                f"{where}: spec.nodeName: it would join a claim in use while its limits are not "
                f"known ({printable(team.fault.message)}); {_WAIT_ITS_TURN}"
            )
