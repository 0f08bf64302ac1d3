"""Reads the cluster for the commands, as far as the user's rights go."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from controller.placement.device_taints import TaintRules
from controller.state.ledger import holding_of
from dra_driver.api import devices, names
from dra_driver.api.budget import STANDING_NAME, Standing
from dra_driver.api.grant import Grant
from dra_driver.api.inventory import GpuNode
from dra_driver.api.model import InputError
from dra_driver.api.objects import Claim, DeviceClass
from dra_driver.api.pod import Pod
from dra_driver.kube import resources
from dra_driver.kube.client import Client
from dra_driver.kube.errors import NotFoundError, RefusedError
from dra_driver.kube.resources import Resource, T
from kubectl_gpu import text
from kubectl_gpu.views import GpuView, Holder

FORBIDDEN = 403
_NOT_INSTALLED = "the GPU driver is not installed; `kubectl gpu doctor` checks the cluster"


@contextlib.contextmanager
def unless_forbidden() -> Iterator[None]:
    """Ends the block quietly if the user lacks a right that it needs."""
    try:
        yield
    except RefusedError as error:
        if error.status != FORBIDDEN:
            raise


class NoOverviewError(InputError):
    """The user may not see the whole cluster. Some commands still have an answer for a tenant."""


class Session:
    def __init__(self, client: Client, flags: argparse.Namespace) -> None:
        self.client = client
        self.flags = flags

    @property
    def namespace(self) -> str:
        return str(self.flags.namespace or self.client.transport.context.namespace)

    def shows(self, namespace: str) -> bool:
        """GPUs belong to no namespace, so their holders are narrowed only by an explicit -n."""
        return self.flags.all_namespaces or self.flags.namespace in (None, namespace)

    async def visible(self, resource: Resource[T], namespace: str = "") -> list[T]:
        """Empty if the user may not list them."""
        with unless_forbidden():
            return (await self.client.list(resource, namespace=namespace))[0]
        return []

    async def classes(self) -> dict[str, DeviceClass]:
        """The chart lets every user list them."""
        found = {item.key: item for item in (await self.client.list(resources.CLASSES))[0]}
        if names.GPU_CLASS not in found:
            raise InputError(_NOT_INSTALLED)
        return found

    async def standing(self, namespace: str) -> Standing:
        """Empty for a namespace that has no budget and no pod that waits."""
        found = await self.client.get(resources.STANDINGS, f"{namespace}/{STANDING_NAME}")
        return found.status if found else Standing()

    async def holders(self, namespace: str = "", nodes: Sequence[GpuNode] = ()) -> list[Holder]:
        claims, _ = await self.client.list(resources.CLAIMS, namespace=namespace)
        by_name = {node.key: node for node in nodes}
        held = [(claim, holding) for claim in claims if (holding := holding_of(claim, by_name))]
        # Pods that joined a claim later are booked on top of its grant.
        joined = {
            c.metadata.namespace
            for c, h in held
            if _is_for_group(c) or (_has_joiners(c) and not h.grants[0].share.whole)
        }
        users_of: dict[str, list[Pod]] = {}
        for name in joined:
            for pod in (await self.client.list(resources.PODS, namespace=name))[0]:
                if not pod.gated and not pod.finished:
                    for key in pod.used_claim_keys():
                        users_of.setdefault(key, []).append(pod)
        holders = []
        for claim, holding in held:
            users = users_of.get(claim.key, [])
            for grant in holding.grants:
                live = sum(pod.clients_of(claim.key, grant.request) for pod in users)
                share = grant.share.with_clients(live)
                if grant.node in by_name and _is_cooperative(claim, grant, by_name[grant.node]):
                    share = dataclasses.replace(share, hard_limit=None)
                holders.append(
                    Holder(claim.key, _pod_names(claim, users), grant.node, grant.device, share)
                )
        return holders

    async def gpu_nodes(self) -> list[GpuNode]:
        try:
            nodes, _ = await self.client.list(resources.GPU_NODES)
        except NotFoundError as error:
            raise InputError(_NOT_INSTALLED) from error
        if self.flags.selector:
            chosen = {
                node.key
                for node in (await self.client.list(resources.NODES, labels=self.flags.selector))[0]
            }
            nodes = [node for node in nodes if node.key in chosen]
        return nodes

    async def _taint_rules(self) -> TaintRules:
        try:
            served = await self.client.first_served(resources.TAINT_RULES)
            rules = (await self.client.list(served))[0] if served else []
            classes = (await self.client.list(resources.CLASSES))[0] if rules else []
        except RefusedError as error:
            if error.status != FORBIDDEN:
                raise
            text.warn(
                "device taints are left out: they need `list` on DeviceTaintRules and DeviceClasses"
            )
            return TaintRules()
        return TaintRules(rules, {device_class.key: device_class for device_class in classes})

    async def overview(self, *, with_taints: bool = False) -> tuple[list[GpuNode], list[GpuView]]:
        try:
            nodes = await self.gpu_nodes()
            holders = await self.holders(nodes=nodes)
        except RefusedError as error:
            if error.status == FORBIDDEN:
                raise NoOverviewError(
                    f"this needs to list GpuNodes and all ResourceClaims: {error}"
                ) from error
            raise
        by_gpu: dict[tuple[str, str], list[Holder]] = {}
        for holder in holders:
            by_gpu.setdefault((holder.node, devices.gpu_name_of(holder.device)), []).append(holder)
        rules = await self._taint_rules() if with_taints else TaintRules()
        views = [
            GpuView(n, gpu, by_gpu.get((n.key, gpu.name), ()), rules.on_gpu(n.key, n.status, gpu))
            for n in nodes
            for gpu in n.status.gpus
        ]
        return nodes, views


def _is_cooperative(claim: Claim, grant: Grant, node: GpuNode) -> bool:
    """The hard limit that the share would have liked is not in force, by its node's word."""
    report = node.status.hard_limits
    lacking = report is None or claim.key in report.cooperative_claims
    return grant.share.hard_limit == "Preferred" and lacking


def _is_for_group(claim: Claim) -> bool:
    return not all(consumer.is_pod for consumer in claim.status.reserved_for)


def _has_joiners(claim: Claim) -> bool:
    several = len(claim.status.reserved_for) > 1 or _is_for_group(claim)
    return several or not claim.metadata.owner_references


def _pod_names(claim: Claim, pods: Sequence[Pod]) -> tuple[str, ...]:
    if not _is_for_group(claim):
        return tuple(consumer.name for consumer in claim.status.reserved_for)
    return tuple(pod.metadata.name for pod in pods if pod.spec.node_name)


def select(views: Sequence[GpuView], target: str) -> list[GpuView]:
    """`target` is NODE, or NODE/GPU with the GPU's index, name or UUID."""
    node, slash, wanted = target.partition("/")
    on_node = [view for view in views if view.node.key == node]
    if not on_node:
        raise InputError(f"node {node} has no GPUs; `kubectl gpu list` shows those that do")
    found = [
        v for v in on_node if not slash or wanted in (str(v.gpu.index), v.gpu.name, v.gpu.uuid)
    ]
    if not found or (slash and len(found) > 1):
        listed = ", ".join(f"{view.gpu.index} ({view.gpu.name})" for view in on_node)
        raise InputError(f"{wanted!r} does not name one GPU of node {node}, which has {listed}")
    return found
