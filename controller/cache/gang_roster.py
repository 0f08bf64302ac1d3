"""One gang's pods, counted as they change, so that no question has to go through them all."""

import enum
import itertools
from collections import Counter
from typing import NamedTuple, TypeVar

from gpu_core.api import gangs
from gpu_core.api.topology import Topology

# Members rarely differ in this at all, and each one that does is read for every replacement.
_MAX_TOPOLOGIES = 4
T = TypeVar("T")


class Role(enum.Enum):
    """What a pod is to its gang at present."""

    RUNNING = enum.auto()
    WAITING = enum.auto()
    WITHOUT_GPUS = enum.auto()
    OTHER = enum.auto()
    """It is leaving, or could not start whatever room there was."""


class Entry(NamedTuple):
    """One pod in a roster."""

    role: Role
    size: int | None = None
    """As its annotation gives it."""
    request: int | None = None
    """Equal for pods whose claims ask for the same. None while it lacks one."""
    started_with: int = 0
    """For a pod that we started in this gang: how many pods the gang began with."""
    is_member: bool = True
    """False for such a pod whose labels have since been changed. It has left no gap."""
    topology: Topology = Topology()
    """What it asks for the whole gang."""


class Terms(NamedTuple):
    """All that every waiting member depends on."""

    has_started: bool = False
    sizes: tuple[int, ...] = ()
    """Those that the running members give. Two are enough to show that they differ."""
    without_gpus: int = 0
    """Until it has started: the pods that count towards its size, and need no GPU."""
    topologies: tuple[Topology, ...] = ()
    """Those that the running members ask for."""


def _count(counter: Counter[T], value: T, change: int) -> None:
    counter[value] += change
    if not counter[value]:
        del counter[value]


class Roster:
    """Says whether the gang runs, and which waiting pods replace members that it has lost.

    Labels and annotations are a tenant's to edit, so a gap is measured against the number of pods
    that we started together. It is filled by one pod, which asks for what some member has had.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.running: dict[str, None] = {}
        self.replacements: dict[str, None] = {}
        self._present = self._without_gpus = 0
        self._sizes: Counter[int] = Counter()
        self._started_with: Counter[int] = Counter()
        self._topologies: Counter[Topology] = Counter()
        self._requests_had: dict[int | None, None] = {}
        self._waiting: dict[int | None, dict[str, None]] = {}
        """By request, those that are not replacements."""

    @property
    def terms(self) -> Terms:
        if self.running:
            sizes = tuple(sorted(itertools.islice(self._sizes, 2)))
            topologies = tuple(itertools.islice(self._topologies, _MAX_TOPOLOGIES))
            return Terms(True, sizes, topologies=topologies)
        return Terms(without_gpus=min(self._without_gpus, gangs.MAX_SIZE))

    @property
    def started_with(self) -> int:
        """0 unless a pod still runs that we started in the whole gang, or added to it."""
        return max(self._started_with, default=0)

    def put(self, key: str, entry: Entry | None) -> list[str]:
        """Notes what a pod now is. Returns those that have become replacements, or ceased to be."""
        if (old := self.entries.pop(key, None)) is not None:
            self._tally(old, -1)
            self.running.pop(key, None)
            self.replacements.pop(key, None)
            self._stop_waiting(key, old.request)
        if entry is not None:
            self.entries[key] = entry
            self._tally(entry, 1)
            if entry.role is Role.RUNNING and entry.is_member:
                self.running[key] = None
            elif entry.role is Role.WAITING:
                self._waiting.setdefault(entry.request, {})[key] = None
        if not self._started_with:
            self._requests_had.clear()
        return self._fill_gaps()

    def _tally(self, entry: Entry, change: int) -> None:
        if entry.role is Role.WITHOUT_GPUS:
            self._without_gpus += change
        if entry.role is not Role.RUNNING:
            return
        self._present += change
        if entry.size:
            _count(self._sizes, entry.size, change)
        if entry.topology:
            _count(self._topologies, entry.topology, change)
        if entry.started_with:
            _count(self._started_with, entry.started_with, change)
            if entry.request is not None and len(self._requests_had) < gangs.MAX_SIZE:
                self._requests_had[entry.request] = None

    def _stop_waiting(self, key: str, request: int | None) -> None:
        if key in (alike := self._waiting.get(request, {})):
            del alike[key]
            if not alike:
                del self._waiting[request]

    def _fill_gaps(self) -> list[str]:
        gaps = max(0, self.started_with - self._present) if self.running else 0
        changed = []
        while len(self.replacements) > gaps:
            key, _ = self.replacements.popitem()
            self._waiting.setdefault(self.entries[key].request, {})[key] = None
            changed.append(key)
        for request in self._requests_had if len(self.replacements) < gaps else ():
            while request in self._waiting and len(self.replacements) < gaps:
                key = next(iter(self._waiting[request]))
                self._stop_waiting(key, request)
                self.replacements[key] = None
                changed.append(key)
        return changed
