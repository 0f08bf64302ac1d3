"""The commands and their flags. It imports nothing heavy, so that help and completion are quick."""

import argparse
from pathlib import Path

DEFAULTS = {"kubeconfig": None, "context": None, "namespace": None, "all_namespaces": False}
DEFAULTS |= {"selector": None, "output": None}
_MAX_REASON = 200
_OUTPUTS = ("wide", "json", "yaml")
_TARGET = "NODE, or NODE/GPU by index, name or UUID"


def _seconds(text: str) -> float:
    return (
        float(text[:-1]) * {"s": 1, "m": 60, "h": 3600}[text[-1]]
        if text[-1:] in tuple("smh")
        else float(text)
    )


def _patience(text: str) -> float:
    seconds = float("inf") if text == "never" else _seconds(text)
    if not seconds >= 0:
        raise argparse.ArgumentTypeError("write a time such as 10m, or never")
    return seconds


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10_000:
        raise argparse.ArgumentTypeError("write a whole number from 1 to 10000")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("write a port from 1 to 65535, or 0 for any free one")
    return int(text)


def _reason(text: str) -> str:
    if len(text) > _MAX_REASON:
        raise argparse.ArgumentTypeError(f"write at most {_MAX_REASON} characters")
    return text.strip()


def _policy(text: str) -> str:
    return text.lower().replace("-", "").replace("fit", "-fit")


def _common(outputs: tuple[str, ...] = _OUTPUTS) -> argparse.ArgumentParser:
    """kubectl's flags. They may stand before or after the command, so they have no defaults here."""
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--kubeconfig", metavar="FILE")
    add("--context", metavar="NAME")
    add("-n", "--namespace", metavar="NAME")
    add("-A", "--all-namespaces", action="store_true")
    add("-l", "--selector", metavar="LABELS", help="only nodes with these labels")
    add("-o", "--output", choices=outputs)
    return parser


def _changes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="NODE[/GPU]", help=_TARGET)
    parser.add_argument(
        "--dry-run", action="store_true", help="say what would happen, and change nothing"
    )


def _files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--filename",
        action="append",
        required=True,
        metavar="FILE",
        help="a file or folder; - is standard input",
    )


def _report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--since", default="7d", metavar="TIME", help="such as 90m, 7d (the default) or 2026-03-01")
    add("--until", default="now", metavar="TIME", help="in the same forms; by default now")
    add(
        "--by",
        default="team",
        metavar="KEYS",
        help="any of team (the default), namespace and model",
    )
    add(
        "--price",
        action="append",
        default=[],
        metavar="[MODEL=]AMOUNT",
        help="for one GPU-hour, such as h100=3.50; with no model, for all the others",
    )
    add(
        "--prometheus",
        metavar="URL|NAMESPACE/SERVICE:PORT",
        help="by default $GPU_PROMETHEUS, or else the cluster's only Prometheus",
    )
    add(
        "--match",
        action="append",
        default=[],
        metavar="LABEL=VALUE",
        help="only series with this label, where one Prometheus has several clusters",
    )


def commands() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        "kubectl gpu",
        description="See and steer a cluster's GPUs.",
        parents=[_common((*_OUTPUTS, "csv"))],
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, outputs: tuple[str, ...] = _OUTPUTS
    ) -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name, help=summary, description=summary, parents=[_common(outputs)]
        )

    command("list", "each GPU's strategy, what is booked and free, and its holders")
    command("describe", "one GPU in full").add_argument(
        "target", metavar="NODE[/GPU]", help=_TARGET
    )
    command("why", "why a pod, a workload or all that wait are waiting").add_argument(
        "pod", nargs="?", metavar="POD|KIND/NAME", help="such as deploy/web or job/train"
    )
    command("sizes", "the named sizes that a pod can ask for")
    _files(command("fit", "how much of a manifest would start now, where, and at what cost"))
    command("budget", "each team's guarantee, use and borrowing")
    command("queue", "who waits for a GPU, in what order, and for what")
    command("top", "what each pod uses, against what it was granted")
    add = command("ui", "serve a live, read-only console on this machine").add_argument
    add("--port", type=_port, default=0, metavar="N", help="on 127.0.0.1; by default any free one")
    add("--no-open", action="store_true", help="only print its address, and open no browser")
    _report(command("report", "GPU-hours held, used and idle, from Prometheus", (*_OUTPUTS, "csv")))
    _changes(cordon := command("cordon", "keep new claims off a GPU"))
    _changes(
        uncordon := command("uncordon", "let new claims onto a GPU again, and end maintenance")
    )
    uncordon.add_argument(
        "--clear-faults", action="store_true", help="also forget its recorded faults"
    )
    _changes(drain := command("drain", "cordon a GPU and evict its pods"))
    for closing in (cordon, drain):
        closing.add_argument(
            "--reason", type=_reason, metavar="TEXT", help="a note that `list` and the console show"
        )
    drain.add_argument(
        "--force", action="store_true", help="also evict pods that nothing would recreate"
    )
    drain.add_argument(
        "--maintenance",
        action="store_true",
        help="then have the node's plugin let go of the driver, for a reset or an upgrade",
    )
    drain.add_argument(
        "--timeout", type=_seconds, default="5m", help="give up after this long (5m)"
    )
    command("doctor", "check the cluster, before or after installing the driver")
    command("version", "the versions of these plugins, the driver and Kubernetes").add_argument(
        "--client", action="store_true", help="only that of the plugins, with no cluster"
    )
    add = command("selftest", "run CUDA through real claims, and see that limits hold").add_argument
    add("target", metavar="NODE[/GPU]", help=_TARGET)
    add("--no-changes", action="store_true", help="try only what touches no setting of the GPU")
    add("--image", help="the driver's image, if you may not read the plugin's pod")
    add("--timeout", type=_seconds, default="3m", help="give up on a pod after this long (3m)")
    _files(convert := command("convert", "print manifests with resource.k8s.io/v1 claims"))
    add = convert.add_argument
    add(
        "--translate", action="store_true", help="also turn nvidia.com/gpu and the like into claims"
    )
    add(
        "--allocator",
        choices=("controller", "scheduler"),
        default="controller",
        help="as in the chart",
    )
    add(
        "--default-strategy",
        choices=("MPS", "TimeSlicing", "CGPU"),
        default="MPS",
        help="as sharing.defaultStrategy in the chart",
    )
    add = command(
        "simulate", "replay a trace through the controller's placement, offline"
    ).add_argument
    add(
        "--nodes",
        type=Path,
        required=True,
        metavar="CSV",
        help="columns cpu_milli, memory_mib, gpu, model",
    )
    add(
        "--pods",
        type=Path,
        required=True,
        metavar="CSV",
        help="columns cpu_milli, memory_mib, num_gpu, gpu_milli, gpu_spec",
    )
    add("--seed", type=int, default=42)
    add("--policy", type=_policy, choices=("pack", "best-fit", "first-fit"), default="pack")
    add(
        "--as-listed",
        action="store_true",
        help="place each pod once, in order, to see how many GPUs they need",
    )
    add(
        "--cpu-pods",
        choices=("policy", "scheduler"),
        default="policy",
        help="who places the pods with no GPU; in a cluster it is kube-scheduler",
    )
    add(
        "--namespaces",
        type=_count,
        default=1,
        metavar="N",
        help="deal the pods among N namespaces, which share no GPU under MPS",
    )
    add("--timed", action="store_true", help="pods arrive and end at the trace's times, and wait")
    add("--movable", action="store_true", help="with --timed: every pod may be moved")
    add("--no-preemption", action="store_true", help="with --timed: no evictions but moves")
    add(
        "--hold-after",
        type=_patience,
        metavar="TIME",
        help="with --timed: how long a pod waits before it holds GPUs (10m), or never",
    )
    add("--restart", action="store_true", help="with --timed: an evicted pod begins its work again")
    add("--budgets", type=Path, metavar="YAML", help="with --timed: GpuBudgets for the namespaces")
    add("--plot", type=Path, metavar="SVG", help="draw every policy's curve into this file")
    return parser, dict(subparsers.choices)


def inspect_cgpu() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kubectl inspect cgpu", description="GPU memory on cGPU nodes.", parents=[_common()]
    )
    parser.add_argument("node", nargs="?")
    parser.add_argument("-d", "--details", action="store_true", help="list each node's pods")
    return parser


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    kubectl_forms = ("--dry-run=client", "--dry-run=server", "--dry-run=true")
    flags = parser.parse_args(["--dry-run" if word in kubectl_forms else word for word in words])
    if getattr(flags, "output", None) == "csv" and flags.command != "report":
        parser.error("-o csv is only for report")
    return argparse.Namespace(**DEFAULTS | vars(flags))


def completions(words: list[str]) -> list[str]:
    """`words` ends with the one being typed, which may be empty."""
    parser, by_name = commands()
    *before, current = words or [""]
    chosen = next((by_name[word] for word in before if word in by_name), None)
    options = {
        name: action for action in (chosen or parser)._actions for name in action.option_strings
    }
    if before and before[-1] in options and options[before[-1]].nargs != 0:
        candidates = list(map(str, options[before[-1]].choices or ()))
    else:
        candidates = list(options) if current.startswith("-") else [] if chosen else list(by_name)
    return [candidate for candidate in candidates if candidate.startswith(current)]
