"""The console and `kubectl gpu list` on 8,000 GPUs."""

import asyncio
import contextlib
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path

from aiohttp import web
from playwright.async_api import Page, async_playwright

from benchmarks import browser
from benchmarks.holders import add_holder, filling, naming
from benchmarks.rig import Json, Rig, claim, control_plane, devices, each, node_name, resident_mib
from gpu_core.api.usage import GpuUsage, History, PodUsage, UsageReport
from gpu_core.client import resources
from gpu_core.runtime import http
from gpu_sandbox import control_plane as ports
from gpu_sandbox.inventories import inventory
from gpu_sandbox.isolation import NODE_ADDRESS

_NODES = 1000
_GPUS = "h100:6,a100-80gb:2"
_TEAMS = ("ads", "fraud", "maps", "ranking", "research", "robotics", "search", "speech", "vision")
_PROGRAM = Path(sys.executable).with_name("kubectl-gpu")
# More than any answer but a list has.
_LARGE_BYTES = 16384


def _holders(number: int, index: int) -> list[tuple[str, str]]:
    """The namespaces and names of the pods on one GPU. One node in ten is idle."""
    seats = 0 if number % 10 == 9 else 2 + (number + index) % 3
    team = _TEAMS[(number + index // 3) % len(_TEAMS)]
    return [(team, f"worker-{number}-{index}-{seat}") for seat in range(seats)]


def _usage(number: int) -> UsageReport:
    def of_pod(position: int, namespace: str, name: str) -> PodUsage:
        mib, percent = [(16000, 22), (17000, 15), (14000, 24), (2500, 4), (900, 0)][position % 5]
        history = History(
            seconds=7200,
            idle_seconds=0 if percent else 60 * (number % 120) + 60,
            peak_memory_mib=mib,
            usual_compute_percent=percent,
        )
        return PodUsage(
            namespace=namespace,
            name=name,
            memory_mib=mib,
            compute_percent=percent,
            compute_share_percent=percent,
            history=history,
        )

    gpus = []
    for gpu in inventory(_GPUS, node_name(number)).gpus:
        pods = enumerate(_holders(number, gpu.index), 2 * gpu.index)
        gpus.append(GpuUsage(uuid=gpu.uuid, pods=tuple(of_pod(n, *pod) for n, pod in pods)))
    return UsageReport(gpus=tuple(gpus))


async def _report_usage(rig: Rig, stack: contextlib.AsyncExitStack, number: int) -> None:
    """Stands for the node's plugin, as a thousand real ones would not fit on one machine."""
    name, body = node_name(number), _usage(number).to_json()

    async def answer(_: web.Request) -> web.Response:
        return web.json_response(body)

    app, port = web.Application(), ports.port(rig.sandbox, name)
    app.router.add_get("/usage", answer)
    await stack.enter_async_context(http.serving(app, ("127.0.0.1", port)))
    address = {"addresses": [{"type": "InternalIP", "address": NODE_ADDRESS}]}
    await rig.client.patch(resources.NODES, name, {"status": address}, subresource="status")
    path = {"usagePath": f"/api/v1/nodes/{name}:{port}/proxy/usage"}
    await rig.client.patch(resources.GPU_NODES, name, {"status": path}, subresource="status")


async def _add_teams(rig: Rig) -> None:
    for position, name in enumerate(_TEAMS):
        await rig.client.create(resources.NAMESPACES, {"metadata": {"name": name}})
        spec = {"namespaces": [name], "guaranteed": {"memory": f"{30 + 5 * position}Ti"}}
        budget = {"kind": "GpuBudget", "metadata": {"name": name}, "spec": spec}
        await rig.client.create(resources.BUDGETS, budget)
    await asyncio.sleep(3)  # for their service accounts


async def _add_holders(rig: Rig, numbers: range) -> None:
    async with filling(rig) as own:
        await each(
            functools.partial(add_holder, rig, own, node_name(number), gpu, name, namespace)
            for number in numbers
            for gpu in inventory(_GPUS, node_name(number)).gpus
            for namespace, name in _holders(number, gpu.index)
        )


async def _cpu_of_list(rig: Rig) -> float:
    """The least of three runs."""
    seconds = []
    for _ in range(3):
        before = sum(os.times()[2:4])
        await asyncio.to_thread(rig.sandbox.run, _PROGRAM, "list")
        seconds.append(sum(os.times()[2:4]) - before)
    return min(seconds)


class _Relay:
    """Stands between the console and the API server, and notes when the last list has come."""

    def __init__(self, port: int) -> None:
        self._port = port
        self.listed_at = 0.0

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**20):
                writer.write(data)
                await writer.drain()
                if len(data) > _LARGE_BYTES:
                    self.listed_at = time.perf_counter()

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._copy(reader, to_server), self._copy(from_server, writer))


async def _seconds_until(page: Page, action: Awaitable[object], selector: str) -> float:
    started = time.perf_counter()
    await action
    # Playwright's own waiting looks less and less often, and would add to the time.
    while not await page.locator(selector).count():
        await asyncio.sleep(0.01)
    return time.perf_counter() - started


def _spread(seconds: list[float]) -> str:
    return (
        f"median {1000 * statistics.median(seconds):.0f} ms, longest {1000 * max(seconds):.0f} ms"
    )


async def _in_browser(rig: Rig, page: Page) -> AsyncIterator[str]:
    await asyncio.sleep(_NODES / 8)  # until every node has been asked for its use
    times = []
    for number in range(100, 900, 80):
        typing = page.fill("input[name=q]", f"worker-{number}-")
        times.append(await _seconds_until(page, typing, "h1:text-matches('^8 GPUs')"))
        times.append(
            await _seconds_until(page, page.fill("input[name=q]", ""), "h1:has-text('8,000')")
        )
    yield f"a filter takes effect: {_spread(times)}"
    views = {"Teams": "h1:text('Teams')", "Waste": "#idle table", "Fleet": "#totals"}
    for view, selector in views.items():
        click = page.locator("header nav a", has_text=view).dispatch_event("click")
        yield f"the view {view} comes in {1000 * await _seconds_until(page, click, selector):.0f} ms"
    times = []
    for number in range(10):
        name = node_name(number)
        change = rig.client.patch(resources.NODES, name, {"spec": {"unschedulable": True}})
        times.append(await _seconds_until(page, change, f"#node-{name} h2 .mark"))
        await asyncio.sleep(0.37)
    yield f"a cordoned node shows: {_spread(times)}"
    await page.locator("header nav a", has_text="Queue").click()
    times, explained = [], []
    for name in (f"waiting-{number}" for number in range(10)):
        await rig.client.create(resources.CLAIMS, claim(name, devices({"gpuType": "absent"})))
        arrival = rig.client.create(resources.PODS, naming(name))
        times.append(await _seconds_until(page, arrival, f"tr:has-text('{name}')"))
        explained.append(
            times[-1]
            + await _seconds_until(
                page, asyncio.sleep(0), f"tr:has-text('{name}'):has-text('UnknownType')"
            )
        )
        await asyncio.sleep(0.37)
    yield f"a new pod shows in the queue: {_spread(times)}; with its reason: {_spread(explained)}"


@contextlib.asynccontextmanager
async def fleet() -> AsyncIterator[tuple[Rig, list[str]]]:
    """A cluster of 8,000 GPUs, and what `list` has cost while it was being filled."""
    async with control_plane(_NODES, gpus=_GPUS) as rig, contextlib.AsyncExitStack() as stack:
        await _add_teams(rig)
        for name in ("controller", "scheduler", "controller-manager"):
            rig.sandbox.stop(name)
        empty = await _cpu_of_list(rig)
        await _add_holders(rig, range(_NODES // 4))
        quarter = await _cpu_of_list(rig) - empty
        await _add_holders(rig, range(_NODES // 4, _NODES))
        whole = await _cpu_of_list(rig) - empty
        lines = [
            f"list takes {empty:.1f} s of CPU with no claims, and {whole:.1f} s more with all: "
            f"{whole / quarter:.1f} times what a quarter of them add"
        ]
        for number in range(_NODES):
            await _report_usage(rig, stack, number)
        await rig.start_controller()
        await rig.until_quiet()
        yield rig, lines


def _kubeconfig(rig: Rig, port: int) -> Path:
    config: Json = json.loads(rig.sandbox.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{port}"
    file = rig.sandbox.folder / "tls/relayed.kubeconfig"
    file.write_text(json.dumps(config))
    return file


async def measure(rig: Rig) -> AsyncIterator[str]:
    relay = _Relay(rig.sandbox.ports["api"])
    async with (
        await asyncio.start_server(relay.carry, "127.0.0.1") as server,
        async_playwright() as playwright,
    ):
        page = await (await playwright.chromium.launch(**browser.launch_options())).new_page()
        kubeconfig = _kubeconfig(rig, server.sockets[0].getsockname()[1])
        started = time.perf_counter()
        process = await asyncio.create_subprocess_exec(
            _PROGRAM,
            "ui",
            "--no-open",
            f"--kubeconfig={kubeconfig}",
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            address = (await process.stdout.readline()).decode() if process.stdout else ""
            await _seconds_until(page, page.goto(address.strip()), "h1:has-text('8,000')")
            shown_at, listed_at = time.perf_counter(), relay.listed_at
            yield (
                f"the lists have arrived after {listed_at - started:.1f} s, and the first view comes "
                f"{shown_at - listed_at:.1f} s later"
            )
            async for line in _in_browser(rig, page):
                yield line
            yield f"its memory: {resident_mib(process.pid):.0f} MiB"
        finally:
            process.terminate()
            await process.wait()


async def console() -> AsyncIterator[str]:
    async with fleet() as (rig, lines):
        for line in lines:
            yield line
        async for line in measure(rig):
            yield line
