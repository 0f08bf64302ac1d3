"""What can be made to go wrong in a sandbox."""

import functools
import math
import shutil
import signal
from collections.abc import Callable
from pathlib import Path

from gpu_sandbox import real_node
from gpu_sandbox.errors import SandboxError
from gpu_sandbox.hardware import checkpointing
from gpu_sandbox.hardware.machine import RAM_MIB, Machine
from gpu_sandbox.sandbox import Sandbox

COMPONENTS = ("plugin", "controller", "kubelet", "mps", "apiserver")
_NODE_FAULTS = (
    *("cgpu-hook-fails", "cgpu-hook-skips", "cgpu-policy-locked", "cgpu-limit-ignored"),
    *("mps-memory-ignored", "mps-threads-ignored", "wrong-results", "no-uvm"),
    *("cgroup-v1", "cgroup-limit-ignored", "cgroup-limit-not-kept"),
    *("endless-kernel", "managed-memory", "restore-corrupts", "restore-runs-out"),
    "failed-restore-hidden",
)


def _runs_as_pod(sandbox: Sandbox, component: str, node: str) -> bool:
    on_node = component in ("plugin", "mps") and sandbox.has_kubelet(node)
    return sandbox.helm and (component == "controller" or on_node)


def restart(sandbox: Sandbox, component: str, node: str) -> None:
    if _runs_as_pod(sandbox, component, node):
        pods = [
            f"--namespace={sandbox.namespace}",
            f"--selector=app.kubernetes.io/component={component}",
        ]
        sandbox.run("kubectl", "delete", "pod", *pods)
        return
    name = component if component in ("controller", "apiserver") else f"{component}-{node}"
    sandbox.stop(name, signal.SIGKILL if component == "apiserver" else signal.SIGTERM)
    sandbox.start(name)


def reboot(sandbox: Sandbox, node: str, *, shuffle: bool = False) -> None:
    """Reboots a node: processes die unwarned, /run is emptied and the GPUs are reset. Files stay."""
    names = [
        f"{c}-{node}" for c in ("kubelet", "plugin", "mps") if not _runs_as_pod(sandbox, c, node)
    ]
    for name in names:
        is_stand_in = "kubelet" in name and not sandbox.has_kubelet(node)
        sandbox.stop(name, signal.SIGTERM if is_stand_in else signal.SIGKILL)
    if sandbox.has_kubelet(node):
        real_node.kill_containers(sandbox)
    paths = sandbox.node_paths(node)
    if sandbox.isolated:
        for shm in sandbox.outside(paths["mps-dir"]).glob("*/shm"):
            sandbox.run("umount", "--lazy", paths["mps-dir"] / shm.parent.name / "shm")
    for entry in (
        e for flag in ("mps-dir", "cdi-dir") for e in sandbox.outside(paths[flag]).glob("*")
    ):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    sandbox.machine(node).reboot(shuffle=shuffle)
    for name in names:
        sandbox.start(name)


def _repair(machine: Machine, gpu: int) -> None:
    machine.repair(gpu)
    machine.install_driver()
    machine.set_node(copy_time_scale=1, ram_mib=RAM_MIB)
    for name in _NODE_FAULTS:
        machine.set_fault(name, present=False)


def _fail_call(machine: Machine, gpu: int, value: str, *, once: bool = False) -> None:
    call, _, code = value.partition("=")
    machine.fail_call(gpu, call, int(code or 999), once=once)


def _hang_call(machine: Machine, gpu: int, value: str) -> None:
    calls = [checkpointing.PREFIX + name for name in checkpointing.CALLS]
    if value not in calls:
        raise ValueError(f"{value} cannot be made to hang; choose from {', '.join(calls)}")
    machine.set(gpu, hanging_call=value)


def _amount(value: str) -> float:
    if not 0 <= (amount := float(value)) < math.inf:
        raise ValueError(f"{value} is out of range; give a number from 0 up")
    return amount


def _node_fault(name: str) -> Callable[[Machine, int, str], None]:
    return lambda machine, gpu, value: machine.set_fault(name)


# From a name to the value that it takes, if any, and its effect.
FAULTS: dict[str, tuple[str, Callable[[Machine, int, str], object]]] = {
    "xid": ("NUMBER", lambda machine, gpu, value: machine.raise_xid(gpu, int(value))),
    "lost": ("", lambda machine, gpu, value: machine.set(gpu, lost=True)),
    "hang": ("", lambda machine, gpu, value: machine.set(gpu, hangs=True)),
    "hang-call": ("CALL", _hang_call),
    "copy-time": (
        "FACTOR",
        lambda machine, gpu, value: machine.set_node(copy_time_scale=_amount(value)),
    ),
    "node-ram": ("MIB", lambda machine, gpu, value: machine.set_node(ram_mib=int(_amount(value)))),
    "fail": ("CALL[=CODE]", _fail_call),
    "fail-once": ("CALL[=CODE]", functools.partial(_fail_call, once=True)),
    "mig-stuck": ("", lambda machine, gpu, value: machine.set(gpu, mig_stuck=True)),
    "mig-held-open": ("", lambda machine, gpu, value: machine.hold_instances_open(gpu)),
    "mps-server-exits": ("", lambda machine, gpu, value: machine.set(gpu, mps_server_exits=True)),
    "mps-fault": ("", lambda machine, gpu, value: machine.fault_mps_server(gpu)),
    "mps-slow": (
        "SECONDS",
        lambda machine, gpu, value: machine.set(gpu, mps_delay_seconds=float(value)),
    ),
    "stray-process": (
        "MIB",
        lambda machine, gpu, value: machine.add_process(gpu, int(value), None),
    ),
    "no-driver": ("", lambda machine, gpu, value: machine.remove_driver()),
    "no-device-nodes": ("", lambda machine, gpu, value: machine.remove_device_nodes()),
    "driver-upgrade": (
        "VERSION",
        lambda machine, gpu, value: machine.install_driver(Path(value).name),
    ),
    **{name: ("", _node_fault(name)) for name in _NODE_FAULTS},
    "repair": ("", lambda machine, gpu, value: _repair(machine, gpu)),
}
KILL_MPS = "kill-mps"


def inject(sandbox: Sandbox, node: str, gpu: int, name: str, value: str) -> None:
    machine = sandbox.machine(node)
    if name == KILL_MPS:
        for pid in machine.mps_daemon_pids():
            sandbox.run("sh", "-c", 'kill -KILL "$0"', str(pid))
        return
    needs, effect = FAULTS[name]
    if bool(needs) != bool(value):
        raise SandboxError(f"write: gpu-sandbox fault {name} {needs}")
    try:
        effect(machine, gpu, value)
    except ValueError as error:
        raise SandboxError(f"fault {name}: {error}") from error
