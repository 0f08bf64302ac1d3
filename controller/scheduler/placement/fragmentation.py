"""The default scoring: leave free room in the shapes that future pods are likely to want.

It follows fragmentation gradient descent (Weng et al., USENIX ATC 2023), with four changes. The
mix of requests is learnt as pods arrive, GPUs stranded by a shortage of CPU or RAM count as
fragments too, and near-ties go to the fullest GPU. And a GPU in use always comes before an idle
one: the descent alone puts off the share that leaves a remainder, and so opens GPU after GPU.
"""

import bisect
import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from controller.scheduler.placement import offers
from controller.scheduler.placement.demand import Demand, DeviceNeeds
from controller.scheduler.placement.node_state import GpuInfo, NodeState, Occupancy, occupancy_of
from controller.scheduler.placement.scoring import Score
from gpu_core.api.share import MigPlacement, Role
from gpu_core.booking import Refusal, mig
from gpu_core.k8s.model import InputError

_COVERAGE = 0.99
_MAX_KINDS = 64
_MEMORY_PODS = 20_000
_STRANDED_WEIGHT = 0.6
_STEPS_PER_GPU = 50
# The mix is consulted for every pod, so a costly selector in it would slow them all.
_MAX_SELECTOR_COST = 20_000
_MAX_CACHED = 50_000


@dataclass(frozen=True)
class _Kind:
    """Requests that the mix counts together. `needs` is None for a pod with no GPU."""

    needs: DeviceNeeds | None
    count: int
    cpu_milli: int


@dataclass(frozen=True, slots=True)
class _Worth:
    """What one GPU's free room is worth to the mix."""

    free: float
    to_singles: list[float]
    """Summed over the kinds that take one device, by the node's level of free CPU."""
    to_multiples: frozenset[int]
    """The positions of the kinds of several devices that could take one of theirs here."""


def _usable(needs: DeviceNeeds, occupancy: Occupancy) -> float:
    """The part of a GPU that pods of one kind could still use."""
    try:
        moves = offers.moves(needs, occupancy.model, occupancy)
    except InputError:
        return 0.0
    if isinstance(moves, Refusal):
        return 0.0
    if moves[0][0].mig is None:
        return 1 - occupancy.load
    apart: list[MigPlacement] = []
    for share, _ in moves:
        if share.mig and not any(map(share.mig.overlaps, apart)):
            apart.append(share.mig)
    in_instances = sum(p.size for p in apart) / mig.slice_count(occupancy.model.gpu)
    return min(1 - occupancy.load, in_instances)


class _Stranding:
    """How many GPUs a shortage of CPU, or of RAM, would strand, given what each kind takes of both."""

    def __init__(self, weighted_ratios: list[tuple[float, float]]) -> None:
        rising = sorted(weighted_ratios)
        self._ratios = [ratio for ratio, _ in rising]
        self._weights = [0.0, *itertools.accumulate(weight for _, weight in rising)]
        self._moments = [0.0, *itertools.accumulate(ratio * weight for ratio, weight in rising)]

    def stranded(self, free_gpus: float, free: int) -> float:
        """The GPUs that would be left once the resource ran out, averaged over the kinds."""
        starved = bisect.bisect(self._ratios, free_gpus / max(1, free))
        return free_gpus * self._weights[starved] - max(0, free) * self._moments[starved]


class _Mix:
    """The commonest kinds of request, each weighted by how often it has come."""

    def __init__(self, counts: Counter[_Kind], ram: Counter[_Kind]) -> None:
        common, covered = [], 0
        for kind, count in counts.most_common(_MAX_KINDS):
            if covered < _COVERAGE * counts.total():
                common.append((kind, count))
                covered += count
        weighted = sorted(
            ((k, n / covered) for k, n in common if k.needs), key=lambda e: e[0].cpu_milli
        )
        self._cpu_levels = sorted({kind.cpu_milli for kind, _ in weighted})
        self._singles = [(kind, weight) for kind, weight in weighted if kind.count == 1]
        self._multiples = [(kind, weight) for kind, weight in weighted if kind.count > 1]
        self._weighted = weighted
        self._worths: dict[Occupancy, _Worth] = {}
        self._multiple_worths: dict[tuple[int, tuple[frozenset[int], ...]], float] = {}
        self._ram = {kind: ram[kind] / counts[kind] for kind, _ in weighted}
        self._by_model: dict[GpuInfo, tuple[_Stranding, _Stranding]] = {}

    def _worth(self, occupancy: Occupancy) -> _Worth:
        if len(self._worths) + len(self._multiple_worths) > _MAX_CACHED:
            self._worths.clear()
            self._multiple_worths.clear()
        by_level = [0.0] * (len(self._cpu_levels) + 1)
        for kind, weight in self._singles:
            assert kind.needs
            level = bisect.bisect(self._cpu_levels, kind.cpu_milli)
            by_level[level] += weight * _usable(kind.needs, occupancy)
        fits = frozenset(
            position
            for position, (kind, _) in enumerate(self._multiples)
            if kind.needs and _usable(kind.needs, occupancy)
        )
        worth = self._worths[occupancy] = _Worth(
            1 - occupancy.load, list(itertools.accumulate(by_level)), fits
        )
        return worth

    def _worth_to_multiples(self, level: int, fits: tuple[frozenset[int], ...]) -> float:
        total = 0.0
        for position, (kind, weight) in enumerate(self._multiples):
            gpus = sum(position in on_gpu for on_gpu in fits)
            if gpus >= kind.count and bisect.bisect(self._cpu_levels, kind.cpu_milli) <= level:
                total += weight * gpus
        self._multiple_worths[level, fits] = total
        return total

    def _strandings(self, model: GpuInfo) -> tuple[_Stranding, _Stranding]:
        """What a shortage of CPU, and one of RAM, would strand of this model of GPU."""
        idle, takes = occupancy_of(model, ()), []
        total = sum(weight for _, weight in self._weighted)
        for kind, weight in self._weighted:
            if kind.needs and _usable(kind.needs, idle):
                moves = offers.moves(kind.needs, model, idle)
                assert not isinstance(moves, Refusal)
                takes.append((kind, moves[0][1].load * kind.count, weight / total))
        cpu = [(gpus / k.cpu_milli, weight) for k, gpus, weight in takes if k.cpu_milli]
        ram = [(gpus / self._ram[k], weight) for k, gpus, weight in takes if self._ram[k]]
        found = self._by_model[model] = (_Stranding(cpu), _Stranding(ram))
        return found

    def fragments(
        self, occupancies: Sequence[Occupancy], free_cpu: int, free_ram: int
    ) -> tuple[float, float]:
        """The node's free room that the mix cannot use, and all its free room, in GPUs."""
        if not occupancies:
            return 0.0, 0.0
        level, known = bisect.bisect(self._cpu_levels, free_cpu), self._worths
        free = usable = 0.0
        fits = []
        for occupancy in occupancies:
            worth = known.get(occupancy) or self._worth(occupancy)
            free += worth.free
            usable += worth.to_singles[level]
            fits.append(worth.to_multiples)
        key = (level, tuple(fits))
        multiples = self._multiple_worths.get(key)
        usable += self._worth_to_multiples(*key) if multiples is None else multiples
        model = occupancies[0].model
        cpu, ram = self._by_model.get(model) or self._strandings(model)
        stranded = max(cpu.stranded(free, free_cpu), ram.stranded(free, free_ram))
        return free - usable + _STRANDED_WEIGHT * stranded, free


def _belongs_in_the_mix(needs: DeviceNeeds) -> bool:
    is_cheap = needs.selector_cost <= _MAX_SELECTOR_COST
    return is_cheap and needs.role is Role.USE and not needs.reads_identity


def _opening(before: Occupancy) -> int:
    """0 for a GPU in use, and 1 for an empty one. Last comes one that suspended pods may want back."""
    if not before.shares:
        return 1
    return 2 if not before.load and all(s.role is Role.SUSPENDED for s in before.shares) else 0


class Fragmentation:
    """The default scorer. It learns the mix anew each time that it has seen half as many pods again."""

    def __init__(self) -> None:
        self.epoch = 0
        self._counts: Counter[_Kind] = Counter()
        self._ram: Counter[_Kind] = Counter()
        self._seen = 0
        self._refresh_at = 1
        self._mix = _Mix(self._counts, self._ram)
        self._before: tuple[NodeState | None, float] = (None, 0.0)

    def observe(self, demand: Demand) -> None:
        options = [request.options[0] for request in demand.requests]
        for option in options:
            if _belongs_in_the_mix(needs := option.needs):
                needs = dataclasses.replace(needs, family=None) if needs.family else needs
                kind = _Kind(needs, option.count or 1, demand.node.cpu_milli)
                self._counts[kind] += 1
                self._ram[kind] += demand.node.ram_bytes
        if not options:
            self._counts[_Kind(None, 0, demand.node.cpu_milli)] += 1
        self._seen += 1
        if self._seen >= self._refresh_at:
            self._refresh()

    def _refresh(self) -> None:
        if self._seen > _MEMORY_PODS:
            # Halving lets the mix follow a workload that changes, and bounds the table.
            self._counts = +Counter({kind: count // 2 for kind, count in self._counts.items()})
            self._ram = Counter({kind: self._ram[kind] // 2 for kind in self._counts})
            self._seen //= 2
        self._refresh_at = self._seen + self._seen // 2 + 1
        self._mix = _Mix(self._counts, self._ram)
        self._before = (None, 0.0)
        self.epoch += 1

    def score(
        self, node: NodeState, demand: Demand, after: Sequence[Occupancy], touched: int
    ) -> Score:
        """In order: opens a GPU, adds fragments, GPU's emptiness, GPU's size, node's free room."""
        cpu, ram, needs = node.free.get("cpu", 0), node.free.get("memory", 0), demand.node
        if self._before[0] is not node:
            self._before = (node, self._mix.fragments(node.occupancies, cpu, ram)[0])
        fragments, free = self._mix.fragments(after, cpu - needs.cpu_milli, ram - needs.ram_bytes)
        gain = (self._before[1] - fragments) * _STEPS_PER_GPU + 1e-6
        if not demand.requests:
            return -(gain // 1), round(free, 6)
        used, opens_a_gpu = after[touched], _opening(node.occupancies[touched])
        tie_breaks = (-round(used.load, 6), used.model.gpu.memory_mib or 0, round(free, 6))
        return opens_a_gpu, -(gain // 1), *tie_breaks
