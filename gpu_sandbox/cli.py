"""`gpu-sandbox`: a real Kubernetes cluster on this machine, with the driver and simulated GPUs."""

import argparse
import dataclasses
import os
import signal
import sys

from gpu_sandbox import faults, lifecycle, real_node
from gpu_sandbox.errors import SandboxError
from gpu_sandbox.hardware import cgroups
from gpu_sandbox.sandbox import Sandbox, default_folder


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpu-sandbox",
        description=__doc__,
        epilog="State lives in $GPU_SANDBOX_DIR, if that is set.",
    )
    command = parser.add_subparsers(dest="command", required=True).add_parser
    up = command("up", help="start a cluster, and return when the driver is ready")
    # Each flag is stored under the name of its field in Options.
    up.set_defaults(**dataclasses.asdict(lifecycle.Options()))
    add = up.add_argument
    add("--gpus", help="each node's GPUs, as a100-40gb+mig:2,t4:1")
    add(
        "--driver",
        metavar="VERSION",
        help="of the simulated GPU driver (%(default)s); 580 can suspend, and 615 has hard limits too",
    )
    add(
        "--cgroup-backend",
        choices=cgroups.BACKENDS,
        help="how that driver keeps hard limits (%(default)s); misc is for kernels before 6.14",
    )
    add(
        "--kubernetes",
        metavar="VERSION|FOLDER",
        help="a release from 1.34 on, or a folder of its programs; all but %(default)s are built with Go",
    )
    add(
        "--nodes",
        type=int,
        choices=range(1, 33),
        metavar="N",
        help="those after the first have stand-in kubelets",
    )
    add(
        "--cgpu",
        dest="cgpu_policy",
        type=int,
        choices=range(6),
        metavar="POLICY",
        help="add the cGPU module, with policy 0 to 5",
    )
    add(
        "--helm",
        action="store_true",
        help="build the image and install the chart, so that all runs as pods",
    )
    add(
        "--set",
        dest="settings",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a chart value",
    )
    add(
        "--feature-gate",
        dest="gates",
        action="append",
        default=[],
        metavar="NAME=BOOL",
        help="for the control plane and the kubelet",
    )
    add("--release", help="the Helm release's name")
    add("--namespace", help="the driver's namespace")
    add("--stand-in", action="store_true", help="use no real kubelet, and so no privileges")
    add = command("exec", help="run a command with kubectl, helm and our plugins").add_argument
    add("words", nargs=argparse.REMAINDER, metavar="-- CMD...")
    add = command("image", help="serve the stand-in workload image under these names").add_argument
    add("names", nargs="+", metavar="NAME")
    restart = command("restart", help="restart one component")
    restart.add_argument("component", choices=faults.COMPONENTS)
    reboot = command("reboot", help="reboot a node")
    reboot.add_argument(
        "--shuffle", action="store_true", help="its GPUs come back under other indexes"
    )
    fault = command("fault", help="make hardware fail, or repair it")
    fault.add_argument("name", choices=[*faults.FAULTS, faults.KILL_MPS])
    fault.add_argument(
        "value",
        nargs="?",
        default="",
        help=", ".join(f"{n} {v}" for n, (v, _) in faults.FAULTS.items() if v),
    )
    fault.add_argument("--gpu", type=int, default=0, help="its index")
    for on_node in (restart, reboot, fault):
        on_node.add_argument("--node", default="node-1")
    command("demo", help="show two teams sharing one GPU, then clean up").add_argument(
        "--ui",
        action="store_true",
        help="leave four teams running instead, and print the console's address",
    )
    command("down", help="stop everything and remove it")
    return parser


def _exec(sandbox: Sandbox, words: list[str]) -> None:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise SandboxError("write: gpu-sandbox exec -- CMD...")
    command = sandbox.inside(words)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    try:
        os.execvpe(command[0], command, sandbox.environment())
    except OSError as error:
        print(f"gpu-sandbox: {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


def _on_running(sandbox: Sandbox, flags: argparse.Namespace) -> None:
    if flags.command == "exec":
        _exec(sandbox, flags.words)
    elif flags.command == "image":
        if sandbox.isolated:
            real_node.serve_workload_image(sandbox, flags.names)
    elif flags.command == "fault":
        faults.inject(sandbox, flags.node, flags.gpu, flags.name, flags.value)
    else:
        sandbox.machine(flags.node)
        if flags.command == "restart":
            faults.restart(sandbox, flags.component, flags.node)
        else:
            faults.reboot(sandbox, flags.node, shuffle=flags.shuffle)


def main() -> None:
    flags, folder = _parser().parse_args(), default_folder()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that clean-up runs
    try:
        if flags.command == "up":
            given = {name: value for name, value in vars(flags).items() if name != "command"}
            lifecycle.up(folder, lifecycle.Options(**given))
        elif flags.command == "down":
            lifecycle.down(folder)
        elif flags.command == "demo":
            # They bring in gRPC and the API client, which `exec` should not wait for.
            from gpu_sandbox.demo import fleet, two_teams

            fleet.run(folder) if flags.ui else two_teams.run()
        else:
            _on_running(Sandbox.load(folder), flags)
    except SandboxError as error:
        sys.exit(f"gpu-sandbox: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
