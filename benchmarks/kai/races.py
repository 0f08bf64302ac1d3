"""What is measured of one contender, in a cluster of its own."""

import asyncio
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from benchmarks.kai.contenders import WHOLE, Ask, Contender
from benchmarks.rig import NodeShape, Rig, control_plane, each, node_name
from gpu_core.client import resources
from gpu_core.k8s.pod import Pod

NODES = 500
_GPUS = 8 * NODES
_ALONE = 16
_BURST = 1000
_GANG = 512
_LARGE = 260
_RECLAIMED = 64
_GUARANTEED = {"default": 0, "owner": _RECLAIMED}
_ARRIVAL_SECONDS = 0.1
_SETTLED_SECONDS = 8
_PATIENCE_SECONDS = 300


class Figure(NamedTuple):
    """One measure of one run."""

    measure: str
    value: float


class Arena:
    """A contender with its nodes. In place of their kubelets, it ends each deleted pod at once."""

    def __init__(self, contender: Contender, tasks: TaskGroup) -> None:
        self.contender = contender
        self.rig = contender.rig
        self.tasks = tasks
        self.evicted: list[str] = []
        self.on_eviction: Callable[[str], None] = lambda _: None
        self.rig.pods.subscribe(self._on_pod)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new is None or new.metadata.namespace not in _GUARANTEED:
            return
        if new.metadata.deletion_timestamp and new.metadata.name not in self.evicted:
            self.evicted.append(new.metadata.name)
            delete = functools.partial(self.rig.client.delete, grace_seconds=0)
            self.tasks.start_soon(delete, resources.PODS, new)
            self.on_eviction(new.metadata.name)

    async def bind(self, asks: Sequence[Ask]) -> float:
        if asks[0].gang:
            await self.contender.announce_gang(asks[0])
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await self.rig.bind([self.contender.pod(ask) for ask in asks])


@contextlib.asynccontextmanager
async def arena(
    kind: Callable[[Rig], Contender], shapes: Sequence[NodeShape], kubernetes: str
) -> AsyncIterator[Arena]:
    async with control_plane(0, kubernetes=kubernetes) as rig, anyio.create_task_group() as tasks:
        contender = kind(rig)
        contender.install(tasks)
        await rig.client.create(
            resources.NAMESPACES, {"kind": "Namespace", "metadata": {"name": "owner"}}
        )
        await each(
            functools.partial(contender.add_node, node_name(number), shape)
            for number, shape in enumerate(shapes)
        )
        for team, gpus in _GUARANTEED.items():
            await contender.add_team(team, gpus)
        await rig.until_all_quiet()
        yield Arena(contender, tasks)
        tasks.cancel_scope.cancel()


def _gang(name: str, size: int, team: str = "default") -> list[Ask]:
    return [Ask(f"{name}-{n}", team=team, gang=name, gang_size=size) for n in range(size)]


async def burst(field: Arena, name: str, asks: Sequence[Ask]) -> AsyncIterator[Figure]:
    """The counts include what follows the last binding, such as events."""
    rig = field.rig
    before, cpu = await rig.request_counts(), rig.all_cpu_seconds()
    yield Figure(f"{name}: pods/s", len(asks) / await field.bind(asks))
    await rig.until_all_quiet()
    yield Figure(f"{name}: ms of CPU each", 1000 * (rig.all_cpu_seconds() - cpu) / len(asks))
    counts = (await rig.request_counts()).since(before)
    yield Figure(f"{name}: writes each", counts.writes.total() / len(asks))
    yield Figure(f"{name}: reads each", counts.reads.total() / len(asks))
    yield Figure(f"{name}: webhook calls each", counts.webhook_calls.total() / len(asks))


async def speed(field: Arena) -> AsyncIterator[Figure]:
    """Each measure's pods stay, and at the end they borrow every GPU."""
    seconds = []
    for number in range(_ALONE):
        seconds.append(await field.bind([Ask(f"alone-{number}")]))
        await asyncio.sleep(0.37)  # out of step with anything that happens each second
    yield Figure("one pod: ms", 1000 * statistics.median(seconds))
    bursts = {
        "whole GPUs": [Ask(f"whole-{n}") for n in range(_BURST)],
        "quarters": [Ask(f"quarter-{n}", WHOLE // 4) for n in range(_BURST)],
        f"a gang of {_GANG}": _gang("gang", _GANG),
    }
    for name, asks in bursts.items():
        async for figure in burst(field, name, asks):
            yield figure
    large = [Ask(f"large-{n}", 8 * WHOLE) for n in range(_LARGE)]
    taken = sum(ask.gpu_percent for asks in (*bursts.values(), large) for ask in asks) // WHOLE
    await field.bind(large)
    await field.bind([Ask(f"rest-{n}") for n in range(_GPUS - taken - _ALONE)])
    await field.rig.until_all_quiet()
    yield Figure("reclaiming: s", await field.bind(_gang("owner", _RECLAIMED, "owner")))
    await field.rig.until_all_quiet()
    yield Figure("reclaiming: pods evicted", len(field.evicted))


async def packing(field: Arena, asks: Sequence[Ask], gpus: int) -> AsyncIterator[Figure]:
    """A pod that does not fit goes on waiting, and one that is evicted is made again."""
    rig, by_name = field.rig, {}

    async def create(ask: Ask) -> None:
        by_name[ask.name] = ask
        await rig.create([field.contender.pod(ask)])

    def replace(name: str) -> None:
        field.tasks.start_soon(create, dataclasses.replace(by_name[name], name=f"{name}-again"))

    field.on_eviction = replace
    for ask in asks:
        await asyncio.gather(create(ask), asyncio.sleep(_ARRIVAL_SECONDS))
    bound = 0
    while bound < len(rig.bound_at):
        bound = len(rig.bound_at)
        await asyncio.sleep(_SETTLED_SECONDS)
    running = (by_name.keys() & rig.bound_at) - set(field.evicted)
    yield Figure("packing: % of GPU allocated", sum(by_name[n].gpu_percent for n in running) / gpus)
    yield Figure("packing: pods evicted", len(field.evicted))
