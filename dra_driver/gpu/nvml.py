"""NVML, called through a child process.

A call into a hung GPU cannot be cancelled, and pynvml never unloads the library. Replacing the
child solves both.
"""

import asyncio
import contextlib
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from dra_driver.api.inventory import Mig, MigProfile
from dra_driver.api.model import Record
from dra_driver.api.share import MigPlacement
from dra_driver.errors import TransientError
from dra_driver.gpu.driver_root import DriverRoot

READ_SECONDS = 8.0
CHANGE_SECONDS = 25.0
IN_USE = 19
# Uninitialized, driver not loaded, library mismatch: only a new process can recover.
_STALE_LIBRARY = (1, 9, 18)


class NvmlError(TransientError):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Instance(Record):
    profile: str
    start: int
    size: int
    uuid: str | None
    gpu_instance_id: int
    compute_instance_id: int | None

    def placement(self) -> MigPlacement:
        return MigPlacement(self.profile, self.start, self.size, self.uuid)

    def is_at(self, placement: MigPlacement) -> bool:
        return (self.profile, self.start) == (placement.profile, placement.start)


class MigState(Record):
    enabled: bool
    pending: bool
    profiles: tuple[MigProfile, ...]
    instances: tuple[Instance, ...]

    def as_found(self, enabled: bool, switchable: bool, ours: set[MigPlacement]) -> Mig:
        theirs = [i.placement() for i in self.instances if not any(map(i.is_at, ours))]
        return Mig(
            enabled=enabled,
            pending=self.pending,
            switchable=switchable,
            profiles=self.profiles,
            instances=tuple(theirs),
        )


class Process(Record):
    pid: int
    memory_mib: int | None
    compute_percent: int | None


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process, library: Path) -> None:
        self.library = library
        self.retired = False
        self._process = process
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        assert self._process.stdout
        async for line in self._process.stdout:
            reply = json.loads(line)
            if (future := self._waiting.get(reply["id"])) and not future.done():
                future.set_result(reply)
        self.retired = True
        for future in self._waiting.values():
            if not future.done():
                future.set_result({"error": "the NVML process ended", "code": 0})

    async def call(self, name: str, arguments: tuple[object, ...], seconds: float) -> Any:
        assert self._process.stdin
        number = next(self._ids)
        future = self._waiting[number] = asyncio.get_running_loop().create_future()
        request = {"id": number, "call": name, "arguments": arguments}
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        try:
            async with asyncio.timeout(seconds):
                reply = await future
            self.retired |= reply.get("code") in _STALE_LIBRARY
        except TimeoutError:
            self.retired = True
            reply = {"error": f"no answer within {seconds:g} s", "code": 0}
        finally:
            del self._waiting[number]
            if self.retired:
                self.retire()
        if "error" in reply:
            subject = f" on {arguments[0]}" if arguments else ""
            raise NvmlError(f"NVML {name}{subject}: {reply['error']}", reply["code"])
        return reply["result"]

    def retire(self) -> None:
        """Ends the process once the calls under way, which may be for healthy GPUs, are over."""
        self.retired = True
        if not self._waiting:
            self.kill()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def close(self) -> None:
        self.kill()
        await asyncio.wait([self._reader], timeout=1)


class Nvml:
    def __init__(self, root: DriverRoot) -> None:
        self._root = root
        self._worker: _Worker | None = None
        self._starting = asyncio.Lock()

    async def _current(self) -> _Worker:
        async with self._starting:
            if self._worker is None or self._worker.retired:
                library, pipe = self._root.nvml(), asyncio.subprocess.PIPE
                process = await asyncio.create_subprocess_exec(
                    sys.executable,
                    "-m",
                    "dra_driver.gpu.nvml_worker",
                    stdin=pipe,
                    stdout=pipe,
                    limit=2**22,
                )
                self._worker = _Worker(process, library)
                try:
                    await self._worker.call("start", (str(library),), CHANGE_SECONDS)
                except BaseException:
                    self._worker.retire()
                    raise
            return self._worker

    def follow_driver(self) -> None:
        """Lets go of a library that has been removed or replaced."""
        try:
            library = self._root.nvml()
        except TransientError:
            library = None
        if self._worker and self._worker.library != library:
            self._worker.retire()

    def restart(self) -> None:
        if self._worker:
            self._worker.retire()

    async def read(self, name: str, *arguments: object) -> Any:
        """Calls the function of this name in `nvml_calls`."""
        return await (await self._current()).call(name, arguments, READ_SECONDS)

    async def change(self, name: str, *arguments: object) -> Any:
        return await (await self._current()).call(name, arguments, CHANGE_SECONDS)

    async def mig_state(self, uuid: str) -> MigState | None:
        state = await self.read("mig_state", uuid)
        return MigState.model_validate(state) if state else None

    async def processes(self, uuid: str) -> list[Process] | None:
        found = await self.read("processes", uuid)
        return None if found is None else [Process.model_validate(entry) for entry in found]

    async def close(self) -> None:
        if self._worker:
            await self._worker.close()
