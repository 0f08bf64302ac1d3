"""NVML, called through a child process.

A call into a hung GPU cannot be cancelled, and pynvml never unloads the library. A child can be
left waiting, or ended. It is ended seldom, since without persistence mode that makes every GPU
start from cold.
"""

import contextlib
import itertools
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import anyio
from anyio.abc import Process, TaskGroup
from anyio.streams.buffered import BufferedByteReceiveStream

from dra_driver.errors import TransientError
from dra_driver.gpu.calls import library
from dra_driver.gpu.driver_root import DriverRoot
from dra_driver.gpu.facts import Failure
from dra_driver.gpu.nvml_worker import LENGTH
from gpu_core.runtime.tasks import gather

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

CALL_SECONDS = 30.0
START_SECONDS = 300.0
NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, IN_USE = 3, 4, 15, 19
TIMEOUT, UNKNOWN = 10, 999
IN_MAINTENANCE = "the node is in maintenance until it is uncordoned"
# Uninitialized, driver not loaded, library mismatch: only a new process can recover.
_STALE_LIBRARY = (1, 9, 18)
_MAX_WORKERS = 3


class NvmlError(TransientError):
    """An NVML call failed. `code` is NVML's own, or 0 if it gave none."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class _Backoff:
    """Pauses that double, from one second up to a limit."""

    def __init__(self, longest_seconds: float) -> None:
        self._longest_seconds = longest_seconds
        self.reset()

    def reset(self) -> None:
        self._seconds, self._until = 1.0, float("-inf")

    @property
    def pausing(self) -> bool:
        return time.monotonic() < self._until

    def pause(self) -> None:
        self._until = time.monotonic() + self._seconds
        self._seconds = min(self._longest_seconds, 2 * self._seconds)


class _Worker:
    def __init__(self, process: Process, tasks: TaskGroup) -> None:
        self.retired = False
        self._process = process
        self._numbers = itertools.count()
        self._waiting: dict[int, anyio.Future[Any]] = {}
        self._overdue: dict[int, tuple[object, ...]] = {}
        """The calls that timed out and still run, each with the GPU that it is about."""
        self._reader = tasks.start_soon(self._read)

    @property
    def alive(self) -> bool:
        """A process that the driver holds in the kernel outlives even SIGKILL."""
        return self._process.returncode is None

    async def _read(self) -> None:
        assert self._process.stdout
        replies = BufferedByteReceiveStream(self._process.stdout)
        with contextlib.suppress(anyio.IncompleteRead):
            while True:
                (length,) = LENGTH.unpack(await replies.receive_exactly(LENGTH.size))
                number, result = pickle.loads(await replies.receive_exactly(length))
                self._overdue.pop(number, None)
                self._answer(number, result)
        self.retired = True
        for number in self._waiting:
            self._answer(number, Failure("the NVML process ended"))

    def _answer(self, number: int, result: object) -> None:
        if (future := self._waiting.get(number)) and future.status is future.Status.PENDING:
            future.return_value = result

    async def call(
        self, function: Callable[..., T], arguments: tuple[object, ...], seconds: float
    ) -> T:
        result: T | Failure
        if arguments[:1] in self._overdue.values():
            result = Failure("an earlier call has still not returned")
        else:
            result = await self._send(function, arguments, seconds)
        if isinstance(result, Failure):
            if result.code in _STALE_LIBRARY:
                self.retire()
            subject = f" on {arguments[0]}" if arguments else ""
            raise NvmlError(f"NVML {function.__name__}{subject}: {result.text}", result.code)
        return result

    async def _send(
        self, function: Callable[..., T], arguments: tuple[object, ...], seconds: float
    ) -> T | Failure:
        assert self._process.stdin
        number = next(self._numbers)
        future = self._waiting[number] = anyio.Future[T | Failure]()
        try:
            with anyio.fail_after(seconds):
                # It may have ended.
                with contextlib.suppress(anyio.BrokenResourceError, ConnectionError):
                    await self._process.stdin.send(pickle.dumps((number, function, arguments)))
                return await future
        except TimeoutError:
            self._overdue[number] = arguments[:1]
            return Failure(f"no answer within {seconds:g} s")
        finally:
            del self._waiting[number]
            if self.retired:
                self.retire()

    def retire(self) -> None:
        """Ends the process once the calls under way, which may be for healthy GPUs, are over."""
        self.retired = True
        if not self._waiting:
            self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def close(self) -> None:
        self.retired = True
        self._kill()
        with anyio.move_on_after(2):
            await self._reader.wait()
            await self._process.wait()


class Nvml:
    """Calls NVML in a worker, which it starts when needed. At most one worker is not retired."""

    def __init__(self, root: DriverRoot, tasks: TaskGroup) -> None:
        self._root = root
        self._tasks = tasks
        self._workers: list[_Worker] = []
        self._library: tuple[Path, int, int] | None = None
        self._starting = anyio.Lock()
        self._failed_start = NvmlError("NVML has not started")
        self._starts = _Backoff(longest_seconds=30)
        self._refreshes = _Backoff(longest_seconds=300)
        self.in_maintenance = False
        """While this is set no worker starts, and every call fails."""

    @property
    def attached(self) -> bool:
        return any(worker.alive for worker in self._workers)

    def set_maintenance(self, wanted: bool) -> None:
        self.in_maintenance = wanted

    def refuse_in_maintenance(self) -> None:
        if self.in_maintenance:
            raise NvmlError(IN_MAINTENANCE)

    async def _current(self) -> _Worker:
        async with self._starting:
            self.refuse_in_maintenance()
            if self._workers and not self._workers[-1].retired:
                return self._workers[-1]
            self.follow_driver()
            path = self._root.nvml()
            if self._starts.pausing:
                raise NvmlError(str(self._failed_start), self._failed_start.code)
            try:
                worker = await self._start(path)
            except NvmlError as error:
                self._failed_start = error
                self._starts.pause()
                raise
            self._starts.reset()
            return worker

    async def _start(self, path: Path) -> _Worker:
        self._workers = [worker for worker in self._workers if worker.alive]
        if len(self._workers) >= _MAX_WORKERS:
            raise NvmlError("earlier NVML processes are stuck in the driver; reboot the node")
        try:
            command = [sys.executable, "-m", "dra_driver.gpu.nvml_worker"]
            process = await anyio.open_process(command, stderr=None)
        except OSError as error:
            raise NvmlError(f"the NVML process cannot be started: {error.strerror}") from error
        self._workers.append(worker := _Worker(process, self._tasks))
        try:
            self.refuse_in_maintenance()
            await worker.call(library.start, (str(path),), START_SECONDS)
        except BaseException:
            worker.retire()
            raise
        return worker

    def _retire(self) -> None:
        for worker in self._workers:
            worker.retire()

    def follow_driver(self) -> None:
        """Lets go of a library that has been removed or replaced."""
        try:
            path = self._root.nvml()
            # The GPU Operator can mount the same version anew under the same path.
            found = (path, path.stat().st_dev, path.stat().st_ino)
        except (TransientError, OSError):
            found = None
        if found != self._library:
            self._library = found
            self._starts.reset()
            self._retire()

    def refresh(self, *, needed: bool) -> None:
        """Replaces the worker, ever more rarely for as long as that stays needed."""
        if not needed:
            self._refreshes.reset()
        elif not self._refreshes.pausing:
            self._refreshes.pause()
            self._retire()

    async def read(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Runs a function of `dra_driver.gpu.calls` in the worker."""
        return await (await self._current()).call(function, arguments, CALL_SECONDS)

    async def change(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """The same, for a function that changes the GPU. Record the change first."""
        return await self.read(function, *arguments)

    async def close(self) -> None:
        await gather(*(worker.close() for worker in self._workers))
