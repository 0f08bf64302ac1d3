"""The controller's writes to claims and pods. Each one loses the race if its input was stale."""

import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import anyio

from controller.cache.watches import Watches
from gpu_core import names
from gpu_core.api import idleness
from gpu_core.api.gangs import GangStart
from gpu_core.api.grant import Grant, allocation_for
from gpu_core.api.mixed_claims import Additions
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.api.suspension import Suspension
from gpu_core.client import evictions
from gpu_core.client.client import JSON_PATCH, STRATEGIC, Client
from gpu_core.client.errors import (
    ConflictError,
    KubeError,
    NotFoundError,
    RefusedError,
    UnavailableError,
)
from gpu_core.client.events import Recorder, timestamp
from gpu_core.client.finalizers import set_finalizers
from gpu_core.client.resources import CLAIMS, GPU_NODES, PODS
from gpu_core.k8s.model import printable
from gpu_core.k8s.objects import Claim, Toleration
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.steps import T, batches

_MAX_MESSAGE = 2048
_AT_ONCE = 16
_CHECKED = f"{names.GROUP}/checked"


async def failures_of(
    write: Callable[[T], Awaitable[object]], items: Iterable[T], *, stops_early: bool = False
) -> list[tuple[T, KubeError]]:
    """Writes for each item, a few at a time, and returns those that failed. No write is cut short."""
    errors: list[tuple[T, Exception]] = []

    async def attempt(item: T) -> None:
        try:
            await write(item)
        except Exception as error:
            errors.append((item, error))

    for batch in batches(items, _AT_ONCE):
        if len(batch) == 1:
            await attempt(batch[0])
        else:
            async with anyio.create_task_group() as tasks:
                for item in batch:
                    tasks.start_soon(attempt, item)
        if errors and stops_early:
            break
    for _, error in errors:
        if not isinstance(error, KubeError):
            raise error
    return [(item, error) for item, error in errors if isinstance(error, KubeError)]


class Writes:
    """Writes to claims and pods. A reply goes into the store at once, so nothing acts on the past."""

    def __init__(self, client: Client, watches: Watches, clock: Clock) -> None:
        self._client = client
        self._clock = clock
        self._claims = watches.claims
        self._pods = watches.pods
        recorder = Recorder(client, "gpu-dra-controller", clock)
        self.note, self.warn, self.send_events = recorder.note, recorder.warn, recorder.run
        self.evict = functools.partial(evictions.evict, client)
        self.check_eviction = functools.partial(evictions.check, client)
        self.track_again = functools.partial(evictions.track_again, client)

    async def create_claim(self, claim: dict[str, Any]) -> None:
        """The watch brings it. The reply might come after word of its deletion."""
        path = CLAIMS.collection(claim["metadata"]["namespace"])
        await self._client.write("POST", path, {"apiVersion": CLAIMS.api_version, **claim})

    async def _set_finalizers(self, claim: Claim, finalizers: Sequence[str]) -> Claim:
        claim = await set_finalizers(self._client, CLAIMS, claim, finalizers)
        self._claims.refresh(claim)
        return claim

    async def _set_status(self, claim: Claim, status: dict[str, Any]) -> Claim:
        body = {"metadata": {"resourceVersion": claim.metadata.resource_version}, "status": status}
        claim = await self._client.patch(CLAIMS, claim.key, body, subresource="status")
        self._claims.refresh(claim)
        return claim

    async def _prepare(
        self, claim: Claim, grants: Sequence[Grant], more: Additions | None = None
    ) -> tuple[Claim, dict[str, Any]]:
        if names.CLAIM_FINALIZER not in claim.metadata.finalizers:
            # Without it, Kubernetes would never free the claim.
            finalizers = [*claim.metadata.finalizers, names.CLAIM_FINALIZER]
            claim = await self._set_finalizers(claim, finalizers)
        return claim, {
            "allocation": allocation_for(claim, grants, timestamp(self._clock.wall()), more)
        }

    async def try_allocating(self, claim: Claim, grants: Sequence[Grant]) -> None:
        """Raises what `allocate` would. Only the finalizer is really written."""
        claim, status = await self._prepare(claim, grants)
        await self._client.try_patching(CLAIMS.path(claim.key, "status"), {"status": status})

    async def allocate(
        self, claim: Claim, grants: Sequence[Grant], more: Additions | None, user: Pod | None
    ) -> None:
        """Returns only if the allocation is stored, and raises only once it can no longer be.

        It reserves the claim for `user` too, if that is given.
        """
        claim, status = await self._prepare(claim, grants, more)
        if user:
            consumer = {"resource": "pods", "name": user.metadata.name, "uid": user.metadata.uid}
            status["reservedFor"] = [consumer]
        try:
            await self._set_status(claim, status)
        except UnavailableError:
            await self._until_settled(claim, status)
            stored = self._claims.get(claim.key)
            results = stored.results_of(names.DRIVER) if stored else ()
            if [(r.pool, r.device) for r in results] != [(g.node, g.device) for g in grants]:
                raise ConflictError(409, f"the allocation of {claim.key} was not stored") from None

    async def _until_settled(self, claim: Claim, status: dict[str, Any]) -> None:
        """An unanswered write can land for as long as the claim keeps its version."""
        while True:
            with contextlib.suppress(KubeError):
                with contextlib.suppress(RefusedError):
                    await self._set_status(claim, status)
                    return
                current = await self._client.get(CLAIMS, claim.key)
                if current and current.metadata.resource_version == claim.metadata.resource_version:
                    await self.drop_finalizer(current)
                elif current:
                    self._claims.refresh(current)
                return
            await anyio.sleep(0.5)

    async def deallocate(self, claim: Claim) -> None:
        status = {"allocation": None, "devices": None, "reservedFor": None}
        await self.drop_finalizer(await self._set_status(claim, status))

    async def annotate_gpu_node(self, name: str, annotations: Mapping[str, str | None]) -> None:
        await self._client.patch(GPU_NODES, name, {"metadata": {"annotations": annotations}})

    async def touch(self, claim: Claim) -> Claim:
        """Gives the claim a new version, which the watch is then sure to bring."""
        claim = await self._client.get(CLAIMS, claim.key) or claim
        meta = claim.metadata
        mark = {_CHECKED: meta.resource_version}
        return await set_finalizers(self._client, CLAIMS, claim, meta.finalizers, mark)

    async def drop_finalizer(self, claim: Claim) -> None:
        kept = [name for name in claim.metadata.finalizers if name != names.CLAIM_FINALIZER]
        with contextlib.suppress(NotFoundError):
            await self._set_finalizers(claim, kept)

    async def let_through(self, pod: Pod, tolerations: Sequence[Toleration]) -> None:
        """Removes our gate and appends tolerations, in one write."""
        steps: list[dict[str, Any]] = []
        for index, gate in enumerate(pod.spec.scheduling_gates):
            if gate.name == names.SCHEDULING_GATE:
                path = f"/spec/schedulingGates/{index}"
                steps += [
                    {"op": "test", "path": f"{path}/name", "value": gate.name},
                    {"op": "remove", "path": path},
                ]
        if tolerations and not pod.spec.tolerations:
            steps.append({"op": "add", "path": "/spec/tolerations", "value": []})
        steps += [
            {"op": "add", "path": "/spec/tolerations/-", "value": t.to_json()} for t in tolerations
        ]
        if steps:
            same_pod = {"op": "test", "path": "/metadata/uid", "value": pod.metadata.uid}
            self._pods.refresh(
                await self._client.patch(PODS, pod.key, [same_pod, *steps], content_type=JSON_PATCH)
            )

    async def limit_time(self, pod: Pod, seconds: float | None) -> None:
        """Has the kubelet end the pod so long after its start, unless it is to end sooner."""
        stored = pod.spec.active_deadline_seconds
        if seconds is not None and (stored is None or seconds < stored):
            spec = {"activeDeadlineSeconds": math.ceil(seconds)}
            body = {"metadata": {"uid": pod.metadata.uid}, "spec": spec}
            self._pods.refresh(await self._client.patch(PODS, pod.key, body))

    async def set_condition(self, pod: Pod, allocated: bool, reason: str, message: str) -> None:
        await self._set_condition(pod, names.POD_CONDITION, allocated, reason, message)

    async def report(self, pod: Pod, no_fit: NoFit) -> None:
        """Tells a pod why it waits: in its condition, and in an event if the reason is new."""
        current = pod.condition(names.POD_CONDITION)
        is_new = current is None or current.reason != no_fit.reason
        if is_new or no_fit.reason is Reason.INVALID_PARAMETERS:
            self.warn(pod, no_fit.reason, no_fit.message)
        await self.set_condition(pod, False, no_fit.reason, no_fit.message)

    async def set_health(self, pod: Pod, healthy: bool, reason: str, message: str) -> None:
        await self._set_condition(pod, names.HEALTH_CONDITION, healthy, reason, message)

    async def set_time_limit(self, pod: Pod, reason: str, message: str) -> None:
        await self._set_condition(pod, names.TIME_LIMIT_CONDITION, True, reason, message)

    async def set_idle(self, pod: Pod, reason: str, message: str) -> None:
        is_idle = reason == idleness.IDLE
        await self._set_condition(pod, names.IDLE_CONDITION, is_idle, reason, message)

    async def set_suspendable(self, pod: Pod, holds: bool, reason: str, message: str) -> None:
        await self._set_condition(pod, names.SUSPENDABLE_CONDITION, holds, reason, message)

    async def set_suspension(self, pod: Pod, step: Suspension) -> None:
        """It names the pod's version, so a write that was never answered cannot undo a later step."""
        record = step.model_dump_json(by_alias=True, exclude_none=True)
        condition = self._condition(names.SUSPENDED_CONDITION, not step.is_over, step.step, record)
        await self._set_pod_status(pod, {"conditions": [condition]}, pod.metadata.resource_version)

    async def _set_condition(
        self, pod: Pod, kind: str, holds: bool, reason: str, message: str
    ) -> None:
        current, message = pod.condition(kind), printable(message)[:_MAX_MESSAGE]
        if current and (current.reason, current.message) == (reason, message):
            return
        condition = {"type": kind, "status": str(holds), "reason": reason, "message": message}
        if current is None or current.status != str(holds):
            condition["lastTransitionTime"] = timestamp(self._clock.wall())
        await self._set_pod_status(pod, {"conditions": [condition]})

    async def set_hold(self, pod: Pod, reason: str, record: str, nominate: str | None) -> None:
        """Stores a reservation, or with an empty record ends it. None leaves the nomination as it is."""
        current = pod.condition(names.HOLD_CONDITION)
        if current and (current.reason, current.message) == (reason, record):
            return
        status: dict[str, Any] = {
            "conditions": [self._condition(names.HOLD_CONDITION, bool(record), reason, record)]
        }
        if nominate is not None and not pod.spec.node_name:
            status["nominatedNodeName"] = nominate
        await self._set_pod_status(pod, status)

    async def announce_start(
        self, pod: Pod, *, granted_on: str, nominate: str = "", gang: GangStart | None = None
    ) -> None:
        """Each part that is empty is left as it is."""
        conditions = []
        if granted_on:
            message = f"its GPUs are on node {granted_on}"
            conditions.append(self._condition(names.POD_CONDITION, True, "Granted", message))
        if gang:
            record = gang.model_dump_json(by_alias=True)
            conditions.append(self._condition(names.GANG_CONDITION, True, "Started", record))
        status = {"conditions": conditions, "nominatedNodeName": nominate}
        await self._set_pod_status(pod, {key: value for key, value in status.items() if value})

    async def mark_evicting(self, pod: Pod, reason: str, message: str) -> None:
        condition = self._condition(names.EVICTING_CONDITION, True, reason, message)
        with contextlib.suppress(NotFoundError):
            await self._set_pod_status(pod, {"conditions": [condition]})

    def _condition(self, kind: str, holds: bool, reason: str, message: str) -> dict[str, str]:
        return {
            "type": kind,
            "status": str(holds),
            "reason": reason,
            "message": message,
            "lastTransitionTime": timestamp(self._clock.wall()),
        }

    async def list_claims(self, pod: Pod, claims: Mapping[str, str]) -> None:
        entries = [{"name": alias, "resourceClaimName": name} for alias, name in claims.items()]
        await self._set_pod_status(pod, {"resourceClaimStatuses": entries})

    async def _set_pod_status(self, pod: Pod, status: dict[str, Any], version: str = "") -> None:
        metadata = {"uid": pod.metadata.uid} | ({"resourceVersion": version} if version else {})
        body = {"metadata": metadata, "status": status}
        self._pods.refresh(
            await self._client.patch(
                PODS, pod.key, body, subresource="status", content_type=STRATEGIC
            )
        )

    async def annotate(self, pod: Pod, name: str, value: str) -> None:
        if pod.metadata.annotations.get(name) == value:
            return
        body = {"metadata": {"uid": pod.metadata.uid, "annotations": {name: value}}}
        self._pods.refresh(await self._client.patch(PODS, pod.key, body))
