"""The controller's writes to claims and pods. Each one loses the race if its input was stale."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import anyio

from controller.cache.watches import Watches
from gpu_core import names
from gpu_core.api.grant import Grant, allocation_for
from gpu_core.client.client import JSON_PATCH, STRATEGIC, Client
from gpu_core.client.errors import (
    ConflictError,
    KubeError,
    NotFoundError,
    RefusedError,
    UnavailableError,
)
from gpu_core.client.events import timestamp
from gpu_core.client.finalizers import set_finalizers
from gpu_core.client.resources import CLAIMS, PODS
from gpu_core.k8s.model import printable
from gpu_core.k8s.objects import Claim, Toleration
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock

_MAX_MESSAGE = 2048


class Writes:
    """Each reply goes into the store at once, so that nothing acts on what it has replaced."""

    def __init__(self, client: Client, watches: Watches, clock: Clock) -> None:
        self._client = client
        self._clock = clock
        self._claims = watches.claims
        self._pods = watches.pods

    async def _set_finalizers(self, claim: Claim, finalizers: Sequence[str]) -> Claim:
        claim = await set_finalizers(self._client, CLAIMS, claim, finalizers)
        self._claims.refresh(claim)
        return claim

    async def _set_status(self, claim: Claim, status: dict[str, Any]) -> Claim:
        body = {"metadata": {"resourceVersion": claim.metadata.resource_version}, "status": status}
        claim = await self._client.patch(CLAIMS, claim.key, body, subresource="status")
        self._claims.refresh(claim)
        return claim

    async def allocate(self, claim: Claim, grants: Sequence[Grant]) -> None:
        """Returns only if the allocation is stored, and raises only once it can no longer be."""
        if names.CLAIM_FINALIZER not in claim.metadata.finalizers:
            # Without it, Kubernetes would never free the claim.
            finalizers = [*claim.metadata.finalizers, names.CLAIM_FINALIZER]
            claim = await self._set_finalizers(claim, finalizers)
        status = {"allocation": allocation_for(claim, grants, timestamp(self._clock.wall()))}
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

    async def set_condition(self, pod: Pod, allocated: bool, reason: str, message: str) -> None:
        await self._set_condition(pod, names.POD_CONDITION, allocated, reason, message)

    async def set_health(self, pod: Pod, healthy: bool, reason: str, message: str) -> None:
        await self._set_condition(pod, names.HEALTH_CONDITION, healthy, reason, message)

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
        """An empty record ends the hold. `nominate` is left as it is if None."""
        current = pod.condition(names.HOLD_CONDITION)
        if current and (current.reason, current.message) == (reason, record):
            return
        status: dict[str, Any] = {
            "conditions": [self._condition(names.HOLD_CONDITION, bool(record), reason, record)]
        }
        if nominate is not None and not pod.spec.node_name:
            status["nominatedNodeName"] = nominate
        await self._set_pod_status(pod, status)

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

    async def _set_pod_status(self, pod: Pod, status: dict[str, Any]) -> None:
        body = {"metadata": {"uid": pod.metadata.uid}, "status": status}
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

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        await self._client.evict(pod, dry_run=dry_run)
