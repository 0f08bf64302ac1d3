"""The plugin's metrics. Gauges are read off the current state, so series end with their pods."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_driver.gpu.nvml import IN_MAINTENANCE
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


def _of_a_gpu(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"gpu_dra_{name}", text, labels=["node", "gpu", "index", *labels])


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
        memory = _of_a_gpu("used_memory_bytes", "GPU memory in use.", "namespace", "pod")
        compute = _of_a_gpu(
            "used_compute_ratio",
            "The part of the time in which the pod's kernels ran, 0 to 1. Where pods share an MPS "
            "server it is an estimate: an equal part of the server's figure.",
            "namespace",
            "pod",
        )
        of_share = _of_a_gpu(
            "used_share_ratio",
            "The pod's use of memory or compute, as a part of its own share.",
            "namespace",
            "pod",
            "resource",
        )
        over = _of_a_gpu(
            "over_budget", "1 while a pod uses more memory than granted.", "namespace", "pod"
        )
        unowned = _of_a_gpu("unowned_processes", "GPU processes that no claim owns.")
        indexes = {gpu.uuid: str(gpu.index) for gpu in self._inventory().gpus}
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
                if pod.memory_share_part is not None:
                    of_share.add_metric([*labels, "memory"], pod.memory_share_part)
                if pod.compute_share_percent is not None:
                    of_share.add_metric([*labels, "compute"], pod.compute_share_percent / 100)
        yield from (memory, compute, of_share, over, unowned, *self._health(), *self._gpu_seconds())
        yield self._idle_seconds()

    def _health(self) -> Iterator[Metric]:
        inventory = self._inventory()
        info = GaugeMetricFamily("gpu_dra_plugin_info", "Names the plugin's node.", labels=["node"])
        info.add_metric([self._node], 1)
        healthy = _of_a_gpu("gpu_healthy", "0 while the GPU is withdrawn.", "uuid")
        instances = _of_a_gpu("withdrawn_mig_instances", "MIG instances that have raised an Xid.")
        has_no_driver = inventory.problem not in (None, IN_MAINTENANCE)
        for gpu in inventory.gpus:
            where = [self._node, gpu.name, str(gpu.index)]
            healthy.add_metric([*where, gpu.uuid], not (gpu.problem or has_no_driver))
            instances.add_metric(where, len(gpu.instance_faults))
        yield from (info, healthy, instances)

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
