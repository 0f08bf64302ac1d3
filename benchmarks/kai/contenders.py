"""How each of the two is installed, and how the same pod asks it for GPUs."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from anyio.abc import TaskGroup

from benchmarks.rig import Json, NodeShape, Rig, pod
from gpu_core import names
from gpu_core.booking.parts import size_of
from gpu_core.client import resources
from gpu_core.client.informer import Informer
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import GIB
from gpu_sandbox import control_plane, go_modules
from gpu_sandbox.inventories import inventory

WHOLE = 100
_MODULE = "github.com/kai-scheduler/KAI-scheduler"
_RESERVATIONS = "kai-resource-reservation"
_GPU = "nvidia.com/gpu"


@dataclass(frozen=True)
class Ask:
    """One pod, in words that both understand."""

    name: str
    gpu_percent: int = WHOLE
    """Under 100 for a share, and else a multiple of it."""
    cpu_milli: int = 10
    memory_mib: int = 0
    team: str = "default"
    """Its namespace, and its budget or queue."""
    gang: str = ""
    gang_size: int = 1

    def plain_pod(self) -> Json:
        body = pod(self.name, None)
        body["metadata"] |= {"namespace": self.team, "annotations": {}}
        requests = {"cpu": f"{self.cpu_milli}m", "memory": f"{self.memory_mib}Mi"}
        body["spec"]["containers"][0]["resources"] = {"requests": requests}
        return body


class Contender(ABC):
    """One of the two, in a cluster of its own."""

    name: str

    def __init__(self, rig: Rig) -> None:
        self.rig = rig

    @abstractmethod
    def install(self, tasks: TaskGroup) -> None:
        """Before there is a node."""

    @abstractmethod
    async def add_node(self, name: str, shape: NodeShape) -> None: ...

    @abstractmethod
    async def add_team(self, team: str, guaranteed_gpus: int) -> None: ...

    @abstractmethod
    async def announce_gang(self, member: Ask) -> None: ...

    @abstractmethod
    def pod(self, ask: Ask) -> Json: ...


class Ours(Contender):
    """This driver with the chart's defaults, which every sandbox has."""

    name = "ours"

    def install(self, tasks: TaskGroup) -> None:
        pass

    async def add_node(self, name: str, shape: NodeShape) -> None:
        await self.rig.add_node(name, shape)

    async def add_team(self, team: str, guaranteed_gpus: int) -> None:
        memory = guaranteed_gpus * size_of(inventory(self.rig.gpus).gpus[0])
        spec: Json = {"namespaces": [team]}
        spec |= {"guaranteed": {"memory": f"{memory // GIB}Gi"}} if guaranteed_gpus else {}
        budget = {"kind": "GpuBudget", "metadata": {"name": team}, "spec": spec}
        await self.rig.client.create(resources.BUDGETS, budget)

    async def announce_gang(self, member: Ask) -> None:
        pass

    def pod(self, ask: Ask) -> Json:
        body = ask.plain_pod()
        annotations = body["metadata"]["annotations"]
        if ask.gpu_percent >= WHOLE:
            annotations[names.GPU] = str(ask.gpu_percent // WHOLE)
        elif ask.gpu_percent:
            annotations[names.GPU] = f"{ask.gpu_percent}%"
        if ask.gang:
            annotations[names.GANG_SIZE] = str(ask.gang_size)
            body["metadata"]["labels"][names.GANG] = ask.gang
        return body


def kai_programs() -> Path:
    return go_modules.install_programs(
        "kai",
        "0.19.0",
        [f"{_MODULE}/cmd/{name}" for name in ("scheduler", "binder", "podgrouper")],
        manifests=["deployments/kai-scheduler/crds"],
        pinned=["k8s.io/api@v0.35.4", "k8s.io/apimachinery@v0.35.4"],
    )


class Kai(Contender):
    """KAI's scheduler, binder and podgrouper, in place of this driver. It packs by default."""

    name = "KAI"

    def install(self, tasks: TaskGroup) -> None:
        sandbox, folder = self.rig.sandbox, kai_programs()
        kubectl = functools.partial(sandbox.run, "kubectl")
        sandbox.stop("controller")
        for kind in ("mutating", "validating"):
            kubectl("delete", f"{kind}webhookconfigurations", "--all")
        kubectl("delete", "validatingadmissionpolicybindings", "--all")
        kubectl("create", "-f", folder / "manifests")
        served = functools.partial(sandbox.get, "queues,podgroups.scheduling.run.ai,bindrequests")
        sandbox.wait_for("KAI's kinds", served, log="apiserver")
        kubectl("create", "namespace", _RESERVATIONS)
        kubectl("create", "serviceaccount", _RESERVATIONS, f"--namespace={_RESERVATIONS}")
        # Left to their defaults, these would listen on all addresses.
        no_ports = ["--metrics-bind-address=0", "--health-probe-bind-address=0"]
        flags = {
            "scheduler": [
                f"--listen-address=127.0.0.1:{control_plane.port(sandbox, 'kai')}",
                f"--plugin-server-port={control_plane.port(sandbox, 'kai-plugins')}",
            ],
            "binder": [*no_ports, "--max-concurrent-reconciles=32"],
            "podgrouper": no_ports,
        }
        for name, own in flags.items():
            command = [str(folder / name), "--qps=500", "--burst=1000", *own]
            sandbox.launch(f"kai-{name}", command, {"KUBECONFIG": str(sandbox.kubeconfig)})
        reservations = Informer(self.rig.client, resources.PODS, namespace=_RESERVATIONS)

        def on_reservation(old: Pod | None, new: Pod | None) -> None:
            if new and not old:
                tasks.start_soon(self._tell_gpu, new)

        reservations.subscribe(on_reservation)
        tasks.start_soon(reservations.run)

    async def _tell_gpu(self, reservation: Pod) -> None:
        """What the pod that KAI starts on each shared GPU would do, once it ran."""
        annotations = {"run.ai/reserve_for_gpu_index": f"GPU-{reservation.metadata.uid}"}
        await self.rig.client.patch(
            resources.PODS, reservation.key, {"metadata": {"annotations": annotations}}
        )

    async def add_node(self, name: str, shape: NodeShape) -> None:
        gpus = inventory(shape.gpus).gpus
        labels = {f"{_GPU}.count": str(len(gpus)), f"{_GPU}.memory": str(gpus[0].memory_mib)}
        await self.rig.add_bare_node(name, {**shape.resources, _GPU: str(len(gpus))}, labels)

    async def _add_queue(self, name: str, gpus: int, parent: Json) -> None:
        unlimited = {"quota": -1, "limit": -1, "overQuotaWeight": 1}
        amounts = {"cpu": unlimited, "memory": unlimited, "gpu": unlimited | {"quota": gpus}}
        queue = {
            "apiVersion": "scheduling.run.ai/v2",
            "kind": "Queue",
            "metadata": {"name": name},
            "spec": {"resources": amounts, **parent},
        }
        await self.rig.client.write("POST", "/apis/scheduling.run.ai/v2/queues", queue)

    async def add_team(self, team: str, guaranteed_gpus: int) -> None:
        await self._add_queue(f"{team}-parent", guaranteed_gpus, {})
        await self._add_queue(team, guaranteed_gpus, {"parentQueue": f"{team}-parent"})

    async def announce_gang(self, member: Ask) -> None:
        group = {
            "apiVersion": "scheduling.run.ai/v2alpha2",
            "kind": "PodGroup",
            "metadata": {"name": member.gang},
            "spec": {"minMember": member.gang_size, "queue": member.team},
        }
        path = f"/apis/scheduling.run.ai/v2alpha2/namespaces/{member.team}/podgroups"
        await self.rig.client.write("POST", path, group)

    def pod(self, ask: Ask) -> Json:
        body = ask.plain_pod()
        metadata, (container,) = body["metadata"], body["spec"]["containers"]
        body["spec"]["schedulerName"] = "kai-scheduler"
        metadata["labels"]["kai.scheduler/queue"] = ask.team
        if ask.gpu_percent >= WHOLE:
            container["resources"]["limits"] = {_GPU: str(ask.gpu_percent // WHOLE)}
        elif ask.gpu_percent:
            metadata["annotations"]["gpu-fraction"] = str(ask.gpu_percent / WHOLE)
            # KAI's webhook would add these two.
            metadata["annotations"]["runai/shared-gpu-configmap"] = ask.name
            container["env"] = [
                {
                    "name": key,
                    "valueFrom": {"configMapKeyRef": {"name": f"{ask.name}-0", "key": key}},
                }
                for key in ("NVIDIA_VISIBLE_DEVICES", "GPU_PORTION")
            ]
        if ask.gang:
            metadata["annotations"]["pod-group-name"] = ask.gang
        return body
