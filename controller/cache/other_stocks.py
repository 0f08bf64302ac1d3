"""What other drivers offer on each node, by kube-scheduler's rules for pools and taints."""

from collections.abc import Callable, Iterator

from controller.cache.other_slices import OtherSlice
from controller.cache.watches import Watches
from controller.scheduler.placement.other_state import NO_STOCK, OtherDevice, Stock
from gpu_core.cel import compile_selector
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass, Taint
from gpu_core.k8s.taints import BARRING_EFFECTS, DeviceTaintRule, RuleSelector


class OtherStocks:
    """Keeps each node's stock, and tells `on_change` of a node whose stock may have changed."""

    def __init__(self, watches: Watches, on_change: Callable[[str], None]) -> None:
        self._watches = watches
        self._on_change = on_change
        self._stocks: dict[str, Stock] = {}
        self._stale: set[str] = set()
        watches.other_slices.subscribe(self._on_slice)
        watches.taint_rules.subscribe(self._on_taint_rule)

    def _recheck(self, node: str) -> None:
        self._stale.update([node] if node in self._stocks else ())
        self._on_change(node)

    def _on_slice(self, old: OtherSlice | None, new: OtherSlice | None) -> None:
        for item in filter(None, (old, new)):
            for node in {item.spec.node_name, *self.nodes_of(item.spec.pool_key)} - {""}:
                self._recheck(node)

    def _on_taint_rule(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        if (old and old.spec) != (new and new.spec):
            for node in list(self._stocks):
                self._recheck(node)

    def nodes_of(self, pool_key: str) -> set[str]:
        return {item.spec.node_name for item in self._watches.other_slices_by_pool[pool_key]} - {""}

    def on_node(self, name: str) -> Stock:
        """The same object as before if nothing has changed, so that no pod is requeued."""
        if name in self._stale or name not in self._stocks:
            self._stale.discard(name)
            known, devices = self._stocks.pop(name, NO_STOCK), tuple(self._devices_on(name))
            if devices:
                self._stocks[name] = known if known.devices == devices else Stock(devices)
        return self._stocks.get(name, NO_STOCK)

    def _is_in_force(self, item: OtherSlice) -> bool:
        """Only a pool's latest generation counts, and only once all its slices are there."""
        pool, slices = item.spec.pool, self._watches.other_slices_by_pool[item.spec.pool_key]
        later = [
            s.spec.pool.generation for s in slices if s.spec.pool.generation >= pool.generation
        ]
        return later == [pool.generation] * min(pool.resource_slice_count, len(slices) + 1)

    def _devices_on(self, node: str) -> Iterator[OtherDevice]:
        slices = list(filter(self._is_in_force, self._watches.other_slices_by_node[node]))
        rules = list(self._watches.taint_rules.items.values()) if slices else []
        seen = set()
        for item in sorted(slices, key=lambda s: (s.spec.driver, s.spec.pool.name, s.key)):
            for device in item.spec.listed:
                if device.id not in seen:
                    seen.add(device.id)
                    more = tuple(_taint_of(rule) for rule in rules if self._falls_on(rule, device))
                    yield device._replace(taints=device.taints + more) if more else device

    def _falls_on(self, rule: DeviceTaintRule, device: OtherDevice) -> bool:
        selector = rule.spec.device_selector
        if selector is None or rule.spec.taint.effect not in BARRING_EFFECTS:
            return False
        named = zip((selector.driver, selector.pool, selector.device), device.id, strict=True)
        return all(name in (None, own) for name, own in named) and self._selects(selector, device)

    def _selects(self, selector: RuleSelector, device: OtherDevice) -> bool:
        name = selector.device_class_name
        device_class = DeviceClass() if name is None else self._watches.classes.get(name)
        try:
            return device_class is not None and all(
                compile_selector(s.cel.expression).verdict_on_other(device.description) is True
                for s in (*selector.selectors, *device_class.spec.selectors)
                if s.cel
            )
        except InputError:
            return False


def _taint_of(rule: DeviceTaintRule) -> Taint:
    taint = rule.spec.taint
    return Taint(key=taint.key, value=taint.value, effect=taint.effect)
