"""The plugin's metrics. Gauges are read off the current state, so series end with their pods."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_driver.plugin.usage_meter import UsageMeter
from gpu_core.api.inventory import Inventory, gpu_name
from gpu_core.client.informer import Store
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import MIB

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_PREPARE_SECONDS = Histogram(
    "gpu_dra_prepare_seconds", "Time to prepare one claim.", ["result"], registry=REGISTRY
)
# Both series exist from the start, or rate() would miss the first prepare of each kind.
PREPARED, PREPARE_FAILED = _PREPARE_SECONDS.labels("ok"), _PREPARE_SECONDS.labels("failed")
MPS_RESTARTS = Counter("gpu_dra_mps_restarts", "Restarts of MPS daemons.", registry=REGISTRY)
_GPU_SECONDS_HELP = {
    "used": "The used part of the GPU time that pods have held: their busy time, multiplied by any "
    "MPS thread cap. Where pods share an MPS server it is a low estimate.",
    "idle": "The part of the GPU time that pods have held and are known not to have used.",
}


class NodeCollector(Collector):
    """Turns the inventory and the last measurement into metrics, at each scrape."""

    def __init__(
        self, node: str, inventory: Callable[[], Inventory], meter: UsageMeter, pods: Store[Pod]
    ) -> None:
        self._node = node
        self._inventory = inventory
        self._meter = meter
        self._pods = pods

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(
                f"gpu_dra_{name}", text, labels=["node", "gpu", "index", *labels]
            )

        healthy = gauge("gpu_healthy", "0 while the GPU is withdrawn.", "uuid")
        memory = gauge("used_memory_bytes", "GPU memory in use.", "namespace", "pod")
        compute = gauge(
            "used_compute_ratio",
            "The part of the time in which the pod's kernels ran, 0 to 1. Where pods share an MPS "
            "server it is an estimate: an equal part of the server's figure.",
            "namespace",
            "pod",
        )
        over = gauge(
            "over_budget", "1 while a pod uses more memory than granted.", "namespace", "pod"
        )
        unowned = gauge("unowned_processes", "GPU processes that no claim owns.")
        indexes = {}
        for gpu in self._inventory().gpus:
            index = indexes[gpu.uuid] = str(gpu.index)
            healthy.add_metric([self._node, gpu.name, index, gpu.uuid], gpu.problem is None)
        for report in (report for report in self._meter.usage.gpus if report.uuid in indexes):
            where = [self._node, gpu_name(report.uuid), indexes[report.uuid]]
            if report.known:
                unowned.add_metric(where, len(report.unowned))
            for pod in report.pods:
                labels = [*where, pod.namespace, pod.name]
                if pod.memory_mib is not None:
                    memory.add_metric(labels, pod.memory_mib * MIB)
                    over.add_metric(labels, pod.over_limit)
                if pod.compute_percent is not None:
                    compute.add_metric(labels, pod.compute_percent / 100)
        yield from (healthy, memory, compute, over, unowned, *self._gpu_seconds())
        yield self._idle_seconds()

    def _idle_seconds(self) -> Metric:
        family = GaugeMetricFamily(
            "gpu_dra_pod_idle_seconds",
            "For how long the pod has certainly computed nothing on any of its GPUs. It is 0 while "
            "the pod is busy or suspended, or its use is not known.",
            labels=["node", "namespace", "pod"],
        )
        clocks = self._meter.idle_clocks
        for pod in self._pods.items.values():
            meta = pod.metadata
            if meta.uid in clocks.reading.since:
                family.add_metric([self._node, meta.namespace, meta.name], clocks.seconds(meta.uid))
        return family

    def _gpu_seconds(self) -> Iterator[Metric]:
        history = self._meter.history
        history.count(time.time())
        for name, counters in {"used": history.used, "idle": history.idle}.items():
            family = CounterMetricFamily(
                f"gpu_dra_{name}_gpu_seconds",
                _GPU_SECONDS_HELP[name],
                labels=["node", "namespace", "model", "since"],
            )
            for labels, seconds in counters.totals().items():
                family.add_metric([self._node, *labels], seconds)
            yield family
