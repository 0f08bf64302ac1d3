"""The plugin's metrics. Gauges are read off the current state, so series end with their pods."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_driver.api.inventory import Inventory, gpu_name
from dra_driver.api.quantity import MIB
from dra_driver.api.usage import UsageReport

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_PREPARE_SECONDS = Histogram(
    "gpu_dra_prepare_seconds", "Time to prepare one claim.", ["result"], registry=REGISTRY
)
# Both series exist from the start, or rate() would miss the first prepare of each kind.
PREPARED, PREPARE_FAILED = _PREPARE_SECONDS.labels("ok"), _PREPARE_SECONDS.labels("failed")
MPS_RESTARTS = Counter("gpu_dra_mps_restarts", "Restarts of MPS daemons.", registry=REGISTRY)


class NodeCollector(Collector):
    def __init__(
        self, node: str, inventory: Callable[[], Inventory], usage: Callable[[], UsageReport]
    ) -> None:
        self._node = node
        self._inventory = inventory
        self._usage = usage

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"gpu_dra_{name}", text, labels=["node", "gpu", *labels])

        healthy = gauge("gpu_healthy", "0 while the GPU is withdrawn.", "uuid")
        memory = gauge("used_memory_bytes", "GPU memory in use.", "namespace", "pod")
        compute = gauge("used_compute_ratio", "SM activity, 0 to 1.", "namespace", "pod")
        over = gauge(
            "over_budget", "1 while a pod uses more memory than granted.", "namespace", "pod"
        )
        unowned = gauge("unowned_processes", "GPU processes that no claim owns.")
        for gpu in self._inventory().gpus:
            healthy.add_metric([self._node, gpu.name, gpu.uuid], gpu.problem is None)
        for report in self._usage().gpus:
            where = [self._node, gpu_name(report.uuid)]
            if report.known:
                unowned.add_metric(where, len(report.unowned))
            for pod in report.pods:
                labels = [*where, pod.namespace, pod.name]
                if pod.memory_mib is not None:
                    memory.add_metric(labels, pod.memory_mib * MIB)
                    over.add_metric(labels, pod.over_limit)
                if pod.compute_percent is not None:
                    compute.add_metric(labels, pod.compute_percent / 100)
        yield from (healthy, memory, compute, over, unowned)
