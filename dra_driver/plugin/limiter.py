"""Sets each container's hard limit when its hook asks, and keeps a record of what was set."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import structlog
from pydantic import Field, ValidationError

from dra_driver.api.grant import Grant
from dra_driver.api.inventory import Inventory
from dra_driver.api.model import Record, printable
from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError
from dra_driver.files import read_or_none, write_atomically
from dra_driver.plugin.cdi import limit_hook, specs
from dra_driver.service import Ticker
from dra_driver.sharing import hard_limit
from dra_driver.sharing.hard_limit import LimitRefusedError
from dra_driver.sharing.setup import Host

log = structlog.get_logger()

_LOOK_SECONDS = 5
_KEEP_SECONDS = 300


class _RuntimeState(Record):
    id: str = Field(pattern=r"^[0-9A-Za-z][-_0-9A-Za-z]{0,127}$")
    pid: int


class Limits(Record):
    """What was set for one container."""

    pid: int
    cgroup: str
    mib_by_device: dict[str, dict[str, int]] = Field(default_factory=dict)
    """By CDI device, then by GPU UUID. The hook runs once for each CDI device."""

    def mib_by_gpu(self) -> Counter[str]:
        return sum(map(Counter, self.mib_by_device.values()), Counter[str]())


class Limiter:
    def __init__(
        self, host: Host, inventory: Callable[[], Inventory], changed: Callable[[], None]
    ) -> None:
        self._host = host
        self._inventory = inventory
        self._changed = changed
        self._answering: set[asyncio.Task[None]] = set()
        self.refused_claims: set[str] = set()
        """The UIDs of claims that had a container turned away for good."""

    def _record_file(self, container_id: str) -> Path:
        return self._host.limits_folder / f"{container_id.rpartition('/')[2]}.json"

    def limits_of(self, container_id: str) -> Limits | None:
        try:
            return Limits.model_validate_json(read_or_none(self._record_file(container_id)) or "")
        except ValidationError:
            return None

    def _is_running(self, limits: Limits | None) -> bool:
        if limits is None:
            return False
        listed = read_or_none(self._host.proc_root / str(limits.pid) / "cgroup") or ""
        # A process that has ended but is not yet reaped still names its cgroup.
        return limits.cgroup in listed and "(deleted)" not in listed

    def forget_all_but(self, container_ids: Collection[str]) -> None:
        """Also what a hook that was killed has left. A new container is in no pod's status yet."""
        kept = set(map(self._record_file, container_ids))
        for file in set(self._host.limits_folder.glob("*.*")) - kept:
            with contextlib.suppress(FileNotFoundError):
                is_old = time.time() - file.stat().st_mtime > _KEEP_SECONDS
                if is_old and not self._is_running(self.limits_of(file.stem)):
                    file.unlink()
        self.refused_claims &= self._host.checkpoint.state.claims.keys()

    async def enforce(self, limits: Limits) -> None:
        """Raises NodeError. A refusal also withdraws hard limits from the node."""
        sizes = {gpu.uuid: gpu.bookable_mib for gpu in self._inventory().gpus}
        try:
            for uuid, mib in limits.mib_by_gpu().items():
                # The clients of a claim that holds its GPU whole may add up to more than there is.
                await hard_limit.ensure(
                    self._host, uuid, limits.cgroup, min(mib, sizes.get(uuid) or mib)
                )
        except LimitRefusedError as error:
            if not self._is_running(limits):
                raise NodeError("the container has ended") from error
            self.withdraw(str(error))
            raise

    def withdraw(self, cause: str) -> None:
        if self._host.checkpoint.state.faults.hard_limits is None:
            log.warning("hard limits are withdrawn", cause=cause)
            self._host.checkpoint.note_faults(hard_limits=cause)
            self._changed()

    def _group_of(self, cdi_device: str) -> tuple[str, PreparedClaim, Sequence[Grant]]:
        for uid, claim in self._host.checkpoint.state.claims.items():
            for position, group in enumerate(claim.groups().values()):
                if specs.device_name(uid, position) == cdi_device:
                    return uid, claim, group
        raise NodeError("its claim is not prepared on this node")

    async def _limit(self, cdi_device: str, container: _RuntimeState) -> None:
        uid, claim, group = self._group_of(cdi_device)
        wanted = {g.gpu_uuid: claim.container_mib(g) for g in group if g.share.hard_limit}
        try:
            cgroup = hard_limit.cgroup_of(self._host, container.pid)
            if cgroup is None:
                raise NodeError("the plugin cannot see its process; the plugin needs hostPID")
            earlier = self.limits_of(container.id)
            by_device = (earlier.mib_by_device if earlier else {}) | {cdi_device: wanted}
            limits = Limits(pid=container.pid, cgroup=cgroup, mib_by_device=by_device)
            await self.enforce(limits)
        except LimitRefusedError as error:
            self.refused_claims.add(uid)
            self.withdraw(str(error))
            raise
        self.refused_claims.discard(uid)
        write_atomically(self._record_file(container.id), limits.model_dump_json())

    async def _answer(self, request: Path, reply: int) -> None:
        answer = limit_hook.OK
        try:
            state = request.with_suffix(limit_hook.STATE).read_bytes()
            cdi_device = request.name.partition(".")[0]
            await self._limit(cdi_device, _RuntimeState.model_validate_json(state))
        except (NodeError, OSError, ValidationError) as error:
            log.warning("a container is refused", error=str(error))
            answer = printable(f"the container's GPU memory cannot be limited: {error}")[:500]
        with contextlib.suppress(OSError):
            os.write(reply, f"{answer}\n".encode())
        os.close(reply)

    async def serve(self) -> None:
        """Requests are files, so those that came while no plugin ran are answered too."""
        folder = self._host.limits_folder

        async def take_requests() -> None:
            for request in folder.glob(f"*{limit_hook.REPLY}"):
                with contextlib.suppress(OSError):  # its hook has timed out
                    reply = os.open(request, os.O_WRONLY | os.O_NONBLOCK)
                    request.unlink()
                    task = asyncio.create_task(self._answer(request, reply))
                    self._answering.add(task)
                    task.add_done_callback(self._answering.discard)

        def on_ring() -> None:
            os.read(doorbell, 4096)
            ticker.poke()

        ticker, loop = Ticker(take_requests, _LOOK_SECONDS), asyncio.get_running_loop()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(folder / limit_hook.DOORBELL, 0o600)
        doorbell = os.open(folder / limit_hook.DOORBELL, os.O_RDWR | os.O_NONBLOCK)
        loop.add_reader(doorbell, on_ring)
        try:
            await ticker.run()
        finally:
            loop.remove_reader(doorbell)
            os.close(doorbell)
