"""Prepare and unprepare: makes the node match the grants of the claims in its checkpoint."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

import anyio
import structlog

from dra_driver import sharing
from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError, TransientError
from dra_driver.plugin.cdi import device_edits, driver_edits, limit_hook, specs
from dra_driver.plugin.cdi.specs import Json
from dra_driver.plugin.suspending import orders
from dra_driver.sharing import mig, mps
from dra_driver.sharing.setup import Edits, GrantedDevice, Host
from gpu_core import booking
from gpu_core.api import suspension
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.share import Role
from gpu_core.booking import unowned
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.tasks import gather

log = structlog.get_logger()


def cdi_ids(uid: str, claim: PreparedClaim) -> dict[str, list[str]]:
    """By group. They follow from the grants alone: after a reboot the kubelet expects the same."""
    return {
        name: []
        if group[0].share.role is Role.MIG_PARENT
        else [f"{specs.KIND}={specs.device_name(uid, position)}"]
        for position, (name, group) in enumerate(claim.groups().items())
    }


class Preparer:
    """Sets claims up and takes them down: one at a time on a GPU, and repeatable at any point."""

    def __init__(
        self, host: Host, spec_folder: specs.SpecFolder, inventory: Callable[[], Inventory]
    ) -> None:
        self._host = host
        self._checkpoint = host.checkpoint
        self._specs = spec_folder
        self._inventory = inventory
        self._locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    @contextlib.asynccontextmanager
    async def holding(self, gpu_uuids: Iterable[str]) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for uuid in sorted(set(gpu_uuids)):  # one order for all, so no deadlock
                await stack.enter_async_context(self._locks[uuid])
            yield

    def _gpu(self, grant: Grant) -> Gpu:
        inventory = self._inventory()
        gpu = next((gpu for gpu in inventory.gpus if gpu.uuid == grant.gpu_uuid), None)
        if gpu is None or inventory.problem:
            raise TransientError(inventory.problem or f"{grant.gpu_uuid} is not on this node")
        if gpu.problem and grant.share.role is not Role.ADMIN:
            raise TransientError(f"{self._host.name_of(gpu.uuid)} is withdrawn: {gpu.problem}")
        return gpu

    def _refuse_overbooking(self, uid: str, claim: PreparedClaim) -> None:
        state = self._checkpoint.state
        for position, grant in enumerate(claim.grants):
            others = [(key, g) for key, g in state.grants_on(grant.gpu_uuid) if key != uid]
            own = [g for g in claim.grants[:position] if g.gpu_uuid == grant.gpu_uuid]
            held = [g.share.suspended() if state.is_lent(key) else g.share for key, g in others]
            held += [g.share for g in own]
            gpu = self._gpu(grant)
            if not unowned.is_substantial(gpu):
                gpu = unowned.ignored_on(gpu)  # not worth holding back a pod that is already bound
            if refusal := booking.conflict(gpu, held, grant.share):
                holders = sorted({state.claims[key].key for key, _ in others}) or ["no other claim"]
                raise TransientError(
                    f"{self._host.name_of(gpu.uuid)} would be overbooked ({refusal.text}); "
                    f"it is held by {', '.join(holders[:5])}"
                )

    def refuse_return(self, uid: str) -> None:
        """Raises TransientError while a claim that cannot share with this suspended one is prepared."""
        state = self._checkpoint.state
        for grant in state.claims[uid].grants if uid in state.claims else ():
            grants = state.grants_on(grant.gpu_uuid)
            held = [g.share for key, g in grants if key != uid and not state.is_off_the_gpu(key)]
            # Memory that no claim owns is measured afresh for the restore.
            if refusal := booking.conflict(unowned.ignored_on(self._gpu(grant)), held, grant.share):
                raise TransientError(
                    f"{self._host.name_of(grant.gpu_uuid)} has no room for it yet ({refusal.text})"
                )

    async def set_up_again(self, uid: str) -> None:
        """Puts a claim's settings back after its suspension. The caller is `holding` its GPU."""
        if claim := self._checkpoint.state.claims.get(uid):
            for grant in claim.grants:
                await sharing.release(self._host, grant.gpu_uuid)
            await self._apply(uid, claim)

    async def prepare(self, uid: str, claim: PreparedClaim, suspended: Pod | None = None) -> None:
        """`suspended` is the claim's pod if that has lent its share, which a reboot does not end."""
        known = self._checkpoint.state.claims.get(uid)
        if known and known.grants != claim.grants:
            await self.unprepare(uid)  # the claim was freed and allocated anew behind our back
        async with self.holding(grant.gpu_uuid for grant in claim.grants):
            if uid not in self._checkpoint.state.claims:
                if suspended is None:
                    self._refuse_overbooking(uid, claim)
                for gpu_uuid in {grant.gpu_uuid for grant in claim.grants}:
                    await sharing.release(self._host, gpu_uuid)
                self._checkpoint.set_claim(uid, claim)
                if suspended:
                    record = orders.follow(None, suspension.current(suspended), uid)
                    self._checkpoint.put_suspension(suspended.metadata.uid, record)
            await self._apply(uid, claim)
            self._checkpoint.set_claim(uid, claim.model_copy(update={"ready": True}))

    async def _apply(self, uid: str, claim: PreparedClaim) -> None:
        host, devices, hooks = self._host, {}, set[str]()
        for position, group in enumerate(claim.groups().values()):
            granted = [await mig.provide(host, grant, self._gpu(grant)) for grant in group]
            if group[0].share.role is not Role.MIG_PARENT:
                name = specs.device_name(uid, position)
                limiting = self._limit_hooks(name, granted)
                edits = Edits()  # which is all that a strategy that can be suspended has
                if not self._checkpoint.state.is_off_the_gpu(uid):
                    edits = await sharing.SETUPS[group[0].share.strategy].apply(host, granted)
                devices[name] = device_edits.group_edits(host, granted, edits, limiting)
                hooks |= {edits.prestart_hook} if edits.prestart_hook else set()
        if devices:
            self._specs.write(uid, driver_edits.common_edits(host, hooks), devices)

    def _limit_hooks(self, cdi_device: str, granted: Sequence[GrantedDevice]) -> list[Json]:
        folder = self._host.limits_folder
        limited = [device for device in granted if device.grant.share.hard_limit]
        lacking = [device for device in limited if not device.gpu.hard_limits]
        if any(device.grant.share.hard_limit == "Required" for device in lacking):
            report = self._inventory().hard_limits
            cause = (report and report.problem) or "they need driver R615 or later"
            raise NodeError(f"it requires a hard limit, and this node has none now: {cause}")
        return [limit_hook.hook(folder, cdi_device)] if limited and not lacking else []

    async def unprepare(self, uid: str) -> None:
        """Needs neither the API server nor a GPU driver: `tidy` undoes later what fails now."""
        if self._checkpoint.refusal:
            raise NodeError(self._checkpoint.refusal)
        claim = self._checkpoint.state.claims.get(uid)
        gpu_uuids = {grant.gpu_uuid for grant in claim.grants} if claim else set()
        async with self.holding(gpu_uuids):
            self._specs.remove(uid)
            self._checkpoint.set_claim(uid, None)
            await gather(*map(self._try_release, gpu_uuids))

    async def _try_release(self, gpu_uuid: str) -> None:
        try:
            await sharing.release(self._host, gpu_uuid)
            obstacle = self._host.stuck_migs.get(gpu_uuid)
        except (NodeError, OSError) as error:
            obstacle = str(error)
        if obstacle:
            log.warning("clean-up is put off", gpu=gpu_uuid, error=obstacle)

    async def tidy(self) -> None:
        """Removes what we made and no claim in the checkpoint holds."""
        state = self._checkpoint.state
        for uid in self._specs.claim_uids():
            if uid not in state.claims:
                self._specs.remove(uid)
        for key in self._host.supervisor.daemon_keys():
            gpus = [gpu.uuid for gpu in self._inventory().gpus if key.startswith(gpu.name)]
            async with self.holding(gpus):
                if key not in mps.needed_daemons(self._host):
                    await self._host.supervisor.stop(key)

        async def tidy_gpu(gpu_uuid: str) -> None:
            async with self.holding([gpu_uuid]):
                await self._try_release(gpu_uuid)

        await gather(*map(tidy_gpu, {*state.changes, *self._host.stuck_settings.gpu_uuids()}))

    async def repair(self, uid: str) -> None:
        """Puts back what a driver reload or an outside hand has taken from a prepared claim."""
        claim = self._checkpoint.state.claims.get(uid)
        async with self.holding(grant.gpu_uuid for grant in (claim.grants if claim else ())):
            if claim and claim.ready and self._checkpoint.state.claims.get(uid) == claim:
                await self._apply(uid, claim)

    def adopt(self, uid: str, claim: PreparedClaim, published: Sequence[Gpu]) -> None:
        """Takes back a claim that a lost checkpoint held. `published` shows the GPUs as found."""
        self._checkpoint.set_claim(uid, claim)
        for group in (group for group in claim.groups().values() if group[0].gpu_uuid):
            sharing.SETUPS[group[0].share.strategy].adopt(self._host, group)
            mig.adopt(self._host, group)
        for gpu in published:
            if gpu.mig and gpu.mig.switchable and any(g.gpu_uuid == gpu.uuid for g in claim.grants):
                self._checkpoint.note(gpu.uuid, mig_mode_before=gpu.mig.enabled)
