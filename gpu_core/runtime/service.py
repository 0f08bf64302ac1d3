"""What the three long-running processes have in common: flags, shutdown and periodic work."""

import argparse
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import anyio
import structlog

from gpu_core.api.policy import SHARE_STRATEGIES, Policy
from gpu_core.runtime import logs
from gpu_core.runtime.wakeup import Wakeup

log = structlog.get_logger()


def boolean(text: str) -> bool:
    if text not in ("true", "false"):
        raise argparse.ArgumentTypeError("write true or false")
    return text == "true"


def seconds_or_never(text: str) -> float | None:
    return None if text == "never" else float(text)


def address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdigit():
        raise argparse.ArgumentTypeError("write HOST:PORT, or :PORT for every address")
    return host.strip("[]"), int(port)


def parser(description: str) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    flags.add_argument("--log-level", choices=logs.LEVELS, default="info", help="least level shown")
    flags.add_argument("--http-address", type=address, help="serve probes and metrics here")
    flags.add_argument("--metrics-token-file", type=Path, help="serve metrics only to its bearer")
    return flags


def add_policy_flags(flags: argparse.ArgumentParser) -> None:
    add = flags.add_argument
    add(
        "--allocator",
        choices=("controller", "scheduler"),
        default=Policy.allocator,
        help="who chooses devices",
    )
    add(
        "--default-mps-scope",
        choices=("Namespace", "Team", "Cluster"),
        default=Policy.default_mps_scope,
        help="for claims that name none",
    )
    add("--allow-cluster-scope", type=boolean, default=True, help="false keeps namespaces apart")
    add(
        "--toleration-key",
        default=Policy.toleration_key,
        help="of the taint that a gpuType tolerates",
    )
    add(
        "--default-strategy",
        choices=SHARE_STRATEGIES,
        default=Policy.default_strategy,
        help="for shares that are asked for in the annotation",
    )


def policy_from(flags: argparse.Namespace) -> Policy:
    return Policy(
        flags.default_mps_scope,
        flags.allow_cluster_scope,
        flags.toleration_key,
        flags.allocator,
        flags.default_strategy,
    )


def run(main: Callable[[], Awaitable[None]], log_level: str) -> None:
    """Runs `main` until it ends or a signal asks the process to stop."""

    async def cancel_on(signals: AsyncIterator[int], scope: anyio.CancelScope) -> None:
        await anext(signals)
        scope.cancel()

    async def until_signalled() -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_on, signals, tasks.cancel_scope)
                await main()
                tasks.cancel_scope.cancel()

    logs.configure(log_level)
    try:
        anyio.run(until_signalled)
    except BaseExceptionGroup as group:
        (error,) = group.exceptions  # Only `main` can fail, and callers catch its errors by type.
        raise error from error.__cause__


class Ticker:
    """Runs a job at once, then at an interval and whenever it is poked. It outlives failures."""

    def __init__(self, job: Callable[[], Awaitable[None]], interval_seconds: float) -> None:
        self._job = job
        self._interval_seconds = interval_seconds
        self._poked = Wakeup()

    def poke(self, *_: object) -> None:
        self._poked.set()

    async def run(self) -> None:
        while True:
            self._poked.clear()
            wait_seconds = self._interval_seconds
            try:
                await self._job()
            except Exception:
                log.exception("periodic job failed", job=self._job.__qualname__)
                await anyio.sleep(1)
                wait_seconds = min(wait_seconds, 2)
            with anyio.move_on_after(wait_seconds):
                await self._poked.wait()
