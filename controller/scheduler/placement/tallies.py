"""The two indexes of placed pods by which soft rules are weighed without a look at every pod."""

import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from controller.scheduler.placement.pod_rules import LabelMatch, Labels, NamespaceLabels, Pull, Term
from gpu_core.runtime.steps import Steps, batches

_MAX_TALLIES = 256
_MAX_CHANGES = 1024
# How many of the placed pods' terms are put to one pod. Another tenant's can cost it only so much.
_TERMS_OF_OWN_NAMESPACE = 256
_TERMS_OF_EACH_OTHER = 8
_TERMS_OF_ALL_OTHERS = 32
_ANY_NAMESPACE = "*"


class Counted(Protocol):
    """What a tally reads of a placed pod."""

    @property
    def node(self) -> str: ...

    @property
    def namespace(self) -> str: ...

    @property
    def labels(self) -> Labels: ...

    @property
    def terminating(self) -> bool: ...


class Tally(NamedTuple):
    """Pods by node, which the caller may change, and how many were looked at to count them."""

    by_node: Counter[str]
    looks: int


class Tallies:
    """Counts pods for recent selectors. A count catches up from the changes since it was last used."""

    def __init__(self) -> None:
        self._version = 0
        self._changes: deque[tuple[Counted, int]] = deque(maxlen=_MAX_CHANGES)
        self._noted_until = 0
        """Once no count could catch up any more, nothing is kept."""
        self._known: OrderedDict[object, tuple[int, Counter[str]]] = OrderedDict()

    def note(self, pod: Counted, change: int) -> None:
        self._version += 1
        if self._version <= self._noted_until:
            self._changes.append((pod, change))
        elif self._changes:
            self._changes.clear()
            self._known.clear()

    def of(
        self,
        match: LabelMatch | None,
        namespaces: frozenset[str],
        with_terminating: bool,
        pods_in: Callable[[str], Sequence[Counted]],
    ) -> Steps[Tally]:
        if match is None or not namespaces:
            return Tally(Counter(), 0)
        key, version = (match, namespaces, with_terminating), self._version
        self._noted_until = version + _MAX_CHANGES
        # It is taken out while in use, so that two callers never share a half-done count.
        as_of, counts = self._known.pop(key, (None, Counter[str]()))
        if as_of is not None and version - as_of <= len(self._changes):
            changes = list(itertools.islice(reversed(self._changes), version - as_of))
        else:
            counts = Counter()
            changes = [(pod, 1) for name in namespaces for pod in pods_in(name)]
        for batch in batches(changes):
            for pod, change in batch:
                is_counted = with_terminating or not pod.terminating
                if is_counted and pod.namespace in namespaces and match.holds(pod.labels):
                    _add(counts, pod.node, change)
            yield
        self._known[key] = (version, counts)
        if len(self._known) > _MAX_TALLIES:
            self._known.popitem(last=False)
        return Tally(counts.copy(), len(changes))


def _add(counts: Counter[str], node: str, change: int) -> None:
    counts[node] += change
    if not counts[node]:
        del counts[node]


_Label = tuple[str, str] | None
_Weights = dict[Term, Counter[str]]


def _needed_labels(match: LabelMatch | None) -> Iterable[_Label]:
    """Labels of which each pod that it picks has exactly one. None stands for every pod."""
    if match is None:
        return ()
    if match.pairs:
        return (min(match.pairs),)
    rule = next((rule for rule in match.expressions if rule.operator == "In"), None)
    return [(rule.key, value) for value in dict.fromkeys(rule.values)] if rule else (None,)


class Pulls:
    """The placed pods' soft terms, so indexed that a pod meets only those which may pick it."""

    def __init__(self) -> None:
        self._index: dict[tuple[str, _Label], dict[str, _Weights]] = {}
        """By the namespace and a label of the pods that they pick, then by their own namespace."""

    def add(self, namespace: str, node: str, pulls: Iterable[Pull], sign: int) -> None:
        for term, weight in pulls:
            is_plain = len(term.namespaces) == 1 and term.namespace_labels is None
            scope = min(term.namespaces) if is_plain else _ANY_NAMESPACE
            for label in _needed_labels(term.labels):
                owners = self._index.setdefault((scope, label), {})
                terms = owners.setdefault(namespace, {})
                weights = terms[term] = terms.get(term) or Counter()
                _add(weights, node, sign * weight)
                if not weights:
                    del terms[term]
                if not terms:
                    del owners[namespace]
                if not owners:
                    del self._index[scope, label]

    def on(
        self, namespace: str, labels: Labels, labels_of: NamespaceLabels
    ) -> list[tuple[Term, Mapping[str, int]]]:
        """The terms that pick a pod, each with its weight on each node, which goes on changing."""
        if not self._index:
            return []
        keys = itertools.product((namespace, _ANY_NAMESPACE), (*labels.items(), None))
        groups = [self._index[key] for key in keys if key in self._index]
        own = (entry for owners in groups for entry in owners.get(namespace, {}).items())
        entries = (
            *itertools.islice(own, _TERMS_OF_OWN_NAMESPACE),
            *itertools.islice(_of_others(groups, namespace), _TERMS_OF_ALL_OTHERS),
        )
        return [entry for entry in entries if entry[0].picks(namespace, labels, labels_of)]


def _of_others(
    groups: Iterable[dict[str, _Weights]], namespace: str
) -> Iterator[tuple[Term, Counter[str]]]:
    taken: Counter[str] = Counter()
    for owners in groups:
        for owner, terms in owners.items():
            if owner != namespace:
                entries = list(itertools.islice(terms.items(), _TERMS_OF_EACH_OTHER - taken[owner]))
                taken[owner] += len(entries)
                yield from entries
