"""What one budget's guarantee covers of some use, and so what of that is borrowed.

GPUs that are guaranteed by type cover use of that type only. Guaranteed memory covers the rest, but
of a type that anyone is guaranteed no more than is spare, since the others have been paid for.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost, Option
from controller.scheduler.quota.extents import Extent
from gpu_core.api.budget import PARTS_PER_GPU

_NOTHING = Extent()


class _Split(NamedTuple):
    """Some use, without what the GPUs that are guaranteed by type cover."""

    on_memory: Mapping[str, Extent]
    """By type: what guaranteed memory may cover."""
    uncovered: Mapping[str, Extent]
    """By type: what it may not."""
    memory: Extent
    """All of `on_memory`, in bytes."""


@dataclass(frozen=True, slots=True)
class Guarantee:
    """One budget's, in the cluster as it is. GPUs are in millionths, and memory in bytes."""

    memory: int = 0
    gpus: Mapping[str, int] = field(default_factory=dict)
    spare: Mapping[str, int] = field(default_factory=dict)
    """For each type that any budget is guaranteed: the most of it that this memory may cover."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The memory of one GPU of each type."""

    def __bool__(self) -> bool:
        return self.memory > 0 or bool(self.gpus)

    @property
    def in_bytes(self) -> int:
        """Its memory, with that of its GPUs by type."""
        return self.memory + sum(self._bytes(name, parts) for name, parts in self.gpus.items())

    def has_room(self, used: Cost, cost: Cost = FREE) -> bool:
        """Whether `cost` is within it, on top of `used`. What is borrowed of other types is no bar."""
        if not self.spare:
            return self.memory > 0 and (used + cost).against(self.memory) <= self.memory
        if not self:
            return False
        used = self._decided(FREE, used)
        cost = self._decided(used, cost)
        total, split = used + cost, self._split(used + cost)
        if cost.gpus:
            return not self._borrowed_types(split).intersection(cost.gpus)
        # Nothing is known of the cost, which gets the benefit of the doubt.
        has_memory = self.memory > 0 and split.memory.against(self.memory) <= self.memory
        return has_memory or any(not total.extent(t).beyond(n) for t, n in self.gpus.items())

    def covers(self, used: Cost, types: Collection[str] = ()) -> bool:
        """Whether nothing is borrowed, of these types if any are given."""
        return bool(self) and not self.lends(used, types)

    def lends(self, used: Cost, types: Collection[str] = ()) -> bool:
        """Whether some is borrowed, of one of these types if any are given."""
        if not self.spare:
            return used.against(self.memory) > self.memory
        borrowed = self.borrowed_types(used)
        return not borrowed.isdisjoint(types) if types else bool(borrowed)

    def borrowed_types(self, used: Cost) -> set[str]:
        return self._borrowed_types(self._split(self._decided(FREE, used))) if self else used.types

    def borrowed(self, used: Cost) -> int:
        """In bytes."""
        if not self.spare or not self:
            return max(0, used.against(self.memory) - self.memory)
        split = self._split(self._decided(FREE, used))
        uncovered = (self._in_bytes(t, extent).in_full for t, extent in split.uncovered.items())
        return sum(uncovered) + split.memory.beyond(self.memory).in_full

    def borrowed_gpus(self, used: Cost) -> dict[str, int]:
        """Of the types that anyone is guaranteed: the most that could be taken, by type."""
        split = self._split(self._decided(FREE, used))
        over, found = split.memory.beyond(self.memory).in_full, {}
        for name in self._borrowed_types(split) & self.spare.keys():
            on_memory = min(split.on_memory.get(name, _NOTHING).in_full, self._in_parts(name, over))
            found[name] = split.uncovered.get(name, _NOTHING).in_full + on_memory
        return dict(sorted(found.items()))

    def borrowed_part(self, used: Cost, name: str) -> float:
        """How much of the use of one type is borrowed, from 0 to 1. Memory covers all types evenly."""
        if not self:
            return 1
        split = self._split(used)
        beyond_memory = split.memory.beyond(self.memory).in_full / max(1, split.memory.in_full)
        on_memory = split.on_memory.get(name, _NOTHING).in_full * beyond_memory
        borrowed = split.uncovered.get(name, _NOTHING).in_full + on_memory
        return min(1, borrowed / max(1, used.extent(name).in_full))

    def falls_short(self, used: Cost, types: Collection[str] = ()) -> bool:
        """Whether it would cover more, of one of these types if any are given."""
        if not self.spare:
            return used.against(self.memory) < self.memory
        used = self._decided(FREE, used)
        split = self._split(used)
        has_memory = split.memory.against(self.memory) < self.memory
        for name in types or self.sizes:
            of_type, own = used.extent(name), self.gpus.get(name, 0)
            is_spare = name not in self.spare or of_type.in_full < own + self.spare[name]
            if of_type.against(own) < own or (has_memory and is_spare):
                return True
        return False

    def has_room_of(self, name: str, used: Cost, cost: Cost) -> bool:
        """Whether its GPUs of one type cover what `cost` has of that, on top of `used`."""
        own = self.gpus.get(name, 0)
        return own > 0 and not self._decided(FREE, used + cost).extent(name).beyond(own)

    def on_memory(self, used: Cost, name: str) -> int:
        """How much of this type it could keep by its memory."""
        extent = used.extent(name).beyond(self.gpus.get(name, 0))
        kept = extent.in_full - extent.beyond(self._in_parts(name, self.memory)).in_full
        return min(kept, self.spare.get(name, kept))

    def covered(self, used: Cost) -> Cost:
        """Roughly the part of some use that is within it."""
        used = self._decided(FREE, used)
        if not self.lends(used):
            return used
        found, memory, split = FREE, self.memory, self._split(used)
        for name in sorted(used.gpus):
            by_memory = min(
                split.on_memory.get(name, _NOTHING).in_full, self._in_parts(name, memory)
            )
            memory -= self._bytes(name, by_memory)
            if parts := by_memory + min(used.extent(name).in_full, self.gpus.get(name, 0)):
                found += Cost(self._bytes(name, parts), {name: parts})
        return found

    def _bytes(self, name: str, parts: int) -> int:
        return parts * self.sizes.get(name, 0) // PARTS_PER_GPU

    def _in_parts(self, name: str, memory: int) -> int:
        return memory * PARTS_PER_GPU // size if (size := self.sizes.get(name)) else 0

    def _in_bytes(self, name: str, extent: Extent) -> Extent:
        return Extent(*(self._bytes(name, parts) for parts in extent))

    def _split(self, used: Cost) -> _Split:
        on_memory, uncovered, memory = {}, {}, _NOTHING
        for name in used.types:
            extent = used.extent(name).beyond(self.gpus.get(name, 0))
            if name in self.spare and (over := extent.strictly_beyond(self.spare[name])):
                uncovered[name], extent = over, extent.minus(over)
            if extent:
                on_memory[name] = extent
                memory = memory.plus(self._in_bytes(name, extent))
        # `sizes` has the largest GPU of each type, and a type may have smaller ones.
        if (nominal := sum(self._bytes(name, n) for name, n in used.gpus.items())) > used.memory:
            memory = Extent(*(amount * used.memory // nominal for amount in memory))
        return _Split(on_memory, uncovered, memory)

    def _borrowed_types(self, split: _Split) -> set[str]:
        is_over = not self.memory or split.memory.against(self.memory) > self.memory
        return {*split.uncovered, *(split.on_memory if is_over else ())}

    def _decided(self, used: Cost, cost: Cost) -> Cost:
        """The cost with each request that could have several types on those that suit it best."""
        if not cost.undecided:
            return cost
        decided = costs.without_undecided(cost)
        for request in sorted(cost.undecided, key=lambda request: len(request.options)):
            decided += self._best(used + decided, request.options, cost.undecided[request])
        return decided

    def _best(self, used: Cost, options: tuple[Option, ...], count: int) -> Cost:
        """Its own types first, and then the smallest GPUs."""
        found = FREE
        for has_memory in (False, True):
            for option in options:
                name = option.gpu_type
                most = self.gpus.get(name, 0) + (self.spare.get(name, 0) if has_memory else 0)
                room = most - (used + found).extent(name).in_full
                is_free_for_all = has_memory and name not in self.spare
                if taken := count if is_free_for_all else min(count, option.fit_in(room)):
                    found, count = found + option.times(taken), count - taken
        return found + options[0].times(count) if count else found
