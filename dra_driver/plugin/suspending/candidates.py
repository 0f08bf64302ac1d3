"""Watches the pods that ask to be suspended: whether they could be, and whether they have woken."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dra_driver.checkpoint import Phase
from dra_driver.plugin.node_pods import Holding, NodePods
from dra_driver.plugin.suspending.accounting import Accounting
from dra_driver.plugin.suspending.ram import RamRule
from dra_driver.plugin.suspending.waking import CpuWatch
from dra_driver.plugin.usage_meter import UsageMeter
from dra_driver.sharing.cgroup_usage import Cgroup
from dra_driver.sharing.setup import Host
from gpu_core import names
from gpu_core.api.inventory import Inventory
from gpu_core.k8s.pod import Pod

_AFTER_FAILURE_SECONDS = 600
"""For so long the controller evicts a pod that could not be suspended, and does not try again."""
# Memory that comes and goes would otherwise cost a write each time.
_CALM_SECONDS = 120
_STORE_SECONDS = 10
_RECENT_SECONDS = 60
SHARED_CLAIM = "it shares its claim with another pod; give each pod a claim of its own"


class _Problem(NamedTuple):
    text: str
    until: float


@dataclass
class _Candidate:
    container_ids: tuple[str, ...] | None = None
    memory_cgroups: set[Cgroup] = field(default_factory=set)
    cpu_cgroups: set[Cgroup] = field(default_factory=set)
    cpu: CpuWatch | None = None
    is_warned: bool = False


def _container_ids(pod: Pod) -> tuple[str, ...]:
    return tuple(status.container_id for status in pod.status.all_containers())


def _bystanders(held: Holding) -> list[str]:
    """The ids of the containers that have no GPU, such as sidecars."""
    users = {container.name for container in held.pod.users_of(held.claim.key, held.grant.request)}
    statuses = held.pod.status.all_containers()
    ids = (s.container_id.rpartition("/")[2] for s in statuses if users and s.name not in users)
    return list(filter(None, ids))


@dataclass(eq=False)
class Candidates:
    """The pods with one GPU that have the Suspendable condition, or a suspension."""

    _host: Host
    _node_pods: NodePods
    _accounting: Accounting
    _ram: RamRule
    _meter: UsageMeter
    _inventory: Callable[[], Inventory]

    def __post_init__(self) -> None:
        self._created_at = time.time()
        self._candidates: dict[str, _Candidate] = {}
        self._problems: dict[str, _Problem] = {}

    @property
    def problems(self) -> dict[str, str]:
        """By UID, why each cannot be suspended for now."""
        return {uid: problem.text for uid, problem in self._problems.items()}

    def remember(self, published: Inventory) -> None:
        for activity in published.activity:
            if activity.suspend_problem:
                self.note_failure(activity.pod_uid, activity.suspend_problem)

    def note_failure(self, pod_uid: str, text: str) -> None:
        self._problems[pod_uid] = _Problem(text, time.time() + _AFTER_FAILURE_SECONDS)

    def most_mib(self, held: Holding) -> int:
        """The GPU memory that the pod may use."""
        gpus = (gpu for gpu in self._inventory().gpus if gpu.uuid == held.grant.gpu_uuid)
        return held.claim.pod_mib(held.pod, held.grant) or sum(gpu.bookable_mib for gpu in gpus)

    def shares_its_claim(self, held: Holding) -> bool:
        return len(self._node_pods.pods_of(held.claim.key)) > 1

    async def check(self, holdings: Mapping[str, Holding]) -> None:
        """`holdings` has every pod whose grant allows suspending, by its UID."""
        suspensions = self._host.checkpoint.state.suspensions
        holdings = {
            uid: held
            for uid, held in holdings.items()
            if uid in suspensions or held.pod.condition(names.SUSPENDABLE_CONDITION)
        }
        self._candidates = {uid: self._candidates.get(uid) or _Candidate() for uid in holdings}
        await self._find_cgroups(holdings)
        now, pods = time.time(), self._node_pods.pods.items.values()
        present = {pod.metadata.uid for pod in pods if not pod.finished}
        self._problems = {
            uid: p for uid, p in self._problems.items() if uid in present and now < p.until
        }
        for uid, held in holdings.items():
            self._watch_cpu(uid, held, now)
            if not self._host.checkpoint.state.is_interrupted(uid):
                self._judge(uid, held, now)
                self._warn_once(uid, held)

    def _measured(self, held: Holding) -> dict[int, int | None]:
        processes = self._meter.processes.get((held.pod.metadata.uid, held.grant.gpu_uuid), ())
        return {process.pid: process.memory_mib for process in processes}

    async def _find_cgroups(self, holdings: Mapping[str, Holding]) -> None:
        """Only a change of its containers is worth a look at all the node's processes."""
        changed = [
            uid
            for uid, held in holdings.items()
            if self._candidates[uid].container_ids != _container_ids(held.pod)
        ]
        found = await self._accounting.pids_of(changed) if changed else {}
        for uid, held in holdings.items():
            candidate = self._candidates[uid]
            if uid in found:
                candidate.container_ids = _container_ids(held.pod)
                candidate.memory_cgroups, candidate.cpu_cgroups = set(), set()
            self._add_cgroups(held, [*found.get(uid, ()), *self._measured(held)])

    def _add_cgroups(self, held: Holding, pids: Sequence[int]) -> None:
        candidate, bystanders = self._candidates[held.pod.metadata.uid], _bystanders(held)
        for controller, known in (
            ("memory", candidate.memory_cgroups),
            ("cpuacct", candidate.cpu_cgroups),
        ):
            cgroups = filter(None, (self._accounting.cgroup_of(pid, controller) for pid in pids))
            known.update(c for c in cgroups if not any(one in str(c.path) for one in bystanders))

    def _judge(self, uid: str, held: Holding, now: float) -> None:
        if self.shares_its_claim(held):
            text: str | None = SHARED_CLAIM
        else:
            text = self._ram.problem(uid, self._measured(held))
        # Other words take the place of those that are published only once their time is over.
        if text and (known := self._problems.get(uid, _Problem(text, now))).text == text:
            self._problems[uid] = known._replace(until=max(known.until, now + _CALM_SECONDS))

    def _warn_once(self, uid: str, held: Holding) -> None:
        candidate, asks = self._candidates[uid], held.pod.condition(names.SUSPENDABLE_CONDITION)
        if candidate.is_warned or asks is None:
            return
        if not any(map(self._accounting.ram, candidate.memory_cgroups)):
            return
        candidate.is_warned, since = True, asks.last_transition_time
        if since and since.timestamp() < self._created_at - _RECENT_SECONDS:
            return  # that was the last plugin's to do
        if warning := self._ram.warning(uid, candidate.memory_cgroups, self.most_mib(held)):
            self._node_pods.events.warn(held.pod, "LowMemoryLimit", warning)

    def _cpu_seconds(self, candidate: _Candidate) -> float | None:
        figures = map(self._accounting.cpu_seconds, candidate.cpu_cgroups)
        known = [seconds for seconds in figures if seconds is not None]
        return sum(known) if known else None

    def fall_asleep(self, held: Holding) -> None:
        """Call it when the copy has just ended."""
        uid = held.pod.metadata.uid
        candidate = self._candidates.setdefault(uid, _Candidate())
        if record := self._host.checkpoint.state.suspensions.get(uid):
            self._add_cgroups(held, [process.pid for process in record.processes])
        if (cpu_seconds := self._cpu_seconds(candidate)) is not None:
            candidate.cpu = candidate.cpu or CpuWatch()
            candidate.cpu.fall_asleep(cpu_seconds, time.time())
            self._host.checkpoint.note_suspension(uid, sleep=candidate.cpu.sleep())

    def _watch_cpu(self, uid: str, held: Holding, now: float) -> None:
        candidate, checkpoint = self._candidates[uid], self._host.checkpoint
        record = checkpoint.state.suspensions.get(uid)
        if record and record.phase is Phase.SUSPENDED:
            if not record.woke:
                self._watch_asleep(uid, held, now)
        elif not self._meter.idle_clocks.is_idle_on(uid, held.grant.gpu_uuid):
            candidate.cpu = None  # only what it does while it is idle is its routine
        elif not checkpoint.state.is_interrupted(uid):
            candidate.cpu = candidate.cpu or CpuWatch()
            if (cpu_seconds := self._cpu_seconds(candidate)) is not None:
                candidate.cpu.look(cpu_seconds, now)

    def _watch_asleep(self, uid: str, held: Holding, now: float) -> None:
        candidate, checkpoint = self._candidates[uid], self._host.checkpoint
        record, cpu_seconds = checkpoint.state.suspensions[uid], self._cpu_seconds(candidate)
        if cpu_seconds is None or record.sleep is None:
            # A process that blocked would never be noticed, while a new one shows on the GPU.
            if record.processes:
                checkpoint.note_suspension(uid, woke=True)
            else:
                self.fall_asleep(held)
            return
        candidate.cpu = candidate.cpu or CpuWatch.resumed_from(record.sleep)
        candidate.cpu.look(cpu_seconds, now)
        if candidate.cpu.has_woken():
            checkpoint.note_suspension(uid, woke=True)
        elif abs(now - record.sleep.seen_at) >= _STORE_SECONDS:
            checkpoint.note_suspension(uid, sleep=candidate.cpu.sleep())
