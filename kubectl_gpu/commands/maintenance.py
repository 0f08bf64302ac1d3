"""`kubectl gpu cordon`, `uncordon` and `drain`. A cordon lives in the GpuNode's spec."""

import time
from collections.abc import Sequence, Set

import anyio

from gpu_core import names
from gpu_core.api.inventory import GpuNodeSpec
from gpu_core.client import evictions, resources
from gpu_core.client.errors import ConflictError, DisruptionBudgetError, ThrottledError
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import Pod
from kubectl_gpu import text
from kubectl_gpu.commands import cordons
from kubectl_gpu.reading import fleet
from kubectl_gpu.session import Session
from kubectl_gpu.views.gpus import GpuView

_POLL_SECONDS = 1
_COMPUTE_DOMAIN = "resource.nvidia.com/computeDomain"


def _report(session: Session, line: str) -> None:
    text.say(f"{line} (dry run)" if session.flags.dry_run else line)


def _spec_patch(old: GpuNodeSpec, new: GpuNodeSpec) -> dict[str, object]:
    """A merge patch, in which null removes a field or one GPU's reason."""
    removed = dict.fromkeys(old.cordon_reasons or ())
    return {
        "cordonedGpus": new.cordoned_gpus,
        "cordonReasons": new.cordon_reasons and removed | new.cordon_reasons,
        "maintenance": new.maintenance or None,
        "maintenanceCordons": new.maintenance_cordons,
    }


def _wanted(session: Session, spec: GpuNodeSpec, uuids: Set[str], cordoned: bool) -> GpuNodeSpec:
    flags = session.flags
    if not cordoned:
        return cordons.opened(spec, uuids, whole_node="/" not in flags.target)
    if flags.command == "drain" and flags.maintenance:
        return cordons.closed_for_maintenance(spec, uuids, flags.reason)
    return cordons.closed(spec, uuids, flags.reason)


def _report_cordons(
    session: Session, views: Sequence[GpuView], spec: GpuNodeSpec, cordoned: bool
) -> None:
    for view in views:
        state = "cordoned" if cordoned else "uncordoned"
        if view.cordoned == cordoned:
            state = f"already {state}"
        elif not cordoned and view.gpu.uuid in spec.cordoned_gpus:
            note = f": {view.cordon_reason}" if view.cordon_reason else ""
            state = f"stays cordoned, apart from the maintenance{note}"
        _report(session, f"{view.name} {state}")
    if not cordoned and views[0].node.spec.maintenance:
        _report(session, f"{views[0].node.key} is out of maintenance")


async def _set_cordon(session: Session, cordoned: bool) -> list[GpuView]:
    flags = session.flags
    views = await fleet.targets(session)
    name, uuids = views[0].node.key, {view.gpu.uuid for view in views}
    spec = _wanted(session, views[0].node.spec, uuids, cordoned)
    while not flags.dry_run and (node := await session.client.get(resources.GPU_NODES, name)):
        spec = _wanted(session, node.spec, uuids, cordoned)
        metadata: dict[str, object] = {"resourceVersion": node.metadata.resource_version}
        if not cordoned and flags.clear_faults:
            # The time makes each request a new one. With no GPU named, it is for the whole node.
            words = [str(time.time_ns()), *(uuids if "/" in flags.target else ())]
            metadata["annotations"] = {names.CLEAR_FAULTS: " ".join(words)}
        body = {"metadata": metadata, "spec": _spec_patch(node.spec, spec)}
        try:
            await session.client.patch(resources.GPU_NODES, name, body)
        except ConflictError:
            continue
        break
    _report_cordons(session, views, spec, cordoned)
    return views


async def cordon(session: Session) -> int:
    await _set_cordon(session, True)
    return 0


async def uncordon(session: Session) -> int:
    name = session.flags.target
    node = None if "/" in name else await session.client.get(resources.GPU_NODES, name)
    if node and node.spec.maintenance and not node.status.gpus:
        # A node that had no driver when its maintenance began lists no GPU to name.
        if not session.flags.dry_run:
            spec = cordons.opened(node.spec, set(), whole_node=True)
            body = {"spec": _spec_patch(node.spec, spec)}
            await session.client.patch(resources.GPU_NODES, name, body)
        _report(session, f"{name} is out of maintenance")
        return 0
    await _set_cordon(session, False)
    return 0


async def _of_compute_domains(session: Session, node: str) -> set[str]:
    """The claims of the pods that have the GPU driver open for NVIDIA's ComputeDomains."""
    claims, _ = await session.client.list(resources.CLAIMS)
    return {
        claim.key
        for claim in claims
        if any(result.pool == node for result in claim.results_of(names.COMPUTE_DOMAIN_DRIVER))
    }


def _is_imex_daemon(pod: Pod) -> bool:
    """Its DaemonSet would make it again at once, and ends it when the node's channel is free."""
    return pod.belongs_to_node and _COMPUTE_DOMAIN in pod.metadata.labels


async def _pods_on(session: Session) -> list[Pod]:
    views = await fleet.targets(session)
    claims = {holder.claim for view in views for holder in view.holders}
    if session.flags.maintenance and "/" not in session.flags.target:
        claims |= await _of_compute_domains(session, views[0].node.key)
    pods = [
        pod
        for namespace in {claim.partition("/")[0] for claim in claims}
        for pod in (await session.client.list(resources.PODS, namespace=namespace))[0]
    ]
    return [
        pod for pod in pods if not pod.finished and not pod.gated and claims & pod.used_claim_keys()
    ]


async def _evict(session: Session, pods: Sequence[Pod]) -> dict[str, str]:
    """Evicts the pods, and returns what keeps each that is still there."""
    obstacles = {}
    for pod in pods:
        if _is_imex_daemon(pod):
            if not session.flags.dry_run:
                obstacles[pod.key] = "its ComputeDomain has yet to leave the node"
            continue
        try:
            if not pod.metadata.deletion_timestamp:
                evict = evictions.check if session.flags.dry_run else evictions.evict
                await evict(session.client, pod)
                _report(session, f"pod {pod.key} evicted")
                if session.flags.dry_run:
                    continue
            obstacles[pod.key] = "it is still terminating"
        except (DisruptionBudgetError, ThrottledError) as error:
            obstacles[pod.key] = str(error)
    return obstacles


async def _enter_maintenance(session: Session, name: str, deadline: float) -> int:
    """Has the plugin let go of the driver. The pods must be gone, as undoing sharing needs it."""
    if not session.flags.dry_run:
        await session.client.patch(resources.GPU_NODES, name, {"spec": {"maintenance": True}})
    while not session.flags.dry_run:
        node = await session.client.get(resources.GPU_NODES, name)
        if node and node.status.in_maintenance:
            break
        if time.monotonic() > deadline:
            cause = f"the plugin of {name} has not let go of the driver; "
            if node and any(pod.state == "Suspended" for pod in node.status.activity):
                cause += "if `kubectl gpu list` shows a suspended pod on a cordoned GPU, drain that"
            else:
                cause += "is it running, and upgraded?"
            text.paragraph(cause, "blocked: ", "red")
            return 1
        await anyio.sleep(_POLL_SECONDS)
    _report(session, f"{name} is in maintenance")
    return 0


async def drain(session: Session) -> int:
    flags, deadline = session.flags, time.monotonic() + session.flags.timeout
    views = await _set_cordon(session, True)
    while True:
        pods = await _pods_on(session)
        bare = [pod.key for pod in pods if not pod.would_be_recreated]
        if bare and not flags.force:
            raise InputError(
                f"nothing would recreate {', '.join(bare)}; pass --force to evict them all the same"
            )
        obstacles = await _evict(session, pods)
        if not obstacles:
            _report(session, f"{flags.target} drained")
            if flags.maintenance:
                return await _enter_maintenance(session, views[0].node.key, deadline)
            return 0
        if flags.dry_run or time.monotonic() > deadline:
            for key, obstacle in obstacles.items():
                text.paragraph(f"pod {key}: {obstacle}", "blocked: ", "red")
            return 1
        await anyio.sleep(_POLL_SECONDS)
