"""Which GPUs, and which nodes, a demand cannot tell apart. What holds for one holds for all.

A selector on `index` or `uuid` has to be put to every GPU. Even then its answers sort the GPUs of a
model into a few kinds, and all further work is done once for each kind.
"""

import functools
import itertools
from collections.abc import Hashable, Mapping

from controller.scheduler.placement import offers, other_matching
from controller.scheduler.placement.demand import Demand, DeviceNeeds
from controller.scheduler.placement.node_state import GpuInfo, NodeState
from gpu_core import names
from gpu_core.api import devices
from gpu_core.api.share import MigPlacement
from gpu_core.cel import CelSelector
from gpu_core.runtime.steps import Steps

Views = Mapping[DeviceNeeds, tuple[GpuInfo, ...]]
"""For each DeviceNeeds that reads identity: a node's GPUs, each replaced by the first of its kind."""


class _Kinds:
    """The kinds of GPU in the eyes of one DeviceNeeds."""

    def __init__(self, needs: DeviceNeeds) -> None:
        self._needs = needs
        self._uuids = dict(needs.on_gpu.memory_mib_by_device + needs.on_mig.memory_mib_by_device)
        self._questions: dict[GpuInfo, list[tuple[CelSelector, MigPlacement | None]]] = {}
        self._first_seen: dict[Hashable, GpuInfo] = {}

    def _questions_for(self, model: GpuInfo) -> list[tuple[CelSelector, MigPlacement | None]]:
        """The selectors that read identity, each with the devices that can differ in its eyes."""
        selectors = self._needs.selectors
        leading = list(itertools.takewhile(lambda s: not s.reads_identity, selectors))
        questions = {}
        for placement in (None, *offers.judged_placements(model.gpu)):
            device = offers.device_of(model, placement)
            if all(selector.verdict(device) is True for selector in leading):
                for selector in filter(lambda s: s.reads_identity, selectors):
                    question = (selector, placement is None, selector.reading(device))
                    questions[question] = (selector, placement)
        return list(questions.values())

    def first_like(self, info: GpuInfo) -> GpuInfo:
        model = info.model
        if model not in self._questions:
            self._questions[model] = self._questions_for(model)
        answers: list[Hashable] = [model, info.gpu.uuid in self._uuids and info.gpu.uuid]
        if self._needs.own:
            answers.append(offers.is_own(self._needs.own, info))
        for selector, placement in self._questions[model]:
            answers.append(selector.verdict(offers.device_of(info, placement)))
        for tree in self._needs.trees:
            gpu = offers.device_of(info, None)
            answers += (tree.matches(gpu, mig_enabled=mode) for mode in (False, True))
        return self._first_seen.setdefault(tuple(answers), info)


_kinds_of = functools.lru_cache(maxsize=512)(_Kinds)


def views_of(demand: Demand, node: NodeState) -> Steps[Views]:
    views = {}
    if demand.others:
        yield from other_matching.look_at(demand.others, node.others.stock)
    for needs in demand.device_needs:
        if needs.reads_identity:
            kinds, gpus = _kinds_of(needs), []
            for info in node.gpus:
                gpus.append(kinds.first_like(info))
                yield
            views[needs] = tuple(gpus)
    return views


def gpus_for(needs: DeviceNeeds, node: NodeState, views: Views) -> tuple[GpuInfo, ...]:
    return views[needs] if needs.reads_identity else tuple(o.model for o in node.occupancies)


@functools.lru_cache(maxsize=32768)
def _pattern(gpus: tuple[GpuInfo, ...], attribute: str) -> tuple[int | None, ...]:
    """Which GPUs have the same value of an attribute of identity, whatever the values are."""
    name, numbers = attribute.removeprefix(f"{names.DRIVER}/"), dict[object, int]()
    values = (devices.identity_of(info.gpu, None).get(name) for info in gpus)
    return tuple(None if v is None else numbers.setdefault(v, len(numbers)) for v in values)


def of_gpus(demand: Demand, node: NodeState, views: Views) -> Hashable:
    """A key that is equal for two nodes only if the demand's requests fit on both or on neither."""
    if not views and not demand.constraints and not demand.others:
        return node.occupancies
    attributes = dict.fromkeys(constraint.attribute for constraint in demand.constraints)
    others = demand.others and other_matching.likeness(demand.others, node)
    patterns = (_pattern(node.gpus, name) for name in attributes)
    return node.occupancies, others, *views.values(), *patterns
