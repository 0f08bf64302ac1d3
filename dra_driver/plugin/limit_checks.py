"""Checks that running containers are under their limits: cGPU quotas, and hard limits."""

import time
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError
from dra_driver.plugin.limiter import Limiter
from dra_driver.plugin.node_pods import NodePods
from dra_driver.sharing.hard_limit import LimitRefusedError
from dra_driver.sharing.setup import Host
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Gpu, HardLimits, Inventory
from gpu_core.api.share import Strategy
from gpu_core.client.client import Client
from gpu_core.client.resources import PODS
from gpu_core.k8s.pod import ContainerStatus, Pod
from gpu_core.k8s.quantity import format_mib

log = structlog.get_logger()

# The hook removes an instance as its container ends, and the pod's status lags behind that.
_GRACE_SECONDS = 8
_READ_BACK_SECONDS = 30


@dataclass(frozen=True)
class _Running:
    """A container that uses a grant."""

    pod: Pod
    claim: PreparedClaim
    grant: Grant
    gpu: Gpu
    status: ContainerStatus


@dataclass(frozen=True)
class _Findings:
    without_quota: Set[str] = frozenset()
    without_hard_limit: Set[str] = frozenset()
    cooperative_claims: Set[str] = frozenset()


class _ReadBack(NamedTuple):
    at: float | None = None
    problem: str | None = None


@dataclass(eq=False)
class LimitChecks:
    """Reports containers that run without their limits. The controller does the evicting."""

    _host: Host
    _client: Client
    _node_pods: NodePods
    _limiter: Limiter
    _inventory: Callable[[], Inventory]
    _changed: Callable[[], None]
    _suspected_at: dict[str, float] = field(init=False, default_factory=dict)
    _read_back: dict[str, _ReadBack] = field(init=False, default_factory=dict)
    """By container id."""
    _findings: _Findings = field(init=False, default=_Findings())

    def annotate(self, inventory: Inventory) -> Inventory:
        found, cgpu, hard = self._findings, inventory.cgpu, inventory.hard_limits
        if found.without_hard_limit:
            hard = hard or HardLimits(problem="the GPU driver no longer has them")
        of_hard_limits = {
            "unconfined_pods": tuple(sorted(found.without_hard_limit)),
            "cooperative_claims": tuple(sorted(found.cooperative_claims)),
        }
        return inventory.model_copy(
            update={
                "cgpu": cgpu
                and cgpu.model_copy(update={"unconfined_pods": tuple(sorted(found.without_quota))}),
                "hard_limits": hard and hard.model_copy(update=of_hard_limits),
            }
        )

    def _running(self) -> Iterator[_Running]:
        healthy = {gpu.uuid: gpu for gpu in self._inventory().gpus if not gpu.problem}
        for pod, claim, grant in self._node_pods.holdings():
            if pod.metadata.deletion_timestamp or grant.gpu_uuid not in healthy:
                continue
            users = {container.name for container in pod.users_of(claim.key, grant.request)}
            for status in pod.status.all_containers():
                if status.name in users and status.state.running is not None:
                    yield _Running(pod, claim, grant, healthy[grant.gpu_uuid], status)

    async def check(self) -> None:
        running = list(self._running())
        pods = self._node_pods.pods.items.values()
        known = {status.container_id for pod in pods for status in pod.status.all_containers()}
        self._limiter.forget_all_but(known)
        self._read_back = {key: read for key, read in self._read_back.items() if key in known}
        without_quota = await self._check_quotas(running)
        unconfined, cooperative = await self._check_hard_limits(running)
        findings = _Findings(without_quota, unconfined | self._turned_away(), cooperative)
        if findings != self._findings:
            self._findings = findings
            self._changed()

    def _lacks_quota(self, container: _Running) -> bool:
        share = container.grant.share
        if share.strategy is not Strategy.CGPU or share.whole:
            return False
        weight = share.cgpu_weight if share.compute_percent else None
        limits = (container.status.container_id, share.memory_mib or 0, weight)
        return not self._host.cgpu.confines(container.gpu.minor, *limits)

    async def _check_quotas(self, running: list[_Running]) -> set[str]:
        now, unconfined = time.monotonic(), set()
        suspects = {c.status.container_id: c for c in running if self._lacks_quota(c)}
        self._suspected_at = {key: self._suspected_at.get(key, now) for key in suspects}
        for key, container in suspects.items():
            if now - self._suspected_at[key] < _GRACE_SECONDS:
                continue
            pod, fresh = container.pod, await self._client.get(PODS, container.pod.key)
            if fresh and fresh.status == pod.status:
                unconfined.add(pod.metadata.uid)
                message = (
                    f"container {container.status.name} runs without its cGPU quota, so the pod is "
                    "evicted; check that the container runtime runs the cGPU prestart hook"
                )
                self._node_pods.events.warn(pod, "QuotaNotApplied", message)
                self._host.checkpoint.note_faults(cgpu="a container ran without its quota")
        return unconfined

    async def _hard_limit_problem(self, container: _Running) -> str | None:
        """A driver that is silent proves nothing, so the last verdict then stands."""
        key = container.status.container_id
        limits = self._limiter.limits_of(key)
        if limits is None or container.grant.gpu_uuid not in limits.mib_by_gpu():
            return "it was started with no limit set"
        read_at, problem = self._read_back.get(key, _ReadBack())
        if read_at is not None and time.monotonic() - read_at < _READ_BACK_SECONDS:
            return problem
        try:
            await self._limiter.keep(limits)
        except LimitRefusedError as error:
            problem = str(error)
        except NodeError as error:
            log.debug("a hard limit was not read back", error=str(error))
        else:
            if read_at is None:
                amounts = (
                    f"{format_mib(mib)} of {self._host.name_of(uuid)}"
                    for uuid, mib in limits.mib_by_gpu().items()
                )
                message = (
                    f"the driver holds container {container.status.name} to {', '.join(amounts)}"
                )
                self._node_pods.events.note(container.pod, "HardLimitSet", message)
            problem = None
        self._read_back[key] = _ReadBack(time.monotonic(), problem)
        return problem

    async def _check_hard_limits(self, running: list[_Running]) -> tuple[set[str], set[str]]:
        """Returns the UIDs of the pods to evict, and the claims that MPS alone limits."""
        unconfined, cooperative = set(), set()
        could_be_hard = self._inventory().hard_limits is not None
        for container in running:
            pod, share = container.pod, container.grant.share
            if share.hard_limit is None:
                if could_be_hard and share.memory_mib and share.strategy is Strategy.MPS:
                    cooperative.add(container.claim.key)
            elif problem := await self._hard_limit_problem(container):
                if share.hard_limit == "Required":
                    unconfined.add(pod.metadata.uid)
                    self._limiter.withdraw(f"a container ran without its limit ({problem})")
                    outcome = "the pod is evicted"
                else:
                    cooperative.add(container.claim.key)
                    outcome = "only MPS limits it, per process"
                message = (
                    f"container {container.status.name} has no hard limit ({problem}), so {outcome}"
                )
                self._node_pods.events.warn(pod, "HardLimitNotSet", message)
        return unconfined, cooperative

    def _turned_away(self) -> set[str]:
        """Pods that can never start here. Those that would be recreated are evicted."""
        claims = self._host.checkpoint.state.claims
        refused = {claims[uid].key for uid in self._limiter.refused_claims if uid in claims}
        return {
            pod.metadata.uid
            for pod, claim, grant in self._node_pods.holdings()
            if claim.key in refused
            and grant.share.hard_limit == "Required"
            and pod.would_be_recreated
        }
