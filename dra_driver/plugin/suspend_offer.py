"""Decides on which GPUs the node offers suspending: those of a model on which it has proved that.

A proof needs a GPU to itself. On a busy node that is only so just before a claim is prepared.
"""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field

import anyio
import structlog

from dra_driver.checkpoint import Changes, PreparedClaim, SuspendProof
from dra_driver.errors import NodeError
from dra_driver.gpu.calls import device
from dra_driver.gpu.cuda_checkpoint import NoCheckpointCallsError
from dra_driver.selftest import proofs, suspending
from dra_driver.sharing.setup import Host
from gpu_core import names
from gpu_core.api import suspension
from gpu_core.api.inventory import Gpu, GpuNode, Inventory, Suspending
from gpu_core.api.share import Role
from gpu_core.client.informer import Store
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.tasks import gather

log = structlog.get_logger()

CHECK_SECONDS = 2
PROOF_SECONDS = 20.0
"""A prepare may have to wait so long, of the 45 s that the kubelet gives it."""
FIRST_PAUSE_SECONDS = 60
"""It is short, as a node that was only busy for a moment may have run out of time."""
_LONGEST_PAUSE_SECONDS = 86400
_START_SECONDS = 5
"""For getting the GPU's lock, and seeing that the GPU is empty."""
_NOT_YET = "it is not proved yet, which takes a moment in which one of these GPUs is empty"


def _failed(set_up: str, before: SuspendProof | None, problem: str, now: float) -> SuspendProof:
    failures = before.failures if before else 0
    pause = min(FIRST_PAUSE_SECONDS * 2 ** min(failures, 11), _LONGEST_PAUSE_SECONDS)
    return SuspendProof(set_up=set_up, problem=problem, failures=failures + 1, again_at=now + pause)


def _interrupted(set_up: str, before: SuspendProof | None, now: float) -> SuspendProof:
    """What is stored while a proof runs. One that ends the plugin must not do so at every start."""
    failed = _failed(set_up, before, "the plugin ended during the proof", now)
    return failed if failed.failures > 1 else failed.model_copy(update={"again_at": now})


@dataclass(eq=False)
class SuspendOffer:
    """Runs the proof when it is due. Results outlast a restart, and a failure is tried again."""

    _host: Host
    _pods: Store[Pod]
    _gpu_node: Callable[[], GpuNode | None]
    _inventory: Callable[[], Inventory]
    _holding: Callable[[Iterable[str]], AbstractAsyncContextManager[None]]
    _changed: Callable[[], None]
    _under_way: dict[str, SuspendProof | None] = field(init=False, default_factory=dict)
    """By model: what was known before, and holds until the proof has ended."""
    _put_off: dict[str, str] = field(init=False, default_factory=dict)
    """By model: why the last proof could not begin."""

    def _is_asked_for(self) -> bool:
        node = self._gpu_node()
        if node and node.status.strategy:
            return False  # kube-scheduler allocates, and so nothing is ever suspended
        if node and node.metadata.annotations.get(names.PROVE_SUSPENDING) == "true":
            return True
        pods = (pod for pod in self._pods.items.values() if not pod.finished)
        return any(suspension.said_in(pod.metadata.annotations) for pod in pods)

    def _set_up(self) -> str:
        """The driver, and the last clearing of faults. If either changes, each result is void."""
        cleared_by = self._host.checkpoint.state.faults.cleared_by
        return f"{self._inventory().driver_version} {cleared_by}"

    def _known(self, model: str) -> SuspendProof | None:
        stored = self._host.checkpoint.state.faults.suspend_proofs.get(model)
        found = self._under_way.get(model, stored)
        return found if found and found.set_up == self._set_up() else None

    def _store(self, model: str, proof: SuspendProof | None) -> None:
        checkpoint = self._host.checkpoint
        others = {k: v for k, v in checkpoint.state.faults.suspend_proofs.items() if k != model}
        checkpoint.note_faults(suspend_proofs=others | ({model: proof} if proof else {}))
        self._changed()

    def _is_proved(self, gpu: Gpu) -> bool:
        known = self._known(gpu.product_name)
        return known is not None and known.problem is None

    def is_offered_on(self, gpu_uuid: str) -> bool:
        return any(gpu.uuid == gpu_uuid and self._is_proved(gpu) for gpu in self._inventory().gpus)

    def _problem_of(self, model: str, inventory: Inventory) -> str:
        if (known := self._known(model)) and known.problem:
            return known.problem
        if inventory.problem:
            return inventory.problem
        gpus = (gpu for gpu in inventory.gpus if gpu.product_name == model)
        obstacles = [proofs.obstacle_on(inventory, gpu) for gpu in gpus]
        return (all(obstacles) and obstacles[0]) or self._put_off.get(model, _NOT_YET)

    def annotate(self, inventory: Inventory) -> Inventory:
        """Where nothing asks and nothing is proved, there is nothing to say."""
        proved = tuple(gpu.uuid for gpu in inventory.gpus if self._is_proved(gpu))
        lacking = sorted({gpu.product_name for gpu in inventory.gpus if gpu.uuid not in proved})
        if not self._is_asked_for():
            lacking = []
        models_by_problem: dict[str, list[str]] = {}
        for model in lacking:
            models_by_problem.setdefault(self._problem_of(model, inventory), []).append(model)
        problems = (f"{', '.join(models)}: {text}" for text, models in models_by_problem.items())
        offer = Suspending(
            proved=proved,
            problem="; ".join(problems) or None,
            failed=any(map(self._known, lacking)) or None,
        )
        update = {
            "suspending": offer if offer != Suspending() else None,
            # A proof's process has the driver open.
            "in_maintenance": inventory.in_maintenance and not self._under_way,
        }
        return inventory.model_copy(update=update)

    def note_failure(self, gpu_uuid: str, error: Exception) -> None:
        """For a pod's suspend or resume that has failed.

        A tenant can cause nearly any error, even "not supported" by using managed memory. So the
        offer stands until a new proof fails, unless the driver itself lacks the calls.
        """
        gpus = (gpu for gpu in self._inventory().gpus if gpu.uuid == gpu_uuid)
        gpu = next(filter(self._is_proved, gpus), None)
        if gpu is None or gpu.product_name in self._under_way:
            return
        proof = SuspendProof(set_up=self._set_up(), again_at=time.time())
        if isinstance(error, NoCheckpointCallsError):
            proof = _failed(proof.set_up, None, str(error), time.time())
        self._store(gpu.product_name, proof)

    async def check(self) -> None:
        """One model after another, or the proofs would take each other's CPU time and RAM."""
        for gpus in self._due_among([gpu.uuid for gpu in self._inventory().gpus]):
            await self._prove_on_one_of(gpus)

    async def before_prepare(self, claim: PreparedClaim) -> None:
        """Takes the chance of an empty GPU. It ends in time, and no failure is the claim's."""
        try:
            due = self._due_among([grant.gpu_uuid for grant in claim.grants])
            await gather(*map(self._prove_on_one_of, due))
        except Exception:
            log.exception("the proof of suspending broke off", claim=claim.key)

    def _due_among(self, gpu_uuids: Collection[str]) -> list[list[Gpu]]:
        """Those on which a proof could run now, by model."""
        by_model: dict[str, list[Gpu]] = {}
        for gpu in self._inventory().gpus if self._is_asked_for() else ():
            if gpu.uuid in gpu_uuids and self._is_due_on(gpu):
                by_model.setdefault(gpu.product_name, []).append(gpu)
        return list(by_model.values())

    def _is_due_on(self, gpu: Gpu) -> bool:
        """Whether its model needs a proof, and nothing of ours stands in the way on this GPU."""
        inventory, node, checkpoint = self._inventory(), self._gpu_node(), self._host.checkpoint
        known = self._known(gpu.product_name)
        if known and (known.again_at is None or known.again_at > time.time()):
            return False
        return not (
            gpu.product_name in self._under_way
            or inventory.problem
            or gpu.problem
            or proofs.obstacle_on(inventory, gpu)
            or (node and gpu.uuid in node.spec.cordoned_gpus)
            or any(g.share.role is not Role.ADMIN for _, g in checkpoint.state.grants_on(gpu.uuid))
            or checkpoint.changes(gpu.uuid) != Changes()
        )

    async def _is_empty(self, gpu: Gpu) -> bool:
        try:
            return await self._host.nvml.read(device.processes, gpu.uuid) == []
        except NodeError:
            return False

    async def _hold_empty(self, gpus: Sequence[Gpu], held: AsyncExitStack) -> Gpu | None:
        for gpu in gpus:
            if await self._is_empty(gpu):
                await held.enter_async_context(self._holding([gpu.uuid]))
                return gpu if self._is_due_on(gpu) else None  # a claim may have come first
        return None

    async def _prove_on_one_of(self, gpus: Sequence[Gpu]) -> None:
        # Each try begins with another GPU, so that one bad GPU does not fail its model for good.
        known = self._known(gpus[0].product_name)
        first, gpu = (known.failures if known else 0) % len(gpus), None
        async with AsyncExitStack() as held:
            with anyio.move_on_after(_START_SECONDS):
                gpu = await self._hold_empty([*gpus[first:], *gpus[:first]], held)
            if gpu:
                await self._prove(gpu)

    async def _prove(self, gpu: Gpu) -> None:
        model, set_up = gpu.product_name, self._set_up()
        result = before = self._under_way[model] = self._known(model)
        try:
            self._store(model, _interrupted(set_up, before, time.time()))
            outcome = await suspending.Proof.on(self._host, gpu.uuid).run(PROOF_SECONDS)
            self._put_off.pop(model, None)
            if outcome.obstacle:
                self._put_off[model] = f"the proof cannot run, as {outcome.obstacle}"
            elif outcome.error is None:
                log.info("the proof of suspending passed", gpu=gpu.uuid, mib=outcome.size_mib)
                result = SuspendProof(set_up=set_up)
            elif not self._host.nvml.in_maintenance:
                log.warning("the proof of suspending failed", gpu=gpu.uuid, error=outcome.error)
                problem = f"the proof failed on {self._host.name_of(gpu.uuid)}: {outcome.error}"
                result = _failed(set_up, before, problem, time.time())
        finally:
            del self._under_way[model]
            self._store(model, result)
