"""Puts the driver into a sandbox from its chart: as pods, or as plain processes.

Either way the chart decides the flags, and each process runs under its own service account.
"""

import base64
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from gpu_sandbox import control_plane, driver_image, programs, proxies, real_node, sources
from gpu_sandbox.sandbox import Sandbox

Json = dict[str, Any]

METRICS_TOKEN = "gpu-sandbox"
"""What a scraper sends to the driver's processes. Pods get theirs from the chart's Secret."""

_COMPONENT = "app.kubernetes.io/component"
_PROCESS_KINDS = ("Deployment", "DaemonSet")
_NEEDS_PODS = (*_PROCESS_KINDS, "Service", "PodDisruptionBudget")


def values_file(sandbox: Sandbox) -> Path:
    """What points the chart at the simulated hardware."""
    values: Json = {}
    if sandbox.nodes:
        machine = sandbox.machine()
        folder = str(machine.folder)
        by_hand = {"key": "gpu-sandbox/kubelet", "operator": "DoesNotExist"}
        required = {"nodeSelectorTerms": [{"matchExpressions": [by_hand]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
        repository, _, tag = driver_image.NAME.rpartition(":")
        values = {
            "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
            "driverRoot": str(machine.driver_root),
            "cgpu": {"hook": str(machine.cgpu_hook)},
            "controller": {"affinity": affinity},
            "node": {
                "affinity": affinity,
                "extraEnv": [
                    {"name": name, "value": value} for name, value in machine.environment.items()
                ],
                "extraVolumes": [{"name": "hardware", "hostPath": {"path": folder}}],
                "extraVolumeMounts": [{"name": "hardware", "mountPath": folder}],
            },
            "plugin": {"extraArgs": machine.plugin_flags()},
        }
    file = sandbox.folder / "values.json"
    file.write_text(json.dumps(values))
    return file


def _helm_arguments(sandbox: Sandbox, chart: Path, settings: Sequence[str]) -> list[str | Path]:
    where = [f"--namespace={sandbox.namespace}", f"--values={values_file(sandbox)}"]
    # Helm's plain form cannot say a map, and takes "true" in a label for a boolean.
    values = (f"--set-json={s}" if '={"' in s else f"--set={s}" for s in settings)
    return [sandbox.release, chart, *where, *values]


def render(sandbox: Sandbox, settings: Sequence[str]) -> list[Json]:
    helm, version = programs.packaged() / "helm", f"--kube-version={sandbox.kubernetes.version}"
    text = programs.run(
        [
            helm,
            "template",
            "--no-hooks",
            version,
            *_helm_arguments(sandbox, sources.CHART, settings),
        ]
    )
    return [document for document in YAML(typ="safe").load_all(text) if document]


def _pod_spec(documents: list[Json], component: str) -> Json:
    workloads = (d for d in documents if d["kind"] in _PROCESS_KINDS)
    found = next(d for d in workloads if d["metadata"]["labels"][_COMPONENT] == component)
    return dict(found["spec"]["template"]["spec"])


def _launch(sandbox: Sandbox, name: str, spec: Json, flags: Json, node: str | None = None) -> None:
    """Runs a pod's program as a process. Our flags come last, and replace its paths and ports."""
    container = spec["containers"][0]
    program = Path(sys.executable).with_name(container["command"][0])
    if spec.get("automountServiceAccountToken") is not False:
        bound = ["--bound-object-kind=Node", f"--bound-object-name={node}"] if node else []
        account = [
            spec["serviceAccountName"],
            f"--namespace={sandbox.namespace}",
            "--duration=720h",
        ]
        token = sandbox.run("kubectl", "create", "token", *account, *bound).strip()
        flags = {**flags, "kubeconfig": control_plane.kubeconfig_for(sandbox, name, token)}
    host = sandbox.address
    if sandbox.isolated and not node:
        host = "0.0.0.0"  # within the sandbox's own network, where the API server needs the node's address
    flags = {**flags, "http-address": f"{host}:{control_plane.port(sandbox, name)}"}
    flags["metrics-token-file"] = token_file = sandbox.folder / "tls/metrics-token"
    if not token_file.exists():
        token_file.write_text(METRICS_TOKEN)
    arguments = [*container["args"], *(f"--{flag}={value}" for flag, value in flags.items())]
    sandbox.launch(name, [program, *arguments], sandbox.machine(node).environment if node else None)


def launch_controller(sandbox: Sandbox, documents: list[Json], name: str = "controller") -> None:
    flags: Json = {"namespace": sandbox.namespace, "identity": name}
    # The hooks call this process by its address, which only the sandbox's certificate has.
    flags["certificate-secret"] = ""
    if any(document["kind"] == "MutatingWebhookConfiguration" for document in documents):
        address = f"127.0.0.1:{control_plane.port(sandbox, f'{name}-webhook')}"
        flags |= {"webhook-address": address, "tls-dir": sandbox.folder / "tls"}
    _launch(sandbox, name, _pod_spec(documents, "controller"), flags)


def _driver_roots(sandbox: Sandbox, node: str) -> Json:
    root = sandbox.machine(node).driver_root
    return {"driver-root": root, "host-driver-root": root}


def launch_plugin(
    sandbox: Sandbox,
    documents: list[Json],
    node: str,
    overrides: Json | None = None,
    name: str = "",
) -> None:
    """Starts a node's plugin. Under a `name` of its own, it runs beside the usual one."""
    machine, name = sandbox.machine(node), name or f"plugin-{node}"
    flags = {**_driver_roots(sandbox, node), **sandbox.node_paths(node)}
    flags |= {"node-name": node, "host-root": "/", "cgpu-hook": machine.cgpu_hook}
    flags |= {"proc-root": machine.proc_root, "sys-root": machine.sys_root}
    flags["usage-path"] = f"/api/v1/nodes/{node}:{control_plane.port(sandbox, name)}/proxy/usage"
    _launch(sandbox, name, _pod_spec(documents, "plugin"), flags | (overrides or {}), node)


def launch_on_node(
    sandbox: Sandbox, documents: list[Json], node: str, overrides: Json | None = None
) -> None:
    flags = _driver_roots(sandbox, node)
    flags |= {
        "private-shm": json.dumps(sandbox.isolated),
        "mps-dir": sandbox.node_paths(node)["mps-dir"],
    }
    _launch(sandbox, f"mps-{node}", _pod_spec(documents, "mps"), flags, node)
    launch_plugin(sandbox, documents, node, overrides)


def apply_without_pods(sandbox: Sandbox, documents: list[Json]) -> None:
    authority = base64.b64encode((sandbox.folder / "tls/tls.crt").read_bytes()).decode()
    address = f"https://127.0.0.1:{control_plane.port(sandbox, 'controller-webhook')}"
    items = json.loads(json.dumps([d for d in documents if d["kind"] not in _NEEDS_PODS]))
    for webhook in (hook for item in items for hook in item.get("webhooks", ())):
        webhook["clientConfig"] = {
            "url": address + webhook["clientConfig"]["service"]["path"],
            "caBundle": authority,
        }
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": sandbox.namespace}}
    proxying = proxies.objects_for(sandbox, documents)
    listed = json.dumps(
        {"apiVersion": "v1", "kind": "List", "items": [namespace, *items, *proxying]}
    )
    sandbox.run(
        "kubectl",
        "apply",
        "--server-side",
        "--force-conflicts",
        "--validate=false",
        "-f-",
        stdin=listed,
    )
    proxies.mark_ready(sandbox)


def helm_install(sandbox: Sandbox, chart: Path, settings: Sequence[str], archive: Path) -> None:
    real_node.ctr(sandbox, "images", "import", archive)
    options = ("--install", "--create-namespace", "--wait", "--timeout=3m")
    sandbox.run("helm", "upgrade", *options, *_helm_arguments(sandbox, chart, settings))
