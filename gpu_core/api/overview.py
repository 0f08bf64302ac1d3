"""What the controller tells a tenant of the cluster, who may read only their own namespace.

It has all that decides what fits, and no name of another namespace, pod or team. The commands put
it in the place of the objects that the tenant may not list, and then work as they do for anyone.
"""

from http import HTTPStatus

from pydantic import Field

from gpu_core.api.hold import HeldShare, HoldRecord
from gpu_core.api.inventory import GpuNode
from gpu_core.k8s.model import Record, Shared
from gpu_core.k8s.objects import Node, Unparsed
from gpu_core.k8s.taints import DeviceTaintRule

OVERVIEW_PATH = "/tenant/v1/overview"
"""Its first line is an Overview with no nodes, and each further one a NodeOverview."""
USAGE_PATH = "/tenant/v1/usage"
"""Each line is a NodeUsage."""
NEEDS_TOKEN = HTTPStatus.PRECONDITION_REQUIRED
"""The namespace's GpuStanding has, or is about to have, the token to give."""
NOT_THE_LEADER = HTTPStatus.MISDIRECTED_REQUEST


def alias(own: str, level: int) -> str:
    """Stands for other namespaces, which count against the first `level` budgets above `own`."""
    return f"not-{own[:50]}-{level}"


class Occupant(Record):
    """What some pods of other namespaces take of a node."""

    namespace: str
    """An alias."""
    shares: tuple[Shared[HeldShare], ...] = ()
    requests: dict[str, int] = Field(default_factory=dict)
    """CPU in millicores, and the rest in their own units."""


class NodeOverview(Record):
    """One GPU node."""

    node: Node
    gpu_node: GpuNode
    has_slices: bool
    occupants: tuple[Occupant, ...]


class ForeignHold(Record):
    """Room that is held for a workload of another namespace."""

    namespace: str
    """An alias."""
    record: HoldRecord


class Overview(Record):
    """The cluster, as one namespace may know it."""

    nodes: tuple[NodeOverview, ...] = ()
    holds: tuple[ForeignHold, ...] = ()
    taint_rules: tuple[DeviceTaintRule, ...] = ()
    budgets: tuple[Unparsed, ...] = ()
    """Its own, and those above that."""
    budget_problem: str | None = None
    """Why its team's new claims wait, if they do."""
