"""The commands and their flags. It imports nothing heavy, so that help and completion are quick."""

import argparse
import functools
from argparse import ArgumentParser as Parser
from pathlib import Path

DEFAULTS = {"kubeconfig": None, "context": None, "namespace": None, "all_namespaces": False}
DEFAULTS |= {"selector": None, "output": None}
_MAX_REASON = 200
_OUTPUTS = ("wide", "json", "yaml")


def _seconds(text: str) -> float:
    """A bare number is in seconds."""
    from gpu_core.k8s import duration

    try:
        return duration.parse(f"{text}s" if text.replace(".", "", 1).isdecimal() else text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _patience(text: str) -> float:
    try:
        return float("inf") if text == "never" else _seconds(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error} (or write never)") from error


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


def _common(outputs: tuple[str, ...] = _OUTPUTS) -> Parser:
    """kubectl's flags. They may stand before or after the command, so they have no defaults here."""
    parser = Parser(add_help=False, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--kubeconfig", metavar="FILE")
    add("--context", metavar="NAME")
    add("-n", "--namespace", metavar="NAME")
    add("-A", "--all-namespaces", action="store_true")
    add("-l", "--selector", metavar="LABELS", help="only nodes with these labels")
    add("-o", "--output", choices=outputs)
    return parser


def _switch(parser: Parser, name: str, summary: str) -> None:
    parser.add_argument(name, action="store_true", help=summary)


def _repeated(parser: Parser, name: str, metavar: str, summary: str) -> None:
    parser.add_argument(name, action="append", default=[], metavar=metavar, help=summary)


def _target(parser: Parser) -> None:
    summary = "NODE, or NODE/GPU by index, name or UUID"
    parser.add_argument("target", metavar="NODE[/GPU]", help=summary)


def _files(parser: Parser) -> None:
    summary = "a file or folder; - is standard input"
    add = parser.add_argument
    add("-f", "--filename", action="append", required=True, metavar="FILE", help=summary)


def _report(parser: Parser) -> None:
    add = parser.add_argument
    add("--since", default="7d", metavar="TIME", help="such as 90m, 7d (the default) or 2026-03-01")
    add("--until", default="now", metavar="TIME", help="in the same forms; by default now")
    keys = "any of team (the default), namespace, user and model"
    add("--by", default="team", metavar="KEYS", help=keys)
    price = "for one GPU-hour, such as h100=3.50; with no model, for all the others"
    _repeated(parser, "--price", "[MODEL=]AMOUNT", price)
    source = "by default $GPU_PROMETHEUS, or else the cluster's only Prometheus"
    add("--prometheus", metavar="URL|NAMESPACE/SERVICE:PORT", help=source)
    match = "only series with this label, where one Prometheus has several clusters"
    _repeated(parser, "--match", "LABEL=VALUE", match)
    _repeated(parser, "--header", "NAME=VALUE", "with a URL: a header, such as X-Scope-OrgID=prod")
    add("--prometheus-ca", type=Path, metavar="FILE", help="with a URL: the authority to trust")


def _maintenance(cordon: Parser, uncordon: Parser, drain: Parser) -> None:
    for parser in (cordon, uncordon, drain):
        _target(parser)
        _switch(parser, "--dry-run", "say what would happen, and change nothing")
    _switch(uncordon, "--clear-faults", "also forget its recorded faults")
    for add in (cordon.add_argument, drain.add_argument):
        add(
            "--reason", type=_reason, metavar="TEXT", help="a note that `list` and the console show"
        )
    _switch(drain, "--force", "also evict pods that nothing would recreate")
    let_go = "then have the node's plugin let go of the driver, for a reset or an upgrade"
    _switch(drain, "--maintenance", let_go)
    drain.add_argument(
        "--timeout", type=_seconds, default="5m", help="give up after this long (5m)"
    )


def _suspending(parser: Parser) -> None:
    add = parser.add_argument
    add("pods", nargs="+", metavar="POD", help="NAME or pod/NAME")
    _switch(parser, "--dry-run", "say what would be asked, and change nothing")
    _switch(parser, "--no-wait", "only ask, and do not wait for the outcome")
    add("--timeout", type=_seconds, default="3m", help="stop waiting after this long (3m)")
    parser.epilog = "It exits with 1 if a pod is refused or lost, and with 3 if one still waits."


def _selftest(parser: Parser) -> None:
    add = parser.add_argument
    _target(parser)
    _switch(parser, "--no-changes", "try only what touches no setting of the GPU")
    add("--image", help="the driver's image, if you may not read the plugin's pod")
    add("--timeout", type=_seconds, default="3m", help="give up on a pod after this long (3m)")


def _convert(parser: Parser) -> None:
    add = parser.add_argument
    _files(parser)
    _switch(parser, "--translate", "also turn nvidia.com/gpu and the like into claims")
    allocators, strategies = ("controller", "scheduler"), ("MPS", "TimeSlicing", "CGPU")
    add("--allocator", choices=allocators, default="controller", help="as in the chart")
    summary = "as sharing.defaultStrategy in the chart"
    add("--default-strategy", choices=strategies, default="MPS", help=summary)
    summary = "the type of the GPUs that KAI's or Kueue's queues count"
    _repeated(parser, "--gpu-type", "[FLAVOR=]TYPE", summary)
    add("--gpu-memory", metavar="SIZE", help="or what each of them is worth, such as 80Gi")
    _switch(parser, "--keep-queues", "leave KAI's and Kueue's queues as they are")


def _simulate(parser: Parser) -> None:
    add, switch = parser.add_argument, functools.partial(_switch, parser)
    for name, more in (("--nodes", "gpu, model"), ("--pods", "num_gpu, gpu_milli, gpu_spec")):
        columns = f"columns cpu_milli, memory_mib, {more}"
        add(name, type=Path, required=True, metavar="CSV", help=columns)
    add("--seed", type=int, default=42)
    add("--policy", type=_policy, choices=("pack", "best-fit", "first-fit"), default="pack")
    switch("--as-listed", "place each pod once, in order, to see how many GPUs they need")
    who = "who places the pods with no GPU; in a cluster it is kube-scheduler, which keepCpuForGpus steers"
    add("--cpu-pods", choices=("policy", "scheduler", "steered"), default="policy", help=who)
    deal = "deal the pods among N namespaces, which share no GPU under MPS"
    add("--namespaces", type=_count, default=1, metavar="N", help=deal)
    switch("--timed", "pods arrive and end at the trace's times, and wait")
    switch("--movable", "with --timed: every pod may be moved")
    switch("--no-preemption", "with --timed: no evictions but moves")
    wait = "with --timed: how long a pod waits before it holds GPUs (10m), or never"
    add("--hold-after", type=_patience, metavar="TIME", help=wait)
    switch("--restart", "with --timed: an evicted pod begins its work again")
    add("--budgets", type=Path, metavar="YAML", help="with --timed: GpuBudgets for the namespaces")
    fades = "with --timed: the time in which past borrowing halves (24h)"
    add("--half-life", type=_seconds, metavar="TIME", help=fades)
    add("--plot", type=Path, metavar="SVG", help="draw every policy's curve into this file")


def commands() -> tuple[Parser, dict[str, Parser]]:
    """The parser of `kubectl gpu`, and that of each command by its name."""
    description = "See and steer a cluster's GPUs."
    parser = Parser("kubectl gpu", description=description, parents=[_common((*_OUTPUTS, "csv"))])
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, outputs: tuple[str, ...] = _OUTPUTS) -> Parser:
        parents = [_common(outputs)]
        return subparsers.add_parser(name, help=summary, description=summary, parents=parents)

    command("list", "each GPU's strategy, what is booked and free, and its holders")
    _target(command("describe", "one GPU in full"))
    add = command("why", "why a pod, a workload or all that wait are waiting").add_argument
    add("pod", nargs="?", metavar="POD|KIND/NAME", help="such as deploy/web or job/train")
    command("sizes", "the named sizes that a pod can ask for")
    _files(command("fit", "how much of a manifest would start now, where, and at what cost"))
    command("budget", "each team's guarantee, use and borrowing")
    command("queue", "who waits for a GPU, in what order, and for what")
    add = command("top", "what each pod uses, against what it was granted").add_argument
    idle = "only the pods that have been idle on all their GPUs for so long, such as 2h"
    add("--idle", type=_seconds, metavar="TIME", help=idle)
    add = command("ui", "serve a live, read-only console on this machine").add_argument
    add("--port", type=_port, default=0, metavar="N", help="on 127.0.0.1; by default any free one")
    add("--no-open", action="store_true", help="only print its address, and open no browser")
    _report(
        command(
            "report", "GPU-hours held, used, idle and won back, from Prometheus", (*_OUTPUTS, "csv")
        )
    )
    _maintenance(
        command("cordon", "keep new claims off a GPU"),
        command("uncordon", "let new claims onto a GPU again, and end maintenance"),
        command("drain", "cordon a GPU and evict its pods"),
    )
    _suspending(command("suspend", "move a pod's GPU memory to host RAM, and free its GPU"))
    _suspending(command("resume", "have a suspended pod ask for its GPU again"))
    add = command("doctor", "check the cluster, before or after installing the driver").add_argument
    bundle = "also write what a bug report needs to this .tar.gz, with no secret or token"
    add("--bundle", type=Path, metavar="FILE", help=bundle)
    version = command("version", "the versions of these plugins, the driver and Kubernetes")
    _switch(version, "--client", "only that of the plugins, with no cluster")
    _selftest(command("selftest", "run CUDA through real claims, and see that limits hold"))
    _convert(command("convert", "print manifests with v1 claims, and queues as GpuBudgets"))
    _simulate(command("simulate", "replay a trace through the controller's placement, offline"))
    return parser, dict(subparsers.choices)


def inspect_cgpu() -> Parser:
    parser = Parser(
        "kubectl inspect cgpu", description="GPU memory on cGPU nodes.", parents=[_common()]
    )
    parser.set_defaults(command="inspect")
    parser.add_argument("node", nargs="?")
    parser.add_argument("-d", "--details", action="store_true", help="list each node's pods")
    return parser


def parse(parser: Parser, words: list[str]) -> argparse.Namespace:
    kubectl_forms = ("--dry-run=client", "--dry-run=server", "--dry-run=true")
    flags = parser.parse_args(["--dry-run" if word in kubectl_forms else word for word in words])
    if getattr(flags, "output", None) == "csv" and flags.command != "report":
        parser.error("-o csv is only for report")
    return argparse.Namespace(**DEFAULTS | vars(flags))


def completions(words: list[str]) -> list[str]:
    """What the last of `words`, which is being typed and may be empty, could become."""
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
