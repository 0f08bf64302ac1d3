"""Pods that do not fit, in lines by what they ask for.

When room appears only the head of each line is tried: if it does not fit, nor does the rest.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from dra_driver.kube.queue import Rank


@dataclass(frozen=True)
class _Ticket:
    line: Hashable
    reason: str


class WaitingRoom:
    def __init__(self, enqueue: Callable[[str], None]) -> None:
        self._enqueue = enqueue
        self._tickets: dict[str, _Ticket] = {}
        self._lines: dict[Hashable, dict[str, Rank]] = {}
        self._sociable: set[str] = set()
        self._blocked: set[str] = set()

    def wait_for_room(
        self, key: str, rank: Rank, line: Hashable, reason: str, *, sociable: bool
    ) -> None:
        """A sociable pod's fit depends on other pods, so it stands in a line of its own."""
        line = key if sociable else line
        if key not in self._tickets or self._tickets[key].line != line:
            self.leave(key)
        self._tickets[key] = _Ticket(line, reason)
        self._lines.setdefault(line, {})[key] = rank
        if sociable:
            self._sociable.add(key)

    def wait_for_objects(self, key: str, reason: str) -> None:
        """For a pod that no amount of room would help."""
        self.leave(key)
        self._tickets[key] = _Ticket(None, reason)
        self._blocked.add(key)

    def leave(self, key: str) -> None:
        """The next in line is tried, since what let this pod go may let that one go too."""
        ticket = self._tickets.pop(key, None)
        self._sociable.discard(key)
        self._blocked.discard(key)
        if ticket and (line := self._lines.get(ticket.line)):
            del line[key]
            if line:
                self._enqueue(min(line, key=line.__getitem__))
            else:
                del self._lines[ticket.line]

    def room_appeared(self) -> None:
        for line in self._lines.values():
            self._enqueue(min(line, key=line.__getitem__))

    def pod_arrived(self) -> None:
        for key in self._sociable:
            self._enqueue(key)

    def objects_changed(self, namespace: str = "") -> None:
        for key in self._tickets:
            if not namespace or key.startswith(f"{namespace}/"):
                self._enqueue(key)

    def hardware_changed(self) -> None:
        for key in self._blocked:
            self._enqueue(key)

    def reasons(self) -> Counter[str]:
        return Counter(ticket.reason for ticket in self._tickets.values())
