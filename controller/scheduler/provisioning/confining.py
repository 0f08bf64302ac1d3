"""Chooses the one domain in which nodes are bought for a gang that has to stay together.

The gang's pods are given a node selector for it, which the rest of scale-up honours like any other.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from controller.scheduler import domains, gangs
from controller.scheduler.domains import Site, Survey, Values
from controller.scheduler.placement.demand import Demand
from controller.scheduler.provisioning.candidates import Candidates
from controller.scheduler.provisioning.groups import Bundle, PendingGroup
from controller.scheduler.provisioning.requirements import NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.snapshot import Snapshot
from gpu_core import names
from gpu_core.api.topology import Part
from gpu_core.k8s.objects import NodeSelector, NodeTerm, Requirement
from gpu_core.runtime.steps import Steps, batches

_MAX_TRIES = 64
"""For one gang in one round, besides one for each of its parts."""


@functools.lru_cache(maxsize=1024)
def _within(demand: Demand, values: Values) -> Demand:
    """A label that the gang's nodes lack is one that no new node is known to have."""
    rules = tuple(
        Requirement(key=k, operator="In", values=(v,)) for k, v in values if v is not None
    )
    if not rules:
        return demand
    selector = NodeSelector(node_selector_terms=(NodeTerm(match_expressions=rules),))
    needs = dataclasses.replace(demand.node, selectors=(*demand.node.selectors, selector))
    return dataclasses.replace(demand, node=needs)


def _confined(bundles: Iterable[Bundle], values: Values) -> list[Bundle]:
    return [tuple(m._replace(demand=_within(m.demand, values)) for m in own) for own in bundles]


def _on_one_node(bundles: Sequence[Bundle]) -> list[Bundle]:
    first, *rest = (member for bundle in bundles for member in bundle)
    return [(first, *(member._replace(follows=0) for member in rest))]


class Confinement:
    """Confines groups during one round."""

    def __init__(
        self,
        snapshot: Snapshot,
        shapes: Mapping[str, NodeShape],
        finder: Candidates,
        refused: Collection[NodeRequirements],
        before: Mapping[Hashable, Values],
    ) -> None:
        """`before` is what the last round had `chosen`."""
        self._snapshot = snapshot
        self._shapes = shapes
        self._finder = finder
        self._refused = refused
        self._before = before
        self._survey = Survey(Site.of_free_room(snapshot))
        self._tries_left = 0
        self.chosen: dict[Hashable, Values] = {}

    def of(self, group: PendingGroup) -> Steps[PendingGroup | None]:
        """The group with its domains chosen. None if no new node is known to be in any."""
        members = [member for bundle in group.bundles for member in bundle]
        if not gangs.confining_labels(members):
            return group
        self._tries_left, topology = _MAX_TRIES, gangs.topology_of(members)
        known = (node.metadata.labels for node in list(self._snapshot.neighbours.nodes.values()))
        in_use = {label for labels in known for label in topology.matching if label in labels}
        labels = [label for label in topology.binding if label in (*topology.required, *in_use)]
        if (
            bundles := (yield from self._choose(group, group.bundles, labels, None, set()))
        ) is None:
            return None
        by_part: dict[Part | None, list[Bundle]] = {}
        for bundle in bundles:
            by_part.setdefault(bundle[0].part, []).append(bundle)
        found, taken = by_part.pop(None, []), set[Values]()
        for part, own in by_part.items():
            assert part
            if (
                more := (yield from self._choose(group, own, [part.node_label], part, taken))
            ) is None:
                return None
            found += more
        return dataclasses.replace(group, bundles=found)

    def _choose(
        self,
        group: PendingGroup,
        bundles: Sequence[Bundle],
        labels: Sequence[str],
        part: Part | None,
        taken: set[Values],
    ) -> Steps[list[Bundle] | None]:
        """Confines the bundles to the first domain that nodes can be had in, and adds that to `taken`."""
        peers = domains.peers_nodes(bundles[0][0].workload, self._snapshot, part)
        if home := domains.home_of(peers, labels, self._snapshot):
            return _confined(bundles, home)
        if names.HOSTNAME in labels:
            bundles = _on_one_node(bundles) if group.is_gang else bundles[:1]
        if not (labels := [label for label in labels if label != names.HOSTNAME]):
            return list(bundles)
        key, best = (group.subject, part), None
        options = [v for v in (yield from self._options(bundles, labels, key)) if v not in taken]
        for values in options[: 1 + max(0, self._tries_left)]:
            trial = dataclasses.replace(group, bundles=_confined(bundles, values))
            suitable = [c.suitable for c in (yield from self._finder.of(trial)) if c.suitable]
            if suitable and not any(all(r in self._refused for r in own) for own in suitable):
                best = values
                break
            # The autoscaler keeps trying, so a refused domain stays as the last resort.
            best = best or (values if suitable else None)
            self._tries_left -= 1
        if (best := best or next(iter(options), None)) is None:
            return None
        self.chosen[key] = best
        taken.add(best)
        return _confined(bundles, best)

    def _options(
        self, bundles: Sequence[Bundle], labels: Sequence[str], key: Hashable
    ) -> Steps[list[Values]]:
        """The last round's, so that nodes on their way are not wasted. Then those that lack the least."""
        members = [member for bundle in bundles for member in bundle]
        with_gpus = yield from self._survey.domains(labels, members)
        others = {domains.values_of(shape.empty.labels, labels) for shape in self._shapes.values()}
        for batch in batches(self._snapshot.neighbours.nodes.values()):
            others.update(domains.values_of(node.metadata.labels, labels) for node in batch)
            yield
        before = [self._before[key]] if key in self._before else []
        each = dict.fromkeys([*before, *(d.values for d in with_gpus), *sorted(others, key=repr)])
        return [values for values in each if self._may_be_bought(values)]

    def _may_be_bought(self, values: Values) -> bool:
        return all(value is not None for _, value in values) and any(
            all(shape.empty.labels.get(label, value) == value for label, value in values)
            for shape in self._shapes.values()
        )
