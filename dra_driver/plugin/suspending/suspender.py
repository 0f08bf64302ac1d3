"""Makes each pod's processes match the order in its condition, with a task for each pod.

Whatever fails, the pod ends up running, or is reported as Failed so that the controller evicts it.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import anyio
import structlog
from anyio.abc import TaskGroup, TaskStatus

from dra_driver.checkpoint import Phase, PodSuspension
from dra_driver.errors import NodeError
from dra_driver.gpu.cuda_checkpoint import (
    CudaRefusedError,
    CudaTimeoutError,
    NoCheckpointCallsError,
    ProcessState,
)
from dra_driver.plugin.node_pods import Holding, NodePods, by_pod
from dra_driver.plugin.preparer import Preparer
from dra_driver.plugin.suspend_offer import SuspendOffer
from dra_driver.plugin.suspending import orders
from dra_driver.plugin.suspending.accounting import Accounting
from dra_driver.plugin.suspending.candidates import SHARED_CLAIM, Candidates
from dra_driver.plugin.suspending.mover import Mover, PodLostError
from dra_driver.plugin.suspending.ram import RamRule
from dra_driver.plugin.usage_meter import UsageMeter
from dra_driver.sharing.setup import Host
from gpu_core.api import suspension
from gpu_core.api.inventory import Inventory, PodActivity
from gpu_core.api.suspension import Cause, Step
from gpu_core.booking import unowned
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.service import Ticker

log = structlog.get_logger()

_CHECK_SECONDS = 1
# The rest of a step's time is for rolling back, and for the answer.
_PART_FOR_SUSPENDING = 0.8
# Even past its step's end, a pod that runs again can at least shut down in good order.
_LEAST_SECONDS_BACK = 20
_NOT_PREPARED = "it has no GPU on this node yet"

Work = Callable[[Holding], Awaitable[None]]


class _Deadline(NamedTuple):
    serial: int
    at: float


@dataclass(eq=False)
class Suspender:
    """Follows the orders of this node's pods, and has the answers."""

    _host: Host
    _node_pods: NodePods
    _preparer: Preparer
    _meter: UsageMeter
    _inventory: Callable[[], Inventory]
    _offer: SuspendOffer
    _changed: Callable[[], None]

    def __post_init__(self) -> None:
        self._checkpoint = self._host.checkpoint
        self._accounting = Accounting(self._host, self._node_pods)
        self._ram = RamRule(self._accounting, self._node_pods)
        self.candidates = Candidates(
            self._host, self._node_pods, self._accounting, self._ram, self._meter, self._inventory
        )
        self._tasks: TaskGroup | None = None
        self._working: dict[str, anyio.CancelScope] = {}
        self._back_by: dict[str, _Deadline] = {}
        """For the pods whose way back has no order that sets its end."""
        self._untouched: dict[str, PodActivity] = {}
        self._reported: dict[str, PodActivity] = {}

    def activity(self) -> dict[str, PodActivity]:
        """By UID, all but the idle times."""
        pods, records = self._live_pods(), self._checkpoint.state.suspensions
        found = {uid: orders.answer(uid, records[uid]) for uid in records if uid in pods}
        found |= self._untouched
        for uid, problem in self.candidates.problems.items():
            known = found.get(uid) or PodActivity(pod_uid=uid)
            found[uid] = known.model_copy(update={"suspend_problem": problem})
        return found

    def remember(self, published: Inventory) -> None:
        """A refusal may have been stored and not yet published, or the other way round."""
        self.candidates.remember(published)
        for uid, record in self._checkpoint.state.suspensions.items():
            if record.failure and not record.is_lost:
                self.candidates.note_failure(uid, record.failure)

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """It has started once the records follow the orders."""
        async with anyio.create_task_group() as self._tasks:
            self._node_pods.pods.subscribe(self._on_pod)
            self._follow()
            task_status.started()
            await Ticker(self._check, _CHECK_SECONDS).run()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """At once, so that no prepare can take a share that has been booked again."""
        before, now = (pod and suspension.read(pod) for pod in (old, new))
        if before != now:
            self._follow()

    def _live_pods(self) -> dict[str, Pod]:
        pods = self._node_pods.pods.items.values()
        return {pod.metadata.uid: pod for pod in pods if not pod.finished}

    async def _check(self) -> None:
        await self.candidates.check(self._follow())
        self._report()

    def _report(self) -> None:
        if (activity := self.activity()) != self._reported:
            self._reported = activity
            self._changed()

    def _follow(self, *, starts_work: bool = True) -> dict[str, Holding]:
        """Brings the records up to the orders. Returns the pods whose grants allow suspending."""
        pods, holdings = self._live_pods(), by_pod(self._node_pods.holdings())
        self._forget_all_but(pods)
        able, self._untouched = {}, {}
        for uid, pod in pods.items():
            held, order = holdings.get(uid, []), suspension.current(pod)
            obstacle = suspension.obstacle_in([h.grant for h in held]) if held else _NOT_PREPARED
            if obstacle is None:
                able[uid] = held[0]
                self._follow_order(uid, held[0])
            elif order:
                answer = orders.answer_untouched(uid, order, obstacle, is_prepared=bool(held))
                self._untouched[uid] = answer
                if answer.failure:
                    self.candidates.note_failure(uid, answer.failure)
        if starts_work:
            self._start_work(able)
        self._report()
        return able

    def _start_work(self, holdings: dict[str, Holding]) -> None:
        for uid, held in holdings.items():
            if self._tasks and uid not in self._working and (work := self._work_for(uid, held)):
                self._working[uid] = anyio.CancelScope()
                self._tasks.start_soon(self._work, uid, work, held)

    def _forget_all_but(self, pods: dict[str, Pod]) -> None:
        state = self._checkpoint.state
        for uid in self._working.keys() - (pods.keys() & state.suspensions.keys()):
            self._working[uid].cancel()
        for uid in state.suspensions.keys() - pods.keys():
            # Its claim stays off the GPU until that is unprepared, or has another pod.
            if self._node_pods.pods_of(state.claims[state.suspensions[uid].claim_uid].key):
                self._checkpoint.put_suspension(uid, None)
        self._back_by = {u: by for u, by in self._back_by.items() if state.is_interrupted(u)}

    def _follow_order(self, uid: str, held: Holding) -> None:
        state = self._checkpoint.state
        known, order = state.suspensions.get(uid), suspension.current(held.pod)
        if known is None and order is None:
            return
        if known and uid in self._working and known.phase is not Phase.SUSPENDED:
            return  # no call is broken off, and this is done once the work is
        claim_uid = next(key for key, claim in state.claims.items() if claim is held.claim)
        record = orders.follow(known, order, claim_uid)
        if record != known:
            self._checkpoint.put_suspension(uid, record)

    def _work_for(self, uid: str, held: Holding) -> Work | None:
        record = self._checkpoint.state.suspensions.get(uid)
        if record is None or record.is_lost or record.phase is Phase.RUNNING:
            return None
        if record.phase is Phase.SUSPENDED:
            is_on_the_gpu = self._meter.processes.get((uid, held.grant.gpu_uuid))
            return self._suspend_newcomers if is_on_the_gpu else None
        return self._suspend if record.phase is Phase.SUSPENDING else self._bring_back

    async def _work(self, uid: str, work: Work, held: Holding) -> None:
        before = self._checkpoint.state.suspensions.get(uid)
        try:
            with self._working[uid]:
                await work(held)
        except PodLostError as error:
            self._doubt_the_proof(held, error.__cause__)
            self._give_up(held, str(error))
        except Exception as error:
            log.exception("a step of a suspension failed", pod=held.pod.key)
            self._give_up(held, f"the plugin failed: {error}")
        finally:
            self._ram.end(uid)
            del self._working[uid]
        after = self._checkpoint.state.suspensions.get(uid)
        # Work that has got nowhere waits for the next check.
        self._follow(starts_work=bool(before and after and before.phase is not after.phase))

    def _give_up(self, held: Holding, failure: str) -> None:
        log.warning("a pod cannot go on", pod=held.pod.key, cause=failure)
        uid = held.pod.metadata.uid
        record = self._checkpoint.state.suspensions.get(uid)
        if record and record.failure:
            failure = f"{record.failure}; then {failure}"
        self._checkpoint.note_suspension(uid, is_lost=True, failure=failure)

    def _doubt_the_proof(self, held: Holding, error: BaseException | None) -> None:
        if isinstance(error, CudaRefusedError | CudaTimeoutError | NoCheckpointCallsError):
            self._offer.note_failure(held.grant.gpu_uuid, error)

    def _mover(self, held: Holding, deadline: float) -> Mover:
        ids = (held.pod.metadata.uid, held.grant.gpu_uuid)
        return Mover(self._host, self._node_pods, self._accounting, self._ram, *ids, deadline)

    def _refusal(self, held: Holding) -> str | None:
        if not self._offer.is_offered_on(held.grant.gpu_uuid):
            name = self._host.name_of(held.grant.gpu_uuid)
            return f"its node has not proved that it can suspend a pod on {name}"
        if held.pod.metadata.deletion_timestamp:
            return "it is being deleted"
        return SHARED_CLAIM if self.candidates.shares_its_claim(held) else None

    async def _suspend(self, held: Holding) -> None:
        uid, order, now = held.pod.metadata.uid, suspension.current(held.pod), time.time()
        step_by = order and order.step_by
        seconds = step_by.timestamp() - now if step_by else suspension.SUSPEND_SECONDS
        mover = self._mover(held, now + _PART_FOR_SUSPENDING * seconds)
        try:
            if refusal := self._refusal(held):
                raise NodeError(refusal)
            await mover.take_off()
        except PodLostError:
            raise
        except (NodeError, OSError) as error:
            log.warning("a pod was not suspended", pod=held.pod.key, error=str(error))
            self._doubt_the_proof(held, error)
            self._checkpoint.note_suspension(uid, phase=Phase.ROLLING_BACK, failure=str(error))
            return
        was_idle = self._meter.idle_clocks.is_idle_on(uid, held.grant.gpu_uuid)
        if order and order.cause is Cause.IDLE and (mover.has_seen_work or not was_idle):
            self._checkpoint.note_suspension(uid, woke=True)
        self.candidates.fall_asleep(held)
        self._meter.idle_clocks.reset(uid)
        self._checkpoint.note_suspension(uid, phase=Phase.SUSPENDED)
        log.info("suspended", pod=held.pod.key, seconds=round(time.time() - now, 1))

    async def _suspend_newcomers(self, held: Holding) -> None:
        """A process that has started CUDA since is on a GPU that is lent."""
        mover = self._mover(held, time.time() + suspension.SUSPEND_SECONDS)
        try:
            if not await mover.on_the_gpu():
                return  # the measurement was from before the copy
        except NodeError:
            return
        self._checkpoint.note_suspension(held.pod.metadata.uid, woke=True)
        self._report()
        try:
            await mover.take_off()
        except (NodeError, OSError) as error:
            cause = (
                f"it began to use its GPU while that was lent, and could not be stopped: {error}"
            )
            raise PodLostError(cause) from error

    def _deadline_back(self, held: Holding, record: PodSuspension) -> float:
        uid, order, now = held.pod.metadata.uid, suspension.current(held.pod), time.time()
        step_by = order.step_by.timestamp() if order and order.step_by else None
        if order and step_by and order.step is Step.RESUMING:
            return step_by
        if uid not in self._back_by or self._back_by[uid].serial != record.serial:
            at = step_by or now + suspension.RESUME_SECONDS
            self._back_by[uid] = _Deadline(record.serial, max(at, now + _LEAST_SECONDS_BACK))
        return self._back_by[uid].at

    async def _bring_back(self, held: Holding) -> None:
        """One attempt. Each check makes another, until the time is over."""
        uid = held.pod.metadata.uid
        if (record := self._checkpoint.state.suspensions.get(uid)) is None:
            return
        if record.phase is Phase.WAITING and held.pod.metadata.deletion_timestamp:
            return  # its GPU may be lent for as long as it takes to end
        deadline = self._deadline_back(held, record)
        mover = self._mover(held, max(deadline, time.time() + _LEAST_SECONDS_BACK))
        try:
            await self._restore(held, record, mover)
        except PodLostError:
            raise
        except (NodeError, OSError) as error:
            if time.time() >= deadline:
                raise PodLostError(f"it could not be made to run again: {error}") from error
            log.debug("a pod cannot run yet", pod=held.pod.key, error=str(error))
            return
        if record.failure:
            self.candidates.note_failure(uid, record.failure)
        self._checkpoint.note_suspension(uid, phase=Phase.RUNNING, processes=())
        log.info("runs again", pod=held.pod.key)

    async def _restore(self, held: Holding, record: PodSuspension, mover: Mover) -> None:
        was_lent = record.phase is not Phase.ROLLING_BACK
        if was_lent:
            self._preparer.refuse_return(record.claim_uid)  # before any child process is spent
        states = await mover.states()
        if not was_lent and ProcessState.CHECKPOINTED not in states.values():
            await mover.put_back(states)
            return
        # Two pods that came back at once would each count on the same free memory.
        async with self._preparer.holding([held.grant.gpu_uuid]):
            if was_lent:
                self._preparer.refuse_return(record.claim_uid)
            await mover.require_room(states, self._most_mib(held))
            if was_lent:
                self._checkpoint.note_suspension(held.pod.metadata.uid, phase=Phase.RESTORING)
                await self._preparer.set_up_again(record.claim_uid)
            await mover.put_back(states)

    def _most_mib(self, held: Holding) -> int:
        """Without a limit of its own it needs an empty GPU, and that may hold a display server."""
        return self.candidates.most_mib(held) - (
            0 if held.grant.share.memory_mib else unowned.SLIGHT_MIB
        )
