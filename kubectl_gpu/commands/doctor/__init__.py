"""`kubectl gpu doctor`: checks a cluster, before or after the driver is installed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime

from gpu_core import names
from gpu_core.api import resource_names
from gpu_core.api.inventory import GpuNode
from gpu_core.client import resources
from gpu_core.k8s.model import InputError, some
from gpu_core.k8s.objects import Node, Slice, Unparsed
from gpu_core.k8s.version import parse_version
from kubectl_gpu import text
from kubectl_gpu.commands.doctor import autoscalers, own_pods, queues
from kubectl_gpu.commands.doctor.finding import Finding
from kubectl_gpu.session import Session
from kubectl_gpu.views.gpus import describe_unowned

_BEFORE_INSTALL = ("Kubernetes version", "CDI", "rival drivers", autoscalers.CHECK)
_AFTER_INSTALL = (
    "controller",
    *own_pods.CHECKS,
    "kubelet root",
    "driver root",
    "GPU health",
    "unowned memory",
    "hard limits",
    "MPS",
    "cGPU",
    "CPU policy",
    "node strategy",
    queues.CHECK,
)
_GPU_LABELS = (
    "nvidia.com/gpu",
    "feature.node.kubernetes.io/pci-10de",
    names.GKE_ACCELERATOR,
    "aliyun.accelerator/",
    "kubernetes.azure.com/accelerator",
    "karpenter.k8s.aws/instance-gpu-",
    "eks.amazonaws.com/instance-gpu-",
    "k8s.amazonaws.com/accelerator",
)
_LEASE_SECONDS = 60


def _runtime(node: Node, *, installed: bool) -> Iterator[Finding]:
    name, _, version = node.status.node_info.container_runtime_version.partition("://")
    found = parse_version(version.partition("~")[0]) if version[:1].isdigit() else (0, 0, 0)
    if name == "docker" or (name == "containerd" and found < (1, 7, 2)):
        yield Finding(
            "CDI",
            f"{name} {version} has no CDI",
            "use containerd 1.7.2 or later, or CRI-O",
            node.key,
        )
    elif name == "containerd" and found < (2, 0, 0) and not installed:
        fix = "make sure that its configuration has enable_cdi = true"
        yield Finding("CDI", "containerd 1.7 has CDI off by default", fix, node.key, fatal=False)


def node_findings(node: Node, slices: Sequence[Slice], *, installed: bool) -> Iterator[Finding]:
    yield from _runtime(node, installed=installed)
    if parse_version(node.status.node_info.kubelet_version or "0") < (1, 34, 0):
        yield Finding(
            "Kubernetes version", "the kubelet is older than 1.34", "upgrade the node", node.key
        )
    for resource, amount in node.status.allocatable.items():
        if resource_names.is_gpu_resource(resource) and amount != "0":
            fix = "remove that device plugin from the node, or both will hand out the same GPUs"
            yield Finding("rival drivers", f"a device plugin offers {resource}", fix, node.key)
    if slices and not installed:
        fix = "uninstall NVIDIA's DRA driver, or turn its GPU part off"
        yield Finding(
            "rival drivers", f"another DRA driver publishes {names.DRIVER}", fix, node.key
        )


def plugin_findings(gpu_node: GpuNode, *, published: bool) -> Iterator[Finding]:
    status, node = gpu_node.status, gpu_node.key
    clear = "then run `kubectl gpu uncordon NODE --clear-faults`"
    yield from (
        Finding(check.name, check.problem, check.fix, node) for check in status.failed_checks
    )
    if not published and all(check.name != "kubelet root" for check in status.failed_checks):
        yield Finding(
            "kubelet root",
            "the plugin publishes no ResourceSlice",
            "see the plugin pod's log",
            node,
        )
    if gpu_node.spec.maintenance:
        fix = "run `kubectl gpu uncordon NODE` when the work is done"
        yield Finding("GPU health", "the node is in maintenance", fix, node, fatal=False)
    elif status.problem and all(check.problem != status.problem for check in status.failed_checks):
        yield Finding(
            "driver root",
            status.problem,
            "install the GPU driver, or set the chart value driverRoot",
            node,
        )
    for gpu in status.gpus:
        if gpu.problem:
            yield Finding(
                "GPU health",
                f"GPU {gpu.index}: {gpu.problem}",
                "drain it, and reset it or reboot",
                node,
            )
        if gpu.unowned_mib:
            problem = f"GPU {gpu.index}: {describe_unowned(gpu)}"
            fix = "it counts as taken; `kubectl gpu top` gives their pids"
            yield Finding("unowned memory", problem, fix, node, fatal=False)
        if gpu.mps_problem:
            yield Finding(
                "MPS",
                gpu.mps_problem,
                "see the log of the node's mps pod; it is retried by itself",
                node,
            )
    if status.mps.problem:
        yield Finding(
            "MPS",
            status.mps.problem,
            "check the node's mps pod, and the driver's MPS programs",
            node,
        )
    if status.hard_limits and status.hard_limits.problem:
        fix = f"MPS shares are only cooperative here; if that is not meant, mend the cause, {clear}"
        yield Finding("hard limits", status.hard_limits.problem, fix, node, fatal=False)
    if status.cgpu and status.cgpu.problem:
        yield Finding(
            "cGPU", status.cgpu.problem, f"make the runtime run the cGPU hook, {clear}", node
        )
    if status.cgpu and status.cgpu.restart_required:
        yield Finding(
            "cGPU", "the module did not take the chosen policy", "drain and reboot the node", node
        )


def controller_findings(leases: Sequence[Unparsed], now: datetime) -> Iterator[Finding]:
    renewals = [
        (lease.spec or {}).get("renewTime")
        for lease in leases
        if (lease.spec or {}).get("holderIdentity")
    ]
    if not any(
        (now - datetime.fromisoformat(at)).total_seconds() < _LEASE_SECONDS for at in renewals if at
    ):
        yield Finding(
            "controller", "no replica holds the lease", "check the controller's pods and their logs"
        )


async def _examine(session: Session) -> tuple[list[Finding], bool]:
    client = session.client
    version = json.loads(await client.transport.request("GET", "/version"))["gitVersion"]
    if parse_version(version) < (1, 34, 0):
        return [
            Finding(
                "Kubernetes version",
                f"{version} has no resource.k8s.io/v1",
                "upgrade to 1.34 or later",
            )
        ], False
    try:
        gpu_nodes = await session.gpu_nodes()
    except InputError:
        gpu_nodes = []
    leases, _ = await client.list(resources.LEASES, fields="metadata.name=gpu-dra-controller")
    nodes, _ = await client.list(resources.NODES, labels=session.flags.selector or "")
    slices, _ = await client.list(resources.SLICES, fields=f"spec.driver={names.DRIVER}")
    ours, by_node = (
        {gpu_node.key for gpu_node in gpu_nodes},
        {item.spec.node_name: [item] for item in slices},
    )
    known = ours | by_node.keys()
    with_gpus = [
        n
        for n in nodes
        if n.key in known or any(k.startswith(_GPU_LABELS) for k in n.metadata.labels)
    ]
    findings = [
        f
        for n in with_gpus or nodes
        for f in node_findings(n, by_node.get(n.key, ()), installed=n.key in ours)
    ]
    installed = bool(ours or any((lease.spec or {}).get("holderIdentity") for lease in leases))
    if installed:
        findings += controller_findings(leases, datetime.now(UTC))
        findings += (
            f for node in gpu_nodes for f in plugin_findings(node, published=node.key in by_node)
        )
    if installed and leases:
        # An earlier install may have left a Lease in another namespace.
        newest = max(leases, key=lambda lease: (lease.spec or {}).get("renewTime") or "")
        findings += await own_pods.examine(session, newest.metadata.namespace, gpu_nodes)
    scaling = await autoscalers.read(session, nodes, gpu_nodes, installed=installed)
    findings += autoscalers.findings(scaling, datetime.now(UTC))
    findings += await queues.examine(session) if installed else []
    if installed and not ours and not scaling.settings.scales_from_zero:
        findings.append(
            Finding(
                "driver root",
                "no node runs the plugin",
                "label the GPU nodes nvidia.com/gpu.present=true",
            )
        )
    return findings, installed


async def doctor(session: Session) -> int:
    findings, installed = await _examine(session)
    failed = int(any(finding.fatal for finding in findings))
    if text.structured(
        {"installed": installed, "findings": list(map(asdict, findings))}, session.flags.output
    ):
        return failed
    for check in _BEFORE_INSTALL + _AFTER_INSTALL * installed:
        alike: dict[tuple[str, str, bool], list[str]] = {}
        for finding in (finding for finding in findings if finding.check == check):
            alike.setdefault((finding.problem, finding.fix, finding.fatal), []).append(finding.node)
        if not alike:
            text.say(f"ok    {check}", "green")
        for (problem, fix, fatal), nodes in alike.items():
            where = some(nodes, 3)
            line = f"{check}: {problem}" + (f" (on {where})" if where else "")
            text.paragraph(line, "FAIL  " if fatal else "warn  ", "red" if fatal else "yellow")
            text.paragraph(fix, "      fix: ")
    if not installed:
        text.say("The driver is not installed; run this again once it is, for the nodes' checks.")
    return failed
