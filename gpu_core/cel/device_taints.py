"""Which DeviceTaintRules fall on which of a GPU's devices."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from gpu_core.api import devices
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.share import MigPlacement
from gpu_core.cel import compile_selector
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass, DeviceToleration
from gpu_core.k8s.taints import DeviceTaint, DeviceTaintRule, RuleSelector


@dataclass(frozen=True)
class GpuTaint:
    """A taint, and where on a GPU it falls."""

    taint: DeviceTaint
    placement: MigPlacement | None = None
    """The one MIG device that has it. A taint on the GPU itself covers all its devices."""

    def covers(self, placement: MigPlacement | None) -> bool:
        return self.placement in (None, placement)


class TaintRules:
    """The rules that can bar a device of this driver."""

    def __init__(
        self,
        rules: Iterable[DeviceTaintRule] = (),
        classes: Mapping[str, DeviceClass] | None = None,
    ) -> None:
        self._classes = classes or {}
        self._by_target: dict[
            tuple[str | None, str | None], list[tuple[RuleSelector, DeviceTaint]]
        ] = {}
        """By the node and the GPU that they name, where None is any."""
        self._taints: list[DeviceTaint] = []
        for rule in sorted(rules, key=lambda rule: rule.key):
            if selector := rule.barring_selector:
                gpu_name = selector.device and devices.gpu_name_of(selector.device)
                entry = (selector, rule.taint)
                self._by_target.setdefault((selector.pool, gpu_name), []).append(entry)
                self._taints.append(rule.taint)

    def tolerated(
        self, tolerations: Sequence[DeviceToleration], now: datetime
    ) -> frozenset[DeviceTaint]:
        if not tolerations:
            return frozenset()  # as for most requests, at no cost that grows with the rules
        return frozenset(taint for taint in self._taints if taint.tolerated_by(tolerations, now))

    def seconds_until_lapse(
        self, tolerations: Sequence[DeviceToleration], now: datetime
    ) -> float | None:
        """When `tolerated` next changes by itself."""
        limits = {t.toleration_seconds for t in tolerations if t.toleration_seconds is not None}
        ages = [taint.age_seconds(now) for taint in self._taints] if limits else []
        return min((limit - age for limit in limits for age in ages if limit > age), default=None)

    def on_gpu(self, node: str, inventory: Inventory, gpu: Gpu) -> tuple[GpuTaint, ...]:
        targets = ((None, None), (node, None), (None, gpu.name), (node, gpu.name))
        found: list[GpuTaint] = []
        for selector, taint in (e for target in targets for e in self._by_target.get(target, ())):
            if self._selects(selector, inventory, gpu, None):
                found.append(GpuTaint(taint))
            else:
                found += (
                    GpuTaint(taint, placement)
                    for placement in devices.placements(gpu)
                    if self._selects(selector, inventory, gpu, placement)
                )
        return tuple(found)

    def _selects(
        self, selector: RuleSelector, inventory: Inventory, gpu: Gpu, placement: MigPlacement | None
    ) -> bool:
        if selector.device not in (None, devices.device_name(gpu, placement)):
            return False
        expressions = selector.selectors
        if selector.device_class_name is not None:
            device_class = self._classes.get(selector.device_class_name)
            if device_class is None:
                return False
            expressions += device_class.spec.selectors
        if not expressions:
            return True
        device = devices.device_for(inventory, gpu, placement, allocator="scheduler")
        try:
            return all(
                compile_selector(e.cel.expression).matches(device) for e in expressions if e.cel
            )
        except InputError:
            return False  # as in Kubernetes, a selector that fails taints nothing
