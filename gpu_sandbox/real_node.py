"""The first node: a real kubelet and containerd."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gpu_sandbox import images, isolation, programs
from gpu_sandbox.errors import SandboxError
from gpu_sandbox.sandbox import Sandbox

_CONTAINERD = """
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
enable_cdi = true
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {cni}
conf_dir = "/run/cni-config"
"""
_BASE_SPEC = """
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = {path}
"""
_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "pods0",
            "isGateway": True,
            "ipam": {
                "type": "host-local",
                "subnet": "10.244.0.0/16",
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }
    ],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    # Open, but only inside the sandbox's own network.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "failCgroupV1": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "evictionHard": {},
    "imageGCHighThresholdPercent": 100,
    "resolvConf": "",
    # Nothing answers there. With no address, every pod would get a Warning.
    "clusterDNS": ["127.0.0.1"],
    "volumePluginDir": "/var/lib/kubelet-volume-plugins",
    "crashLoopBackOff": {"maxContainerRestartPeriod": "2s"},
}
# By minor release. Later ones have these features on, and refuse to have some turned off.
_KUBELET_GATES = {
    34: [
        "InPlacePodVerticalScaling=false",  # without cgroups per pod, churn makes it panic
        "KubeletCrashLoopBackOffMax=true",
        "ResourceHealthStatus=true",
    ],
    35: ["ResourceHealthStatus=true"],
}


def ctr(sandbox: Sandbox, *arguments: str | Path) -> str:
    return sandbox.run(programs.node_runtime() / "usr/bin/ctr", "--namespace=k8s.io", *arguments)


def serve_workload_image(sandbox: Sandbox, names: Sequence[str]) -> None:
    archive = sandbox.folder / "cache/workload.tar"
    archive.write_bytes(images.workload_archive(programs.node_runtime() / "usr/bin/busybox", names))
    ctr(sandbox, "images", "import", archive)


def _with_simulated_cuda(sandbox: Sandbox) -> str:
    """The settings that let Python in any container load the simulated libcuda, as a selftest does."""
    machine, path = sandbox.machine(), sandbox.runtime / "base-spec.json"
    spec = json.loads(ctr(sandbox, "oci", "spec"))
    spec["process"]["env"] = [f"{name}={value}" for name, value in machine.environment.items()]
    folder = str(machine.folder)
    spec["mounts"].append({"source": folder, "destination": folder, "options": ["rbind", "rw"]})
    # containerd leaves these out of its own default, and the kubelet gives each container its own.
    del spec["process"]["rlimits"], spec["linux"]["maskedPaths"], spec["linux"]["readonlyPaths"]
    sandbox.outside(path).write_text(json.dumps(spec))
    return _BASE_SPEC.format(path=json.dumps(str(path)))


def start_runtime(sandbox: Sandbox) -> None:
    runtime, config = programs.node_runtime(), sandbox.runtime / "containerd.toml"
    cni = json.dumps(str(runtime / "usr/lib/cni"))
    settings = _CONTAINERD.format(pause=images.PAUSE, cni=cni)
    # Only with the driver's image is there a container that has Python.
    sandbox.outside(config).write_text(
        settings + (_with_simulated_cuda(sandbox) if sandbox.helm else "")
    )
    (networks := sandbox.outside(Path("/run/cni-config"))).mkdir()
    (networks / "pods.conflist").write_text(json.dumps(_NETWORK))
    sandbox.outside(Path("/run/cdi")).mkdir()
    path = f"{runtime / 'usr/bin'}:{programs.packaged()}:{os.environ.get('PATH', os.defpath)}"
    sandbox.launch(
        "containerd", [runtime / "usr/bin/containerd", f"--config={config}"], {"PATH": path}
    )
    sandbox.wait_for("containerd", lambda: ctr(sandbox, "version"), log="containerd")
    serve_workload_image(sandbox, images.DEFAULT_NAMES)


def start_kubelet(sandbox: Sandbox, root: Path = Path("/var/lib/kubelet")) -> None:
    config = sandbox.runtime / "kubelet.json"
    sandbox.outside(config).write_text(json.dumps(_KUBELET))
    gates = [*_KUBELET_GATES.get(sandbox.kubernetes.minor, ()), *sandbox.gates]
    sandbox.launch(
        f"kubelet-{sandbox.nodes[0]}",
        [
            sandbox.kubernetes.program("kubelet"),
            f"--config={config}",
            f"--feature-gates={','.join(gates)}",
            f"--root-dir={root}",
            f"--kubeconfig={sandbox.folder}/tls/kubelet.kubeconfig",
            f"--hostname-override={sandbox.nodes[0]}",
            f"--node-ip={isolation.NODE_ADDRESS}",
        ],
    )


def start_loads(sandbox: Sandbox) -> None:
    """Has a process follow the pods' loads, as a stand-in kubelet does by itself."""
    node = sandbox.nodes[0]
    arguments: list[str | Path] = [sandbox.kubeconfig, node, sandbox.machine(node).folder]
    sandbox.launch(f"loads-{node}", [sys.executable, "-m", "gpu_sandbox.loads", *arguments])


def kill_containers(sandbox: Sandbox) -> None:
    for task in ctr(sandbox, "tasks", "list", "--quiet").split():
        # A container's processes go with its pod's, so it may be gone already.
        with contextlib.suppress(SandboxError):
            ctr(sandbox, "tasks", "kill", "--all", "--signal=KILL", task)
