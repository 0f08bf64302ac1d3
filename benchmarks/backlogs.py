"""What a long backlog costs the controller when little of it changes."""

import asyncio
import contextlib
import functools
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import anyio

from benchmarks.rig import Json, Rig, claim, control_plane, devices, each, pod
from gpu_core import names
from gpu_core.client import resources
from gpu_core.client.errors import ConflictError
from gpu_core.client.informer import Informer
from gpu_core.client.resources import Resource

_PODS = 2000
_GPUS = 4
_ENDINGS = 8
_BUDGETS = 500
# Places far back in the queue are rewritten only once they have drifted, so later endings cost more.
_ENDINGS_BETWEEN = 200
_STATUS: tuple[Resource[Any], ...] = (resources.BUDGETS, resources.STANDINGS)
_OF_PODS: tuple[Resource[Any], ...] = (resources.PODS, resources.CLAIMS, resources.EVENTS)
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


async def _cost_meter(rig: Rig) -> Callable[[Callable[[], Awaitable[None]]], Awaitable[float]]:
    """Gives the controller's CPU time for an action until it is quiet again, less its idle use."""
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

    return cost_of


async def _costs(*, is_gang: bool) -> _Costs:
    async with control_plane(1, gpus=f"h100:{_GPUS}") as rig:
        cost_of = await _cost_meter(rig)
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


async def _add_team(rig: Rig, number: int) -> None:
    """It has two namespaces, in each of which one pod asks for a GPU."""
    namespaces = [f"team-{number}-{side}" for side in "ab"]
    body = {"kind": "GpuBudget", "metadata": {"name": f"team-{number}"}}
    await rig.client.create(resources.BUDGETS, body | {"spec": {"namespaces": namespaces}})
    for name in namespaces:
        await rig.client.create(
            resources.NAMESPACES, {"kind": "Namespace", "metadata": {"name": name}}
        )
        with contextlib.suppress(ConflictError):
            account = {"kind": "ServiceAccount", "metadata": {"name": "default"}}
            await rig.client.write("POST", f"/api/v1/namespaces/{name}/serviceaccounts", account)
        member, wanted = pod(f"crowd-{name}", "gpu"), claim("gpu", devices({}))
        member["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": "gpu"}]
        for resource, item in ((resources.CLAIMS, wanted), (resources.PODS, member)):
            item["metadata"]["namespace"] = name
            await rig.client.write(
                "POST", resource.collection(name), item | {"apiVersion": resource.api_version}
            )


async def crowd() -> AsyncIterator[str]:
    async with control_plane(1, gpus="h100:8") as rig, anyio.create_task_group() as tasks:
        writes = Counter[bool]()  # by whether they are of a team's status

        async def until_no_writes() -> None:
            seen = -1
            while seen != writes.total():
                seen = writes.total()
                await asyncio.sleep(4)

        def count(is_status: bool, *_: object) -> None:
            writes[is_status] += 1

        for resource in (*_STATUS, *_OF_PODS):
            informer = Informer(rig.client, resource)
            informer.subscribe(functools.partial(count, resource in _STATUS))
            tasks.start_soon(informer.run)
        await each(functools.partial(_add_team, rig, number) for number in range(_BUDGETS))
        await until_no_writes()
        cost_of = await _cost_meter(rig)

        async def measure() -> str:
            seconds, of_status, of_pods = [], [], []
            for _ in range(_ENDINGS):
                writes.clear()
                seconds.append(await cost_of(lambda: _end(rig, 1)))
                await until_no_writes()
                of_status.append(writes[True])
                of_pods.append(writes[False])
            return (
                f"a median of {statistics.median(seconds):.2f} s of CPU, and {max(seconds):.2f} s "
                f"at the most; writes of budgets and standings: {of_status}; "
                f"of pods, claims and events, by anyone: {of_pods}"
            )

        at_first = await measure()
        for _ in range(_ENDINGS_BETWEEN):
            await _end(rig, 1)
            await asyncio.sleep(1)
        await until_no_writes()
        later = await measure()
        tasks.cancel_scope.cancel()
    yield f"one GPU is freed, with {_BUDGETS} budgets and {2 * _BUDGETS} namespaces"
    yield f"at first: {at_first}"
    yield f"after {_ENDINGS_BETWEEN} more have been freed: {later}"
