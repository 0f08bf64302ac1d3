"""The plugin's own parts on simulated hardware, with a real supervisor process and no cluster."""

import asyncio
import contextlib
import json
import tempfile
import uuid
from pathlib import Path

import anyio
import pytest

from dra_driver.checkpoint import PreparedClaim
from dra_driver.gpu.calls import device
from dra_driver.gpu.health import HARMLESS_XIDS
from dra_driver.plugin import cli
from dra_driver.plugin.cdi.specs import SpecFolder
from dra_driver.plugin.health_monitor import HealthMonitor
from dra_driver.plugin.node_pods import NodePods
from dra_driver.plugin.preparer import Preparer, cdi_ids
from gpu_core.client.informer import Store
from gpu_core.k8s.pod import Pod
from gpu_sandbox.hardware import loader
from gpu_sandbox.hardware.machine import Machine
from gpu_sandbox.stand_in import resolve_cdi
from tests.controller.placement.world import World
from tests.support import forked, make
from tests.support.cluster import eventually


def targets(edits):
    return {mount["containerPath"]: mount["hostPath"] for mount in edits["mounts"]}


class Events(list):
    """Keeps the events, as (pod, reason, message)."""

    def warn(self, pod, reason, message):
        self.append((pod.metadata.name, reason, message))

    note = warn

    def reasons(self):
        return [(name, reason) for name, reason, _ in self]


class Node:
    def __init__(self, folder, tasks):
        self.folder, self.tasks = folder, tasks
        self.machine = Machine(folder / "machine")
        self.host = self.supervisor = None
        self.flags = []

    def start_supervisor(self):
        flags = [
            f"--mps-dir={self.folder}/mps",
            f"--driver-root={self.machine.driver_root}",
            "--private-shm=false",
        ]
        (self.folder / "mps/supervisor.sock").unlink(missing_ok=True)
        self.supervisor = forked.start_supervisor(flags)
        eventually((self.folder / "mps/supervisor.sock").exists)

    async def boot(self, gpus, *, mps=True, flags=(), **hardware):
        self.machine.build(gpus, **hardware)
        self.flags = list(flags)
        if mps:
            self.start_supervisor()
        await self.restart()
        return self

    async def restart(self):
        """As a new plugin process would: with nothing but what is on disk."""
        if self.host:
            await self.host.nvml.close()
        machine = self.machine
        flags = [
            "--node-name=node-0",
            f"--driver-root={machine.driver_root}",
            f"--mps-dir={self.folder}/mps",
            f"--cgpu-hook={machine.cgpu_hook}",
        ]
        flags += ["--cgpu-mix-strategies=true", *machine.plugin_flags(), *self.flags]
        self.host, self.discovery = cli.open_host(
            cli.parse_flags(flags), self.folder / "plugin", self.tasks
        )
        self.specs = SpecFolder(self.folder / "cdi")
        self.preparer = Preparer(self.host, self.specs, lambda: self.inventory)
        self.pods, self.events = Store(), Events()
        self.node_pods = NodePods(self.pods, self.host.checkpoint, self.events, self.host.proc_root)
        self.monitor = HealthMonitor(
            self.host, self.discovery, self.node_pods, HARMLESS_XIDS, lambda: None
        )
        await self.scan()

    def add_pod(self, name, claim_name, *, uid=None, container_id="", status=None, **metadata):
        """A running pod that names this claim."""
        pod = make.pod(name, claims=[claim_name], nodeName="node-0")
        pod["metadata"] |= {"namespace": "team", "uid": uid or str(uuid.uuid4()), **metadata}
        running = {"containerID": f"test://{container_id}", "state": {"running": {}}}
        status = {"name": "main", **running, **(status or {})}
        pod = Pod.model_validate(pod | {"status": {"containerStatuses": [status]}})
        self.pods.items[pod.key] = pod
        return pod

    async def scan(self):
        self.inventory = await self.discovery.scan()
        return self.inventory

    async def processes(self, index):
        return await self.host.nvml.read(device.processes, self.inventory.gpus[index].uuid)

    def claim(self, spec=None, request=None, name="claim"):
        """Granted as if the node were idle."""
        return PreparedClaim(
            namespace="team", name=name, grants=World(self.inventory).ask(spec, request)
        )

    async def prepare(self, uid, claim):
        """Returns what a container would be given."""
        await self.preparer.prepare(uid, claim)
        return resolve_cdi(
            self.folder / "cdi", [i for ids in cdi_ids(uid, claim).values() for i in ids]
        )

    def reality(self):
        """All that prepare can change, less what is chosen at random."""
        stored = self.folder / "plugin/checkpoint.json"
        state = (
            json.loads(stored.read_text())["state"]
            if stored.exists()
            else {"claims": {}, "changes": {}}
        )
        return {
            "gpus": [
                (
                    g["compute_mode"],
                    g["time_slice"],
                    g["mig"],
                    [(i["profile"], i["start"], bool(i["uuid"])) for i in g["instances"]],
                )
                for g in self.machine.gpus()
            ],
            "daemons": len(self.machine.mps_daemon_pids()),
            "files": sorted(
                f.name for pattern in ("cdi/*", "mps/gpu-*") for f in self.folder.glob(pattern)
            ),
            "checkpoint": (state["claims"], state["changes"]),
        }


@contextlib.asynccontextmanager
async def task_group():
    """A task of its own holds the group, as a fixture begins in one task and ends in another."""
    started = asyncio.Future()

    async def hold():
        async with anyio.create_task_group() as group:
            started.set_result(group)
            await anyio.sleep_forever()

    holder = asyncio.create_task(hold())
    yield await started
    started.result().cancel_scope.cancel()
    await holder


@pytest.fixture
async def node(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for the sockets in it
        async with task_group() as tasks:
            node = Node(Path(folder), tasks)
            monkeypatch.setenv("PYTHONPATH", node.machine.environment["PYTHONPATH"])
            for call in loader.CGROUP_CALLS:
                monkeypatch.setattr(*call)
            yield node
            if node.host:
                await node.host.nvml.close()
            if node.supervisor:
                node.supervisor.terminate()
                node.supervisor.join()
