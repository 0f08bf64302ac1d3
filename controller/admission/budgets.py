"""What the webhook can tell of budgets from stored objects alone, as pure functions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

from controller.scheduler.placement import node_state
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import teams_of
from gpu_core.api import budget, node_labels
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.budget import BudgetStatus
from gpu_core.api.inventory import GpuNode
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, Node, Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import MIB, stored_quantity

_ROUNDING = Fraction(1, 2000)


def _gpus_of(gpu_node: GpuNode, node: Node | None) -> tuple[node_state.GpuInfo, ...]:
    labels = node.metadata.labels if node else {}
    return node_state.gpu_infos_of(gpu_node.status, gpu_node.spec, labels)


def warnings(
    new: Unparsed,
    stored: Iterable[Unparsed],
    gpu_nodes: Iterable[GpuNode],
    nodes: Mapping[str, Node],
) -> list[str]:
    """For a valid budget whose guarantee cannot be met. It is stored all the same, as GPUs may come."""
    gpus = Counter(
        (node_labels.type_key(info.settings.gpu_type), costs.size_of(info))
        for gpu_node in gpu_nodes
        if (node := nodes.get(gpu_node.key)) and node.ready and not node.spec.unschedulable
        for info in _gpus_of(gpu_node, node)
        if info.is_usable
    )
    (team,), others = teams_of([new]), teams_of(item for item in stored if item.key != new.key)
    of_all = team.guaranteed + sum(other.guaranteed for other in others)
    found = budget.shortfall(team.guaranteed, team.gpu_limits, of_all, gpus)
    return (
        [f"{budget.KIND} {new.key}: its guarantee cannot be met: {found.message}"] if found else []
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


def check_limit(namespace: str, cost: Cost, stored: Sequence[Unparsed], where: str) -> None:
    """Raises InputError if the cost would pass the limit of the namespace's team, by its last status."""
    team = next((team for team in teams_of(stored) if namespace in team.namespaces), None)
    if team is None:
        return
    status = next(item.status for item in stored if item.key == team.name)
    used = BudgetStatus.model_validate(status or {}).used
    # A status is rounded, which must not refuse a pod that just fits. The leader has the last word.
    gpus = {
        name: int((stored_quantity(text) - _ROUNDING) * budget.PARTS_PER_GPU)
        for name, text in (used.gpus or {}).items()
    }
    memory = max(0, int(stored_quantity(used.memory or "0")) - MIB + 1)
    if no_fit := team.refusal(Cost(memory, gpus), cost):
        raise InputError(
            f"{where}: spec.nodeName: it would join a claim in use, past {no_fit.message}; leave out "
            "nodeName, and select the node with nodeSelector, so that the pod waits its turn"
        )
