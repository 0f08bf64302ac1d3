"""Measures what is really in use on each GPU: by each pod, and by processes that no claim owns."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dra_driver.errors import NodeError
from dra_driver.gpu.calls import device
from dra_driver.gpu.facts import Process
from dra_driver.plugin.idle_watch import IdleWatch
from dra_driver.plugin.node_pods import Holding, NodePods, by_pod
from dra_driver.plugin.usage_history import Sample, UsageHistory
from dra_driver.sharing import mig
from dra_driver.sharing.setup import Host
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.share import MigPlacement, Role, Share, Strategy
from gpu_core.api.usage import GpuUsage, History, PodUsage, UsageReport, thread_cap, total
from gpu_core.booking.parts import memory_mib_of, part_of, scale_for
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import format_mib
from gpu_core.runtime.tasks import gather

_STEP_MIB = 128
Measured = Mapping[tuple[str, str], Sequence[Process]]
"""The processes of each pod on each GPU, by the UID of the one and the UUID of the other."""


@dataclass(frozen=True)
class _Busy:
    """Percentages of the time in which a pod's kernels ran, however few threads they had."""

    percent: int
    at_most_percent: int
    is_estimate: bool = False


def _own_percent(processes: Sequence[Process]) -> int | None:
    """Where the driver takes samples, a process with none has done nothing under its own name."""
    percent = total(p.compute_percent or (0 if p.is_sampled else None) for p in processes)
    return None if percent is None else min(100, percent)


def _compute_of_pods(
    processes_by_pod: Mapping[str, Sequence[Process]],
    mps_pods: Collection[str],
    server_percent: int,
    other_clients: int,
) -> dict[str, _Busy]:
    """By UID, where it is known. The driver's samples give all MPS work to the server.

    `other_clients` counts the processes that may be the server's clients and are none of these pods'.
    """
    own = {uid: _own_percent(processes) for uid, processes in processes_by_pod.items()}
    found = {uid: _Busy(percent, percent) for uid, percent in own.items() if percent is not None}
    if not server_percent:
        return found
    possible = [uid for uid in found if uid in mps_pods]
    # Before Volta the driver lists only the server, and then any of its pods may be at work.
    listed = [uid for uid in possible if processes_by_pod[uid]]
    clients = listed if listed or other_clients else possible
    count = len(clients) + other_clients
    for uid in clients:
        # Rounded up, since 0 would say that the pod is idle.
        part = math.ceil(server_percent / count)
        percent = found[uid].percent
        found[uid] = _Busy(
            min(100, percent + part), min(100, percent + server_percent), is_estimate=count > 1
        )
    return found


@dataclass(frozen=True)
class _Unowned:
    mib: int = 0
    instances: frozenset[MigPlacement] = frozenset()
    """The MIG instances that such processes are in."""


def _steadied(published_mib: int, measured_mib: int) -> int:
    """Never less than was measured, and slow to follow, since each change is a write to the API."""
    if measured_mib and measured_mib <= published_mib < measured_mib + 2 * _STEP_MIB:
        return published_mib
    return -(-measured_mib // _STEP_MIB) * _STEP_MIB


def _per_pod(
    holders: Iterable[list[Holding]], amount_of: Callable[[Share], float]
) -> dict[str, float]:
    """By UID, the sum over each pod's shares. Pods that share a claim split its booking."""
    sharers: dict[tuple[str, Grant], list[Pod]] = {}
    for held in holders:
        for pod, claim, grant in held:
            if grant.share.role is Role.USE:
                sharers.setdefault((claim.key, grant), []).append(pod)
    found: defaultdict[str, float] = defaultdict(float)
    for (key, grant), pods in sharers.items():
        live = sum(pod.clients_of(key, grant.request) for pod in pods)
        for pod in pods:
            found[pod.metadata.uid] += amount_of(grant.share.with_clients(live)) / len(pods)
    return found


def _compute_part(gpu: Gpu, share: Share) -> float:
    return (share.compute_percent or 0) * share.clients / 100 or float(part_of(gpu, share))


def _of_own_share(busy: _Busy | None, booked: float, *, is_capped: bool) -> int | None:
    """The percentage of its share's compute that a pod uses.

    A capped pod has its threads all the time. Its neighbours run beside it, so an equal part of
    their server's time would make four busy replicas look a quarter busy, and none would be added.
    """
    if busy is None or not booked:
        return None
    return busy.at_most_percent if is_capped else round(busy.percent / booked)


def _uses_mps(held: Iterable[Holding]) -> bool:
    return any(grant.share.strategy is Strategy.MPS for _, _, grant in held)


@dataclass(eq=False)
class UsageMeter:
    """Measures the GPUs, and keeps the last figures for the report and the inventory."""

    _host: Host
    _node_pods: NodePods
    _inventory: Callable[[], Inventory]
    _changed: Callable[[], None]
    _unowned: dict[str, _Unowned] = field(init=False, default_factory=dict)
    usage: UsageReport = field(init=False, default_factory=UsageReport)
    processes: Measured = field(init=False, default_factory=dict)
    history: UsageHistory = field(init=False, default_factory=UsageHistory)

    def __post_init__(self) -> None:
        self._idle_watch = IdleWatch(self._host.checkpoint, self._node_pods)
        self.idle_clocks = self._idle_watch.clocks

    def annotate(self, inventory: Inventory) -> Inventory:
        return inventory.model_copy(update={"gpus": tuple(map(self._annotated, inventory.gpus))})

    def _annotated(self, gpu: Gpu) -> Gpu:
        found = self._unowned.get(gpu.uuid, _Unowned())
        if found == _Unowned():
            return gpu
        held = {grant.share.mig for _, grant in self._host.checkpoint.state.grants_on(gpu.uuid)}
        closed = gpu.mig and gpu.mig.closing(found.instances - held)
        return gpu.model_copy(update={"unowned_mib": found.mib, "mig": closed})

    async def measure(self) -> None:
        measured = await gather(*map(self._measure, self._inventory().gpus))
        samples = {
            (uid, gpu.uuid): sample for gpu, pods in measured for uid, sample in pods.items()
        }
        now = time.time()
        self.history.add(samples, now)
        self._idle_watch.observe(samples, now)
        self.processes = {key: sample.processes for key, sample in samples.items()}
        reports = []
        for gpu, pods in measured:
            usages = (
                sample.usage.model_copy(update={"history": self._history_of(uid, gpu.uuid)})
                for uid, sample in pods.items()
            )
            reports.append(gpu.model_copy(update={"pods": tuple(usages)}) if gpu.known else gpu)
        self.usage = UsageReport(gpus=tuple(reports))

    def _history_of(self, pod_uid: str, gpu_uuid: str) -> History:
        return self.history.of((pod_uid, gpu_uuid), self.idle_clocks.seconds_on(pod_uid, gpu_uuid))

    async def _measure(self, gpu: Gpu) -> tuple[GpuUsage, dict[str, Sample]]:
        """The GPU's own figures, and those of its pods by their UIDs."""
        state, activity = self._host.checkpoint.state, None
        if not gpu.dead_since:
            with contextlib.suppress(NodeError):
                activity = await self._host.nvml.read(device.activity, gpu.uuid)
        holders = by_pod(h for h in self._node_pods.holdings() if h.grant.gpu_uuid == gpu.uuid)
        if activity is None:
            return GpuUsage(uuid=gpu.uuid, known=False), self._samples(gpu, holders, {}, {}, ())
        processes = [p for p in activity.processes if p.pid not in self._host.own_processes]
        owners = {p.pid: self._node_pods.pod_uid_of(p.pid) for p in processes}
        # A pod that is gone from the API may still be ending.
        claims = [state.claims[uid] for uid, _ in state.grants_on(gpu.uuid)]
        owning = holders.keys() | {uid for claim in claims for uid in claim.pod_uids}
        strays = [
            p
            for p in processes
            if owners[p.pid] not in owning and not self._node_pods.is_mps_server(p.pid)
        ]
        # Where a process cannot be traced at all, it is most likely that of a claim.
        is_held = not all(state.is_off_the_gpu(uid) for uid, _ in state.grants_on(gpu.uuid))
        await self._note(
            gpu, [p for p in strays if not is_held or self._node_pods.can_trace(p.pid)]
        )
        processes_of = {uid: [p for p in processes if owners[p.pid] == uid] for uid in holders}
        untraced = [p for p in strays if not self._node_pods.can_trace(p.pid)]
        if untraced:
            # A pod with no process is idle, unless a process that cannot be traced may be its own.
            processes_of = {uid: own for uid, own in processes_of.items() if own}
        servers = (p for p in processes if self._node_pods.is_mps_server(p.pid))
        mps_pods = {uid for uid, held in holders.items() if _uses_mps(held)}
        busy = _compute_of_pods(
            {uid: own for uid, own in processes_of.items() if not state.is_suspended(uid)},
            mps_pods,
            server_percent=sum(server.compute_percent or 0 for server in servers),
            other_clients=len(untraced) + len((owning - holders.keys()) & set(owners.values())),
        )
        report = GpuUsage(uuid=gpu.uuid, unowned={p.pid: p.memory_mib for p in strays})
        clients = {uid for uid in mps_pods if processes_of.get(uid)}
        suspects = self._may_have_worked(activity.worked, holders, clients or mps_pods)
        quiet = {uid for uid in busy if not busy[uid].at_most_percent} - suspects
        return report, self._samples(gpu, holders, processes_of, busy, quiet)

    def _may_have_worked(
        self, pids: Iterable[int], pod_uids: Collection[str], mps_clients: Collection[str]
    ) -> set[str]:
        """The UIDs of the pods whose work that of these processes could be."""
        found: set[str] = set()
        for pid in pids:
            if self._node_pods.is_mps_server(pid):
                found.update(mps_clients)
            elif not self._node_pods.can_trace(pid):  # as when it has ended since
                found.update(pod_uids)
            elif uid := self._node_pods.pod_uid_of(pid):
                found.add(uid)
        return found

    def _samples(
        self,
        gpu: Gpu,
        holders: Mapping[str, list[Holding]],
        processes: Mapping[str, Sequence[Process]],
        busy: Mapping[str, _Busy],
        quiet: Collection[str],
    ) -> dict[str, Sample]:
        """All are by UID. `processes` and `busy` lack the pods for which they are not known."""
        parts = _per_pod(holders.values(), lambda share: float(part_of(gpu, share)))
        caps = _per_pod(holders.values(), lambda share: thread_cap(share) or 0)
        mib = _per_pod(holders.values(), lambda share: memory_mib_of(gpu, share))
        compute = _per_pod(holders.values(), lambda share: _compute_part(gpu, share))
        state = self._host.checkpoint.state
        scale = scale_for(part for uid, part in parts.items() if not state.is_suspended(uid))

        def usage_of(uid: str, held: Sequence[Holding]) -> PodUsage:
            percent = _of_own_share(busy.get(uid), compute[uid], is_capped=bool(caps[uid]))
            of_share = {"share_mib": int(mib[uid]) or None, "compute_share_percent": percent}
            usage = self._of_pod(gpu, held, processes.get(uid), busy.get(uid))
            return usage.model_copy(update=of_share)

        return {
            uid: Sample(
                usage_of(uid, held),
                gpu.product_name,
                parts[uid] * scale,
                processes=processes.get(uid, ()),
                cap=min(1, caps[uid] or 1),
                at_most_percent=busy[uid].at_most_percent if uid in busy else None,
                is_quiet=uid in quiet,
            )
            for uid, held in holders.items()
        }

    async def _note(self, gpu: Gpu, strays: Sequence[Process]) -> None:
        before = self._unowned.get(gpu.uuid, _Unowned())
        ids = {process.gpu_instance_id for process in strays} - {None}
        places = await mig.placements_by_id(self._host, gpu.uuid) if ids else {}
        self._unowned[gpu.uuid] = _Unowned(
            _steadied(before.mib, sum(process.memory_mib or 0 for process in strays)),
            frozenset(place for number, place in places.items() if number in ids),
        )
        if self._unowned[gpu.uuid] != before:
            self._changed()

    def _of_pod(
        self, gpu: Gpu, held: Sequence[Holding], own: Sequence[Process] | None, busy: _Busy | None
    ) -> PodUsage:
        """`own` is None if the pod's processes are not known."""
        pod = held[0].pod
        limits = [grant.share.memory_mib and claim.pod_mib(pod, grant) for _, claim, grant in held]
        usage = PodUsage(
            namespace=pod.metadata.namespace,
            name=pod.metadata.name,
            memory_mib=None if own is None else total(process.memory_mib for process in own),
            compute_percent=busy.percent if busy else None,
            compute_estimated=busy is not None and busy.is_estimate,
            granted_mib=total(limits),
            suspended=self._host.checkpoint.state.is_suspended(pod.metadata.uid),
        )
        if usage.over_limit:
            message = (
                f"its processes together use more than the {format_mib(usage.granted_mib or 0)} "
                f"granted on {self._host.name_of(gpu.uuid)}; MPS limits are per process, so run "
                "fewer or raise clients"
            )
            self._node_pods.events.warn(pod, "OverBudget", message)
        return usage
