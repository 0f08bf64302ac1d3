"""What a pod takes of a node, counted as kube-scheduler counts it."""

import math
from collections.abc import Mapping

from dra_driver.api.pod import Container, Pod, ResourceStatus
from dra_driver.api.quantity import parse_quantity


def amount_of(name: str, quantity: str) -> int:
    return math.ceil(parse_quantity(quantity) * (1000 if name == "cpu" else 1))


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
    by_container = {
        c.name: _held(c.resources.requests, statuses.get(c.name), infeasible=infeasible)
        for c in spec.all_containers()
    }
    totals = {"pods": 1}
    for name in {name for held in by_container.values() for name in held}:

        def amount(container: Container, name: str = name) -> int:
            return by_container[container.name].get(name, 0)

        totals[name] = spec.peak(amount)
    if spec.resources.requests:
        of_pod = _held(spec.resources.requests, pod.status, infeasible=infeasible)
        totals |= {name: of_pod[name] for name in spec.resources.requests if name in of_pod}
    for name, text in spec.overhead.items():
        totals[name] = totals.get(name, 0) + amount_of(name, text)
    return tuple(sorted((name, total) for name, total in totals.items() if total))
