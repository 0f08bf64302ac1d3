"""`kubectl gpu doctor`: checks a cluster, before or after the driver is installed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime

from gpu_core import VERSION, names
from gpu_core.api import resource_names
from gpu_core.api.budget import BudgetStatus
from gpu_core.api.inventory import Gpu, GpuNode
from gpu_core.client import resources
from gpu_core.client.errors import KubeError
from gpu_core.k8s.model import InputError, some
from gpu_core.k8s.objects import Node, Slice, Unparsed
from gpu_core.k8s.version import parse_version
from kubectl_gpu import text
from kubectl_gpu.commands.doctor import autoscalers, compute_domains, own_pods, queues
from kubectl_gpu.commands.doctor.bundle import Bundle
from kubectl_gpu.commands.doctor.finding import Finding
from kubectl_gpu.reading.controller import is_down
from kubectl_gpu.session import Session
from kubectl_gpu.views.gpus import describe_unowned

_BEFORE_INSTALL = (
    "Kubernetes version",
    "CDI",
    "rival drivers",
    compute_domains.CHECK,
    autoscalers.CHECK,
)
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
    "budgets",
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


@dataclass
class _Examination:
    findings: list[Finding]
    installed: bool = False
    absent: dict[str, str] = field(default_factory=dict)
    """The checks that have nothing to look at, each with the reason."""


def _of_node(node: Node, slices: Sequence[Slice], *, installed: bool) -> Iterator[Finding]:
    name, _, version = node.status.node_info.container_runtime_version.partition("://")
    found = parse_version(version.partition("~")[0]) if version[:1].isdigit() else (0, 0, 0)
    if name == "docker" or (name == "containerd" and found < (1, 7, 2)):
        fix = "use containerd 1.7.2 or later, or CRI-O"
        yield Finding("CDI", f"{name} {version} has no CDI", fix)
    elif name == "containerd" and found < (2, 0, 0) and not installed:
        fix = "make sure that its configuration has enable_cdi = true"
        yield Finding("CDI", "containerd 1.7 has CDI off by default", fix, fatal=False)
    if parse_version(node.status.node_info.kubelet_version or "0") < (1, 34, 0):
        yield Finding("Kubernetes version", "the kubelet is older than 1.34", "upgrade the node")
    for resource, amount in node.status.allocatable.items():
        if resource_names.is_gpu_resource(resource) and amount != "0":
            fix = "remove that device plugin from the node, or both will hand out the same GPUs"
            yield Finding("rival drivers", f"a device plugin offers {resource}", fix)
    if slices and not installed:
        fix = "uninstall NVIDIA's DRA driver, or set resources.gpus.enabled=false in its chart"
        yield Finding("rival drivers", f"another DRA driver publishes {names.DRIVER}", fix)


def _of_gpu(gpu: Gpu) -> Iterator[Finding]:
    if gpu.problem:
        fix = "drain it, and reset it or reboot"
        yield Finding("GPU health", f"GPU {gpu.index}: {gpu.problem}", fix)
    if gpu.unowned_mib:
        problem = f"GPU {gpu.index}: {describe_unowned(gpu)}"
        fix = "it counts as taken; `kubectl gpu top` gives their pids"
        yield Finding("unowned memory", problem, fix, fatal=False)
    if gpu.mps_problem:
        fix = "see the log of the node's mps pod; it is retried by itself"
        yield Finding("MPS", gpu.mps_problem, fix)


def _of_plugin(gpu_node: GpuNode, *, published: bool) -> Iterator[Finding]:
    status, clear = gpu_node.status, "then run `kubectl gpu uncordon NODE --clear-faults`"
    yield from (Finding(check.name, check.problem, check.fix) for check in status.failed_checks)
    if not published and all(check.name != "kubelet root" for check in status.failed_checks):
        fix = "see the plugin pod's log"
        yield Finding("kubelet root", "the plugin publishes no ResourceSlice", fix)
    if gpu_node.spec.maintenance:
        fix = "run `kubectl gpu uncordon NODE` when the work is done"
        yield Finding("GPU health", "the node is in maintenance", fix, fatal=False)
    elif status.problem and all(check.problem != status.problem for check in status.failed_checks):
        fix = "install the GPU driver, or set the chart value driverRoot"
        yield Finding("driver root", status.problem, fix)
    for gpu in status.gpus:
        yield from _of_gpu(gpu)
    if status.mps.problem:
        fix = "check the node's mps pod, and the driver's MPS programs"
        yield Finding("MPS", status.mps.problem, fix)
    if status.hard_limits and status.hard_limits.problem:
        fix = f"MPS shares are only cooperative here; if that is not meant, mend the cause, {clear}"
        yield Finding("hard limits", status.hard_limits.problem, fix, fatal=False)
    if status.suspending and status.suspending.failed:
        fix = f"pods on those GPUs are evicted instead of suspended; mend the cause, {clear}"
        yield Finding("suspending", status.suspending.problem or "", fix, fatal=False)
    if status.cgpu and status.cgpu.problem:
        yield Finding("cGPU", status.cgpu.problem, f"make the runtime run the cGPU hook, {clear}")
    if status.cgpu and status.cgpu.restart_required:
        fix = "drain and reboot the node"
        yield Finding("cGPU", "the module did not take the chosen policy", fix)


def _of_controller(leases: Sequence[Unparsed], now: datetime) -> Iterator[Finding]:
    if all(is_down(lease, now) for lease in leases):
        fix = "check the controller's pods and their logs"
        yield Finding("controller", "no replica holds the lease", fix)


def _of_budgets(budgets: Sequence[Unparsed]) -> Iterator[Finding]:
    """By the controller's own conditions. Overcommitted budgets all say the same."""
    by_message: dict[str, list[str]] = {}
    for item in budgets:
        for condition in BudgetStatus.model_validate(item.status or {}).conditions:
            if condition.status == "False":
                by_message.setdefault(condition.message, []).append(item.key)
    for message, keys in by_message.items():
        fix = "`kubectl gpu budget` shows all the teams"
        yield Finding("budgets", f"{some(keys, 3)}: {message}", fix, fatal=False)


def _absent_on(gpu_nodes: Sequence[GpuNode]) -> dict[str, str]:
    absent = {}
    if not any(gpu.hard_limits for node in gpu_nodes for gpu in node.status.gpus):
        absent["hard limits"] = "no node offers them, so MPS's memory limits are cooperative"
    if not any(node.status.cgpu for node in gpu_nodes):
        absent["cGPU"] = "no node has the module"
    return absent


async def _examine(session: Session) -> _Examination:
    client = session.client
    version = json.loads(await client.transport.request("GET", "/version"))["gitVersion"]
    if parse_version(version) < (1, 34, 0):
        problem = f"{version} has no resource.k8s.io/v1"
        return _Examination([Finding("Kubernetes version", problem, "upgrade to 1.34 or later")])
    try:
        gpu_nodes = await session.gpu_nodes()
    except InputError:
        gpu_nodes = []
    leases, _ = await client.list(resources.LEASES, fields=f"metadata.name={names.CONTROLLER}")
    nodes, _ = await client.list(resources.NODES, labels=session.flags.selector or "")
    slices, _ = await client.list(resources.SLICES, fields=f"spec.driver={names.DRIVER}")
    ours = {gpu_node.key for gpu_node in gpu_nodes}
    by_node = {item.spec.node_name: [item] for item in slices}
    known = ours | by_node.keys()
    with_gpus = [
        n
        for n in nodes
        if n.key in known or any(k.startswith(_GPU_LABELS) for k in n.metadata.labels)
    ]
    findings = [
        replace(f, node=n.key)
        for n in with_gpus or nodes
        for f in _of_node(n, by_node.get(n.key, ()), installed=n.key in ours)
    ]
    installed = bool(ours or any((lease.spec or {}).get("holderIdentity") for lease in leases))
    if installed:
        findings += _of_controller(leases, datetime.now(UTC))
        for n in gpu_nodes:
            findings += (replace(f, node=n.key) for f in _of_plugin(n, published=n.key in by_node))
    if installed and leases:
        # An earlier install may have left a Lease in another namespace.
        newest = max(leases, key=lambda lease: (lease.spec or {}).get("renewTime") or "")
        findings += await own_pods.examine(session, newest.metadata.namespace, gpu_nodes)
    findings += await compute_domains.examine(session, nodes)
    scaling = await autoscalers.read(session, nodes, gpu_nodes, installed=installed)
    findings += autoscalers.findings(scaling, datetime.now(UTC))
    absent = {} if scaling.has_autoscaler else {autoscalers.CHECK: "none was found"}
    if installed:
        budgets, of_kueue = await session.visible(resources.BUDGETS), await queues.examine(session)
        findings += [*_of_budgets(budgets), *(of_kueue or ())]
        absent |= _absent_on(gpu_nodes)
        absent |= {} if budgets else {"budgets": "there is no GpuBudget"}
        absent |= {queues.CHECK: "it has no queue here"} if of_kueue is None else {}
    if installed and not ours and not scaling.settings.scales_from_zero:
        fix = "label the GPU nodes nvidia.com/gpu.present=true"
        findings.append(Finding("driver root", "no node runs the plugin", fix))
    return _Examination(findings, installed, absent)


def _show(found: _Examination) -> None:
    findings, installed = found.findings, found.installed
    checks = _BEFORE_INSTALL + (_AFTER_INSTALL if installed else ())
    # No finding on suspending may mean that it was never tried, so it has no line that says "ok".
    for check in dict.fromkeys([*checks, *(finding.check for finding in findings)]):
        alike: dict[Finding, list[str]] = {}
        for finding in (finding for finding in findings if finding.check == check):
            alike.setdefault(replace(finding, node=""), []).append(finding.node)
        if not alike and check in found.absent:
            text.paragraph(f"{check}: {found.absent[check]}", "none  ")
        elif not alike:
            text.say(f"ok    {check}", "green")
        for finding, nodes in alike.items():
            where = some(nodes, 3)
            line = f"{check}: {finding.problem}" + (f" (on {where})" if where else "")
            text.paragraph(line, *(("FAIL  ", "red") if finding.fatal else ("warn  ", "yellow")))
            text.paragraph(finding.fix, "      fix: ")
    if not installed:
        text.say("The driver is not installed; run this again once it is, for the nodes' checks.")


async def _write_bundle(session: Session, data: object, findings: Sequence[Finding]) -> None:
    bundle, file = Bundle(session), session.flags.bundle
    bundle.add("doctor", {"client": VERSION, "result": data})
    await bundle.collect({finding.node for finding in findings if finding.node})
    bundle.write(file)
    lacking = (
        f" It lacks {len(bundle.missing)} parts; see its missing.txt." if bundle.missing else ""
    )
    text.note(f"Wrote {file}. It names nodes, namespaces and pods, and has no secret.{lacking}")


async def doctor(session: Session) -> int:
    try:
        found = await _examine(session)
    except KubeError as error:
        if not session.flags.bundle:
            raise
        # A cluster that cannot be examined is the one that a report is about.
        text.warn(f"the checks did not finish: {error}")
        await _write_bundle(session, str(error), ())
        return 1
    data = {"installed": found.installed, "findings": list(map(asdict, found.findings))}
    if not text.structured(data | {"absent": found.absent}, session.flags.output):
        _show(found)
    if session.flags.bundle:
        await _write_bundle(session, data, found.findings)
    return int(any(finding.fatal for finding in found.findings))
