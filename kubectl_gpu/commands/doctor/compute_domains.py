"""NVIDIA's DRA driver can run beside this one for its ComputeDomains, and for nothing else."""

from collections.abc import Iterator, Sequence

from gpu_core import names
from gpu_core.client import resources
from gpu_core.client.resources import Resource
from gpu_core.k8s.objects import KubeObject, Node, Slice, Unparsed
from kubectl_gpu.commands.doctor.finding import Finding
from kubectl_gpu.session import Session

CHECK = "NVIDIA's DRA driver"
_GPU_PLUGIN = "gpu-kubelet-plugin"


class _Hooks(KubeObject):
    webhooks: tuple[dict[str, object], ...] | None = None


_VALIDATING = Resource("admissionregistration.k8s.io/v1", "validatingwebhookconfigurations", _Hooks)


def _runs_gpu_plugin(daemon_set: Unparsed) -> bool:
    containers = daemon_set.spec["template"]["spec"]["containers"]
    words = (word for c in containers for word in (*c.get("command", ()), *c.get("args", ())))
    return any(_GPU_PLUGIN in word for word in words)


def _findings(
    daemon_sets: Sequence[Unparsed],
    configurations: Sequence[_Hooks],
    slices: Sequence[Slice],
    nodes: Sequence[Node],
) -> Iterator[Finding]:
    for found in filter(_runs_gpu_plugin, daemon_sets):
        problem = f"DaemonSet {found.key} runs its GPU plugin, which also is {names.DRIVER}"
        yield Finding(CHECK, problem, "set resources.gpus.enabled=false in its chart")
    for hooks in configurations:
        if any(hook.get("name") == names.DRIVER for hook in hooks.webhooks or ()):
            problem = f"its webhook {hooks.key} refuses every claim with this driver's parameters"
            yield Finding(CHECK, problem, "set webhook.enabled=false in its chart")
    with_channels = {item.spec.node_name for item in slices}
    for node in nodes:
        if node.key in with_channels and names.GFD_CLIQUE not in node.metadata.labels:
            problem = f"with no label {names.GFD_CLIQUE}, gangs are not kept in an NVLink domain"
            fix = "if NVLink joins the node to others, run GPU Feature Discovery, which sets it"
            yield Finding(CHECK, problem, fix, node.key, fatal=False)


async def examine(session: Session, nodes: Sequence[Node]) -> list[Finding]:
    of_driver = f"spec.driver={names.COMPUTE_DOMAIN_DRIVER}"
    slices, _ = await session.client.list(resources.SLICES, fields=of_driver)
    daemon_sets = await session.visible(resources.DAEMON_SETS)
    return list(_findings(daemon_sets, await session.visible(_VALIDATING), slices, nodes))
