"""Reads the GPUs with their holders: all of them, or as a tenant may know them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from controller.engine import teams_of
from gpu_core import names
from gpu_core.api import devices
from gpu_core.api.inventory import GpuNode
from gpu_core.api.overview import Overview
from gpu_core.cel.device_taints import TaintRules
from gpu_core.client import resources
from gpu_core.client.errors import RefusedError
from gpu_core.client.resources import PENDING_PODS
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import Pod
from gpu_core.scheduler_mode.results import allocated_claim_of
from kubectl_gpu import text
from kubectl_gpu.session import FORBIDDEN, Session, unless_forbidden
from kubectl_gpu.views import tenants
from kubectl_gpu.views.fitting import Limits
from kubectl_gpu.views.gpus import GpuView, views_of
from kubectl_gpu.views.holders import Holder, holders_of, may_be_suspended, needs_pods
from kubectl_gpu.views.holds import Hold, awaited_pods, holds_of
from kubectl_gpu.views.hosts import Host, host_of
from kubectl_gpu.views.standings import line_of

_UNBOUND_PODS = f"{PENDING_PODS},spec.nodeName="


class NoOverviewError(InputError):
    """The user may not see the whole cluster. Some commands still have an answer for a tenant."""


async def _pods_in(session: Session, namespaces: Set[str]) -> list[Pod]:
    listed = [await session.client.list(resources.PODS, namespace=name) for name in namespaces]
    return [pod for pods, _ in listed for pod in pods]


async def _pods_if_visible(session: Session, namespaces: Set[str]) -> list[Pod]:
    with unless_forbidden():
        return await _pods_in(session, namespaces)
    text.warn("suspended pods count as if they had their GPUs: telling needs `list` on pods")
    return []


async def holders_in(
    session: Session, namespace: str = "", nodes: Sequence[GpuNode] = ()
) -> list[Holder]:
    claims, _ = await session.client.list(resources.CLAIMS, namespace=namespace)
    by_name = {node.key: node for node in nodes}
    in_use = [
        (claim, allocated) for claim in claims if (allocated := allocated_claim_of(claim, by_name))
    ]
    needed = {c.metadata.namespace for c, allocated in in_use if needs_pods(c, allocated)}
    wanted = {
        claim.metadata.namespace
        for claim, allocated in in_use
        if (namespace or allocated.node in by_name)
        and may_be_suspended(claim, allocated, by_name.get(allocated.node))
    }
    pods = await _pods_in(session, needed) + await _pods_if_visible(session, wanted - needed)
    users_of: dict[str, list[Pod]] = {}
    for pod in pods:
        for key in pod.used_claim_keys():
            users_of.setdefault(key, []).append(pod)
    return [
        holder
        for claim, allocated in in_use
        for holder in holders_of(
            claim, allocated, users_of.get(claim.key, ()), by_name.get(allocated.node)
        )
    ]


async def _holds(session: Session, namespace: str = "") -> list[Hold]:
    """It reads only the pods that can have one, as most of a cluster's are on their nodes."""
    client, published = session.client, await session.standings(namespace)
    with unless_forbidden():
        pods, _ = await client.list(resources.PODS, namespace=namespace, fields=_UNBOUND_PODS)
        keys = {pod.key for pod in pods}
        for entry in line_of(published):
            if entry.workload.holds or entry.workload.starts_by:
                bound = [
                    await client.get(resources.PODS, k) for k in entry.pod_keys if k not in keys
                ]
                pods += filter(None, bound)
        return list(holds_of([*pods, *awaited_pods(published)]))
    text.warn("room that is held for waiting pods shows as free: telling needs `list` on pods")
    return []


async def _taint_rules(session: Session) -> TaintRules:
    with unless_forbidden():
        served = await session.client.first_served(resources.TAINT_RULES)
        rules = (await session.client.list(served))[0] if served else []
        classes = (await session.client.list(resources.CLASSES))[0] if rules else []
        return TaintRules(rules, {device_class.key: device_class for device_class in classes})
    text.warn("device taints are left out: they need `list` on DeviceTaintRules and DeviceClasses")
    return TaintRules()


async def _slice_names(session: Session) -> set[str] | None:
    with unless_forbidden():
        ours = f"spec.driver={names.DRIVER}"
        return {s.key for s in (await session.client.list(resources.SLICE_NAMES, fields=ours))[0]}
    text.warn("nodes whose plugin is down are not marked: that needs `list` on ResourceSlices")
    return None


async def _hosts(session: Session, gpu_nodes: Sequence[GpuNode]) -> Mapping[str, Host]:
    with unless_forbidden():
        listed, _ = await session.client.list(resources.NODES, labels=session.flags.selector or "")
        nodes, slices = {node.key: node for node in listed}, await _slice_names(session)
        return {
            name: host_of(
                nodes.get(name), is_served=slices is None or devices.slice_name(name, 0) in slices
            )
            for name in (gpu_node.key for gpu_node in gpu_nodes)
        }
    text.warn("drained nodes are not marked: that needs `list` on nodes")
    return {}


def _by_node(
    holders: Iterable[Holder], holds: Iterable[Hold]
) -> tuple[Mapping[str, list[Holder]], Mapping[str | None, list[Hold]]]:
    on_node, held = defaultdict[str, list[Holder]](list), defaultdict[str | None, list[Hold]](list)
    for holder in holders:
        on_node[holder.node].append(holder)
    for found in holds:
        held[found.record.node].append(found)
    return on_node, held


async def read(session: Session, *, with_room: bool = False) -> tuple[list[GpuNode], list[GpuView]]:
    """The nodes and their GPUs. `with_room` also reads all else that decides what is free."""
    try:
        nodes = await session.gpu_nodes()
        found = await holders_in(session, nodes=nodes)
    except RefusedError as error:
        if error.status == FORBIDDEN:
            raise NoOverviewError(
                f"this needs to list GpuNodes and all ResourceClaims: {error}"
            ) from error
        raise
    rules = await _taint_rules(session) if with_room else TaintRules()
    hosts = await _hosts(session, nodes) if with_room else {}
    holders, holds = _by_node(found, await _holds(session) if with_room else ())
    views: list[GpuView] = []
    for node in nodes:
        host = hosts.get(node.key, Host())
        views += views_of(node, holders[node.key], holds[node.key], rules, host)
    return nodes, views


async def targets(session: Session, *, with_room: bool = False) -> list[GpuView]:
    """The GPUs that the command names: NODE, or NODE/GPU with the GPU's index, name or UUID."""
    _, views = await read(session, with_room=with_room)
    node, slash, wanted = session.flags.target.partition("/")
    on_node = [view for view in views if view.node.key == node]
    if not on_node:
        raise InputError(f"node {node} has no GPUs; `kubectl gpu list` shows those that do")
    found = [v for v in on_node if not slash or v.is_called(wanted)]
    if not found or (slash and len(found) > 1):
        listed = ", ".join(f"{view.gpu.index} ({view.gpu.name})" for view in on_node)
        raise InputError(f"{wanted!r} does not name one GPU of node {node}, which has {listed}")
    return found


@dataclass(frozen=True)
class TenantFleet:
    """The GPUs, with other namespaces under aliases."""

    views: list[GpuView]
    own: list[Holder]
    limits: Limits


async def of_tenant(session: Session, overview: Overview) -> TenantFleet:
    namespace = session.namespace
    own = await holders_in(session, namespace, [told.gpu_node for told in overview.nodes])
    all_holds = [*await _holds(session, namespace), *tenants.foreign_holds(overview)]
    holders, holds = _by_node(own, all_holds)
    rules = TaintRules(overview.taint_rules, await session.classes())
    views = [
        view
        for told in overview.nodes
        for view in tenants.views_of(told, holders[told.node.key], holds[told.node.key], rules)
    ]
    limits = Limits(
        namespace, teams_of(overview.budgets), views, all_holds, overview.budget_problem
    )
    return TenantFleet(views, own, limits)
