"""Two teams share one GPU, in a sandbox that is removed afterwards."""

import json
import tempfile
from pathlib import Path

from gpu_sandbox import lifecycle, sources
from gpu_sandbox.programs import progress
from gpu_sandbox.sandbox import Sandbox
from gpu_sandbox.stand_in import ANNOTATION

_PODS = (("team-a", "trainer"), ("team-b", "notebook"))


def _view(sandbox: Sandbox, namespace: str, pod: str) -> str:
    if sandbox.isolated:
        script = "nvidia-smi -L; env | grep ^CUDA_MPS | sort"
        return sandbox.run("kubectl", "exec", "-n", namespace, pod, "--", "sh", "-c", script)
    annotation = sandbox.get("pod", "-n", namespace, pod)["metadata"]["annotations"][ANNOTATION]
    (given,) = json.loads(annotation).values()
    variables = [f"{name}={value}" for name, value in sorted(given["env"].items()) if "MPS" in name]
    return "\n".join([" ".join(given["devices"]), *variables, ""])


def run() -> None:
    with tempfile.TemporaryDirectory(prefix="gpu-sandbox-demo-") as folder:
        sandbox = lifecycle.up(Path(folder), lifecycle.Options(gpus="a100-40gb:1"))
        try:
            progress("applying examples/mps-two-teams.yaml")
            sandbox.run("kubectl", "apply", "-f", sources.ROOT / "examples/mps-two-teams.yaml")
            for namespace, pod in _PODS:
                sandbox.run(
                    "kubectl",
                    "wait",
                    "--for=condition=Ready",
                    "--timeout=2m",
                    "-n",
                    namespace,
                    f"pod/{pod}",
                )
                print(f"\n{namespace}/{pod} sees:\n{_view(sandbox, namespace, pod)}", end="")
            print(
                f"\n$ kubectl gpu list\n{sandbox.run('kubectl', 'gpu', 'list', '-A')}", flush=True
            )
        finally:
            progress("cleaning up")
            lifecycle.down(Path(folder))
