"""Checks that limits hold while pods run: cGPU quotas, MPS daemons, and memory really used."""

import time
from collections.abc import Callable, Iterator

from dra_driver.api.inventory import Inventory
from dra_driver.api.pod import Pod
from dra_driver.api.quantity import format_mib
from dra_driver.api.share import Strategy
from dra_driver.api.usage import GpuUsage, PodUsage, Usage, total
from dra_driver.errors import NodeError
from dra_driver.gpu.calls import device
from dra_driver.kube.client import Client
from dra_driver.kube.resources import PODS
from dra_driver.plugin import metrics
from dra_driver.plugin.tenants import Tenants
from dra_driver.sharing import mps
from dra_driver.sharing.setup import Host

# The hook removes an instance as its container ends, and the pod's status lags behind that.
_GRACE_SECONDS = 8


class Auditor:
    def __init__(
        self,
        host: Host,
        client: Client,
        tenants: Tenants,
        inventory: Callable[[], Inventory],
        changed: Callable[[], None],
    ) -> None:
        self._host = host
        self._client = client
        self._tenants = tenants
        self._inventory = inventory
        self._changed = changed
        self._suspected_at: dict[str, float] = {}
        self._restarts: dict[str, int] = {}
        self.unconfined_pods: tuple[str, ...] = ()
        self.usage = Usage()

    def _without_quota(self) -> Iterator[tuple[Pod, str, str]]:
        minors = {gpu.uuid: gpu.minor for gpu in self._inventory().gpus if not gpu.problem}
        for pod, claim, grant in self._tenants.holdings():
            share = grant.share
            if share.strategy is not Strategy.CGPU or share.whole or grant.gpu_uuid not in minors:
                continue
            users = {container.name for container in pod.users_of(claim.key, grant.request)}
            weight = share.cgpu_weight if share.compute_percent else None
            for status in pod.status.all_containers():
                if status.name in users and status.state.running is not None:
                    limits = (status.container_id, share.memory_mib or 0, weight)
                    if not self._host.cgpu.confines(minors[grant.gpu_uuid], *limits):
                        yield pod, status.name, status.container_id

    async def check_quotas(self) -> None:
        now, unconfined = time.monotonic(), set()
        suspects = [s for s in self._without_quota() if not s[0].metadata.deletion_timestamp]
        self._suspected_at = {key: self._suspected_at.get(key, now) for _, _, key in suspects}
        for pod, container, container_id in suspects:
            if now - self._suspected_at[container_id] < _GRACE_SECONDS:
                continue
            fresh = await self._client.get(PODS, pod.key)
            if fresh and fresh.status == pod.status:
                unconfined.add(pod.metadata.uid)
                message = (
                    f"container {container} runs without its cGPU quota, so the pod is evicted; "
                    "check that the container runtime runs the cGPU prestart hook"
                )
                self._tenants.events.warn(pod, "QuotaNotApplied", message)
                self._host.checkpoint.note_faults(cgpu="a container ran without its quota")
        if tuple(sorted(unconfined)) != self.unconfined_pods:
            self.unconfined_pods = tuple(sorted(unconfined))
            self._changed()

    async def check_daemons(self) -> None:
        try:
            daemons = (await self._host.supervisor.status()).daemons
        except NodeError:
            self._restarts = {}
            return
        restarted = {k for k, d in daemons.items() if d.restarts > self._restarts.get(k, 0)}
        metrics.MPS_RESTARTS.inc(len(restarted))
        self._restarts = {key: daemon.restarts for key, daemon in daemons.items()}
        for pod, claim, grant in self._tenants.holdings():
            key = mps.daemon_key(claim.groups()[grant.group])
            if grant.share.strategy is Strategy.MPS and key in restarted and pod.started:
                message = (
                    f"the MPS daemon of {key} was restarted with the same limits (restart "
                    f"{daemons[key].restarts}); processes that were attached must start again"
                )
                self._tenants.events.warn(pod, "MpsRestarted", message)

    async def measure(self) -> Usage:
        gpus = [
            await self._measure_gpu(gpu.uuid, bool(gpu.problem)) for gpu in self._inventory().gpus
        ]
        self.usage = Usage(gpus=tuple(gpus))
        return self.usage

    async def _measure_gpu(self, gpu_uuid: str, withdrawn: bool) -> GpuUsage:
        try:
            processes = (
                None if withdrawn else await self._host.nvml.read(device.processes, gpu_uuid)
            )
        except NodeError:
            processes = None
        if processes is None:
            return GpuUsage(uuid=gpu_uuid, known=False)
        holdings = [h for h in self._tenants.holdings() if h[2].gpu_uuid == gpu_uuid]
        owners = {p.pid: self._tenants.pod_uid_of(p.pid) for p in processes}
        pods = []
        for uid, pod in {pod.metadata.uid: pod for pod, _, _ in holdings}.items():
            own = [process for process in processes if owners[process.pid] == uid]
            limits = [
                g.share.memory_mib and g.share.memory_mib * max(1, pod.clients_of(c.key, g.request))
                for p, c, g in holdings
                if p is pod
            ]
            usage = PodUsage(
                namespace=pod.metadata.namespace,
                name=pod.metadata.name,
                memory_mib=total(process.memory_mib for process in own),
                compute_percent=total(process.compute_percent for process in own),
                granted_mib=total(limits),
            )
            pods.append(usage)
            if usage.over_limit:
                message = (
                    f"its processes together use more than the {format_mib(usage.granted_mib or 0)} "
                    f"granted on {gpu_uuid}; MPS limits are per process, so run fewer or raise clients"
                )
                self._tenants.events.warn(pod, "OverBudget", message)
        holders = {pod.metadata.uid for pod, _, _ in holdings}
        strays = {
            p.pid: p.memory_mib
            for p in processes
            if owners[p.pid] not in holders and not self._tenants.is_mps_server(p.pid)
        }
        return GpuUsage(uuid=gpu_uuid, pods=tuple(pods), unowned=strays)
