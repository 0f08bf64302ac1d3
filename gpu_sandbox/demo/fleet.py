"""Four teams on twelve GPUs, left running with the console."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from gpu_core import names
from gpu_sandbox import faults, lifecycle
from gpu_sandbox.demo import activity
from gpu_sandbox.loads import LOAD
from gpu_sandbox.programs import progress
from gpu_sandbox.sandbox import Sandbox

Json = dict[str, Any]

# The stand-in kubelet keeps the sandbox on this machine's loopback, where a browser can reach it.
_OPTIONS = lifecycle.Options(
    gpus="h100:2,a100-40gb:1,l4:1",
    driver="580.65.06",
    nodes=3,
    stand_in=True,
)


def _team(name: str, **spec: object) -> list[Json]:
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
    budget = {"apiVersion": names.API_VERSION, "kind": "GpuBudget", "metadata": {"name": name}}
    return [namespace, budget | {"spec": {"namespaces": [name], **spec}}]


def _workload(key: str, replicas: int, size: str, load: str = "", **annotations: str) -> Json:
    """One workload's manifest. `load` is what each pod pretends to use."""
    namespace, _, name = key.partition("/")
    notes = {names.GPU: size, **({LOAD: load} if load else {}), **annotations}
    template = {
        "metadata": {"labels": {"app": name}, "annotations": notes},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "main", "image": "busybox:1.37"}],
        },
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": name}},
            "template": template,
        },
    }


_TEAMS = [
    *_team("vision", guaranteed={"memory": "200Gi"}, weight=2),
    *_team("speech", guaranteed={"memory": "80Gi"}, limit={"memory": "120Gi"}),
    *_team("research", guaranteed={"memory": "120Gi"}, limit={"memory": "400Gi"}),
    *_team("students", guaranteed={"memory": "24Gi"}, idle={"after": "10s"}, suspend=True),
]
# Only one L4 is in service, so the idle notebook is suspended when `detect` comes to wait for it.
_ON_THE_L4 = {names.GPU_TYPE: "nvidia-l4"}
_NOTEBOOK = _workload("students/notebook", 1, "1", "4000,0", **_ON_THE_L4)
# Each group runs before the next is applied, so that the large ones find room.
_RUNNING = [
    [_NOTEBOOK, _workload("research/finetune", 1, "3g.40gb", "30000,40")],
    [_workload("vision/ocr", 3, "1g.10gb", "7000,10")],
    [
        _workload("vision/train", 2, "100%,70Gi", "62000,90"),
        # These two have their GPUs to themselves, since a busy MPS neighbour would hide their waste.
        _workload("vision/embed", 1, "100%,48Gi", "5000,8"),
        _workload("research/notebook-a", 1, "100%,40Gi", "9000,0"),
    ],
    [
        _workload("speech/transcribe", 4, "30%,10Gi", "8000,45"),
        _workload("vision/detect", 3, "25%,7Gi", "6500,40", **_ON_THE_L4),
        _workload("research/notebook-b", 1, "40%,16Gi"),
        _workload(activity.SCALED, 3, "20%,6Gi", "4500,30"),
    ],
]
_WAITING = [
    _workload("research/pretrain", 2, "100%,70Gi", "64000,95", **{names.GANG_SIZE: "2"}),
    _workload("speech/large-model", 1, "100%,70Gi", "60000,80"),
]


def _apply(sandbox: Sandbox, items: list[Json]) -> None:
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    sandbox.run("kubectl", "apply", "-f-", stdin=listed)


def _populate(sandbox: Sandbox) -> None:
    faults.inject(sandbox, "node-3", 3, "xid", "79")
    sandbox.run("kubectl", "gpu", "cordon", "node-2/3", "--reason=its fan is to be replaced")
    for node in sandbox.nodes:
        sandbox.machine(node).set_node(jitters=True)
    _apply(sandbox, _TEAMS)
    sandbox.launch("activity", [sys.executable, "-m", activity.__name__, sandbox.folder])

    def all_run() -> bool:
        deployments = sandbox.get("deployments", "--all-namespaces")["items"]
        return all(deployment["status"].get("readyReplicas") for deployment in deployments)

    def can_suspend() -> bool:
        offer = sandbox.get("gpunode", "node-1")["status"].get("suspending", {})
        return sandbox.machine("node-1").gpus()[3]["uuid"] in offer.get("proved", ())

    sandbox.wait_for("the proof of suspending", can_suspend, log="plugin-node-1")
    for group in _RUNNING:
        _apply(sandbox, group)
        sandbox.wait_for("the teams' pods", all_run, log="controller")
    _apply(sandbox, _WAITING)


def _serve_console(sandbox: Sandbox) -> str:
    program, log = (
        Path(sys.executable).with_name("kubectl-gpu"),
        sandbox.folder / "logs/console.log",
    )
    sandbox.launch("console", [program, "ui", "--no-open", f"--kubeconfig={sandbox.kubeconfig}"])

    def address() -> str:
        found = re.match(r"(http://\S+)\n", log.read_text())
        return found[1] if found else ""

    return sandbox.wait_for("the console", address, log="console")


def run(folder: Path) -> None:
    sandbox = lifecycle.up(folder, _OPTIONS)
    try:
        progress("starting the workloads of four teams")
        _populate(sandbox)
        (sandbox.folder / "logs/console.log").touch(mode=0o600)  # it will hold the token
        address = _serve_console(sandbox)
    except BaseException:
        lifecycle.down(folder)
        raise
    progress("the console is at this address, until you run `gpu-sandbox down`:")
    print(address)
