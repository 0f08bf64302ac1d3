"""PodDisruptionBudgets, cut down to what says whether an eviction would be allowed."""

from gpu_core.k8s.model import Record
from gpu_core.k8s.objects import KubeObject
from gpu_core.k8s.pod import LabelSelector, Pod


class DisruptionSpec(Record):
    """Which pods a PodDisruptionBudget covers."""

    selector: LabelSelector | None = None
    unhealthy_pod_eviction_policy: str = "IfHealthyBudget"


class DisruptionStatus(Record):
    """How many evictions a PodDisruptionBudget allows now."""

    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class DisruptionBudget(KubeObject):
    """A PodDisruptionBudget, which limits evictions."""

    spec: DisruptionSpec = DisruptionSpec()
    status: DisruptionStatus = DisruptionStatus()

    def counts(self, pod: Pod) -> bool:
        """Whether evicting a pod that it selects takes one of the allowed disruptions."""
        ready, status = pod.condition("Ready"), self.status
        if ready is None or ready.status == "True":
            return True
        is_healthy = status.current_healthy >= status.desired_healthy > 0
        return not is_healthy and self.spec.unhealthy_pod_eviction_policy != "AlwaysAllow"
