"""The controller's metrics. Gauges are read off the current state, so series end with their pods."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from controller.scheduling.queue import PendingQueue
from controller.state.cluster import Cluster
from controller.state.ledger import Ledger
from controller.state.watches import Watches
from dra_driver.api import booking
from dra_driver.api.booking import Target
from dra_driver.api.quantity import MIB
from dra_driver.api.share import Role

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
ALLOCATIONS = Counter("gpu_dra_allocations", "Pods whose claims were allocated.", registry=REGISTRY)
REFUSALS = Counter(
    "gpu_dra_scheduler_refusals",
    "Placements that kube-scheduler did not accept.",
    registry=REGISTRY,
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


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"gpu_dra_{name}", text, labels=labels)


class BookingCollector(Collector):
    """Registered only while this replica leads, so that nothing is counted twice."""

    def __init__(
        self, watches: Watches, ledger: Ledger, cluster: Cluster, waiting: PendingQueue
    ) -> None:
        self._watches = watches
        self._ledger = ledger
        self._cluster = cluster
        self._waiting = waiting

    def collect(self) -> Iterator[Metric]:
        capacity = _gauge("capacity_memory_bytes", "Bookable memory.", "node", "gpu", "model")
        load = _gauge("booked_ratio", "The booked part of the GPU, 0 to 1.", "node", "gpu")
        free = scattered = 0.0
        for node in self._cluster.placer().nodes.values():
            for card, usage in zip(node.cards, node.usages, strict=True):
                capacity.add_metric(
                    [node.name, card.gpu.name, card.gpu.product_name], card.gpu.bookable_mib * MIB
                )
                load.add_metric([node.name, card.gpu.name], usage.load)
                tainted = any(taint.covers(None) for taint in card.site.taints)
                if not (card.gpu.problem or card.site.cordoned or tainted):
                    free += 1 - usage.load
                    scattered += (1 - usage.load) * bool(usage.held)
        fragmentation = _gauge(
            "fragmentation_ratio", "The part of the free room that is on GPUs in use."
        )
        fragmentation.add_metric([], scattered / free if free else 0)
        waiting = _gauge("waiting_pods", "Pods that wait for a GPU.", "reason")
        for reason, count in self._waiting.reasons().items():
            if reason:
                waiting.add_metric([reason], count)
        yield from (capacity, load, fragmentation, waiting, *self._by_pod())

    def _by_pod(self) -> Iterator[Metric]:
        labels = ("node", "gpu", "namespace", "pod", "strategy")
        memory, part = Tally[tuple[str, ...]](), dict[tuple[str, ...], float]()
        for node in self._cluster.placer().nodes.values():
            gpus = {card.gpu.name: card.gpu for card in node.cards}
            for holding in self._ledger.on_node(node.name):
                pods = self._watches.pods_by_claim[holding.claim_key]
                for gpu_name, grant in holding.on_gpus():
                    share, gpu = (
                        self._cluster.booked_share(holding.claim_key, grant),
                        gpus.get(gpu_name),
                    )
                    if gpu is None or share.role is not Role.USE:
                        continue
                    mib = (
                        Target(gpu, share.mig).memory_mib
                        if share.whole
                        else (share.memory_mib or 0) * share.clients
                    )
                    # Pods that share a claim share its booking, so that sums stay true.
                    for name in [pod.metadata.name for pod in pods] or [""]:
                        key = (node.name, gpu_name, share.namespace, name, booking.mode_of(share))
                        memory[key] += mib * MIB // max(1, len(pods))
                        part[key] = part.get(key, 0) + booking.load(gpu, [share]) / max(
                            1, len(pods)
                        )
        booked_memory = _gauge("pod_booked_memory_bytes", "Memory booked for the pod.", *labels)
        booked_part = _gauge("pod_booked_ratio", "The part of the GPU booked for the pod.", *labels)
        for values, amount in memory.items():
            booked_memory.add_metric(values, amount)
            booked_part.add_metric(values, part[values])
        yield from (booked_memory, booked_part)
