"""A running sandbox, as recorded in its folder."""

import dataclasses
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gpu_sandbox import isolation, keeper, programs
from gpu_sandbox.errors import SandboxError
from gpu_sandbox.hardware.machine import Machine
from gpu_sandbox.hardware.pids import started_at
from gpu_sandbox.releases import Kubernetes

T = TypeVar("T")

RECORD = "sandbox.json"


def default_folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return Path(os.environ.get("GPU_SANDBOX_DIR") or state / "gpu-sandbox").absolute()


@dataclass
class Sandbox:
    """One sandbox's settings, ports and paths, and the way to its processes."""

    folder: Path
    runtime: Path
    """For sockets and other files that need a short path."""
    isolated: bool
    """It has namespaces of its own, and its first node has a real kubelet."""
    helm: bool = False
    release: str = "gpu-dra-driver"
    namespace: str = "gpu-dra-driver"
    nodes: list[str] = field(default_factory=list)
    ports: dict[str, int] = field(default_factory=dict)
    cgroups: list[str] = field(default_factory=list)
    pid: int = 0
    pid_started_at: str | None = None
    kubernetes_version: str = programs.PACKAGED_VERSION
    kubernetes_folder: str = ""
    gates: list[str] = field(default_factory=list)
    """Feature gates of every component, as NAME=true."""
    added_nodes: list[str] = field(default_factory=list)
    """Those that an autoscaler has made, and the sandbox has brought to life, in that order."""

    @classmethod
    def load(cls, folder: Path) -> "Sandbox":
        try:
            record = json.loads((folder / RECORD).read_text())
        except FileNotFoundError as error:
            raise SandboxError(
                f"no sandbox runs in {folder}; start one with `gpu-sandbox up`"
            ) from error
        return cls(**record | {"folder": folder, "runtime": Path(record["runtime"])})

    def save(self) -> None:
        (self.folder / RECORD).write_text(json.dumps(dataclasses.asdict(self), default=str))

    @property
    def alive(self) -> bool:
        return bool(self.pid) and started_at(self.pid) == self.pid_started_at is not None

    @property
    def kubernetes(self) -> Kubernetes:
        folder = Path(self.kubernetes_folder or programs.packaged())
        return Kubernetes(self.kubernetes_version, folder)

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    @property
    def address(self) -> str:
        return isolation.NODE_ADDRESS if self.isolated else "127.0.0.1"

    def has_kubelet(self, node: str) -> bool:
        return self.isolated and node in self.nodes[:1]

    def machine(self, node: str | None = None) -> Machine:
        if node and node not in (*self.nodes, *self.added_nodes):
            raise SandboxError(f"there is no node {node}; the nodes are {', '.join(self.nodes)}")
        return Machine(self.folder / "machines" / (node or self.nodes[0]))

    def node_paths(self, node: str) -> dict[str, Path]:
        """By the plugin's flag for each."""
        if self.has_kubelet(node):
            paths = ("/var/lib/kubelet", "/var/run/cdi", "/run/gpu-dra/mps")
        else:
            # An autoscaler's names can be too long for a socket's path.
            is_added = node in self.added_nodes
            root = self.runtime / (f"added-{self.added_nodes.index(node)}" if is_added else node)
            paths = (f"{root}/kubelet", f"{root}/cdi", f"{root}/mps")
        return dict(zip(("kubelet-root", "cdi-dir", "mps-dir"), map(Path, paths), strict=True))

    def outside(self, path: Path) -> Path:
        """A path inside the sandbox, as the machine reaches it."""
        path = Path(str(path).replace("/var/run/", "/run/", 1))
        return Path(f"/proc/{self.pid}/root{path}") if self.isolated else path

    def environment(self) -> dict[str, str]:
        folders = (
            self.kubernetes.folder,
            programs.packaged(),
            Path(sys.executable).parent,
            os.environ.get("PATH", os.defpath),
        )
        return {
            **os.environ,
            "PATH": os.pathsep.join(map(str, folders)),
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.folder / "cache/kubectl"),
            "HELM_CACHE_HOME": str(self.folder / "cache/helm"),
            "GPU_SANDBOX_DIR": str(self.folder),
            "NO_PROXY": f"127.0.0.1,{isolation.NODE_ADDRESS},{os.environ.get('NO_PROXY', '')}",
        }

    def inside(self, command: Sequence[str | Path]) -> list[str]:
        if not self.alive:
            raise SandboxError(
                f"the sandbox in {self.folder} has ended; run `gpu-sandbox up` again"
            )
        return [*(isolation.entering(self.pid) if self.isolated else ()), *map(str, command)]

    def run(self, *command: str | Path, stdin: str | None = None) -> str:
        return programs.run(self.inside(command), stdin=stdin, environment=self.environment())

    def get(self, *arguments: str) -> Any:
        return json.loads(self.run("kubectl", "get", "-o", "json", *arguments))

    def launch(
        self, name: str, command: Sequence[str | Path], environment: Mapping[str, str] | None = None
    ) -> None:
        environment = {"NO_PROXY": "*", **(environment or {})}
        keeper.ask(
            self.folder,
            action="run",
            name=name,
            command=list(map(str, command)),
            environment=environment,
        )

    def stop(self, name: str, number: int = signal.SIGTERM) -> None:
        keeper.ask(self.folder, action="stop", name=name, number=number)

    def start(self, name: str) -> None:
        keeper.ask(self.folder, action="start", name=name)

    def send(self, name: str, number: int) -> None:
        keeper.ask(self.folder, action="send", name=name, number=number)

    def pids(self) -> dict[str, int]:
        return dict(keeper.ask(self.folder, action="pids"))

    def wait_for(self, what: str, check: Callable[[], T], *, log: str, seconds: float = 90) -> T:
        deadline, last = time.monotonic() + seconds, ""
        while (asked_at := time.monotonic()) < deadline:
            try:
                if result := check():
                    return result
            except (SandboxError, OSError) as error:
                last = f"{error}\n"
            # Most checks start kubectl, which takes the CPU from the process that is waited for.
            time.sleep(min(0.15 + 2 * (time.monotonic() - asked_at), 1.5))
        file = self.folder / f"logs/{log}.log"
        tail = file.read_text(errors="replace")[-2500:] if file.exists() else ""
        raise SandboxError(f"gave up waiting for {what}\n{last}The end of {file}:\n{tail}")
