"""Which budget each namespace counts for. A change costs work only for the namespaces that it touches."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpu_core.api.namespace_selector import needs_label
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import Requirement
from gpu_core.runtime.steps import Steps, batches

Labels = Mapping[str, str]


class Wanted(NamedTuple):
    """The namespaces that one budget asks for."""

    age: tuple[float, str]
    """The lowest is the oldest."""
    listed: tuple[str, ...]
    selector: tuple[Requirement, ...]
    """Empty if it has none."""
    is_readable: bool

    def selects(self, labels: Labels) -> bool:
        for rule in self.selector:
            if not node_selection.matches(rule, labels):
                return False
        return bool(self.selector)


class Membership:
    """Follows budgets and namespaces, and `settle` gives each namespace to one budget at most.

    A mistake moves no namespace, as its pods could then be reclaimed, or crowd out the other team's.
    `had` names the budget that a namespace counted for before this process knew of it.
    """

    def __init__(self, had: Callable[[str], str]) -> None:
        self._had = had
        self._wanted: dict[str, Wanted] = {}
        self._labels: dict[str, Labels] = {}
        self._by_label: dict[str, dict[str, set[str]]] = {}
        """The namespaces, by a label's key and then its value."""
        self._listed_by: dict[str, set[str]] = {}
        self._selected_by: dict[str, set[str]] = {}
        self._selected: dict[str, set[str]] = {}
        self._owners: dict[str, str] = {}
        self._members: dict[str, set[str]] = {}
        self._lost: dict[str, dict[str, str]] = {}
        """By namespace, the budgets that want it in vain, each with another that wants it."""
        self.unsettled: set[str] = set()

    @property
    def has_selectors(self) -> bool:
        return bool(self._selected)

    def age(self, name: str) -> tuple[float, str]:
        return self._wanted[name].age

    def put_budget(self, name: str, wanted: Wanted | None) -> None:
        if (before := self._wanted.pop(name, None)) and before != wanted:
            for namespace in before.listed:
                self._note(self._listed_by, namespace, name, False)
            for namespace in self._selected.pop(name, ()):
                self._note(self._selected_by, namespace, name, False)
            self.unsettled.update(self._members.get(name, ()))
        if wanted:
            self._wanted[name] = wanted
        if wanted and before != wanted:
            for namespace in wanted.listed:
                self._note(self._listed_by, namespace, name, True)
            if wanted.selector:
                self._selected[name] = self._matching(wanted)
            for namespace in self._selected.get(name, ()):
                self._note(self._selected_by, namespace, name, True)

    def _matching(self, wanted: Wanted) -> set[str]:
        narrowed = [set(self._labels)] if not any(map(needs_label, wanted.selector)) else []
        for rule in filter(needs_label, wanted.selector):
            by_value = self._by_label.get(rule.key, {})
            narrowed.append(set().union(*(by_value.get(v, ()) for v in rule.values or by_value)))
        return {name for name in min(narrowed, key=len) if wanted.selects(self._labels[name])}

    def _note(self, claims: dict[str, set[str]], namespace: str, name: str, holds: bool) -> None:
        _mark(claims, namespace, name, holds)
        self.unsettled.add(namespace)

    def put_namespace(self, namespace: str, labels: Labels | None) -> None:
        """None for one that has gone."""
        if (before := self._labels.pop(namespace, None)) is None or labels is None:
            self.unsettled.add(namespace)
        for found, holds in ((before, False), (labels, True)):
            for key, value in (found or {}).items():
                _mark(self._by_label.setdefault(key, {}), value, namespace, holds)
                if not self._by_label[key]:
                    del self._by_label[key]
        if labels is not None:
            self._labels[namespace] = labels
        for name, selected in self._selected.items():
            holds = labels is not None and self._wanted[name].selects(labels)
            if holds != (namespace in selected):
                selected ^= {namespace}
                self._note(self._selected_by, namespace, name, holds)

    def _owner_of(self, namespace: str) -> str:
        # Of the budgets that list it, only the oldest counts.
        listing = sorted(self._listed_by.get(namespace, ()), key=self.age)[:1]
        selecting = sorted(self._selected_by.get(namespace, ()), key=self.age)
        rivals = list(dict.fromkeys((*listing, *selecting)))
        last = self._owners[namespace] if namespace in self._owners else self._had(namespace)
        may_stay = namespace in self._labels and last in self._wanted
        # A budget that cannot be read may well be meant to select it still.
        if may_stay and (len(rivals) > 1 or not (rivals or self._wanted[last].is_readable)):
            return last
        return rivals[0] if rivals else ""

    def _settle(self, namespace: str) -> set[str]:
        before, owner = self._owners.get(namespace, ""), self._owner_of(namespace)
        wanting = {*self._listed_by.get(namespace, ()), *self._selected_by.get(namespace, ())}
        lost = {
            name: owner if owner in wanting else min(wanting - {name}) for name in wanting - {owner}
        }
        lost_before = self._lost.pop(namespace, {})
        if lost:
            self._lost[namespace] = lost
        self._owners[namespace] = owner
        if not owner and namespace not in self._labels:
            del self._owners[namespace]
        changed = {*lost, *lost_before} if lost != lost_before else set()
        if owner != before:
            for name in filter(None, (before, owner)):
                _mark(self._members, name, namespace, name == owner)
                changed.add(name)
        return changed

    def settle(self, changed: set[str]) -> Steps[None]:
        """Adds to `changed` the budgets whose namespaces are not what they were."""
        for batch in batches(self.unsettled):
            for namespace in batch:
                self.unsettled.discard(namespace)
                changed |= self._settle(namespace)
            yield

    def members(self, name: str) -> tuple[str, ...]:
        """Those that the budget lists come first, in its order."""
        members = self._members.get(name, set())
        listed = [namespace for namespace in self._wanted[name].listed if namespace in members]
        return (*listed, *sorted(members.difference(listed)))

    def lost_by(self, name: str) -> dict[str, str]:
        """The namespaces that the budget wants and does not have, each with another that wants it."""
        wanted = (*self._wanted[name].listed, *self._selected.get(name, ()))
        return {n: self._lost[n][name] for n in wanted if name in self._lost.get(n, ())}


def _mark(index: dict[str, set[str]], key: str, name: str, holds: bool) -> None:
    if holds:
        index.setdefault(key, set()).add(name)
    elif key in index:
        index[key].discard(name)
        if not index[key]:
            del index[key]
