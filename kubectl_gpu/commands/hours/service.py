"""Finds the cluster's Prometheus, and the way to one of its pods through the API server."""

from collections.abc import Sequence

from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.k8s.model import InputError, some
from gpu_core.k8s.objects import Unparsed
from kubectl_gpu import text
from kubectl_gpu.session import unless_forbidden

NAME_IT = "name it with --prometheus, as a URL or as NAMESPACE/SERVICE:PORT"
# As the Prometheus Operator and the community's chart label theirs.
_LABELS = (
    "operated-prometheus=true",
    "app.kubernetes.io/name=prometheus,app.kubernetes.io/component=server",
)
# Pods that differ in these scrape different targets.
_PARTS = ("operator.prometheus.io/name", "operator.prometheus.io/shard")
_PODS = resources.Resource("v1", "pods", Unparsed)


async def only_one(client: Client) -> str:
    found = set()
    for labels in _LABELS:
        try:
            services, _ = await client.list(resources.SERVICES, labels=labels)
        except KubeError as error:
            raise InputError(f"Prometheus cannot be looked for ({error}); {NAME_IT}") from error
        found |= {f"{s.key}:{s.spec['ports'][0]['port']}" for s in services if s.spec.get("ports")}
    if len(found) != 1:
        seen = f"several ({some(sorted(found), 5)})" if found else "none"
        raise InputError(f"the report needs Prometheus, and the cluster has {seen}; {NAME_IT}")
    return found.pop()


def _is_ready(pod: Unparsed) -> bool:
    conditions = (pod.status or {}).get("conditions", ())
    return any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)


def one_pod(service: Unparsed, port: str, pods: Sequence[Unparsed]) -> str | None:
    """As NAME:PORT, the pod that has run for the longest. None if the Service has no choice of pods."""
    if len({tuple(map(pod.metadata.labels.get, _PARTS)) for pod in pods}) > 1:
        raise InputError(
            f"{service.key} leads to several shards or servers, and each has only a part of the "
            "counters; give --prometheus one that has them all, such as Thanos Query"
        )
    ready = sorted(filter(_is_ready, pods), key=lambda pod: (pod.metadata.created_at, pod.key))
    entries = (p for p in service.spec.get("ports", ()) if port in (str(p["port"]), p.get("name")))
    if len(ready) < 2 or (entry := next(entries, None)) is None:
        return None
    target = entry.get("targetPort", entry["port"])
    named = (p for c in ready[0].spec["containers"] for p in c.get("ports", ()))
    number = next((p["containerPort"] for p in named if p.get("name") == target), target)
    return f"{ready[0].metadata.name}:{number}"


async def proxy_path(client: Client, address: str) -> str:
    """The Service's proxy picks a pod at random each time, and replicas have different gaps."""
    namespace, _, rest = address.partition("/")
    *scheme, name, port = rest.split(":")
    to_service = f"{resources.SERVICES.collection(namespace)}/{rest}/proxy"
    with unless_forbidden():
        service = await client.get(resources.SERVICES, f"{namespace}/{name}")
        if service is None or not (selector := service.spec.get("selector")):
            return to_service
        labels = ",".join(f"{key}={value}" for key, value in selector.items())
        pods, _ = await client.list(_PODS, namespace=namespace, labels=labels)
        if (pod := one_pod(service, port, pods)) is None:
            return to_service
        to_pod = f"{_PODS.collection(namespace)}/{':'.join([*scheme, pod])}/proxy"
        await client.transport.request("GET", f"{to_pod}/api/v1/query", query={"query": "1"})
        return to_pod
    text.warn(
        f"if {address} has several replicas, their answers are mixed; keeping to one needs `get` on "
        f"services and pods/proxy, and `list` on pods, in {namespace}"
    )
    return to_service
