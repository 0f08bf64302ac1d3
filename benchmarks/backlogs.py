"""What a long backlog costs the controller when little of it changes."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from benchmarks.rig import Json, Rig, claim, control_plane, devices, each, pod
from gpu_core import names
from gpu_core.client import resources

_PODS = 2000
_GPUS = 4
_ENDINGS = 8
# Long enough for the queue's new order to be written, which is part of what an ending costs.
_SETTLE_SECONDS = 3


class _Costs(NamedTuple):
    """In seconds of the controller's CPU time."""

    creation: float
    one_ending: float
    all_ending: float


def _member(number: int, *, is_gang: bool) -> Json:
    body = pod(name := f"sweep-{number:04}", "gpu")
    body["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    if is_gang:
        body["metadata"]["labels"][names.GANG] = "sweep"
        body["metadata"]["annotations"] = {names.GANG_SIZE: "2"}
    return body


async def _until_bound(rig: Rig, count: int) -> None:
    async with asyncio.timeout(600):
        while len(rig.bound_at) < count:
            await asyncio.sleep(0.05)


async def _create(rig: Rig, *, is_gang: bool) -> None:
    async def add(number: int) -> None:
        body = _member(number, is_gang=is_gang)
        await rig.client.create(resources.CLAIMS, claim(body["metadata"]["name"], devices({})))
        await rig.client.create(resources.PODS, body)

    await each(functools.partial(add, number) for number in range(_PODS))
    await _until_bound(rig, _GPUS)


async def _end(rig: Rig, count: int) -> None:
    """Ends so many of the bound pods, and waits until as many others are bound."""
    wanted = len(rig.bound_at) + count
    paths = [resources.PODS.path(key) for key in list(rig.pods.items)[:count]]
    at_once = {"gracePeriodSeconds": 0}
    await each(functools.partial(rig.client.write, "DELETE", path, at_once) for path in paths)
    await _until_bound(rig, wanted)


async def _costs(*, is_gang: bool) -> _Costs:
    async with control_plane(1, gpus=f"h100:{_GPUS}") as rig:
        await rig.until_quiet()
        before = rig.cpu_seconds()
        await asyncio.sleep(10)
        idle_rate = (rig.cpu_seconds() - before) / 10

        async def cost_of(action: Callable[[], Awaitable[None]]) -> float:
            before, started = rig.cpu_seconds(), time.perf_counter()
            await action()
            await asyncio.sleep(_SETTLE_SECONDS)
            await rig.until_quiet()
            return rig.cpu_seconds() - before - idle_rate * (time.perf_counter() - started)

        creation = await cost_of(lambda: _create(rig, is_gang=is_gang))
        endings = [await cost_of(lambda: _end(rig, 1)) for _ in range(_ENDINGS)]
        return _Costs(creation, sum(endings) / _ENDINGS, await cost_of(lambda: _end(rig, _GPUS)))


async def sweep() -> AsyncIterator[str]:
    plain, gang = await _costs(is_gang=False), await _costs(is_gang=True)
    events = (f"{_PODS} pods are created", "one pod ends", f"all {_GPUS} running pods end at once")
    for event, without, with_size in zip(events, plain, gang, strict=True):
        yield (
            f"{event}: {with_size:.2f} s of CPU with a gang-size of 2, and {without:.2f} s "
            f"without, a ratio of {with_size / without:.1f}"
        )
