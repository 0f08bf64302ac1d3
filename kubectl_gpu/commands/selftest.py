"""`kubectl gpu selftest`: runs the selftest's client in pods, through real claims."""

import contextlib
import dataclasses
import re
import secrets
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import anyio

from dra_driver.selftest import cases, client, proofs, report
from dra_driver.selftest.cases import Case, Result
from dra_driver.selftest.client import Observation
from gpu_core import booking, names
from gpu_core.api.inventory import GpuNode
from gpu_core.api.share import Strategy
from gpu_core.client import resources
from gpu_core.client.errors import KubeError
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Unparsed
from gpu_core.runtime.tasks import gather
from kubectl_gpu import text
from kubectl_gpu.reading import fleet
from kubectl_gpu.session import Session
from kubectl_gpu.views.gpus import GpuView

Json = dict[str, Any]

_WHOLE_PODS = resources.Resource("v1", "pods", Unparsed)
_POLL_SECONDS = 0.5
_UNPRIVILEGED = {
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


async def _plugin_image(session: Session, node: GpuNode) -> str:
    """The image of the node's plugin, which has the client and is on the node already."""
    found = re.search(r"/namespaces/([^/]+)/pods/([^/:]+)", node.status.usage_path or "")
    with contextlib.suppress(KubeError):
        if found and (pod := await session.client.get(resources.PODS, f"{found[1]}/{found[2]}")):
            return pod.spec.containers[0].image
    raise InputError(f"cannot read the plugin's pod on {node.key}; name its image with --image")


def _claim(case: Case, metadata: Json) -> Json:
    spec = case.parameters | {"selector": {"uuid": case.gpu.uuid}}
    parameters = {"apiVersion": names.API_VERSION, "kind": "GpuClaimParameters", "spec": spec}
    devices = {
        "requests": [{"name": "gpu", "exactly": {"deviceClassName": names.GPU_CLASS}}],
        "config": [{"opaque": {"driver": names.DRIVER, "parameters": parameters}}],
    }
    return {"kind": "ResourceClaim", "metadata": metadata, "spec": {"devices": devices}}


def _pod(case: Case, metadata: Json, image: str) -> Json:
    amounts = {"cpu": "100m", "memory": "256Mi"}
    module, argument = (
        (proofs.MODULE, case.gpu.uuid) if case.suspends else (client.MODULE, case.limit_mib)
    )
    container = {
        "name": "selftest",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python3", "-m", module],
        "args": [str(argument), "--output=/dev/termination-log"],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": _UNPRIVILEGED,
        "resources": {"requests": amounts, "claims": [{"name": "gpu"}]},
    }
    spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"operator": "Exists"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": metadata["name"]}],
        "containers": [container],
    }
    return {"kind": "Pod", "metadata": metadata, "spec": spec}


def _obstacle(status: Json) -> str:
    waiting = [c["state"].get("waiting", {}) for c in status.get("containerStatuses", ())]
    unmet = [c for c in status.get("conditions", ()) if c["status"] == "False"]
    ours = [c for c in unmet if c["type"] == names.POD_CONDITION]
    messages = (entry.get("message") for entry in (*ours, *waiting, *unmet))
    return str(next(filter(None, messages), status.get("phase", "it is gone")))


def _judged(case: Case, message: str) -> Result:
    if case.suspends:
        return cases.judge_suspending(case, proofs.Outcome.from_text(message))
    return cases.judge(case, Observation.from_text(message))


async def _outcome(session: Session, case: Case, key: str) -> Result:
    deadline = time.monotonic() + session.flags.timeout
    while True:
        pod = await session.client.get(_WHOLE_PODS, key)
        status = (pod and pod.status) or {}
        for container in status.get("containerStatuses", ()):
            if ended := container["state"].get("terminated"):
                return _judged(case, ended.get("message", ""))
        if pod is None or time.monotonic() > deadline:
            return cases.judge(
                case, Observation.failure(f"its pod did not run: {_obstacle(status)}")
            )
        await anyio.sleep(_POLL_SECONDS)


async def _run(session: Session, case: Case, image: str) -> Result:
    api = session.client
    metadata = {"namespace": session.namespace, "name": f"gpu-selftest-{secrets.token_hex(4)}"}

    async def remove(resource: resources.Resource[resources.T], item: resources.T) -> None:
        with anyio.CancelScope(shield=True):  # after Ctrl-C too
            await api.delete(resource, item)

    async with contextlib.AsyncExitStack() as made:
        claim = await api.create(resources.CLAIMS, _claim(case, metadata))
        made.push_async_callback(remove, resources.CLAIMS, claim)
        pod = await api.create(resources.PODS, _pod(case, metadata, image))
        made.push_async_callback(remove, resources.PODS, pod)
        return await _outcome(session, case, pod.key)


def _reason_to_skip(case: Case, node: GpuNode, *, no_changes: bool) -> str | None:
    mode, status = booking.mode_of(case.share), node.status
    allowed = node.spec.allowed_strategies
    if allowed is not None and mode not in allowed:
        return "the GpuNode's allowedStrategies leave it out"
    if status.cgpu and mode in ("MPS", "MIG") and not status.cgpu.mix_strategies:
        return "a cGPU node offers it only with cgpu.mixStrategies"
    if status.strategy and (
        mode not in (status.strategy, "Exclusive") or case.share.hard_limit == "Required"
    ):
        return f"kube-scheduler allocates here, with the strategy {status.strategy}"
    is_shared = case.share.strategy is not Strategy.EXCLUSIVE
    if no_changes and (is_shared or case.changes_mig):
        return "its claim would set the GPU's compute mode or MIG set-up"
    return None


async def _results(session: Session, view: GpuView, image: str) -> AsyncIterator[Result]:
    if view.cordoned or view.shares or view.suspended or view.gpu.unowned_mib:
        state = "cordoned" if view.cordoned else "in use"
        yield Result(view.gpu.index, "all", "skipped", note=f"the GPU is {state}")
        return
    for case in cases.for_gpu(view.node.status, view.gpu):
        if isinstance(case, Result):
            yield case
        elif reason := _reason_to_skip(case, view.node, no_changes=session.flags.no_changes):
            yield Result.skipped(case, reason)
        else:
            yield await _run(session, case, image)


async def selftest(session: Session) -> int:
    views = await fleet.targets(session)
    node = views[0].node
    if node.status.problem:
        raise InputError(f"{node.key} offers no GPUs: {node.status.problem}")
    image = session.flags.image or await _plugin_image(session, node)

    async def test(view: GpuView) -> list[Result]:
        return [result async for result in _results(session, view, image)]

    # If one GPU's test fails, the others still end first, and remove their pods.
    results = [result for found in await gather(*map(test, views)) for result in found]
    if not text.structured({"items": list(map(dataclasses.asdict, results))}, session.flags.output):
        text.say(report.HEADING, "bold")
        for result in results:
            text.say(report.line(result), "red" if result.outcome == "FAIL" else "")
    if verdict := report.verdict(results):
        sys.stdout.flush()
        raise InputError(verdict)
    return 0
