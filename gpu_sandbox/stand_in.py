"""A stand-in kubelet, for further nodes and for machines that cannot run a real one.

It registers the plugin, calls it over its real sockets and resolves its CDI ids. It runs no
containers: what each would have been given is written to an annotation on its pod.
"""

import contextlib
import functools
import hashlib
import json
import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import anyio
import grpc
from anyio.abc import Process

from dra_driver.plugin.stubs import dra_pb2, dra_pb2_grpc, registration_pb2, registration_pb2_grpc
from gpu_core import names
from gpu_core.client import resources
from gpu_core.client.client import STRATEGIC, Client, connect
from gpu_core.client.errors import ConflictError, NotFoundError
from gpu_core.client.events import Recorder, timestamp
from gpu_core.client.informer import Informer
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s.objects import Consumer
from gpu_core.k8s.pod import Pod
from gpu_core.runtime import service
from gpu_core.runtime.clock import Clock
from gpu_sandbox import pod_endings
from gpu_sandbox.hardware.machine import RAM_MIB, Machine
from gpu_sandbox.isolation import NODE_ADDRESS
from gpu_sandbox.loads import Loads, made_up_container

Json = dict[str, Any]

ANNOTATION = "gpu-sandbox/containers"
_CAPACITY = {
    "cpu": "32",
    "memory": f"{RAM_MIB // 1024}Gi",
    "ephemeral-storage": "100Gi",
    "pods": "250",
}
_RETRY_SECONDS = 2.0
_ON_THE_HOST = ("prestart", "createRuntime")


class PluginError(Exception):
    """The plugin, or one of its hooks, has refused a pod."""


def resolve_cdi(folder: Path, ids: list[str]) -> Json:
    """The edits of these devices, merged as a runtime would merge them."""
    merged: Json = {"env": [], "deviceNodes": [], "mounts": [], "hooks": []}
    missing = set(ids)
    files = list(folder.glob("*.json")) if ids else []
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            spec = json.loads(file.read_bytes())
            used = [d for d in spec["devices"] if f"{spec['kind']}={d['name']}" in missing]
            missing -= {f"{spec['kind']}={device['name']}" for device in used}
            if not used:
                continue
            for holder in [spec, *used]:
                for part, entries in holder.get("containerEdits", {}).items():
                    merged[part] += entries
    sources = [
        entry["hostPath"]
        for entry in merged["mounts"] + merged["deviceNodes"]
        if "hostPath" in entry
    ]
    if problems := [*missing, *(source for source in sources if not Path(source).exists())]:
        raise PluginError(f"unresolvable CDI device or file: {problems[0]}")
    return merged


def _covers(consumer: Consumer, pod: Pod) -> bool:
    if consumer.is_pod:
        return consumer.uid == pod.metadata.uid
    group = pod.spec.scheduling_group
    return group is not None and group.pod_group_name == consumer.name


class StandIn:
    """Plays the kubelet of one node."""

    def __init__(
        self, client: Client, node: str, folders: Sequence[Path], *, registers: bool
    ) -> None:
        root, self._cdi_folder, self._proc = folders
        self._registers = registers
        """False for a Node that another program has made, and may take away."""
        self._client = client
        self._node = node
        self._registry = root / "plugins_registry"
        self._events = Recorder(client, "stand-in-kubelet")
        self._pods = Informer(client, resources.PODS, fields=f"spec.nodeName={node}")
        self._queue = WorkQueue()
        self._socket: object = None
        self._endpoint = ""
        self._claims: dict[str, list[dra_pb2.Claim]] = {}
        self._running: dict[str, list[Process]] = {}
        self._known: dict[str, Pod] = {}
        self._unpreparing = anyio.Lock()
        self._pods.subscribe(self._on_pod)
        machine, find = Machine(self._proc.parent), functools.partial(made_up_container, client)
        self._loads = Loads(client, self._pods, self._events, machine, find)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if pod := new or old:
            self._known[pod.metadata.uid] = pod
            self._queue.add(pod.metadata.uid)

    async def _heartbeat(self) -> None:
        labels = {
            "kubernetes.io/hostname": self._node,
            "kubernetes.io/os": "linux",
            "gpu-sandbox/kubelet": "stand-in",
        }
        if await self._client.get(resources.NODES, self._node) is None:
            if not self._registers:
                return
            await self._client.create(
                resources.NODES,
                {"kind": "Node", "metadata": {"name": self._node, "labels": labels}},
            )
        ready = {
            "type": "Ready",
            "status": "True",
            "reason": "StandIn",
            "lastHeartbeatTime": timestamp(Clock().wall()),
        }
        status = {
            "capacity": _CAPACITY,
            "allocatable": _CAPACITY,
            "conditions": [ready],
            "addresses": [{"type": "InternalIP", "address": NODE_ADDRESS}],
            "nodeInfo": {"kubeletVersion": "v1.34.4", "containerRuntimeVersion": "stand-in://1"},
        }
        await self._client.patch(
            resources.NODES, self._node, {"status": status}, subresource="status"
        )

    async def _register(self) -> None:
        for socket in self._registry.glob("*.sock"):
            with contextlib.suppress(grpc.RpcError, FileNotFoundError):
                identity = (socket.stat().st_ino, socket.stat().st_ctime_ns)
                if identity != self._socket:
                    async with grpc.aio.insecure_channel(f"unix:{socket}") as channel:
                        stub = registration_pb2_grpc.RegistrationStub(channel)
                        info = await stub.GetInfo(registration_pb2.InfoRequest(), timeout=1)
                        accepted = (
                            info.type == "DRAPlugin" and "v1.DRAPlugin" in info.supported_versions
                        )
                        status = registration_pb2.RegistrationStatus(plugin_registered=accepted)
                        await stub.NotifyRegistrationStatus(status, timeout=5)
                    self._socket, self._endpoint = identity, info.endpoint

    async def _call(self, method: str, claims: list[dra_pb2.Claim]) -> Any:
        if not claims:
            return {}
        try:
            async with grpc.aio.insecure_channel(f"unix:{self._endpoint}") as channel:
                request = getattr(dra_pb2, f"{method}Request")(claims=claims)
                answers = (
                    await getattr(dra_pb2_grpc.DRAPluginStub(channel), method)(request, timeout=45)
                ).claims
        except grpc.RpcError as error:
            raise PluginError("the plugin did not answer") from error
        if set(answers) != {claim.uid for claim in claims}:
            raise PluginError("the plugin did not answer for exactly the claims asked about")
        if errors := [answer.error for answer in answers.values() if answer.error]:
            raise PluginError(errors[0])
        return answers

    async def _reconcile(self, uid: str) -> float | None:
        pod = self._known.get(uid)
        if pod is None:
            return None
        current = self._pods.get(pod.key)
        is_gone = current is None or current.metadata.uid != uid
        to_its_limit = pod_endings.seconds_to_its_limit(pod, Clock().wall())
        if not is_gone and (
            seconds := min(to_its_limit, pod_endings.seconds_left(pod, Clock().wall()))
        ):
            return seconds
        try:
            if is_gone or pod.metadata.deletion_timestamp or pod.finished:
                await self._stop(pod)
                if not is_gone and pod.metadata.deletion_timestamp:
                    await self._finish_deletion(pod)
                if self._known.get(uid) is pod:  # or a later change would go unseen
                    del self._known[uid]
            elif uid not in self._running:
                await self._start(pod)
            elif to_its_limit:
                return None if to_its_limit == math.inf else to_its_limit
            else:
                await self._end_with(pod, pod_endings.status_at_its_limit(pod, Clock().wall()))
        except PluginError as error:
            self._events.warn(pod, "FailedPrepareDynamicResources", str(error))
            return _RETRY_SECONDS
        return None

    async def _start(self, pod: Pod) -> None:
        uid, claims = pod.metadata.uid, {}
        for alias, key in pod.claim_keys().items():
            claim = await self._client.get(resources.CLAIMS, key) if key else None
            if claim is None or not any(_covers(c, pod) for c in claim.status.reserved_for):
                raise PluginError(f"claim {alias} is not reserved for the pod")
            if claim.results_of(names.DRIVER):
                meta = claim.metadata
                claims[alias] = dra_pb2.Claim(
                    namespace=meta.namespace, name=meta.name, uid=meta.uid
                )
        async with self._unpreparing:
            self._claims[uid] = list({claim.uid: claim for claim in claims.values()}.values())
        answers = await self._call("NodePrepareResources", self._claims[uid])
        seen, statuses, processes = {}, [], []
        for container in pod.spec.containers:
            ids = [
                cdi_id
                for wanted in container.resources.claims
                if wanted.name in claims
                for device in answers[claims[wanted.name].uid].devices
                if not wanted.request or wanted.request in device.request_names
                for cdi_id in device.cdi_device_ids
            ]
            edits = resolve_cdi(self._cdi_folder, ids)
            container_id = hashlib.sha256(
                f"{uid}{container.name}{datetime.now(UTC)}".encode()
            ).hexdigest()
            if hooks := [hook for hook in edits["hooks"] if hook["hookName"] in _ON_THE_HOST]:
                cgroup = f"/pod{uid}/{container_id}"
                processes.append(
                    await start_container(container_id, cgroup, edits["env"], hooks, self._proc)
                )
            seen[container.name] = {
                "env": dict(entry.split("=", 1) for entry in edits["env"]),
                "devices": sorted({node["path"] for node in edits["deviceNodes"]}),
                "mounts": {
                    m["containerPath"]: m["hostPath"]
                    for m in edits["mounts"]
                    if "rw" in m["options"]
                },
            }
            state = {"running": {"startedAt": timestamp(Clock().wall())}}
            statuses.append(
                {"name": container.name, "image": container.image, "imageID": "", "restartCount": 0}
                | {
                    "ready": True,
                    "started": True,
                    "state": state,
                    "containerID": f"stand-in://{container_id}",
                }
            )
        status = {
            "phase": "Running",
            "startTime": timestamp(pod.status.start_time or Clock().wall()),
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": statuses,
        }
        body = {
            "metadata": {"uid": uid, "annotations": {ANNOTATION: json.dumps(seen)}},
            "status": status,
        }
        try:
            await self._client.patch(
                resources.PODS, pod.key, body, subresource="status", content_type=STRATEGIC
            )
        except BaseException:
            await _end(processes)
            raise
        self._running[uid] = processes

    async def _stop(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        self._loads.end(pod)
        await _end(self._running.pop(uid, []))
        async with self._unpreparing:
            shared = {
                claim.uid
                for other, claims in self._claims.items()
                if other != uid
                for claim in claims
            }
            await self._call(
                "NodeUnprepareResources",
                [c for c in self._claims.get(uid, []) if c.uid not in shared],
            )
            self._claims.pop(uid, None)

    async def _end_with(self, pod: Pod, status: Json) -> None:
        await _end(self._running.get(pod.metadata.uid, []))
        body = {"metadata": {"resourceVersion": pod.metadata.resource_version}, "status": status}
        await self._client.patch(
            resources.PODS, pod.key, body, subresource="status", content_type=STRATEGIC
        )

    async def _end_killed_pods(self) -> None:
        for pod in self._loads.oom_killed():
            with contextlib.suppress(NotFoundError, ConflictError):
                await self._end_with(pod, pod_endings.status_without_memory(pod, Clock().wall()))

    async def _finish_deletion(self, pod: Pod) -> None:
        """The phase comes first: a Job keeps its finalizer, and the claim its GPU, until then."""
        meta = pod.metadata
        # A conflict means that the pod has changed, which brings it back to the queue.
        with contextlib.suppress(NotFoundError, ConflictError):
            if not pod.finished:
                await self._end_with(pod, pod_endings.final_status(pod, Clock().wall()))
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": meta.uid}}
            await self._client.write("DELETE", resources.PODS.path(pod.key), options)

    async def run(self) -> None:
        self._registry.mkdir(parents=True, exist_ok=True)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(service.Ticker(self._heartbeat, 10).run)
            tasks.start_soon(service.Ticker(self._register, 0.2).run)
            tasks.start_soon(self._events.run)
            tasks.start_soon(self._pods.run)
            tasks.start_soon(self._loads.run)
            tasks.start_soon(service.Ticker(self._end_killed_pods, 1).run)
            try:
                await self._queue.run(self._reconcile, 32)
            finally:
                with anyio.CancelScope(shield=True):
                    for processes in list(self._running.values()):
                        await _end(processes)


async def _end(processes: list[Process]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def start_container(
    container_id: str, cgroup: str, env: list[str], hooks: list[Json], proc: Path
) -> Process:
    """Runs the hooks. Returns a process that stands for the container, since they follow its life."""
    forever = [shutil.which("sleep") or "sleep", "2147483647"]
    container = await anyio.open_process(forever, stdin=None, stdout=None, stderr=None)
    (proc / str(container.pid)).mkdir(exist_ok=True)
    (proc / f"{container.pid}/cgroup").write_text(f"0::{cgroup}\n")
    with tempfile.TemporaryDirectory() as bundle:
        Path(bundle, "config.json").write_text(json.dumps({"process": {"env": env}}))
        state = {"id": container_id, "pid": container.pid, "bundle": bundle}
        for hook in hooks:
            command, given = [hook["path"], *hook["args"][1:]], json.dumps(state).encode()
            ended = await anyio.run_process(command, input=given, stdout=None, check=False)
            if ended.returncode:
                await _end([container])
                errors = ended.stderr.decode().strip()
                raise PluginError(f"the {hook['hookName']} hook failed: {errors}")
    return container


async def _main(kubeconfig: str, node: str, *rest: str) -> None:
    async with connect("stand-in-kubelet", kubeconfig) as client:
        folders = list(map(Path, rest[:3]))
        await StandIn(client, node, folders, registers="--adopt" not in rest).run()


if __name__ == "__main__":
    service.run(lambda: _main(*sys.argv[1:]), "info")
