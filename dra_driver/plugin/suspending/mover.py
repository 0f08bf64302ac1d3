"""Moves one pod's processes off their GPU and back, by the driver's checkpoint calls.

Each move begins by asking the driver for the processes' states, so it can be repeated after a kill
at any point. A process is on record before it is locked.
"""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import anyio

from dra_driver.checkpoint import PodSuspension, StoppedProcess
from dra_driver.errors import NodeError, TransientError
from dra_driver.gpu.calls import device
from dra_driver.gpu.cuda_checkpoint import (
    QUESTION_SECONDS,
    CudaRefusedError,
    CudaTimeoutError,
    NoCudaProcessError,
    ProcessState,
)
from dra_driver.plugin.node_pods import NodePods
from dra_driver.plugin.suspending.accounting import Accounting
from dra_driver.plugin.suspending.ram import Copy, RamRule
from dra_driver.sharing.setup import Host
from gpu_core.k8s.quantity import format_mib

_LOCK_SECONDS = 30
_POLL_SECONDS = 0.2
_MARGIN_MIB = 512
# A restore has the GPU's lock, so one that hangs is given up long before the pod's time is over.
_RESTORE_SECONDS, _SLOWEST_MIB_A_SECOND = 60, 500

States = dict[int, ProcessState]


class _Listing(NamedTuple):
    copy: Copy
    worked: frozenset[int]


class PodLostError(NodeError):
    """The pod has lost its state, and cannot go on."""


@dataclass(eq=False)
class Mover:
    """One move of one pod, whose calls all end by `_deadline`."""

    _host: Host
    _node_pods: NodePods
    _accounting: Accounting
    _ram: RamRule
    _pod_uid: str
    _gpu_uuid: str
    _deadline: float

    def __post_init__(self) -> None:
        self._cuda = self._host.cuda_checkpoint
        self.has_seen_work = False
        """The driver had samples of the pod's work, before any copy could have caused them."""

    @property
    def _record(self) -> PodSuspension:
        if (record := self._host.checkpoint.state.suspensions.get(self._pod_uid)) is None:
            raise NodeError("its claim is no longer prepared")
        return record

    def _store(self, **fields: object) -> None:
        self._host.checkpoint.set_suspension(self._pod_uid, self._record.model_copy(update=fields))

    def _seconds(self, most: float) -> float:
        self._host.nvml.refuse_in_maintenance()  # libcuda attaches to the driver too
        if (left := self._deadline - time.time()) <= 0:
            raise TransientError("the time that the node had for this is over")
        return min(most, left)

    def _is_alive(self, process: StoppedProcess) -> bool:
        return self._accounting.started(process.pid) == process.started

    def _put_on_record(self, copy: Copy) -> None:
        known = {p.pid: p for p in self._record.processes if self._is_alive(p)}
        for pid, mib in copy.items():
            # In this order, the time cannot be that of another process which had the pid before.
            started = self._accounting.started(pid)
            if started and self._node_pods.pod_uid_of(pid) == self._pod_uid:
                known[pid] = StoppedProcess(pid=pid, started=started, memory_mib=mib)
        self._store(processes=tuple(known.values()))

    async def _call(
        self, call: Callable[[int, float], Awaitable[None]], pid: int, most_seconds: float
    ) -> bool:
        """False if the process has ended, or has no CUDA state."""
        if not any(p.pid == pid and self._is_alive(p) for p in self._record.processes):
            return False
        try:
            await call(pid, self._seconds(most_seconds))
        except NoCudaProcessError:
            return False
        return True

    async def _states_of(self, pids: Iterable[int]) -> States:
        states = {}
        for pid in pids:
            with contextlib.suppress(NoCudaProcessError):
                states[pid] = await self._cuda.state(pid, self._seconds(QUESTION_SECONDS))
                if states[pid] is ProcessState.FAILED:
                    raise PodLostError(f"the GPU driver has given up on process {pid}")
        return states

    async def states(self) -> States:
        """Of those on record that still live. NVML does not list one that is checkpointed."""
        if not self._record.is_listed:
            pids = (await self._accounting.pids_of([self._pod_uid]))[self._pod_uid]
            self._put_on_record(dict.fromkeys(await self._states_of(pids)))
            self._store(is_listed=True)
        return await self._states_of(p.pid for p in self._record.processes if self._is_alive(p))

    async def on_the_gpu(self) -> Copy:
        return (await self._listing()).copy

    async def _listing(self) -> _Listing:
        with anyio.move_on_after(self._seconds(QUESTION_SECONDS)):
            if found := await self._host.nvml.read(device.activity, self._gpu_uuid):
                own = {
                    process.pid: process.memory_mib
                    for process in found.processes
                    if self._node_pods.pod_uid_of(process.pid) == self._pod_uid
                }
                return _Listing(own, found.worked)
        raise TransientError(f"{self._host.name_of(self._gpu_uuid)} does not list its processes")

    async def _free_mib(self) -> int:
        with anyio.move_on_after(self._seconds(QUESTION_SECONDS)):
            if (mib := await self._host.nvml.read(device.free_mib, self._gpu_uuid)) is not None:
                return mib
        raise TransientError(
            f"{self._host.name_of(self._gpu_uuid)} does not report its free memory"
        )

    async def take_off(self) -> None:
        """Returns once NVML lists none of the pod's processes. All are locked before any is copied."""
        states = await self.states()
        while (listing := await self._listing()).copy:
            staying = {
                p: m
                for p, m in listing.copy.items()
                if states.get(p) is not ProcessState.CHECKPOINTED
            }
            self.has_seen_work |= not listing.worked.isdisjoint(staying)
            if not staying:
                await anyio.sleep(_POLL_SECONDS)  # NVML may be behind
                continue
            if problem := self._ram.problem(self._pod_uid, staying):
                raise NodeError(problem)
            self._ram.begin(self._pod_uid, staying)
            self._put_on_record(staying)
            if running := [pid for pid in staying if states.get(pid) is not ProcessState.LOCKED]:
                states |= await self._lock(running)
            else:
                await self._copy_out(list(staying))
                states |= dict.fromkeys(staying, ProcessState.CHECKPOINTED)

    async def _lock(self, pids: Sequence[int]) -> States:
        locked = {}
        for pid in pids:
            if await self._call(self._cuda.lock, pid, _LOCK_SECONDS):
                locked[pid] = ProcessState.LOCKED
            elif await self._stays_listed(pid):
                raise NodeError(
                    f"process {pid} uses the GPU without CUDA, and only CUDA can be suspended"
                )
        return locked

    async def _stays_listed(self, pid: int) -> bool:
        await anyio.sleep(_POLL_SECONDS)  # it may just be ending
        return pid in await self.on_the_gpu()

    async def _copy_out(self, pids: Sequence[int]) -> None:
        if self._record.spare_mib is None:
            spare_mib = await self._free_mib()
            self._store(spare_mib=spare_mib)
        for pid in pids:
            if not await self._call(self._cuda.checkpoint, pid, float("inf")):
                raise PodLostError(f"process {pid} ended while its GPU memory was copied")

    async def require_room(self, states: States, most_mib: int) -> None:
        """A restore that runs out of memory is fatal. `most_mib` stands in for sizes that were lost."""
        record = self._record
        sizes = [
            p.memory_mib for p in record.processes if states.get(p.pid) is ProcessState.CHECKPOINTED
        ]
        if not sizes:
            return
        if None in sizes:
            needed = most_mib - sum(mib or 0 for mib in (await self.on_the_gpu()).values())
        else:
            spare = _MARGIN_MIB if record.spare_mib is None else record.spare_mib
            needed = sum(mib or 0 for mib in sizes) + min(_MARGIN_MIB, spare)
        if await self._free_mib() < needed:
            raise TransientError(
                f"{self._host.name_of(self._gpu_uuid)} does not have the {format_mib(needed)} free "
                "that its memory needs"
            )

    async def put_back(self, states: States) -> None:
        """All are restored before any runs, as one that ran could take the others' room."""
        sizes = {process.pid: process.memory_mib for process in self._record.processes}
        for pid in (pid for pid in states if states[pid] is ProcessState.CHECKPOINTED):
            size = sizes[pid]
            seconds = (
                float("inf") if size is None else _RESTORE_SECONDS + size / _SLOWEST_MIB_A_SECOND
            )
            try:
                await self._call(self._cuda.restore, pid, seconds)
            except (CudaRefusedError, CudaTimeoutError) as error:
                raise PodLostError(f"its GPU memory could not be put back: {error}") from error
        for pid in (pid for pid in states if states[pid] is not ProcessState.RUNNING):
            await self._call(self._cuda.unlock, pid, QUESTION_SECONDS)
