"""Keeps the wanted daemons running. What is wanted is on disk, so it outlives this process."""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import anyio
import structlog
from pydantic import ValidationError

from dra_driver.errors import NoAnswerError, NodeError, TransientError
from dra_driver.gpu import device_numbers
from dra_driver.gpu.driver_root import DriverRoot
from dra_driver.mps_supervisor.daemon import CONTROL, Daemon, multi_user_flag
from dra_driver.mps_supervisor.folders import Folders
from dra_driver.mps_supervisor.protocol import DaemonSpec, DaemonStatus, Fault, Reply, Request
from gpu_core.runtime.files import write_atomically
from gpu_core.runtime.tasks import gather

log = structlog.get_logger()

_RETRY_SECONDS = 5
_FAILED_CHECKS_BEFORE_RESTART = 3


@dataclass
class _Entry:
    spec: DaemonSpec
    restarts: int = 0
    started_at: float | None = None
    failed_checks: int = 0
    daemon: Daemon | None = None
    problem: str | None = None
    fault: Fault | None = None
    failed_at: float = float("-inf")


class Supervisor:
    """Runs the node's daemons. Each has a lock, so that a slow one holds up no other."""

    def __init__(self, folder: Path, driver_root: DriverRoot, shm_size: str | None) -> None:
        """With no `shm_size`, daemons use the machine's /dev/shm, which needs no privileges."""
        self._folder = folder
        self._driver_root = driver_root
        self._shm_size = shm_size
        self._entries: dict[str, _Entry] = {}
        self._locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        for file in folder.glob("*/daemon.json"):
            with contextlib.suppress(ValidationError):
                spec = DaemonSpec.model_validate_json(file.read_bytes())
                self._entries[spec.key] = _Entry(spec, restarts=1)

    async def answer(self, request: Request) -> Reply:
        try:
            if request.action == "ensure" and request.spec:
                await self._ensure(request.spec)
            elif request.action == "stop" and request.key:
                async with self._locks[request.key]:
                    await self._stop(request.key)
            elif request.action == "recover" and request.key:
                await self._recover(request.key)
            elif request.action == "terminate":
                entry = self._entries.get(request.key or "")
                if entry and entry.daemon:
                    await entry.daemon.terminate(request.pids)
            else:
                return self._status()
        except (NodeError, OSError) as error:
            return Reply(error=str(error), transient=isinstance(error, TransientError))
        return Reply()

    def _status(self) -> Reply:
        daemons = {
            key: DaemonStatus.model_validate(entry, from_attributes=True)
            for key, entry in self._entries.items()
        }
        try:
            multi_user = multi_user_flag(self._driver_root.require(CONTROL)) is not None
        except (NodeError, OSError) as error:
            return Reply(problem=str(error), daemons=daemons)
        return Reply(multi_user=multi_user, daemons=daemons)

    async def _ensure(self, spec: DaemonSpec) -> None:
        async with self._locks[spec.key]:
            entry = self._entries.setdefault(spec.key, _Entry(spec))
            if entry.spec != spec:
                entry.spec = spec
                await self._start(entry, "its settings have changed")
            elif entry.daemon and entry.daemon.running:
                await self._check(entry, entry.daemon)
                await self._look_for_fault(entry)
                if entry.fault:
                    raise TransientError("the MPS server is in FAULT, and takes no new client")
            else:
                await self._start(entry, "it is not running")

    async def _check(self, entry: _Entry, daemon: Daemon) -> None:
        """A restart ends every client, so it takes repeated proof. Silence is never proof."""
        try:
            await daemon.ensure_server()
        except NodeError as error:
            log.warning("a daemon failed its check", key=entry.spec.key, error=str(error))
            if not isinstance(error, NoAnswerError):
                entry.failed_checks += 1
            if entry.failed_checks < _FAILED_CHECKS_BEFORE_RESTART:
                raise TransientError(str(error)) from error
            await self._start(entry, str(error))
        entry.failed_checks = 0

    async def look_for_faults(self) -> None:
        await gather(*map(self._look_for_fault, list(self._entries.values())))

    async def _look_for_fault(self, entry: _Entry) -> None:
        """A daemon that does not answer says nothing, so the last word stands."""
        daemon = entry.daemon
        if daemon is None or not daemon.running:
            return
        try:
            pids = await daemon.faulted_clients()
        except NodeError:
            return
        if entry.daemon is not daemon:
            return  # it was restarted while we asked
        if (pids is None) != (entry.fault is None):
            log.warning("a server's state changed", key=entry.spec.key, in_fault=pids is not None)
        since = entry.fault.since if entry.fault else time.time()
        entry.fault = None if pids is None else Fault(since=since, client_pids=tuple(pids))

    async def _recover(self, key: str) -> None:
        async with self._locks[key]:
            if entry := self._entries.get(key):
                await self._look_for_fault(entry)
                if entry.fault:
                    await self._start(entry, "its server has stayed in FAULT")

    async def _start(self, entry: _Entry, reason: str) -> None:
        entry.fault = None
        if entry.daemon:
            log.warning("restarting a daemon", key=entry.spec.key, reason=reason)
            await entry.daemon.stop(politely=False)
            entry.restarts += entry.problem is None
        folders = Folders(self._folder / entry.spec.key)
        try:
            device_numbers.make_missing_nodes(Path("/proc"), Path("/dev"))
            folders.create(self._shm_size)
            write_atomically(folders.spec_file, entry.spec.model_dump_json())
            environment = self._driver_root.environment(self._folder / "driver")
            entry.daemon = Daemon(
                entry.spec, folders, self._driver_root.require(CONTROL), environment
            )
            await entry.daemon.start(private_shm=self._shm_size is not None)
            await entry.daemon.ensure_server(fresh=True)
        except (NodeError, OSError) as error:
            entry.problem, entry.failed_at = str(error), time.monotonic()
            if entry.daemon:
                await entry.daemon.stop(politely=False)
            raise
        entry.problem, entry.failed_checks, entry.started_at = None, 0, time.time()
        log.info("daemon started", key=entry.spec.key, restarts=entry.restarts)

    async def _stop(self, key: str) -> None:
        entry = self._entries.pop(key, None)
        if entry and entry.daemon:
            await entry.daemon.stop()
            log.info("daemon stopped", key=key)
        Folders(self._folder / key).remove()

    async def revive(self) -> None:
        await gather(*map(self._revive, list(self._entries)))

    async def _revive(self, key: str) -> None:
        if self._locks[key].locked():
            return
        async with self._locks[key]:
            entry = self._entries.get(key)
            if entry is None or (entry.daemon and entry.daemon.running):
                return
            if time.monotonic() - entry.failed_at > _RETRY_SECONDS:
                try:
                    await self._start(entry, "it is not running")
                except (NodeError, OSError) as error:
                    log.warning("daemon did not restart", key=key, error=str(error))

    async def close(self) -> None:
        """Stops the processes and keeps the folders, for the next supervisor to take over."""
        daemons = [entry.daemon for entry in self._entries.values() if entry.daemon]
        await gather(*(daemon.stop(politely=False) for daemon in daemons))
