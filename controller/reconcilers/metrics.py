"""The controller's counters and histograms. Its gauges are in `status/gauges.py`."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from controller.scheduler.decisions import EvictionReason
from gpu_core.api.suspension import Cause

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
ALLOCATIONS = Counter("gpu_dra_allocations", "Pods whose claims were allocated.", registry=REGISTRY)
REFUSALS = Counter(
    "gpu_dra_scheduler_refusals",
    "Placements that kube-scheduler did not accept.",
    registry=REGISTRY,
)
EVICTIONS = Counter("gpu_dra_evictions", "Pods that were evicted.", ("reason",), registry=REGISTRY)
for _reason in EvictionReason:
    if _reason is not EvictionReason.REPLACED:
        EVICTIONS.labels(_reason.value)
SUSPENSIONS = Counter(
    "gpu_dra_suspensions", "Pods that were suspended.", ("cause",), registry=REGISTRY
)
for _cause in Cause:
    SUSPENSIONS.labels(_cause.value)
EVICTIONS_REFUSED = Counter(
    "gpu_dra_evictions_refused", "Such evictions that the API server refused.", registry=REGISTRY
)
PLACEHOLDERS = Counter(
    "gpu_dra_placeholders_made", "Placeholders that were made for an autoscaler.", registry=REGISTRY
)
ALLOCATION_SECONDS = Histogram(
    "gpu_dra_allocation_seconds",
    "From first sight of a pod to its allocation, waiting included.",
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5, 30, 300, 3600),
    registry=REGISTRY,
)
DECISION_SECONDS = Histogram(
    "gpu_dra_decision_seconds",
    "One placement decision.",
    buckets=(0.0001, 0.0003, 0.001, 0.003, 0.01, 0.1, 1),
    registry=REGISTRY,
)
