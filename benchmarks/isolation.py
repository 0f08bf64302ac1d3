"""What one tenant's input, and sheer size, cost everyone else."""

import asyncio
import contextlib
import functools
import gc
import http.client
import statistics
import threading
import time
from collections.abc import AsyncIterator, Iterator

from benchmarks import hostile
from benchmarks.holders import add_holder, filling, naming
from benchmarks.hostile import GPU
from benchmarks.rig import Json, Rig, claim, control_plane, devices, each, mps, node_name, pod
from gpu_core import names
from gpu_core.client import resources
from gpu_sandbox.inventories import inventory

_NODES = 1000
_GPUS = "h100:8"
_SHARES_PER_GPU = 4
_WAITING = 2000
_UNRELATED = 50
_LEADERS = 5
_FREED = {"status": {"allocation": None, "reservedFor": None}}


@contextlib.contextmanager
def _longest_stall(rig: Rig) -> Iterator[list[float]]:
    """Times /healthz a hundred times a second. That counts the machine's own delays too."""
    longest, stop = [0.0], threading.Event()

    def probe() -> None:
        connection = http.client.HTTPConnection("127.0.0.1", rig.sandbox.ports["controller"])
        while not stop.wait(0.01):
            started = time.perf_counter()
            try:
                connection.request("GET", "/healthz")
                connection.getresponse().read()
            except ConnectionError:  # it has not started yet
                connection.close()
            else:
                longest[0] = max(longest[0], time.perf_counter() - started)

    thread = threading.Thread(target=probe)
    gc.disable()  # or this process's own pauses would be counted
    thread.start()
    try:
        yield longest
    finally:
        stop.set()
        thread.join()
        gc.enable()


async def _reason(rig: Rig, key: str) -> str:
    found = await rig.client.get(resources.PODS, key)
    condition = found and found.condition(names.POD_CONDITION)
    return condition.reason if condition else "not ours"


async def hostile_inputs() -> AsyncIterator[str]:
    async with control_plane(_NODES, gpus=_GPUS) as rig:
        await rig.add_template("share", devices(mps(25, "8Gi")))
        await rig.client.create(resources.CLASSES, hostile.NIC_CLASS)
        await rig.until_quiet()
        idle = await rig.median_ms("idle", "share", 20)
        uuids = [inventory(_GPUS, node_name(number)).gpus[5].uuid for number in (500, 501, 502)]
        selectors = {
            "index": devices({}, cel=f"{GPU}.index == 3"),
            "uuid": devices({}, cel=f"{GPU}.uuid == '{uuids[0]}'"),
            "uuid-prefix": devices({}, cel=f"{GPU}.uuid.startsWith('{uuids[1][:20]}')"),
            "classic-uuid": devices({"selector": {"uuid": uuids[2]}}),
        }
        with _longest_stall(rig) as stall:
            for name, wanted in selectors.items():
                await rig.add_template(name, wanted)
                await asyncio.sleep(1)
                yield f"{name}, first use: bound in {await rig.bind([pod(name, name)]):.2f} s"
            claims = hostile.claims()
            for name, wanted in claims.items():
                await rig.add_template(name, wanted)
            huge = pod("huge", None, nodeName=node_name(0))
            huge["spec"]["containers"][0]["resources"]["requests"] = {"ephemeral-storage": "1e102"}
            await rig.create([huge, *(pod(name, name) for name in claims)])
            working = await rig.median_ms("working", "share", 20)
            await rig.until_quiet()
            waiting = await rig.median_ms("waiting", "share", 20)
            await rig.metric("gpu_dra_waiting_pods")
        yield ", ".join([f"{name}: {await _reason(rig, f'default/{name}')}" for name in claims])
        yield (
            f"an ordinary pod: {idle:.0f} ms idle; {working / idle:.2f} times that while those are "
            f"worked on, and {waiting / idle:.2f} times while they wait"
        )
        yield f"longest stall {stall[0]:.3f} s; leases lost: {len(rig.logged('lost the lease'))}"


async def _add_waiting(rig: Rig, number: int) -> None:
    where = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"app": "w"}},
    }
    spread = where | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [where]}}
    rules: dict[int, Json] = {0: {"topologySpreadConstraints": [spread]}, 1: {"affinity": apart}}
    name, wanted = f"w-{number}", devices(mps(25, f"{24_000 + number}Mi"))
    await rig.client.create(resources.CLAIMS, claim(name, wanted))
    await rig.client.create(resources.PODS, naming(name, **rules.get(number % 8, {})))


async def _delete(rig: Rig, name: str) -> None:
    path = resources.PODS.path(f"default/{name}")
    await rig.client.write("DELETE", path, {"gracePeriodSeconds": 0})


async def _costs_of_other_pods(rig: Rig) -> AsyncIterator[str]:
    async def start(number: int) -> None:
        await rig.create([pod(f"unrelated-{number}", None, nodeName=node_name(number))])

    async def end(number: int) -> None:
        await _delete(rig, f"unrelated-{number}")

    async def end_share(number: int) -> None:
        name = f"h-{number}-0-0"
        await _delete(rig, name)
        await rig.client.patch(resources.CLAIMS, f"default/{name}", _FREED, subresource="status")

    events = {
        "a pod's start": start,
        "its end": end,
        "the end of a share too small to help": end_share,
    }
    for words, event in events.items():
        before = rig.cpu_seconds()
        for number in range(_UNRELATED):
            await event(number)
            await asyncio.sleep(0.1)
        yield f"{words}: {1000 * (rig.cpu_seconds() - before) / _UNRELATED:.1f} ms of CPU"


async def _new_leaders(rig: Rig) -> AsyncIterator[str]:
    """Listings and starts take turns, with no probe running, so that both meet the same machine."""
    ratios = []
    for _ in range(_LEADERS):
        gc.disable()  # as the controller does while it starts
        started = time.perf_counter()
        await asyncio.gather(rig.client.list(resources.PODS), rig.client.list(resources.CLAIMS))
        listing = time.perf_counter() - started
        gc.enable()
        serving = await rig.start_controller()
        rig.sandbox.stop("controller")
        ratios.append(serving / listing)
        yield f"listing takes {listing:.1f} s, and a new leader serves in {serving:.1f} s"
    yield f"a new leader, median: {statistics.median(ratios):.2f} times the listing"


async def full_size() -> AsyncIterator[str]:
    async with control_plane(_NODES, gpus=_GPUS) as rig:
        async with filling(rig) as own:
            await each(
                functools.partial(
                    add_holder, rig, own, node_name(n), gpu, f"h-{n}-{gpu.index}-{seat}"
                )
                for n in range(_NODES)
                for gpu in inventory(_GPUS, node_name(n)).gpus
                for seat in range(_SHARES_PER_GPU)
            )
        async for line in _new_leaders(rig):
            yield line
        with _longest_stall(rig) as stall:
            await rig.start_controller()
            yield f"longest stall while a new leader starts {stall[0]:.3f} s"
            await each(functools.partial(_add_waiting, rig, number) for number in range(_WAITING))
            await rig.until_quiet()
            waiting = await rig.metric("gpu_dra_waiting_pods")
        yield f"{waiting:.0f} different pods wait; longest stall, a scrape included, {stall[0]:.3f} s"
        async for line in _costs_of_other_pods(rig):
            yield line
        yield f"leases lost: {len(rig.logged('lost the lease'))}"
