"""What a pod takes of a node, counted as kube-scheduler counts it."""

import functools
import math
from collections.abc import Mapping

from gpu_core.k8s.pod import Container, Pod, ResourceStatus, peak
from gpu_core.k8s.quantity import stored_quantity


@functools.lru_cache(maxsize=4096)
def amount_of(name: str, quantity: str) -> int:
    return math.ceil(stored_quantity(quantity) * (1000 if name == "cpu" else 1))


def _held(
    requests: Mapping[str, str], status: ResourceStatus | None, *, infeasible: bool
) -> dict[str, int]:
    """During a resize, the largest of what is asked for, allocated and in force."""
    sources = [status.allocated_resources, status.resources.requests] if status else []
    # The node has refused an infeasible resize for good, so what it asks for is never taken.
    if not (infeasible and any(sources)):
        sources.append(dict(requests))
    held: dict[str, int] = {}
    for source in sources:
        for name, text in source.items():
            held[name] = max(held.get(name, 0), amount_of(name, text))
    return held


def requests_of(pod: Pod) -> tuple[tuple[str, int], ...]:
    spec, resize = pod.spec, pod.condition("PodResizePending")
    infeasible = resize is not None and resize.reason == "Infeasible"
    statuses = {status.name: status for status in pod.status.all_containers()}
    by_resource: dict[str, list[tuple[Container, int]]] = {}
    for container in spec.all_containers():
        status = statuses.get(container.name)
        for name, amount in _held(
            container.resources.requests, status, infeasible=infeasible
        ).items():
            by_resource.setdefault(name, []).append((container, amount))
    init_names = {container.name for container in spec.init_containers}
    totals = {"pods": 1} | {name: peak(held, init_names) for name, held in by_resource.items()}
    if spec.resources.requests:
        of_pod = _held(spec.resources.requests, pod.status, infeasible=infeasible)
        totals |= {name: of_pod[name] for name in spec.resources.requests if name in of_pod}
    for name, text in spec.overhead.items():
        totals[name] = totals.get(name, 0) + amount_of(name, text)
    return tuple(sorted((name, total) for name, total in totals.items() if total))
