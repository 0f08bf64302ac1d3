"""The entry points of the kubectl plugins. Each command's code is imported only when it runs."""

import argparse
import gc
import importlib
import signal
import sys
from typing import Any

from kubectl_gpu import flags as flag_parsing

_ONLINE = {
    "list": "listing:list_gpus",
    "describe": "listing:describe",
    "why": "why:why",
    "sizes": "sizes:sizes",
    "fit": "fit:fit",
    "budget": "budgets:budget",
    "queue": "queue:queue",
    "top": "top:top",
    "cordon": "maintenance:cordon",
    "uncordon": "maintenance:uncordon",
    "drain": "maintenance:drain",
    "doctor": "doctor:doctor",
    "selftest": "selftest:selftest",
    "inspect": "inspect_cgpu:inspect",
    "ui": "console:ui",
}
# These connect by themselves, if they need a cluster at all.
_STANDALONE = {
    "simulate": "simulate:simulate",
    "report": "hours:report",
    "version": "version:version",
}


def _load(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(f"kubectl_gpu.{module}"), attribute)


def _convert(flags: argparse.Namespace) -> int:
    from kubectl_gpu import convert, text
    from kubectl_gpu.convert import documents

    files = documents.files_named(flags.filename)
    sys.stdout.buffer.write(
        convert.convert(
            files,
            text.warn,
            translate=flags.translate,
            allocator=flags.allocator,
            default_strategy=flags.default_strategy,
        ).encode()
    )
    return 0


async def _with_cluster(flags: argparse.Namespace) -> int:
    from dra_driver import logs
    from dra_driver.kube.client import connect
    from kubectl_gpu.session import Session

    logs.configure("error")
    # A large cluster's lists are millions of objects, which the default would scan again and again.
    gc.set_threshold(100_000, 50, 100)
    async with connect("kubectl-gpu", flags.kubeconfig, flags.context) as client:
        return int(await _load(_ONLINE[flags.command])(Session(client, flags)))


def _run(flags: argparse.Namespace) -> None:
    import asyncio

    from dra_driver.api.model import InputError, printable
    from dra_driver.kube.errors import KubeError

    if hasattr(signal, "SIGPIPE"):  # Windows has none.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends us quietly
    try:
        if flags.command in _ONLINE:
            sys.exit(asyncio.run(_with_cluster(flags)))
        sys.exit(
            _convert(flags)
            if flags.command == "convert"
            else _load(_STANDALONE[flags.command])(flags)
        )
    except (InputError, KubeError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except OSError as error:
        sys.exit(f"error: {printable(str(error.filename))}: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    _run(flag_parsing.parse(flag_parsing.commands()[0], sys.argv[1:]))


def inspect_cgpu() -> None:
    flags = flag_parsing.parse(flag_parsing.inspect_cgpu(), sys.argv[1:])
    flags.command = "inspect"
    _run(flags)


def complete() -> None:
    """kubectl runs this as kubectl_complete-gpu. The last line tells the shell whether to offer files."""
    found = flag_parsing.completions(sys.argv[1:])
    print(*found, ":4" if found else ":0", sep="\n")
