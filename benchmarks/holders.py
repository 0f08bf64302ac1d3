"""Fills a large cluster with pods that hold shares."""

import contextlib
import json
from collections.abc import AsyncIterator

from benchmarks.rig import Json, Rig, claim, devices, mps, pod
from gpu_core import names
from gpu_core.api.grant import Grant, allocation_for
from gpu_core.api.inventory import Gpu
from gpu_core.api.share import Share, Strategy
from gpu_core.client import resources
from gpu_core.client.client import MERGE, Client, connect
from gpu_core.client.events import timestamp
from gpu_core.k8s.objects import Claim
from gpu_core.runtime.clock import Clock
from gpu_sandbox import driver


def naming(name: str, **spec: object) -> Json:
    """A pod that names the claim of its own name."""
    body = pod(name, name, **spec)
    body["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    return body


@contextlib.asynccontextmanager
async def filling(rig: Rig) -> AsyncIterator[Client]:
    """Gives a client with the controller's rights. All who would act on the pods are left stopped."""
    sandbox = rig.sandbox
    for name in ("controller", "scheduler", "controller-manager"):
        sandbox.stop(name)
    # While the webhook is down, it would refuse each pod that names a node and a claim.
    sandbox.run("kubectl", "delete", "validatingwebhookconfigurations", "--all")
    async with connect("benchmark", str(sandbox.folder / "tls/controller.kubeconfig")) as client:
        yield client
    driver.apply_without_pods(sandbox, driver.render(sandbox, []))


async def add_holder(
    rig: Rig, as_controller: Client, node: str, gpu: Gpu, name: str, namespace: str = "default"
) -> None:
    """Writes a bound pod and its allocated claim directly, which is far quicker than scheduling."""
    body = naming(name, nodeName=node)
    body["metadata"] |= {"namespace": namespace, "labels": {"holder": "true"}}
    made = await rig.client.write("POST", resources.PODS.collection(namespace), body)
    consumer = {"resource": "pods", "name": name, "uid": json.loads(made)["metadata"]["uid"]}
    body = claim(name, devices(mps(25, "19Gi"))) | {"apiVersion": resources.CLAIMS.api_version}
    body["metadata"] |= {"namespace": namespace, "finalizers": [names.CLAIM_FINALIZER]}
    await rig.client.write("POST", resources.CLAIMS.collection(namespace), body)
    share = Share(namespace, Strategy.MPS, whole=False, memory_mib=19456, compute_percent=25)
    grant = Grant.of(
        share, node=node, request="gpu", device=gpu.name, gpu_uuid=gpu.uuid, group="gpu"
    )
    allocation = allocation_for(Claim.model_validate(body), [grant], timestamp(Clock().wall()))
    status = {"status": {"allocation": allocation, "reservedFor": [consumer]}}
    await as_controller.write(
        "PATCH", resources.CLAIMS.path(f"{namespace}/{name}", "status"), status, MERGE
    )
