"""Places the pods that have no GPU as kube-scheduler's default profile does."""

from collections.abc import Sequence

from controller.engine import Demand, NodeState, Occupancy, Score, Scorer, free_room


def _used_fraction(node: NodeState, demand: Demand, resource: str) -> float:
    whole = (node.capacity or node.free).get(resource, 0)
    left = node.free.get(resource, 0) - demand.node.amounts.get(resource, 0)
    return 1 - left / whole if whole else 0


class WithKubeScheduler:
    """Leaves the pods with GPUs to another scorer, which never hears of the rest."""

    def __init__(self, for_gpu_pods: Scorer, *, keeps_cpu_for_gpus: bool) -> None:
        self._keeps_cpu_for_gpus = keeps_cpu_for_gpus
        self._for_gpu_pods = for_gpu_pods
        self.epoch = for_gpu_pods.epoch

    def observe(self, demand: Demand) -> None:
        if demand.requests:
            self._for_gpu_pods.observe(demand)
            self.epoch = self._for_gpu_pods.epoch

    def score(
        self, node: NodeState, demand: Demand, after: Sequence[Occupancy], touched: int
    ) -> Score:
        """The sum of its scores LeastAllocated and BalancedAllocation, each from 0 to 100.

        A taint costs a node 300, so it comes first.
        """
        if demand.requests:
            return self._for_gpu_pods.score(node, demand, after, touched)
        cpu, ram = (_used_fraction(node, demand, name) for name in ("cpu", "memory"))
        least_allocated = int(100 * (1 - (cpu + ram) / 2))
        balanced = int(100 * (1 - abs(cpu - ram) / 2))
        is_tainted = self._keeps_cpu_for_gpus and free_room.has_gpus_to_fill(node)
        return is_tainted, -(least_allocated + balanced)
