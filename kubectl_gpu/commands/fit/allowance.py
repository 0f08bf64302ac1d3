"""The limits in ResourceQuotas that Kubernetes itself enforces, such as those on pods and CPU."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from fractions import Fraction

from controller.engine import Scope, covers
from gpu_core.k8s.objects import Unparsed
from gpu_core.k8s.quantity import stored_quantity
from kubectl_gpu.commands.fit.admission import Admitted


class Allowance:
    """What is left of one namespace's ResourceQuotas, as pods are added."""

    def __init__(self, found: Mapping[str, Unparsed]) -> None:
        self._quotas = list(found.values())
        self._added = defaultdict[tuple[str, str], Fraction](Fraction)

    def _limits(self, admitted: Admitted) -> Iterator[tuple[Unparsed, str, Fraction | None]]:
        """The limits that apply, each with the pod's amount, or None if it must say and does not."""
        for quota in self._quotas:
            if covers(quota.spec or {}, Scope.of(admitted.pod)):
                for key in (quota.spec or {}).get("hard") or ():
                    name = f"requests.{key}" if key in ("cpu", "memory") else key
                    if name in admitted.usage or name.partition(".")[2] in ("cpu", "memory"):
                        yield quota, key, admitted.usage.get(name)

    def refusal(self, admitted: Admitted) -> str | None:
        for quota, key, amount in self._limits(admitted):
            hard, counted = quota.spec["hard"][key], (quota.status or {}).get("used", {})
            used = stored_quantity(counted.get(key, "0")) + self._added[quota.key, key]
            if amount is None:
                return f"ResourceQuota {quota.key} makes every container give {key}"
            if amount and used + amount > stored_quantity(str(hard)):
                return f"ResourceQuota {quota.key}: {key}: the limit of {hard} leaves no room"
        return None

    def count(self, admitted: Admitted, pods: int) -> None:
        for quota, key, amount in self._limits(admitted):
            self._added[quota.key, key] += (amount or 0) * pods
