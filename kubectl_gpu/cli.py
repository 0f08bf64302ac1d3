"""The entry points of the kubectl plugins. Each command's code is imported only when it runs."""

import argparse
import gc
import pkgutil
import signal
import sys

from kubectl_gpu import flags as flag_parsing

_ONLINE = {
    "list": "commands.listing:list_gpus",
    "describe": "commands.listing:describe",
    "why": "commands.why:why",
    "sizes": "commands.sizes:sizes",
    "fit": "commands.fit:fit",
    "budget": "commands.budgets:budget",
    "queue": "commands.queue:queue",
    "top": "commands.top:top",
    "suspend": "commands.suspending:suspend",
    "resume": "commands.suspending:resume",
    "cordon": "commands.maintenance:cordon",
    "uncordon": "commands.maintenance:uncordon",
    "drain": "commands.maintenance:drain",
    "doctor": "commands.doctor:doctor",
    "selftest": "commands.selftest:selftest",
    "inspect": "commands.inspect_cgpu:inspect",
    "ui": "console:ui",
}
# These connect by themselves, if they need a cluster at all.
_STANDALONE = {
    "convert": "commands.convert:run",
    "simulate": "commands.simulate:simulate",
    "report": "commands.hours:report",
    "version": "commands.version:version",
}


async def _with_cluster(flags: argparse.Namespace) -> int:
    from gpu_core.client.client import connect
    from gpu_core.runtime import logs
    from kubectl_gpu.session import Session

    logs.configure("error")
    # A large cluster's lists are millions of objects, which the default would scan again and again.
    gc.set_threshold(100_000, 50, 100)
    async with connect("kubectl-gpu", flags.kubeconfig, flags.context) as client:
        command = pkgutil.resolve_name(f"kubectl_gpu.{_ONLINE[flags.command]}")
        return int(await command(Session(client, flags)))


def _run(flags: argparse.Namespace) -> None:
    import anyio

    from gpu_core.client.errors import KubeError
    from gpu_core.k8s.model import InputError, printable

    if hasattr(signal, "SIGPIPE"):  # Windows has none.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends us quietly
    try:
        if flags.command in _ONLINE:
            sys.exit(anyio.run(_with_cluster, flags))
        sys.exit(pkgutil.resolve_name(f"kubectl_gpu.{_STANDALONE[flags.command]}")(flags))
    except (InputError, KubeError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except OSError as error:
        sys.exit(f"error: {printable(str(error.filename))}: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    _run(flag_parsing.parse(flag_parsing.commands()[0], sys.argv[1:]))


def inspect_cgpu() -> None:
    _run(flag_parsing.parse(flag_parsing.inspect_cgpu(), sys.argv[1:]))


def complete() -> None:
    """Prints completions for kubectl. The last line tells the shell whether to offer files."""
    found = flag_parsing.completions(sys.argv[1:])
    print(*found, ":4" if found else ":0", sep="\n")
