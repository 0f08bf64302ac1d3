"""Keeps each class's head in step with its users' turns.

Pods of different users share a class, so a tenant that invents users makes no more attempts.
"""

from controller.scheduler.events import UserChanged
from controller.scheduler.queue.active import ActiveQueue
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.quota.users import Home
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Workload
from gpu_core.runtime.steps import Steps, batches


class Heads:
    """Tells classes who their members' users are, and knows those that have more than one."""

    def __init__(self, state: ClusterState, active: ActiveQueue) -> None:
        self._state = state
        self._active = active
        self._homes: dict[EquivalenceClass, Home] = {}
        """What the users of each class were told by. One with an owner has only one turn."""
        self._shared: dict[str, dict[EquivalenceClass, None]] = {}
        """By user, the classes that it has shared with another since it came."""

    def use_of(self, namespace: str, user: str) -> int:
        return self._state.users.use_of(self._state.teams.of(namespace).name, user)

    def add(self, eq_class: EquivalenceClass, workload: Workload) -> None:
        if eq_class.owner:
            eq_class.add(workload)
            return
        if eq_class not in self._homes:
            self._homes[eq_class] = Home.of(self._state.teams, eq_class.namespace)
        eq_class.add(workload, user := self._homes[eq_class].user_of(workload.labels))
        self._follow(eq_class, user)

    def _follow(self, eq_class: EquivalenceClass, newest: str) -> None:
        if (count := len(users := eq_class.line.users)) > 1:
            for user in list(users) if count == 2 else [newest]:
                if eq_class not in (classes := self._shared.setdefault(user, {})):
                    classes[eq_class] = None
                    eq_class.line.reconsider(user)

    def _unfollow(self, eq_class: EquivalenceClass, user: str) -> None:
        if user not in eq_class.line.users and (classes := self._shared.get(user)):
            classes.pop(eq_class, None)
            if not classes:
                del self._shared[user]

    def remove(self, eq_class: EquivalenceClass, key: str) -> None:
        user = eq_class.line.user_of(key)
        eq_class.remove(key)
        self._unfollow(eq_class, user)
        if not eq_class.members:
            self._homes.pop(eq_class, None)

    def depend_on(self, change: UserChanged) -> bool:
        return change.user in self._shared

    def on_user(self, user: str) -> Steps[None]:
        for batch in batches(self._shared.get(user, ())):
            for eq_class in (found for found in batch if found.members):
                before = eq_class.head
                eq_class.line.reconsider(user)
                if eq_class.head is not before and eq_class in self._active:
                    self._active.add(eq_class)
            yield

    def on_budgets(self) -> Steps[None]:
        """A namespace may have another team, or its team another `userLabel`."""
        for batch in batches(self._homes.items(), 512):
            for eq_class, before in batch:
                home = Home.of(self._state.teams, eq_class.namespace)
                if home != before and eq_class.members:
                    self._homes[eq_class] = home
                    yield from self._tell_again(eq_class, home)
            yield

    def _tell_again(self, eq_class: EquivalenceClass, home: Home) -> Steps[None]:
        line = eq_class.line
        for batch in batches(eq_class.members):
            for workload in filter(None, map(eq_class.members.get, batch)):
                before, user = line.user_of(workload.key), home.user_of(workload.labels)
                eq_class.line_up(workload, user)
                line.reconsider(user)
                self._unfollow(eq_class, before)
                self._follow(eq_class, user)
            yield
