"""Pods that do not fit, in lines by what they ask for.

When room appears only the head of each line is tried: if it does not fit, nor does the rest.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from controller.placement.explain import waiting_can_help
from dra_driver.kube.queue import Rank


@dataclass(frozen=True)
class _Ticket:
    line: Hashable
    reason: str


def _is_news(old_reason: str, new_reason: str) -> bool:
    """Kinds of shortage alternate as pods come and go, which is not worth a write to each pod."""
    both_shortages = waiting_can_help(old_reason) and waiting_can_help(new_reason)
    return old_reason != new_reason and not both_shortages


class PendingQueue:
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
        before = self._tickets.get(key)
        if before is None or before.line != line:
            self.leave(key)
        elif _is_news(before.reason, reason):
            self._tell_the_rest(key, _Ticket(line, reason))
        self._tickets[key] = _Ticket(line, reason)
        self._lines.setdefault(line, {})[key] = rank
        if sociable:
            self._sociable.add(key)

    def _tell_the_rest(self, key: str, ticket: _Ticket) -> None:
        """Wakes the line's other pods, which would go on showing a reason that is no longer true."""
        for other in self._lines[ticket.line]:
            if other != key and self._tickets[other] != ticket:
                self._tickets[other] = ticket
                self._enqueue(other)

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
