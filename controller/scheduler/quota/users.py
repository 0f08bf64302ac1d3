"""Who a pod's user is, and how much each of a team's users has."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from controller.scheduler.events import BookingsChanged, BudgetsChanged, PodMoved, UserChanged
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.pod_rules import Labels
from controller.scheduler.quota import costs
from controller.scheduler.quota.teams import Team, Teams
from controller.scheduler.snapshot import Snapshot


def label_of(team: Team) -> str:
    """The `userLabel` of the team, or else of the nearest one above it that has one."""
    return team.user_label or (label_of(team.above) if team.above else "")


def of_namespace(namespace: str) -> str:
    """The user of the pods without the label. No label can have such a name."""
    return f"namespace/{namespace}"


class Home(NamedTuple):
    """All that the budgets have to say about the users of one namespace."""

    namespace: str
    team: str
    label: str

    @classmethod
    def of(cls, teams: Teams, namespace: str) -> "Home":
        team = teams.of(namespace)
        return cls(namespace, team.name, label_of(team))

    def user_of(self, labels: Labels) -> str:
        return labels.get(self.label) or of_namespace(self.namespace)


def user_of(teams: Teams, namespace: str, labels: Labels) -> str:
    """For a `Workload` or a `PlacedPod`. The name means something only within the pod's team."""
    return Home.of(teams, namespace).user_of(labels)


_ClaimOnNode = tuple[str, str]


class _Charge(NamedTuple):
    """It remembers whom it was made to, so it is taken back from them whatever has changed."""

    team: str
    user: str
    memory: int


class Users:
    """The GPU memory that each user's claims cost. A shared claim is its oldest pod's user's."""

    def __init__(self, teams: Teams, snapshot: Snapshot) -> None:
        self._teams = teams
        self._snapshot = snapshot
        self._memory: dict[_ClaimOnNode, int] = {}
        self._charges: dict[str, dict[_ClaimOnNode, _Charge]] = {}
        """By namespace."""
        self._homes: dict[str, Home] = {}
        """Of the same namespaces."""
        self._used: Counter[tuple[str, str]] = Counter()
        snapshot.events.subscribe(BookingsChanged, self._on_bookings)
        snapshot.events.subscribe(PodMoved, self._on_pod)
        snapshot.events.subscribe(BudgetsChanged, self._on_budgets)

    def use_of(self, team: str, user: str) -> int:
        return self._used.get((team, user), 0)

    def of_team(self, team: str) -> Callable[[str], int]:
        return lambda user: self._used.get((team, user), 0)

    def of_claim(self, key: str) -> str:
        """The user whose claim it is. One that no pod uses is its namespace's."""
        first = self._first_pod(key)
        return user_of(self._teams, key.partition("/")[0], first.labels if first else {})

    def _first_pod(self, claim_key: str) -> PlacedPod | None:
        pods = self._snapshot.neighbours.using_claim(claim_key)
        return min(pods, key=lambda p: (p.pod.metadata.created_at, p.key), default=None)

    def _on_bookings(self, change: BookingsChanged) -> None:
        before, after = change
        old, new = before.claims if before else {}, after.claims if after else {}
        if before:
            for key in old.keys() - new.keys():
                del self._memory[before.name, key]
                self._recharge(before.name, key)
        if after:
            is_same_hardware = before and before.gpus is after.gpus
            for key, shares in new.items():
                if not is_same_hardware or old.get(key) != shares:
                    self._book(after, key)

    def _book(self, node: NodeState, key: str) -> None:
        self._memory[node.name, key] = costs.of_shares(node, node.claims[key]).memory
        self._recharge(node.name, key)

    def _on_pod(self, moved: PodMoved) -> None:
        for key in moved.pod.claim_keys:
            self._recharge(moved.pod.node, key)

    def _on_budgets(self, _: BudgetsChanged) -> None:
        for namespace, before in list(self._homes.items()):
            if (home := Home.of(self._teams, namespace)) != before:
                self._homes[namespace] = home
                for node, key in list(self._charges[namespace]):
                    self._recharge(node, key)

    def _charge_for(self, namespace: str, claim: _ClaimOnNode) -> _Charge | None:
        if not (memory := self._memory.get(claim)):
            return None
        if (first := self._first_pod(claim[1])) is None:
            return None
        home = Home.of(self._teams, namespace)
        return _Charge(home.team, home.user_of(first.labels), memory)

    def _recharge(self, node: str, key: str) -> None:
        namespace, claim = key.partition("/")[0], (node, key)
        charges = self._charges.get(namespace, {})
        if (old := charges.get(claim)) == (new := self._charge_for(namespace, claim)):
            return
        if new and not charges:
            self._charges[namespace] = charges
            self._homes[namespace] = Home.of(self._teams, namespace)
        if new:
            charges[claim] = new
            self._add(new, new.memory)
        else:
            del charges[claim]
        if not charges:
            del self._charges[namespace], self._homes[namespace]
        if old:
            self._add(old, -old.memory)

    def _add(self, charge: _Charge, memory: int) -> None:
        user = (charge.team, charge.user)
        self._used[user] += memory
        if not self._used[user]:
            del self._used[user]
        self._snapshot.events.publish(UserChanged(*user))
