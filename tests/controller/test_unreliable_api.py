"""A seeded state machine drives the controller through a connection that misbehaves.

The API server, scheduler and controller manager are real. An independent checker sees every change.
"""

import asyncio
import contextlib
import random

import pytest

from controller.leader import Leader, Timing
from controller.scheduler.state import Tuning
from gpu_core.api.policy import Policy
from gpu_core.client.client import Client
from gpu_core.client.errors import ConflictError, KubeError, RefusedError, UnavailableError
from gpu_core.client.transport import Transport
from gpu_core.runtime.clock import Clock
from tests.support import checker, make
from tests.support.cluster import eventually
from tests.support.hardware import add_node

pytestmark = pytest.mark.slow
SPECS = [None, make.mps(60), make.mps(30), make.seats(2), make.mig("3g.40gb"), make.mig("4g.40gb")]


class Unreliable(Transport):
    def __init__(self, kubeconfig, chance):
        super().__init__(str(kubeconfig), None, "test")
        self.chance = chance
        self.trouble = 1.0
        self.late_writes = []
        self.seen = set()

    def strikes(self, name, probability):
        struck = self.chance.random() < probability * self.trouble
        self.seen |= {name} if struck else set()
        return struck

    async def request(self, method, path, **options):
        send = super().request

        async def late():
            await asyncio.sleep(self.chance.random() * 0.5)
            with contextlib.suppress(KubeError):
                await send(method, path, **options)

        if method == "GET":
            return await send(method, path, **options)
        if self.strikes("conflict", 0.1):
            raise ConflictError(409, "changed meanwhile")
        if self.strikes("late write", 0.1):
            self.late_writes.append(asyncio.create_task(late()))
            raise UnavailableError("timed out")
        reply = await send(method, path, **options)
        if self.strikes("lost reply", 0.1):
            raise UnavailableError("the reply was lost")
        return reply

    async def lines(self, path, query, silence_seconds, accept):
        async with contextlib.aclosing(
            super().lines(path, query, silence_seconds, accept)
        ) as lines:
            async for line in lines:
                if self.strikes("stale cache", 0.1):
                    await asyncio.sleep(self.chance.random() * 0.3)
                if self.strikes("expired watch", 0.03):
                    raise RefusedError(410, "too old resource version")
                yield line


class Machine:
    def __init__(self, api, transport, chance):
        self.api, self.transport, self.chance = api, transport, chance
        self.pods, self.made, self.task = [], 0, None

    async def restart(self):
        await self.stop()
        timing = Timing(orphan_seconds=0.2)
        self.leader = Leader(Client(self.transport), Policy(), timing, Tuning(), Clock())
        self.task = asyncio.create_task(self.leader.run())

    async def stop(self):
        if self.task:
            assert not self.task.done(), self.task.exception()
            self.task.cancel()
            await asyncio.wait([self.task])

    async def create(self):
        self.made += 1
        templates = [
            f"t{n}" for n in self.chance.sample(range(len(SPECS)), self.chance.choice([1, 1, 2]))
        ]
        gate = [{"name": f"{make.GROUP}/allocation"}] * self.chance.randrange(2)
        pod = make.pod(
            f"p{self.made}",
            templates,
            containers=[make.container(t, [t]) for t in templates],
            schedulingGates=gate,
        )
        await asyncio.to_thread(self.api.create, pod)
        self.pods.append(f"p{self.made}")

    async def delete(self):
        if self.pods:
            await asyncio.to_thread(
                self.api.delete,
                "pods",
                self.pods.pop(self.chance.randrange(len(self.pods))),
                grace=0,
            )

    def drain(self):
        """Every pod must get its turn as the others leave."""
        while self.pods:
            for pod in eventually(
                lambda: [p for p in self.api.list("pods") if p["spec"].get("nodeName")]
            ):
                name = pod["metadata"]["name"]
                assert {grant["node"] for grant in self.api.grants(name)} == {
                    pod["spec"]["nodeName"]
                }
                self.api.delete("pods", name, grace=0)
                self.pods.remove(name)
        eventually(lambda: not self.api.list("resourceclaims"))
        eventually(
            lambda: (
                not self.leader.cache.ledger.on_node("a") + self.leader.cache.ledger.on_node("b")
            )
        )


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.nightly) for seed in (2, 3))]
)
async def test_nothing_is_overbooked_lost_or_stuck(api, seed):
    api.sandbox.stop("controller")
    for name in "ab":
        add_node(api, name, "h100:2")
    api.create(*(make.template(f"t{n}", make.devices(spec)) for n, spec in enumerate(SPECS)))
    chance = random.Random(seed)
    transport = Unreliable(api.sandbox.folder / "tls/controller.kubeconfig", random.Random(seed))
    await transport.open()
    machine = Machine(api, transport, chance)
    with checker.Watcher(api) as watcher:
        await machine.restart()
        for step in chance.choices(
            [machine.create, machine.delete, machine.restart], [10, 8, 1], k=120
        ):
            await step()
            await asyncio.sleep(chance.random() * 0.15)
        transport.trouble = 0
        await asyncio.to_thread(machine.drain)
        await machine.stop()
    await asyncio.gather(*transport.late_writes)
    await transport.close()
    assert watcher.faults == []
    assert (watcher.allocations > 20, len(transport.seen)) == (True, 5)
