"""Evicts a pod so that its Job counts it neither as failed nor as done, and makes it again.

A Job counts only the pods that have its finalizer. So that is taken off just before the eviction,
and put back if the eviction is refused. An annotation is set in the same write, by which the
controller finds the pods that were left half-way, whoever began with them.
"""

import contextlib

from gpu_core import names
from gpu_core.client.client import STRATEGIC, Client
from gpu_core.client.errors import (
    ConflictError,
    DisruptionBudgetError,
    KubeError,
    NotFoundError,
    RefusedError,
    ThrottledError,
)
from gpu_core.client.resources import PODS
from gpu_core.k8s.pod import Pod

KILL_MARGIN_SECONDS = 5
"""How long after a pod's deletionTimestamp the node plugin kills it, if the kubelet has not."""
_DISRUPTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}


def is_untracked(pod: Pod) -> bool:
    """Whether an eviction has taken its Job's finalizer, and has not deleted it."""
    return names.UNTRACKED in pod.metadata.annotations and not pod.metadata.deletion_timestamp


async def _patch_metadata(client: Client, pod: Pod, metadata: dict[str, object]) -> None:
    body = {"metadata": {"uid": pod.metadata.uid, **metadata}}
    await client.patch(PODS, pod.key, body, content_type=STRATEGIC)


async def track_again(client: Client, pod: Pod) -> None:
    """The server refuses this for a pod that is being deleted, which is as it should be."""
    annotations = {names.UNTRACKED: None}
    with contextlib.suppress(NotFoundError, ConflictError):
        await _patch_metadata(
            client, pod, {"finalizers": [names.JOB_FINALIZER], "annotations": annotations}
        )


async def check(client: Client, pod: Pod, *, overrides: bool = False) -> None:
    """A dry run, which raises what `evict` would."""
    try:
        await client.evict(pod, dry_run=True)
    except DisruptionBudgetError:
        if not overrides:
            raise


async def evict(
    client: Client, pod: Pod, *, grace_seconds: int | None = None, overrides: bool = False
) -> None:
    """With `overrides`, a pod that a disruption budget keeps is deleted, as kube-scheduler would."""
    meta = pod.metadata
    is_of_a_job = names.JOB_FINALIZER in meta.finalizers or names.UNTRACKED in meta.annotations
    # One that its owner has deleted already is counted as its owner would have it.
    untracks = is_of_a_job and not meta.deletion_timestamp
    try:
        if untracks:
            await check(client, pod, overrides=overrides)
            removal = {"$deleteFromPrimitiveList/finalizers": [names.JOB_FINALIZER]}
            await _patch_metadata(
                client, pod, {**removal, "annotations": {names.UNTRACKED: "true"}}
            )
    except NotFoundError:
        return
    try:
        await _end(client, pod, grace_seconds, overrides)
    except (RefusedError, ThrottledError):
        # With no clear answer the eviction may yet happen, so then the finalizer stays off for now.
        if untracks:
            with contextlib.suppress(KubeError):
                await track_again(client, pod)
        raise


async def _end(client: Client, pod: Pod, grace_seconds: int | None, overrides: bool) -> None:
    try:
        await client.evict(pod, grace_seconds=grace_seconds)
    except DisruptionBudgetError:
        if not overrides:
            raise
        body = {"metadata": {"uid": pod.metadata.uid}, "status": {"conditions": [_DISRUPTED]}}
        with contextlib.suppress(NotFoundError):
            await client.patch(PODS, pod.key, body, subresource="status", content_type=STRATEGIC)
        await client.delete(PODS, pod, grace_seconds=grace_seconds)
