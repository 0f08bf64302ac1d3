"""Gives a simulated CUDA process to each pod of a node that asks for one in an annotation."""

import json
import re
import sys
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from gpu_core.api.grant import read_grants
from gpu_core.client import resources
from gpu_core.client.client import Client, connect
from gpu_core.client.events import Recorder
from gpu_core.client.informer import Informer
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s.model import quoted
from gpu_core.k8s.pod import ContainerStatus, Pod
from gpu_core.k8s.quantity import parse_quantity
from gpu_core.runtime import service
from gpu_sandbox.hardware import pids
from gpu_sandbox.hardware.machine import Container, Machine
from gpu_sandbox.hardware.models import MODELS

LOAD = "gpu-sandbox/load"
"""A pod's annotation: the MiB that it uses and how much of the time it is busy, as 8000,25."""
_TASKS = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io")

FindContainer = Callable[[Pod, ContainerStatus], Awaitable[Container | None]]


class _Load(NamedTuple):
    mib: int
    percent: int


def _parse(text: str, most_mib: int) -> _Load:
    """Raises ValueError."""
    found = re.fullmatch(r" *([0-9]{1,9}) *, *([0-9]{1,9}) *", text)
    if found is None or int(found[2]) > 100:
        raise ValueError("write MIB,PERCENT with a percentage from 0 to 100, such as 8000,25")
    if int(found[1]) > most_mib:
        raise ValueError(f"the pod's GPU has {most_mib} MiB for processes; ask for no more")
    return _Load(int(found[1]), int(found[2]))


def _running_container(pod: Pod) -> ContainerStatus | None:
    """The first that has a claim, while it runs."""
    name = next((c.name for c in pod.spec.lasting_containers() if c.resources.claims), None)
    statuses = (s for s in pod.status.all_containers() if s.state.running is not None)
    return None if pod.finished else next((s for s in statuses if s.name == name), None)


def _id(status: ContainerStatus) -> str:
    return status.container_id.rpartition("/")[2]


async def real_container(pod: Pod, status: ContainerStatus) -> Container | None:
    try:
        pid = int(await anyio.Path(_TASKS, _id(status), "init.pid").read_text())
        return Container(pids.memory_cgroup(pid), pid)
    except OSError:
        return None  # it has just ended


def _memory_limit(owner: dict[str, Any]) -> int:
    """Of a container or a pod's spec. 0 is none."""
    return int(parse_quantity(owner.get("resources", {}).get("limits", {}).get("memory", "0")))


async def made_up_container(client: Client, pod: Pod, status: ContainerStatus) -> Container:
    """It has the cgroups and memory limits that a real kubelet would give it."""
    # The driver's model of a pod has no limits.
    spec = json.loads(await client.transport.request("GET", resources.PODS.path(pod.key)))["spec"]
    lasting = {container.name for container in pod.spec.lasting_containers()}
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    own = {c["name"]: _memory_limit(c) for c in containers if c["name"] in lasting}
    of_pod = f"/kubepods.slice/kubepods-pod{pod.metadata.uid.replace('-', '_')}.slice"
    cgroup = f"{of_pod}/cri-containerd-{_id(status)}.scope"
    together = _memory_limit(spec) or (sum(own.values()) if all(own.values()) else 0)
    limits = {cgroup: own[status.name], of_pod: together}
    return Container(cgroup, ram_limits={name: limit for name, limit in limits.items() if limit})


class Loads:
    """Follows the annotation on one node's pods. It does nothing for a pod that has none."""

    def __init__(
        self,
        client: Client,
        pods: Informer[Pod],
        events: Recorder,
        machine: Machine,
        find_container: FindContainer,
    ) -> None:
        self._client = client
        self._pods = pods
        self._events = events
        self._machine = machine
        self._find_container = find_container
        self._queue = WorkQueue()
        self._keys: dict[str, str] = {}
        """By UID, the pods that have the annotation, or had it until now."""
        self._applied: dict[str, tuple[str, str]] = {}
        """By UID, the annotation and the container that were last dealt with."""
        self._ended: set[str] = set()
        pods.subscribe(self._on_pod)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            if LOAD in pod.metadata.annotations:
                self._keys[pod.metadata.uid] = pod.key
                self._queue.add(pod.metadata.uid)

    def _pod(self, uid: str) -> Pod | None:
        pod = self._pods.get(self._keys.get(uid, ""))
        return pod if pod and pod.metadata.uid == uid else None

    def end(self, pod: Pod) -> None:
        """Ends a pod's load now, though its status still says that it runs."""
        if (uid := pod.metadata.uid) in self._keys:
            self._ended.add(uid)
            self._machine.end_load(uid)

    def oom_killed(self) -> list[Pod]:
        """The pods whose load has been killed for lack of RAM, and that have not ended yet."""
        loads = self._machine.loads() if self._applied else {}
        pods = (self._pod(uid) for uid, process in loads.items() if process.get("oom_killed"))
        return [pod for pod in pods if pod and not pod.finished]

    async def _reconcile(self, uid: str) -> None:
        pod = self._pod(uid)
        text = pod.metadata.annotations.get(LOAD) if pod else None
        if pod is None or text is None:
            self._keys.pop(uid, None)
            self._ended.discard(uid)
        elif status := _running_container(pod):
            if self._applied.get(uid) != (text, status.container_id):
                await self._apply(pod, status, text)
                self._applied[uid] = (text, status.container_id)
            return
        elif pod.started and not pod.used_claim_keys():
            self._events.warn(pod, "BadLoad", f"{LOAD} is ignored, since the pod has no GPU")
        self._applied.pop(uid, None)
        if uid in self._machine.loads():
            self._machine.end_load(uid)

    async def _apply(self, pod: Pod, status: ContainerStatus, text: str) -> None:
        claims = [await self._client.get(resources.CLAIMS, key) for key in pod.used_claim_keys()]
        uuids = {grant.gpu_uuid for claim in claims if claim for grant in read_grants(claim)}
        try:
            load = _parse(text, self._most_mib(uuids))
        except ValueError as error:
            self._events.warn(pod, "BadLoad", f"{LOAD}: {quoted(text)} is ignored: {error}")
            return
        container = await self._find_container(pod, status)
        if container and pod.metadata.uid not in self._ended:
            self._machine.set_load(pod.metadata.uid, uuids, container, *load)

    def _most_mib(self, gpu_uuids: Collection[str]) -> int:
        """Raises ValueError."""
        models = [MODELS[gpu["model"]] for gpu in self._machine.gpus() if gpu["uuid"] in gpu_uuids]
        if not models:
            raise ValueError("the pod has no GPU of this driver; give it one")
        return min(model.memory_mib - model.reserved_mib for model in models)

    async def run(self) -> None:
        await self._pods.synced.wait()
        for uid in self._machine.loads():  # their pods may have gone while this was not running
            self._queue.add(uid)
        await self._queue.run(self._reconcile, 4)


async def _main(kubeconfig: str, node: str, machine: str) -> None:
    async with connect("gpu-sandbox", kubeconfig) as client, anyio.create_task_group() as tasks:
        pods = Informer(client, resources.PODS, fields=f"spec.nodeName={node}")
        events = Recorder(client, "gpu-sandbox")
        loads = Loads(client, pods, events, Machine(Path(machine)), real_container)
        for part in (pods, events, loads):
            tasks.start_soon(part.run)


if __name__ == "__main__":
    service.run(lambda: _main(*sys.argv[1:]), "info")
