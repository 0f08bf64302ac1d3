"""The ways in which cluster-autoscaler and Karpenter can fail GPU pods, with either allocator."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from gpu_core import names
from gpu_core.api import autoscaler
from gpu_core.api.autoscaler import Autoscaler
from gpu_core.api.budget import Standing
from gpu_core.api.inventory import GpuNode
from gpu_core.api.reasons import Reason
from gpu_core.client import resources
from gpu_core.client.resources import Resource
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import KubeObject, Node, Unparsed
from gpu_core.k8s.pod import Pod, PodSpec
from kubectl_gpu.commands.doctor.finding import Finding, others_objects
from kubectl_gpu.session import Session, unless_forbidden

CHECK = "autoscaler"
# cluster-autoscaler takes a node with its provider's label for one whose GPUs are not ready yet.
_PROVIDER_LABELS = (
    "k8s.amazonaws.com/accelerator",
    "kubernetes.azure.com/accelerator",
    "aliyun.accelerator/nvidia_name",
    "cluster-api/accelerator",
    "cloud.tencent.com/tke-accelerator",
    "cloud.digitalocean.com/gpu-node",
    "node.kubernetes.ovhcloud.com/gpu",
    "magnum.openstack.org/gpu",
    "k8s.scw.cloud/gpu",
    "civo.com/gpu-node",
    names.GKE_ACCELERATOR,
)
_GKE_EXEMPTION = "cloud.google.com/gke-gpu-dra-driver"
_CONFIG_MAPS = Resource("v1", "configmaps", KubeObject)
_UNANSWERED_SECONDS = 120
_DOCS = "see docs/autoscaling.md"


@dataclass(frozen=True)
class ClusterAutoscaler:
    """One that runs here. A provider's own has no Deployment to read, so no version or flags."""

    minor: int | None = None
    flags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Facts:
    """All that these checks read of the cluster."""

    settings: Autoscaler
    allocator: str | None
    """None before the driver is installed."""
    nodes: Sequence[Node] = ()
    gpu_nodes: Sequence[GpuNode] = ()
    cluster_autoscaler: ClusterAutoscaler | None = None
    node_pools: Sequence[Unparsed] = ()
    node_claims: Sequence[Unparsed] = ()
    plugin: PodSpec | None = None
    standings: Sequence[Standing] = ()

    @property
    def has_autoscaler(self) -> bool:
        return bool(self.cluster_autoscaler or self.node_pools) or self.settings.kind != "none"


def cluster_autoscaler_in(deployments: Sequence[Unparsed]) -> ClusterAutoscaler | None:
    for container in (c for d in deployments for c in d.spec["template"]["spec"]["containers"]):
        if found := re.search(
            r"cluster-autoscaler(?::v?1\.(\d+)|[:@]|$)", container.get("image", "")
        ):
            words, flags = [*container.get("command", ()), *container.get("args", ())], {}
            for word, following in itertools.zip_longest(words, words[1:], fillvalue="--"):
                name, equals, value = word.lstrip("-").partition("=")
                flags[name] = value if equals else "true" if following[:2] == "--" else following
            return ClusterAutoscaler(int(found[1]) if found[1] else None, flags)
    return None


async def read(
    session: Session, nodes: Sequence[Node], gpu_nodes: Sequence[GpuNode], *, installed: bool
) -> Facts:
    classes = {item.key: item for item in await session.visible(resources.CLASSES)}
    own_class = classes.get(names.GPU_CLASS) if installed else None
    found = cluster_autoscaler_in(await session.visible(resources.DEPLOYMENTS))
    with unless_forbidden():
        if await session.client.get(_CONFIG_MAPS, "kube-system/cluster-autoscaler-status"):
            found = found or ClusterAutoscaler()
    pods = (item.spec["template"]["spec"] for item in await session.visible(resources.DAEMON_SETS))
    plugins = (pod for pod in pods if pod["containers"][0].get("command") == ["gpu-dra-plugin"])
    standings = await session.visible(resources.STANDINGS) if own_class else []
    return Facts(
        autoscaler.installed_with(own_class),
        own_class.metadata.annotations.get(names.ALLOCATOR) if own_class else None,
        nodes,
        gpu_nodes,
        found,
        await others_objects(session, "karpenter.sh", "v1", "nodepools"),
        await others_objects(session, "karpenter.sh", "v1", "nodeclaims"),
        next(map(PodSpec.model_validate, plugins), None),
        [item.status for item in standings],
    )


def _warning(problem: str, fix: str, node: str = "") -> Finding:
    return Finding(CHECK, problem, fix, node, fatal=False)


def _provider_label(labels: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The problem and its fix, if there is one."""
    for label in (label for label in _PROVIDER_LABELS if label in labels):
        problem = (
            f"cluster-autoscaler counts a node with the label {label} and no nvidia.com/gpu as "
            "unready, and stops all scaling once over 45 % of the nodes are"
        )
        if label != names.GKE_ACCELERATOR:
            yield problem, f"take the label off the node group; {_DOCS} if the provider sets it"
        elif labels.get(_GKE_EXEMPTION) != "true":
            yield problem, f"give the node pool the label {_GKE_EXEMPTION}=true"


def _of_cluster_autoscaler(facts: Facts, found: ClusterAutoscaler) -> Iterator[Finding]:
    for node in facts.nodes:
        # A node with a device plugin is reported as a rival's, and meets this trap only without it.
        for problem, fix in _provider_label(node.metadata.labels):
            is_hit = node.status.allocatable.get("nvidia.com/gpu", "0") == "0"
            yield Finding(CHECK, problem, fix, node.key, fatal=is_hit)
    for name, shape in facts.settings.node_shapes.items():
        for problem, fix in _provider_label(shape.labels):
            yield Finding(CHECK, f"shape {name}: {problem}", fix)
    flags, asks = found.flags, facts.settings.kind == "cluster-autoscaler"
    allowed = flags.get("allowed-scheduler-names")
    if asks and allowed and names.PLACEHOLDER_SCHEDULER not in allowed.split(","):
        fix = f"add {names.PLACEHOLDER_SCHEDULER} to --allowed-scheduler-names"
        yield Finding(CHECK, "cluster-autoscaler ignores our placeholders' scheduler", fix)
    if asks and re.fullmatch(r"0*[1-9][0-9]*", flags.get("expendable-pods-priority-cutoff", "")):
        fix = "set --expendable-pods-priority-cutoff to 0 or less"
        yield Finding(CHECK, "cluster-autoscaler ignores our placeholders' priority, 0", fix)
    is_old = found.minor is not None and found.minor < 35
    if facts.allocator == "scheduler":
        if is_old and flags.get("enable-dynamic-resource-allocation") != "true":
            fix = "give it --enable-dynamic-resource-allocation, or upgrade it to 1.35"
            yield Finding(CHECK, "this cluster-autoscaler ignores claims", fix)
        yield _warning(
            "with allocator: scheduler, cluster-autoscaler may not scale a GPU group from zero",
            "keep one node in each group, or use allocator: controller with autoscaler.kind",
        )


def _of_karpenter(facts: Facts) -> Iterator[Finding]:
    if facts.allocator == "scheduler":
        yield _warning(
            "with allocator: scheduler, Karpenter adds no node for a pod with our claims",
            "use allocator: controller with autoscaler.kind=karpenter",
        )
    ours, pool = {gpu_node.key for gpu_node in facts.gpu_nodes}, "karpenter.sh/nodepool"
    in_use = {node.metadata.labels.get(pool) for node in facts.nodes if node.key in ours}
    in_use |= {shape.labels.get(pool) for shape in facts.settings.node_shapes.values()}
    for node_pool in (item for item in facts.node_pools if item.key in in_use):
        if node_pool.spec["template"]["spec"].get("expireAfter") == "Never":
            yield _warning(
                f"NodePool {node_pool.key} has expireAfter: Never, and Karpenter replaces no "
                "drifted node while it has pods with claims",
                f"set expireAfter and terminationGracePeriod; {_DOCS}",
            )
    for claim in facts.node_claims if facts.allocator else ():
        node = (claim.status or {}).get("nodeName", "")
        if node in ours and "nvidia.com/gpu" in claim.spec.get("resources", {}).get("requests", {}):
            yield _warning(
                "Karpenter added the node for a pod that asks for nvidia.com/gpu, and waits for "
                "that resource before it will ever remove the node",
                f"translate that pod's namespace ({names.TRANSLATE_LABEL}=true), and delete the NodeClaim",
                node,
            )


def _of_values(facts: Facts) -> Iterator[Finding]:
    settings = facts.settings
    running = {"cluster-autoscaler": facts.cluster_autoscaler, "karpenter": facts.node_pools}
    kinds = [kind for kind, evidence in running.items() if evidence]
    if settings.kind == "none":
        if kinds and facts.allocator == "controller":
            problem = f"{kinds[0]} runs here, but a waiting GPU pod adds no node"
            yield _warning(problem, f"set autoscaler.kind={kinds[0]}; {_DOCS}")
        return
    if settings.kind not in kinds:
        other = f", and {kinds[0]} runs here" if kinds else ""
        problem = f"autoscaler.kind is {settings.kind}, of which there is no sign{other}"
        yield Finding(CHECK, problem, "install it, or correct the value", fatal=bool(kinds))
    if not settings.node_shapes:
        problem = "no shape is declared, so a group with no node running cannot be asked for one"
        yield _warning(problem, f"set autoscaler.nodeShapes; {_DOCS}")
    if not settings.consolidate:
        problem = "the autoscaler removes no node while a pod with a claim is on it"
        yield _warning(problem, "set autoscaler.consolidate=true if GPU pods may be moved")


def _plugin_would_run(plugin: PodSpec, labels: Mapping[str, str]) -> bool:
    selectors = node_selection.selectors_of(Pod(spec=plugin))
    return all(node_selection.selects(selector, "", labels) for selector in selectors)


def _of_shapes(facts: Facts, now: datetime) -> Iterator[Finding]:
    ours, settings = {gpu_node.key for gpu_node in facts.gpu_nodes}, facts.settings
    for name, shape in settings.node_shapes.items():
        nodes = [n for n in facts.nodes if shape.selects(n.metadata.labels)]
        fix = "give the node group the label nvidia.com/gpu.present=true, or set node.affinity"
        if not nodes and facts.plugin and not _plugin_would_run(facts.plugin, shape.labels):
            yield _warning(f"shape {name} has no label that would start the plugin", fix)
        for node in (node for node in nodes if node.key not in ours):
            age_seconds = (now - (node.metadata.creation_timestamp or now)).total_seconds()
            if age_seconds >= settings.node_start_seconds:
                yield Finding(
                    CHECK, f"the plugin has not started on a node of shape {name}", fix, node.key
                )


def _of_waiting(facts: Facts, now: datetime) -> Iterator[Finding]:
    notes: dict[str, str] = {}
    for entry in (entry for standing in facts.standings for entry in standing.waiting):
        if entry.new_node and entry.reason == Reason.NODE_REFUSED:
            notes[entry.new_node] = (
                "check the node group's limits, and the shape's labels, taints and resources"
            )
        elif entry.new_node and entry.reason == Reason.NODE_REQUESTED:
            waited = now - datetime.fromisoformat(entry.since)
            if waited.total_seconds() >= _UNANSWERED_SECONDS:
                notes[entry.new_node] = "see the autoscaler's log"
    return itertools.starmap(_warning, notes.items())


def findings(facts: Facts, now: datetime) -> Iterator[Finding]:
    yield from _of_values(facts)
    if facts.cluster_autoscaler or facts.settings.kind == "cluster-autoscaler":
        yield from _of_cluster_autoscaler(facts, facts.cluster_autoscaler or ClusterAutoscaler())
    if facts.node_pools:
        yield from _of_karpenter(facts)
    if facts.settings.kind != "none":
        yield from _of_shapes(facts, now)
        yield from _of_waiting(facts, now)
