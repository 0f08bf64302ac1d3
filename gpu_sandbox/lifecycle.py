"""Bringing a sandbox up, and taking it down."""

import functools
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_core import names
from gpu_core.scheduler_mode import offer
from gpu_sandbox import (
    control_plane,
    driver,
    driver_image,
    isolation,
    programs,
    real_node,
    releases,
    sources,
)
from gpu_sandbox.errors import SandboxError
from gpu_sandbox.hardware.machine import CGROUP_BACKEND, DRIVER_VERSION
from gpu_sandbox.hardware.models import parse_gpus
from gpu_sandbox.hardware.pids import started_at
from gpu_sandbox.programs import progress
from gpu_sandbox.sandbox import RECORD, Sandbox

_OURS = (
    "cache",
    "machines",
    "tls",
    "keeper.sock",
    "api.sock",
    "kubeconfig",
    "values.json",
    RECORD,
)


@dataclass(frozen=True)
class Options:
    """What `gpu-sandbox up` is asked for."""

    gpus: str = "a100-40gb:2"
    driver: str = DRIVER_VERSION
    """The version of the simulated GPU driver."""
    cgroup_backend: str = CGROUP_BACKEND
    """How that driver keeps hard limits, if it has them."""
    nodes: int = 1
    cgpu_policy: int | None = None
    helm: bool = False
    settings: Sequence[str] = ()
    stand_in: bool = False
    """Use the stand-in kubelet even where a real one could run."""
    release: str = "gpu-dra-driver"
    namespace: str = "gpu-dra-driver"
    gates: Sequence[str] = ()
    """Feature gates of the control plane and the kubelet, as NAME=true."""
    kubernetes: str = programs.PACKAGED_VERSION
    """A version, or a folder of programs."""
    tree: Path | None = None
    """With `helm`: the sources of another version of the driver, to install in place of this."""
    api_server_flags: Sequence[str] = ()

    def feature_gates(self) -> list[str]:
        for_scheduler = any(
            "allocator=scheduler" in setting.split(",") for setting in self.settings
        )
        needed = [f"{gate}=true" for gate in sorted(set(offer.GATES.values())) if for_scheduler]
        return [*needed, *(gate for given in self.gates for gate in given.split(","))]

    def chart_settings(self) -> list[str]:
        policy = [] if self.cgpu_policy is None else [f"cgpu.policy={self.cgpu_policy}"]
        return [*policy, *self.settings]


def _why_stand_in(options: Options) -> str | None:
    if options.stand_in:
        return "as asked"
    if obstacle := isolation.obstacle():
        return obstacle
    try:
        programs.node_runtime()
    except SandboxError as error:
        return f"containerd could not be fetched: {error}"
    return None


def _open(
    folder: Path, options: Options, kubernetes: releases.Kubernetes, *, isolated: bool
) -> Sandbox:
    if (folder / RECORD).exists() and Sandbox.load(folder).alive:
        remedy = "run `gpu-sandbox down`, or set GPU_SANDBOX_DIR"
        raise SandboxError(f"a sandbox runs in {folder}; {remedy}")
    down(folder)
    for name in ("logs", "cache", "machines"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for old in (folder / "logs").glob("*.log"):
        old.unlink()
    runtime = (
        Path("/run/gpu-sandbox")
        if isolated
        else Path(tempfile.mkdtemp(prefix="gpusb-", dir="/tmp"))
    )
    nodes = [f"node-{number}" for number in range(1, options.nodes + 1)]
    sandbox = Sandbox(
        folder,
        runtime,
        isolated,
        options.helm,
        options.release,
        options.namespace,
        nodes,
        kubernetes_version=kubernetes.version,
        kubernetes_folder=str(kubernetes.folder),
        gates=options.feature_gates(),
    )
    command = [sys.executable, "-m", "gpu_sandbox.keeper", str(folder)]
    if isolated:
        cgroups = isolation.make_cgroups(f"gpu-sandbox-{secrets.token_hex(4)}")
        sandbox.cgroups, sandbox.ports["api"] = list(map(str, cgroups)), 443
        command = isolation.isolated(command, programs.node_runtime() / "usr/bin/busybox", cgroups)
    with (folder / "logs/keeper.log").open("w") as log:
        keeper = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            cwd="/",
        )
    sandbox.pid, sandbox.pid_started_at = keeper.pid, started_at(keeper.pid)
    keeper.returncode = 0  # it outlives us, and is not ours to wait for
    sandbox.save()
    return sandbox


def _start_stand_in(sandbox: Sandbox, node: str) -> None:
    paths = sandbox.node_paths(node)
    folders = [paths["kubelet-root"], paths["cdi-dir"], sandbox.machine(node).proc_root]
    arguments: list[str | Path] = [sandbox.kubeconfig, node, *folders]
    arguments += ["--adopt"] if node in sandbox.added_nodes else []
    sandbox.launch(f"kubelet-{node}", [sys.executable, "-m", "gpu_sandbox.stand_in", *arguments])


def boot_node(sandbox: Sandbox, node: str, gpus: str) -> None:
    """Gives hardware and a stand-in kubelet to a Node that an autoscaler has made."""
    sandbox.added_nodes.append(node)
    sandbox.save()
    sandbox.machine(node).build(gpus)
    _start_stand_in(sandbox, node)


def wait_until_serving(sandbox: Sandbox) -> None:
    def serving() -> bool:
        items = sandbox.get("nodes,gpunodes,resourceslices")["items"]
        facts = {
            (item["kind"], item.get("spec", {}).get("nodeName") or item["metadata"]["name"]): item
            for item in items
        }
        return all(
            {("Node", node), ("GpuNode", node), ("ResourceSlice", node)} <= facts.keys()
            and not any(
                t["key"].endswith("not-ready")
                for t in facts["Node", node]["spec"].get("taints", ())
            )
            and "problem"
            not in facts["GpuNode", node].get("status", {}).get("mps", {"problem": ""})
            for node in sandbox.nodes
        )

    def leading() -> object:
        return sandbox.get("lease", "gpu-dra-controller", f"--namespace={sandbox.namespace}")

    if sandbox.nodes:
        sandbox.wait_for(
            f"{names.DRIVER} on every node", serving, log=f"plugin-{sandbox.nodes[-1]}"
        )
    sandbox.wait_for("the controller", leading, log="controller")


def _populate(sandbox: Sandbox, options: Options, archive: Path | None) -> None:
    sandbox.wait_for(
        "the sandbox's first process", lambda: sandbox.pids() == {}, log="keeper", seconds=20
    )
    sandbox.outside(sandbox.runtime).mkdir(exist_ok=True)
    for node in sandbox.nodes:
        sandbox.machine(node).build(
            options.gpus,
            cgpu=options.cgpu_policy is not None,
            driver=options.driver,
            cgroup_backend=options.cgroup_backend,
        )
    documents = driver.render(sandbox, options.chart_settings())
    real = bool(sandbox.nodes) and sandbox.isolated
    if real:
        real_node.start_runtime(sandbox)
    progress(f"starting the control plane of Kubernetes {sandbox.kubernetes.version}")
    control_plane.start(sandbox, options.api_server_flags)
    if real:
        real_node.start_kubelet(sandbox)
        real_node.start_loads(sandbox)
    for node in sandbox.nodes[real:]:
        _start_stand_in(sandbox, node)
    progress("installing the driver")
    if archive:
        chart = (options.tree or sources.ROOT) / sources.CHART_IN_TREE
        driver.helm_install(sandbox, chart, options.chart_settings(), archive)
    else:
        driver.apply_without_pods(sandbox, documents)
        driver.launch_controller(sandbox, documents)
    for node in sandbox.nodes[bool(archive) :]:
        sandbox.wait_for(node, functools.partial(sandbox.get, "node", node), log=f"kubelet-{node}")
        driver.launch_on_node(sandbox, documents, node)
    control_plane.wait_until_usable(sandbox)
    wait_until_serving(sandbox)


def up(folder: Path, options: Options) -> Sandbox:
    try:
        parse_gpus(options.gpus)
    except ValueError as error:
        raise SandboxError(f"--gpus: {error}") from error
    if not re.fullmatch(r"[0-9]{3}(\.[0-9]{1,3}){1,2}", options.driver):
        raise SandboxError(f"--driver: {options.driver!r} is not a version; write it as 615.21.04")
    kubernetes = releases.find(options.kubernetes)
    programs.packaged()
    reason = _why_stand_in(options)
    if reason and options.helm:
        raise SandboxError(f"--helm needs a real kubelet, which cannot run here: {reason}")
    archive = driver_image.build(options.tree) if options.helm else None
    sandbox = _open(folder, options, kubernetes, isolated=reason is None)
    try:
        _populate(sandbox, options, archive)
    except BaseException:
        down(folder)
        raise
    kubelet = (
        f"the stand-in kubelet, which runs no containers ({reason})"
        if reason
        else "a real kubelet and containerd"
    )
    progress(f"ready, with {kubelet}")
    return sandbox


def down(folder: Path) -> None:
    """Stops a sandbox and removes it, but for the logs and anything in the folder that is not ours."""
    if not (folder / RECORD).exists():
        return
    sandbox = Sandbox.load(folder)
    if sandbox.alive:
        # Ending `unshare` ends process 1 of the namespace, and with it all the rest.
        os.kill(sandbox.pid, signal.SIGKILL if sandbox.isolated else signal.SIGTERM)
        deadline = time.monotonic() + 30
        while sandbox.alive:
            if time.monotonic() > deadline:
                raise SandboxError(f"process {sandbox.pid} of the sandbox does not end")
            time.sleep(0.02)
    isolation.remove_cgroups(list(map(Path, sandbox.cgroups)))
    if not sandbox.isolated:
        shutil.rmtree(sandbox.runtime, ignore_errors=True)
    for path in (folder / name for name in _OURS):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
