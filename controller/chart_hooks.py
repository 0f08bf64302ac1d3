"""The checks that the chart runs as pods: before removal, and for `helm test`."""

import argparse
import contextlib
from pathlib import Path

from controller.cache.watches import Watches
from controller.reconcilers.writes import Writes
from gpu_core import names
from gpu_core.api import autoscaler
from gpu_core.client import resources
from gpu_core.client.client import Client, connect
from gpu_core.client.errors import RefusedError
from gpu_core.runtime.clock import Clock


async def _in_use(client: Client, flags: argparse.Namespace) -> str | None:
    claims, _ = await client.list(resources.CLAIMS)
    if keys := [claim.key for claim in claims if claim.results_of(names.DRIVER)]:
        return (
            f"{len(keys)} claims still hold GPUs ({', '.join(keys[:5])}). Without the driver their pods "
            "could not end. Delete the pods that `kubectl gpu list` shows, then uninstall again; "
            "or use --no-hooks to remove the driver regardless. To keep the driver, run "
            f"`helm rollback {flags.rollback_to} --namespace {flags.namespace}`: until then Helm "
            "counts the release as uninstalling, and refuses to upgrade it."
        )
    pods, _ = await client.list(resources.PODS, fields="status.phase=Pending")
    writes = Writes(client, Watches(client), Clock())
    for pod in pods:
        await writes.let_through(pod, ())  # nobody would be left to lift our gate
    return None


async def _not_serving(client: Client, flags: argparse.Namespace) -> str | None:
    nodes, _ = await client.list(resources.GPU_NODES)
    published = {
        item.spec.node_name
        for item in (await client.list(resources.SLICES))[0]
        if item.spec.driver == names.DRIVER
    }
    problems = [
        f"{node.key}: {problem}"
        for node in nodes
        for problem in (
            node.status.problem,
            None if node.key in published else "no ResourceSlice",
            *(f"{check.problem}; {check.fix}" for check in node.status.failed_checks),
        )
        if problem
    ]
    settings = autoscaler.installed_with(await client.get(resources.CLASSES, names.GPU_CLASS))
    if not nodes and not settings.scales_from_zero:
        return "no node runs the plugin; check the chart's node.affinity and node.tolerations"
    print(f"{sum(len(node.status.gpus) for node in nodes)} GPUs on {len(nodes)} nodes")
    return "\n".join(problems) or None


async def _webhook_unreached(client: Client, flags: argparse.Namespace) -> str | None:
    """Sends a mistake as a dry run. The API server lets it pass if it cannot reach the webhook."""
    parameters = {"apiVersion": names.API_VERSION, "kind": "NoSuchParameters"}
    devices = {
        "requests": [{"name": "gpu", "exactly": {"deviceClassName": names.GPU_CLASS}}],
        "config": [{"opaque": {"driver": names.DRIVER, "parameters": parameters}}],
    }
    template = {
        "apiVersion": resources.TEMPLATES.api_version,
        "kind": "ResourceClaimTemplate",
        "metadata": {"generateName": "check-", "namespace": flags.namespace},
        "spec": {"spec": {"devices": devices}},
    }
    try:
        await client.try_creating(resources.TEMPLATES, template)
    except RefusedError as error:
        if parameters["kind"] not in str(error):
            raise
        print("the API server reaches the webhook")
        return None
    return (
        "the API server does not reach the webhook; let it through to the controller's pods on the "
        "port in the chart value webhook.port, or choose a port that is open"
    )


HOOKS = {
    "check-unused": _in_use,
    "check-serving": _not_serving,
    "check-webhook": _webhook_unreached,
}


async def run(flags: argparse.Namespace) -> str | None:
    """Runs the check that the flags name, and returns what is wrong."""
    async with connect("gpu-dra-controller", flags.kubeconfig) as client:
        problem = await HOOKS[flags.command](client, flags)
    if problem and (message_file := Path("/dev/termination-log")).exists():
        with contextlib.suppress(OSError):
            message_file.write_text(problem)
    return problem
