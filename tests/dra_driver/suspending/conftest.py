"""The plugin's suspender on a node, with the test in the controller's place."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from dra_driver.checkpoint import SuspendProof
from dra_driver.plugin.suspend_offer import SuspendOffer
from dra_driver.plugin.suspending import suspender
from dra_driver.plugin.usage_meter import UsageMeter
from gpu_core import names
from gpu_core.api.inventory import Inventory, PodActivity
from gpu_core.api.suspension import Cause, Step, Suspension
from gpu_core.k8s.objects import Condition
from gpu_core.runtime.service import Ticker
from gpu_sandbox.hardware import processes

DRIVER = "580.65.06"
_TICK_SECONDS = 0.1


async def soon(check, seconds=60):
    """As `eventually`, while the plugin's tasks run."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r}"
        await anyio.sleep(0.02)
    return result


class Rig:
    def __init__(self, node):
        self.node, self.machine = node, node.machine
        self.suspender = self.meter = self.running = self._scope = None
        self.published = Inventory()
        self.checks = 0
        self._measuring = anyio.Lock()

    async def boot(self, gpus="t4", *, mps=False, **hardware):
        node = await self.node.boot(gpus, mps=mps, driver=DRIVER, **hardware)
        self.machine.set_node(copy_time_scale=0)
        proof = SuspendProof(set_up=f"{DRIVER} ")
        proofs = {gpu.product_name: proof for gpu in node.inventory.gpus}
        node.host.checkpoint.note_faults(suspend_proofs=proofs)
        await self.start()

    async def start(self):
        node = self.node

        def inventory():
            return node.inventory

        def publish():
            self.published = Inventory(activity=tuple(self.suspender.activity().values()))

        self.meter = UsageMeter(node.host, node.node_pods, inventory, lambda: None)
        offer = SuspendOffer(
            node.host, node.pods, lambda: None, inventory, node.preparer.holding, lambda: None
        )
        self.suspender = suspender.Suspender(
            node.host, node.node_pods, node.preparer, self.meter, inventory, offer, publish
        )
        self.suspender.remember(self.published)
        await self.meter.measure()
        self._scope = anyio.CancelScope()
        self.running = asyncio.create_task(self._run())
        await self.some_checks(1)

    async def _run(self):
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.suspender.run)
                tasks.start_soon(Ticker(self.measure, 2 * _TICK_SECONDS).run)

    async def measure(self):
        """One at a time, so that an older measurement never overtakes the test's."""
        async with self._measuring:
            await self.meter.measure()

    async def stop(self):
        if self.running:
            self._scope.cancel()
            running, self.running = self.running, None
            await running

    async def reopen(self):
        """As a new plugin process, which is not yet running."""
        await self.stop()
        pods = self.node.pods.items
        await self.node.restart()
        self.node.pods.items.update(pods)

    async def restart(self):
        await self.reopen()
        await self.start()

    async def some_checks(self, count=5):
        """For what must not happen: returns once the suspender has had so many chances."""
        wanted = self.checks + count
        await soon(lambda: self.checks >= wanted)

    async def add(self, name, spec=None, mibs=(2000,), gpu=0, **process):
        """A pod that asks to be suspended, with its own claim. Returns its processes' pids."""
        claim, uuid = self.node.claim(spec, name=name), self.node.inventory.gpus[gpu].uuid
        grants = tuple(grant.model_copy(update={"gpu_uuid": uuid}) for grant in claim.grants)
        await self.node.prepare(name, claim.model_copy(update={"grants": grants}))
        self.node.add_pod(name, name)
        self.set_condition(name, names.SUSPENDABLE_CONDITION, "")
        pids = [self.machine.add_process(gpu, mib, self.uid(name), **process) for mib in mibs]
        for _ in range(2):  # the first finds that its processes have changed
            await self.measure()
        return pids

    async def remove(self, name):
        """As when the pod has ended."""
        uid = self.uid(name).replace("-", "_")
        for process in (p for gpu in self.machine.gpus() for p in gpu["processes"]):
            if uid in process.get("cgroup", ""):
                self.machine.end_process(process["pid"])
        self.node.pods.remove(self.pod(name))
        await self.node.preparer.unprepare(name)

    def pod(self, name):
        return self.node.pods.get(f"team/{name}")

    def uid(self, name):
        return self.pod(name).metadata.uid

    def change(self, name, status=None, **metadata):
        pod = self.pod(name)
        metadata["resource_version"] = str(int(pod.metadata.resource_version or 0) + 1)
        update = {"metadata": pod.metadata.model_copy(update=metadata)}
        self.node.pods.put(pod.model_copy(update=update | {"status": status or pod.status}))

    def set_condition(self, name, kind, message):
        """None removes it."""
        status = self.pod(name).status
        conditions = [condition for condition in status.conditions if condition.type != kind]
        if message is not None:
            conditions.append(Condition(type=kind, status="True", message=message))
        self.change(name, status.model_copy(update={"conditions": tuple(conditions)}))

    def order(self, name, step, *, serial=1, cause=Cause.IDLE, seconds=120):
        now = datetime.now(UTC)
        step_by = (
            now + timedelta(seconds=seconds) if step in (Step.SUSPENDING, Step.RESUMING) else None
        )
        order = Suspension(serial=serial, step=step, cause=cause, since=now, step_by=step_by)
        self.set_condition(name, names.SUSPENDED_CONDITION, order.model_dump_json(by_alias=True))

    def activity(self, name):
        uid = self.uid(name)
        published = (one for one in self.published.activity if one.pod_uid == uid)
        return next(published, PodActivity(pod_uid=uid))

    async def answer(self, name, step, **order):
        self.order(name, step, **order)
        await soon(lambda: self.activity(name).state)
        return self.activity(name)

    async def suspend(self, name, **order):
        answer = await self.answer(name, Step.SUSPENDING, **order)
        assert (answer.state, answer.failure) == ("Suspended", None)
        self.order(name, Step.SUSPENDED, **order)

    async def resume(self, name, **order):
        answer = await self.answer(name, Step.RESUMING, **order)
        assert (answer.state, answer.failure) == ("Running", None)
        self.order(name, Step.RESUMED, **order)

    def states(self, pids):
        return {processes.state_of(self.machine.process(pid)) for pid in pids}

    def use_cpu(self, pid, seconds):
        with processes.changing(self.machine.folder, {"pid": pid}) as process:
            process["cpu_seconds"] += seconds


@pytest.fixture
async def rig(node, monkeypatch):
    rig, check = Rig(node), suspender.Suspender._check

    async def counted(self):
        await check(self)
        rig.checks += 1

    monkeypatch.setattr(suspender, "_CHECK_SECONDS", _TICK_SECONDS)
    monkeypatch.setattr(suspender.Suspender, "_check", counted)
    yield rig
    await rig.stop()
