"""Which of a claim's requests are for our devices."""

from collections.abc import Iterable

from controller.cache.snapshot_keeper import SnapshotKeeper, hardware_of, placement_inputs
from controller.cache.watches import Watches
from controller.scheduler.placement import offers, resolve
from controller.scheduler.placement.node_state import GpuInfo
from gpu_core import names
from gpu_core.api import devices
from gpu_core.api.inventory import GpuNode
from gpu_core.api.share import MigPlacement
from gpu_core.cel import CelSelector
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, DeviceSelector, ExactRequest, Node, name_driver
from gpu_core.runtime.steps import Steps

_MAX_REMEMBERED = 256


class Ownership:
    """Tells our claims from others'. Claims name no driver, so it goes by their classes and selectors."""

    def __init__(self, watches: Watches, keeper: SnapshotKeeper) -> None:
        self._watches = watches
        self._keeper = keeper
        self._verdicts: dict[tuple[CelSelector, ...], bool] = {}
        watches.nodes.subscribe(self._on_node)
        watches.gpu_nodes.subscribe(self._on_gpu_node)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if placement_inputs(old) != placement_inputs(new):
            self._forget()

    def _on_gpu_node(self, old: GpuNode | None, new: GpuNode | None) -> None:
        if hardware_of(old) != hardware_of(new):
            self._forget()

    def _forget(self) -> None:
        # A new dict, so that a search which is under way notes its verdict in the old one.
        self._verdicts = {}

    def _search(self, selectors: tuple[CelSelector, ...]) -> Steps[bool]:
        """Asks each model first, which settles it for nearly every other driver's class."""
        yield from self._keeper.refresh()
        snapshot, by_model = self._keeper.snapshot, dict[GpuInfo, list[MigPlacement | None]]()
        of_model = [selector for selector in selectors if not selector.reads_identity]
        for model in snapshot.models():
            for placement in (None, *devices.placements(model.gpu)):
                if all(s.verdict(offers.device_of(model, placement)) is True for s in of_model):
                    by_model.setdefault(model, []).append(placement)
                yield
        if not by_model:
            return False
        for info in (info for node in snapshot.nodes() for info in node.gpus):
            for placement in by_model.get(info.model, ()):
                if all(s.verdict(offers.device_of(info, placement)) is True for s in selectors):
                    return True
                yield
        return False

    def _select_a_device(self, given: Iterable[DeviceSelector]) -> Steps[bool]:
        selectors = yield from resolve.compiled(given)
        if len(self._verdicts) > _MAX_REMEMBERED:
            self._forget()
        verdicts = self._verdicts
        if selectors not in verdicts:
            verdicts[selectors] = yield from self._search(selectors)
        return verdicts[selectors]

    def _request_is_ours(self, exact: ExactRequest) -> Steps[bool]:
        device_class = self._watches.classes.get(exact.device_class_name)
        if device_class is None:
            return exact.device_class_name in names.OWN_CLASSES
        of_class = device_class.spec.selectors
        if name_driver(of_class, names.DRIVER):
            return True
        try:
            # The class alone first, so that what a tenant wrote for other devices is never run.
            if not (yield from self._select_a_device(of_class)):
                return False
            return (yield from self._select_a_device((*of_class, *exact.selectors)))
        except InputError:
            return name_driver(exact.selectors, names.DRIVER)

    def ours_in(self, claim: Claim) -> Steps[set[str]]:
        """The names of the claim's requests and alternatives that are for our devices."""
        if allocation := claim.status.allocation:
            others = (r for r in allocation.devices.results if r.driver != names.DRIVER)
            theirs = {result.request.partition("/")[0] for result in others}
            ours = claim.options() if claim.results_of(names.DRIVER) else ()
            return {name for name in ours if name.partition("/")[0] not in theirs}
        found = set()
        for name, exact in claim.options().items():
            if (yield from self._request_is_ours(exact)):
                found.add(name)
        return found
