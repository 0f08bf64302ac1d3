"""A priority queue in whose order the use of each item's user has a say."""

import heapq
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_Entry = tuple[Any, Any, int, str, T]
"""The two parts of an item's key, a serial number, its user, and the item."""

_serials = itertools.count()


def _ascending(heap: list[Any]) -> Iterator[Any]:
    """Reads a heap in order, and only as far as it is asked to."""
    frontier = [(heap[0], 0)] if heap else []
    while frontier:
        entry, position = heapq.heappop(frontier)
        yield entry
        for child in range(2 * position + 1, min(2 * position + 3, len(heap))):
            heapq.heappush(frontier, (heap[child], child))


class ByUser(Generic[T]):
    """Items in the order of `front`, then of their users' use, and then of `back`.

    A change in a user's use moves all of that user's items at the cost of moving one. It is read
    when the user's first item changes, and on `reconsider`.
    """

    __slots__ = ("_entries", "_firsts", "_heaps", "_ranked", "_removed", "_use_of")

    def __init__(self, use_of: Callable[[str], int]) -> None:
        self._use_of = use_of
        self._entries: dict[T, _Entry[T]] = {}
        self._heaps: dict[str, list[_Entry[T]]] = {}
        """By user. The top of each is current, and the rest may have been removed."""
        self._removed = 0
        self._ranked: dict[str, tuple[Any, int, _Entry[T]]] = {}
        self._firsts: list[tuple[Any, int, _Entry[T]]] = []
        """A heap of what is, or was, in `_ranked`. Its top is current."""

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def users(self) -> Collection[str]:
        return self._heaps.keys()

    def user_of(self, item: T) -> str:
        return self._entries[item][3]

    def first(self) -> T:
        return self._firsts[0][2][4]

    def put(self, item: T, user: str, front: Any, back: Any) -> None:
        """Also for an item that is here already."""
        self.discard(item)
        self._entries[item] = entry = (front, back, next(_serials), user, item)
        heapq.heappush(heap := self._heaps.setdefault(user, []), entry)
        if heap[0] is entry:
            self.reconsider(user)

    def discard(self, item: T) -> None:
        if (entry := self._entries.pop(item, None)) is None:
            return
        if (heap := self._heaps[user := entry[3]])[0] is not entry:
            self._removed += 1
            if self._removed > len(self._entries):
                self._heaps = {
                    u: sorted(filter(self._is_current, h)) for u, h in self._heaps.items()
                }
                self._removed = 0
            return
        while heap and not self._is_current(heap[0]):
            heapq.heappop(heap)
        if not heap:
            del self._heaps[user], self._ranked[user]
        self.reconsider(user)

    def reconsider(self, user: str) -> None:
        firsts, ranked = self._firsts, self._ranked
        if heap := self._heaps.get(user):
            ranked[user] = (heap[0][0], self._use_of(user), heap[0])
            heapq.heappush(firsts, ranked[user])
        if len(firsts) > 2 * len(ranked):
            firsts[:] = ranked.values()
            heapq.heapify(firsts)
        while firsts and ranked.get(firsts[0][2][3]) is not firsts[0]:
            heapq.heappop(firsts)

    def _is_current(self, entry: _Entry[T]) -> bool:
        return self._entries.get(entry[4]) is entry

    def leading(self, count: int) -> list[T]:
        """All that can be among the first `count`, if each adds to its user's use as it goes.

        They are the first items of the first users, and those of one user come in order.
        """
        current = (found for found in _ascending(self._firsts) if self._is_ranked(found))
        items: list[T] = []
        for ahead, (_, _, top) in enumerate(itertools.islice(current, count)):
            own = filter(self._is_current, _ascending(self._heaps[top[3]]))
            items += (entry[4] for entry in itertools.islice(own, count - ahead))
        return items

    def _is_ranked(self, found: tuple[Any, int, _Entry[T]]) -> bool:
        return self._ranked.get(found[2][3]) is found
