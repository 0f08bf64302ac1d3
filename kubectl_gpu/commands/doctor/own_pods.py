"""Checks the driver's own pods: that the API server reaches them, and that upgrades have ended."""

from collections.abc import Sequence

from gpu_core import names
from gpu_core.api.inventory import GpuNode
from gpu_core.client import resources, usage
from gpu_core.client.decoding import decode
from gpu_core.client.errors import KubeError
from gpu_core.k8s.pod import Pod
from kubectl_gpu.commands.doctor.finding import Finding
from kubectl_gpu.session import Session

WEBHOOK, USAGE, ROOM = CHECKS = ("webhook", "usage", "room for plugins")
_PLUGIN = ("app.kubernetes.io/component", "plugin")


async def _webhook(session: Session, namespace: str) -> list[Finding]:
    """Creates a pod that asks for a GPU as a dry run, and sees whether it is given a claim."""
    metadata = {"generateName": "doctor-", "namespace": namespace, "annotations": {names.GPU: "1"}}
    spec = {"containers": [{"name": "main", "image": "never-pulled"}]}
    pod = {"kind": "Pod", "metadata": metadata, "spec": spec}
    fix = (
        "let the API server through to the controller's pods on the port in the chart value "
        "webhook.port; a private GKE cluster allows 10250"
    )
    try:
        answer = await session.client.try_creating(resources.PODS, pod)
    except KubeError as error:
        if "failed calling webhook" in str(error) and names.GROUP in str(error):
            return [Finding(WEBHOOK, f"the API server cannot reach it: {error}", fix)]
        if "webhook, which is off" in str(error):
            fix = "if that is not meant, set the chart value webhook.enabled"
            return [Finding(WEBHOOK, "it is turned off", fix, fatal=False)]
        fix = f"run this as someone who may create pods in {namespace}, or run `helm test`"
        return [Finding(WEBHOOK, f"it was not checked: {error}", fix, fatal=False)]
    if decode(Pod, answer).spec.resource_claims:
        return []
    fix = "run `helm upgrade`, which puts the driver's MutatingWebhookConfiguration back"
    return [Finding(WEBHOOK, "a pod that asks for a GPU is admitted without one", fix)]


async def _usage(session: Session, gpu_nodes: Sequence[GpuNode]) -> list[Finding]:
    """Checks that use can be read. One node is tried, as a firewall's rule is the same for all."""
    node = next((node for node in gpu_nodes if node.status.usage_path), None)
    if node is None or (cause := (await usage.ask(session.client, node)).problem) is None:
        return []
    fix = "let the API server through to the plugin's pods on port 8080"
    if cause == usage.NO_RIGHT:
        fix = "ask for that right, or run this as an administrator"
    problem = f"`top` and the console will show no use: {cause}"
    return [Finding(USAGE, problem, fix, node.key, fatal=False)]


def _waits(pod: Pod) -> Finding | None:
    if names.OUTDATED_LABEL in pod.metadata.labels:
        problem = "the MPS pod is outdated, and is replaced once no claim uses it"
        fix = "to hurry that, run `kubectl gpu drain NODE`, and then `kubectl gpu uncordon NODE`"
        return Finding("MPS", problem, fix, pod.spec.node_name, fatal=False)
    scheduled = pod.condition("PodScheduled")
    if _PLUGIN in pod.metadata.labels.items() and scheduled and scheduled.status == "False":
        problem = f"the plugin pod {pod.metadata.name} has no room, and preempts nothing"
        return Finding(ROOM, problem, "end a pod on its node, or lower plugin.resources")
    return None


async def examine(session: Session, namespace: str, gpu_nodes: Sequence[GpuNode]) -> list[Finding]:
    """Runs these checks. `namespace` is the driver's."""
    pods = await session.visible(resources.PODS, namespace)
    return [
        *await _webhook(session, namespace),
        *await _usage(session, gpu_nodes),
        *filter(None, map(_waits, pods)),
    ]
