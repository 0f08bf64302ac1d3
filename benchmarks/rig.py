"""A sandbox to measure in, with a watch that notes when each pod is bound and running."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import anyio

from dra_driver.plugin.scheduler_allocator import ForScheduler
from dra_driver.plugin.slices import every_device, slice_specs
from gpu_core import names
from gpu_core.client import resources
from gpu_core.client.client import Client, connect
from gpu_core.client.informer import Informer
from gpu_core.k8s.pod import Pod
from gpu_core.scheduler_mode import requests
from gpu_sandbox import driver, lifecycle
from gpu_sandbox.inventories import inventory
from gpu_sandbox.request_counts import RequestCounts
from gpu_sandbox.sandbox import Sandbox

Json = dict[str, Any]

_AT_ONCE = 16
_QUIET_WRITES = 10
_NODE_RESOURCES = {"cpu": "96", "memory": "1Ti", "pods": "110"}
_GPUS = "a100-40gb:8"


class NodeShape(NamedTuple):
    """A node's GPUs, as `gpu-sandbox up --gpus` takes them, and its other resources."""

    gpus: str = _GPUS
    resources: Mapping[str, str] = _NODE_RESOURCES


def mps(percent: int, memory: str) -> Json:
    limits = {"defaultActiveThreadPercentage": percent, "defaultPinnedDeviceMemoryLimit": memory}
    return {"sharing": {"strategy": "MPS", "mpsConfig": limits}}


def devices(spec: Json, count: int = 1, cel: str = "", device_class: str = names.GPU_CLASS) -> Json:
    parameters = {"apiVersion": names.API_VERSION, "kind": "GpuClaimParameters", "spec": spec}
    exactly: Json = {"deviceClassName": device_class, "count": count}
    if cel:
        exactly["selectors"] = [{"cel": {"expression": cel}}]
    config = [{"opaque": {"driver": names.DRIVER, "parameters": parameters}}] if spec else []
    return {"requests": [{"name": "gpu", "exactly": exactly}], "config": config}


def template(name: str, wanted: Json) -> Json:
    return {
        "apiVersion": resources.TEMPLATES.api_version,
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"spec": {"devices": wanted}},
    }


def claim(name: str, wanted: Json) -> Json:
    metadata = {"name": name, "namespace": "default"}
    return {"kind": "ResourceClaim", "metadata": metadata, "spec": {"devices": wanted}}


def pod(name: str, template_name: str | None, **spec: Any) -> Json:
    claims = [{"name": "gpu"}] if template_name else []
    container = {
        "name": "main",
        "image": "busybox:1.37",
        "resources": {"requests": {"cpu": "10m"}, "claims": claims},
    }
    spec |= {"containers": [container], "terminationGracePeriodSeconds": 1}
    spec |= (
        {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": template_name}]}
        if template_name
        else {}
    )
    metadata = {"name": name, "namespace": "default", "labels": {"app": name.partition("-")[0]}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def node_name(number: int) -> str:
    return f"node-{number:04}"


def resident_mib(pid: int, field: str = "VmRSS") -> float:
    (kib,) = re.findall(rf"{field}:\s*([0-9]+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024


def cpu_seconds_of(pid: int) -> float:
    """Of all its threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


async def each(work: Iterable[Callable[[], Awaitable[object]]]) -> None:
    jobs = iter(work)

    async def worker() -> None:
        for job in jobs:
            await job()

    await asyncio.gather(*(worker() for _ in range(_AT_ONCE)))


class Rig:
    """One cluster whose nodes have no kubelet, so that pods are bound and never start."""

    def __init__(self, sandbox: Sandbox, client: Client, for_scheduler: bool, gpus: str) -> None:
        self.gpus = gpus
        self.sandbox = sandbox
        self.client = client
        self.for_scheduler = for_scheduler
        self.pods = Informer(client, resources.PODS, fields="spec.nodeName!=", labels="app")
        self.bound_at: dict[str, float] = {}
        self.pods.subscribe(self._on_pod)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new:
            self.bound_at.setdefault(new.metadata.name, time.perf_counter())

    async def add_template(self, name: str, wanted: Json) -> None:
        given = requests.rewritten(wanted, lambda _: None, name) if self.for_scheduler else wanted
        await self.client.create(resources.TEMPLATES, template(name, dict(given)))

    async def add_bare_node(
        self, name: str, amounts: Mapping[str, str], labels: Mapping[str, str]
    ) -> None:
        ready = [{"type": "Ready", "status": "True"}]
        status = {"allocatable": amounts, "capacity": amounts, "conditions": ready}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **labels}}
        await self.client.create(
            resources.NODES, {"kind": "Node", "metadata": metadata, "status": status}
        )
        await self.client.patch(resources.NODES, name, {"spec": {"taints": None}})

    async def add_node(self, name: str, shape: NodeShape) -> None:
        client = self.client
        found = inventory(shape.gpus, name, strategy="MPS" if self.for_scheduler else None)
        # The controller reads the inventory. MIG devices would make the slices 26 times as large.
        gpus = tuple(gpu.model_copy(update={"mig": None}) for gpu in found.gpus)
        await self.add_bare_node(name, shape.resources, {})
        await client.create(resources.GPU_NODES, {"kind": "GpuNode", "metadata": {"name": name}})
        await client.patch(
            resources.GPU_NODES, name, {"status": found.to_json()}, subresource="status"
        )
        for key, spec in slice_specs(
            name,
            found.model_copy(update={"gpus": gpus}),
            (),
            1,
            ForScheduler() if self.for_scheduler else every_device,
        ).items():
            await client.create(
                resources.SLICES, {"kind": "ResourceSlice", "metadata": {"name": key}, "spec": spec}
            )

    async def add_nodes(self, count: int) -> None:
        shape = NodeShape(self.gpus)
        await each(functools.partial(self.add_node, node_name(n), shape) for n in range(count))
        await asyncio.sleep(5 if count else 0)

    async def create(self, pods: Sequence[Json]) -> None:
        await each(functools.partial(self.client.create, resources.PODS, body) for body in pods)

    async def bind(self, pods: Sequence[Json]) -> float:
        """Seconds from the first creation to the last binding."""
        started, wanted = time.perf_counter(), [body["metadata"]["name"] for body in pods]
        await self.create(pods)
        async with asyncio.timeout(1800):
            for name in wanted:
                while name not in self.bound_at:
                    await asyncio.sleep(0.02)
        return max(self.bound_at[name] for name in wanted) - started

    async def median_ms(self, name: str, template_name: str | None, count: int = 40) -> float:
        """From creation to binding, for one pod at a time."""
        seconds = []
        for number in range(count):
            seconds.append(await self.bind([pod(f"{name}-{number}", template_name)]))
            await asyncio.sleep(0.37)  # out of step with anything that happens each second
        return 1000 * statistics.median(seconds)

    @property
    def controller_pid(self) -> int:
        return self.sandbox.pids()["controller"]

    def cpu_seconds(self) -> float:
        """The controller's, so far."""
        return int(Path(f"/proc/{self.controller_pid}/schedstat").read_text().split()[0]) / 1e9

    async def until_quiet(self) -> None:
        while True:
            before = self.cpu_seconds()
            await asyncio.sleep(2)
            if self.cpu_seconds() - before < 0.2:  # probes take up to half of this
                return

    def all_cpu_seconds(self) -> float:
        """That of all the sandbox's processes, so far."""
        return sum(map(cpu_seconds_of, filter(None, self.sandbox.pids().values())))

    async def until_all_quiet(self) -> None:
        """Until the API server is no longer written to."""
        before = await self.request_counts()
        while True:
            await asyncio.sleep(2)
            now = await self.request_counts()
            if now.since(before).writes.total() < _QUIET_WRITES:
                return
            before = now

    async def request_counts(self) -> RequestCounts:
        return RequestCounts.of((await self.client.transport.request("GET", "/metrics")).decode())

    def logged(self, event: str) -> list[datetime]:
        """When the controller has logged this."""
        lines = (self.sandbox.folder / "logs/controller.log").read_text().splitlines()
        found = (json.loads(line) for line in lines if f'"event": "{event}"' in line)
        return [datetime.fromisoformat(entry["timestamp"]) for entry in found]

    async def start_controller(self) -> float:
        """Returns the seconds from taking the lease to serving."""
        terms = len(self.logged("serving"))
        self.sandbox.start("controller")
        while len(self.logged("serving")) == terms:
            await asyncio.sleep(0.5)
        return (self.logged("serving")[-1] - self.logged("became the leader")[-1]).total_seconds()

    async def metric(self, name: str) -> float:
        url = f"http://127.0.0.1:{self.sandbox.ports['controller']}/metrics"
        headers = {"Authorization": f"Bearer {driver.METRICS_TOKEN}"}
        async with aiohttp.ClientSession(headers=headers) as session, session.get(url) as response:
            return sum(
                float(line.split()[-1])
                for line in (await response.text()).splitlines()
                if line.startswith(name)
            )


@contextlib.asynccontextmanager
async def control_plane(
    nodes: int, allocator: str = "controller", gpus: str = _GPUS, kubernetes: str = ""
) -> AsyncIterator[Rig]:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"allocator={allocator}"]
        # The baseline is kube-scheduler at its fastest, so its pods do not take turns at our gate.
        settings += ["sharing.defaultMpsScope=Cluster"] if allocator == "scheduler" else []
        options = lifecycle.Options(nodes=0, stand_in=True, settings=settings)
        if kubernetes:
            options = dataclasses.replace(options, kubernetes=kubernetes)
        sandbox = lifecycle.up(Path(folder), options)
        try:
            async with (
                connect("benchmark", str(sandbox.kubeconfig)) as client,
                anyio.create_task_group() as tasks,
            ):
                rig = Rig(sandbox, client, allocator == "scheduler", gpus)
                tasks.start_soon(rig.pods.run)
                await rig.add_nodes(nodes)
                yield rig
                tasks.cancel_scope.cancel()
        finally:
            lifecycle.down(Path(folder))
