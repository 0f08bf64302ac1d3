"""One round of asking for nodes: from who waits, to the placeholders that there should be."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from controller.scheduler.domains import Values
from controller.scheduler.explaining import clock_time
from controller.scheduler.provisioning import answers, groups, placeholders, shapes
from controller.scheduler.provisioning.answers import Answers
from controller.scheduler.provisioning.backoffs import ProvisioningBackoffs
from controller.scheduler.provisioning.candidates import Candidate, Candidates
from controller.scheduler.provisioning.confining import Confinement
from controller.scheduler.provisioning.groups import PendingGroup
from controller.scheduler.provisioning.new_nodes import NewNodes, NodeSurvey
from controller.scheduler.provisioning.packing import Offering, Packing
from controller.scheduler.provisioning.placeholders import NewPlaceholder, Placeholder
from controller.scheduler.provisioning.requirements import MAX_TERMS, NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.provisioning.simulation import Simulator
from controller.scheduler.provisioning.trials import Trials, Wish, with_shapes
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.state import ClusterState
from gpu_core.api.reasons import NodeNews, Reason
from gpu_core.k8s.objects import Node
from gpu_core.runtime.steps import Steps

# The first pod of a burst would get a small node, so nothing is asked for while more keep coming.
_QUIET_SECONDS = 2
_LONGEST_BATCH_SECONDS = 10
_NO_SHAPE = NodeNews("no node is asked for, as it would not fit on a new node of any known shape")
_NO_DOMAIN = NodeNews(
    "no node is asked for, as no node and no shape shows a domain in which to buy for its gang; "
    "give a shape in autoscaler.nodeShapes the label of its topology"
)
_TOO_COSTLY = NodeNews("no node is asked for, as its team's claims take too much work to pack")
_TOO_MANY_TERMS = NodeNews(
    f"no node is asked for, as its nodeSelector, node affinity and tolerations have over {MAX_TERMS} "
    "terms and values; give the nodes one label, and select that"
)
# The worst that has come of a gang's nodes is what all its pods are told.
_WORST_FIRST = (Reason.NODE_REFUSED, Reason.NODE_REQUESTED, Reason.NODE_COMING)


@dataclass(frozen=True)
class Changes:
    """What a round asks for. It is done in this order, so the autoscaler never sees too much."""

    delete: list[Placeholder]
    initialized: list[Node]
    """All that placeholders must not fit on, if there are to be any."""
    create: list[NewPlaceholder]
    news: dict[str, NodeNews]
    """By the key of a waiting pod."""


def _wishes(packing: Packing) -> list[Wish]:
    each = ((node.offering.required, node.groups) for node in packing.nodes)
    return [Wish(required, packing.shapes[required.shape], wanting) for required, wanting in each]


class ScaleUp:
    """Decides which nodes to ask for. Only its placeholders are stored, and outlive a leader."""

    def __init__(self, state: ClusterState, queue: PendingQueue) -> None:
        self._state = state
        self._queue = queue
        self._settings = state.tuning.autoscaler
        self._new_nodes = NewNodes(self._settings.node_start_seconds)
        self._answers = Answers(self._settings.node_start_seconds)
        self._backoffs = ProvisioningBackoffs()
        self._trials = Trials(state)
        self._on_probation: set[Hashable] = set()
        """What one node is being tried for in this round: shapes, and sets of subjects."""
        self._keeping_since: dict[Hashable, float] = {}
        """By gang."""
        self._domains: Mapping[Hashable, Values] = {}
        """Those in which the last round bought for gangs."""
        self._batch: set[str] = set()
        self._batch_began_at = self._batch_grew_at = math.inf
        self.awaits_nodes = False
        """Whether the last round wanted a node that has not been refused."""

    @property
    def is_watching_the_clock(self) -> bool:
        """Whether the next round may differ even if nothing changes."""
        return bool(self._batch) or self._new_nodes.is_following or self._trials.is_following

    def nodes_awaiting_members(self) -> list[str]:
        """Those with room for the pods that a started gang is yet to get."""
        awaiting = self._state.reservations.gangs_awaiting_on
        return [name for name in self._state.snapshot.reserved if awaiting(name)]

    def round(self, existing: Sequence[Placeholder], now: float) -> Steps[Changes]:
        """Plans anew. Call it when the cycle is idle, so that no pod counts which has room by now."""
        state, classes = self._state, self._queue.classes()
        states, nodes = dict(state.snapshot.named_nodes()), dict(state.snapshot.neighbours.nodes)
        known = yield from shapes.shapes_of(self._settings.node_shapes, states.values())
        survey = yield from self._new_nodes.survey(nodes.values(), states, known, now)
        self._learn_from(survey, known, bool(existing), now)
        yield from self._judge_trials(survey, nodes, known, now)

        asking = [p for p in existing if p.required.shape in known and not p.keeps]
        served = answers.matched(asking, survey.arrived, known)
        asking = [placeholder for placeholder in asking if placeholder not in served]
        with_nodes = answers.matched(asking, survey.starting, known)
        self._answers.update(asking, with_nodes, self._new_nodes.created_at, now)

        waiting = yield from groups.groups_of(classes, state, now)
        packing, notes = yield from self._pack(waiting, asking, known, now)
        if self._find_failures(packing, survey, now):
            packing, notes = yield from self._pack(waiting, asking, known, now)
        yield from self._trials.note_asking(_wishes(packing), now)

        each = [
            *self._keepers(packing, nodes, survey, existing),
            *self._askers(packing, survey, now),
        ]
        self.awaits_nodes = any(not node.offering.is_refused for node in packing.nodes)
        return Changes(
            [placeholder for placeholder in existing if placeholder not in each],
            [node for found in survey.initialized.values() for node in found] if each else [],
            [placeholder for placeholder in each if isinstance(placeholder, NewPlaceholder)],
            self._news(packing, notes),
        )

    def note_unmade(self, required: NodeRequirements, cause: str, now: float) -> None:
        """The API server has refused a placeholder. That counts as the autoscaler's refusal would."""
        self._answers.note_unmade(required, cause, now)

    def _learn_from(
        self, survey: NodeSurvey, known: Mapping[str, NodeShape], is_asking: bool, now: float
    ) -> None:
        backoffs = self._backoffs
        backoffs.forget_old(now)
        for node in survey.used:
            # A shape's own backoff is for plugins that never serve. Trials judge all the rest.
            for shape in known.values():
                if shape.selects(node.metadata.labels):
                    backoffs.clear(shape.name)
        for node_name, shape in survey.dead:
            # A node that went away after we had stopped asking for it has done no wrong.
            if is_asking or node_name in self._state.snapshot.neighbours.nodes:
                backoffs.note(shape.name, f"the GPU plugin never served on node {node_name}", now)

    def _judge_trials(
        self,
        survey: NodeSurvey,
        nodes: Mapping[str, Node],
        known: Mapping[str, NodeShape],
        now: float,
    ) -> Steps[None]:
        for node in survey.arrived:
            selecting = (s.name for s in known.values() if s.selects(node.metadata.labels))
            self._trials.begin(node, list(selecting))
        verdicts = yield from self._trials.judge(nodes, now)
        for subject in verdicts.cleared:
            self._backoffs.clear(subject)
        for subject, cause in verdicts.failed.items():
            self._backoffs.note(subject, cause, now)

    def _pack(
        self,
        waiting: Sequence[PendingGroup],
        asking: Sequence[Placeholder],
        known: Mapping[str, NodeShape],
        now: float,
    ) -> Steps[tuple[Packing, dict[PendingGroup, NodeNews]]]:
        """Also returns what to tell the groups that get no node."""
        simulator, notes = Simulator(), dict[PendingGroup, NodeNews]()
        finder, found = Candidates(self._state.snapshot, known, simulator), []
        self._on_probation = set()
        refusals = self._answers.refusals
        confinement = Confinement(self._state.snapshot, known, finder, refusals, self._domains)
        for anywhere in waiting:
            if (group := (yield from confinement.of(anywhere))) is None:
                notes[anywhere] = _NO_DOMAIN if known else _NO_SHAPE
                continue
            candidates = yield from finder.of(group)
            if group in finder.with_too_many_terms:
                notes[group] = _TOO_MANY_TERMS
            elif not any(candidate.suitable for candidate in candidates):
                notes[group] = _TOO_COSTLY if simulator.is_over_limit(group) else _NO_SHAPE
            found.append([self._allowed(candidate, notes, now) for candidate in candidates])
        self._domains = confinement.chosen
        spare = (Offering(p.required, self._is_refused(p), p) for p in asking)
        most, state = self._settings.max_placeholders, self._state
        packing = Packing(known, most, simulator, state.snapshot.fork(), state, list(spare))
        # What the autoscaler has refused comes last, or one team's could use up the cap for good.
        for refused in (False, True):
            yield from packing.pack(
                [own for own in found if any(c.is_refused for c in own) == refused]
            )
        at_cap = f"no node is asked for yet, as autoscaler.maxPlaceholders allows {most} at a time"
        return packing, notes | dict.fromkeys(packing.over_cap, NodeNews(at_cap))

    def _is_refused(self, placeholder: Placeholder) -> bool:
        return (
            self._answers.news_of(placeholder.required, placeholder).reason is Reason.NODE_REFUSED
        )

    def _allowed(
        self, candidate: Candidate, notes: dict[PendingGroup, NodeNews], now: float
    ) -> Candidate:
        """Without the shapes that are paused. One on probation is for one pod, or one gang."""
        group, allowed, bundles = (candidate.group, list[NodeRequirements](), candidate.bundles)
        on_probation: dict[NodeRequirements, list[Hashable]] = {}
        for required in candidate.suitable:
            own = group.subjects
            subjects = (required.shape, *own, *with_shapes([*own, group.tenant], [required.shape]))
            found = {s: backoff for s in subjects if (backoff := self._backoffs.get(s))}
            if not found:
                allowed.append(required)
                continue
            last = max(found.values(), key=lambda backoff: backoff.until)
            if now < last.until:
                text = f"{last.cause}, so no node of shape {required.shape} is asked for until"
                notes[group] = NodeNews(f"{text} {clock_time(last.until)}")
            elif self._is_being_tried(found, required.shape, group):
                notes[group] = NodeNews(f"{last.cause}, so only one node is asked for at first")
            else:
                on_probation[required] = list(found)
        if not allowed and on_probation:
            allowed, bundles = (list(on_probation), bundles if group.is_gang else bundles[:1])
            for tried in on_probation.values():
                self._on_probation |= {*tried, frozenset(tried)}
            notes.setdefault(
                group, NodeNews("new nodes have failed, so only one is asked for at first")
            )
        refused = self._answers.refusals
        return dataclasses.replace(candidate, bundles=bundles, suitable=allowed, refused=refused)

    def _is_being_tried(
        self, subjects: Collection[Hashable], shape: str, group: PendingGroup
    ) -> bool:
        """Whether these subjects, which are on probation, have their one node already."""
        if not self._trials.awaited.isdisjoint(subjects):
            return True
        # By the whole set, or a workload that breaks GPUs would always take its tenant's one try.
        is_taken = shape in self._on_probation or frozenset(subjects) in self._on_probation
        return is_taken and not group.is_gang

    def _find_failures(self, packing: Packing, survey: NodeSurvey, now: float) -> bool:
        """Returns whether it has noted any."""
        noted = self._trials.end_deserted(_wishes(packing), packing.kept)
        for node in (node for node in survey.unused if node.key not in packing.kept):
            for wanted in packing.nodes:
                required = wanted.offering.required
                if required.is_met_by(node.metadata.labels, packing.shapes[required.shape]):
                    cause = f"it does not fit on the new node {node.key}"
                    subjects = [subject for group in wanted.groups for subject in group.subjects]
                    noted |= dict.fromkeys(with_shapes(subjects, [required.shape]), cause)
        # Idle nodes cost money while a gang waits for the rest.
        idle = {group.subject for name, group in packing.kept.items() if self._is_idle(name)}
        self._keeping_since = {gang: self._keeping_since.get(gang, now) for gang in idle}
        for gang, since in self._keeping_since.items():
            if now >= since + 2 * self._settings.node_start_seconds:
                noted[gang] = "the rest of its gang's nodes did not come"
        for subject, cause in noted.items():
            self._backoffs.note(subject, cause, now)
        return bool(noted)

    def _is_idle(self, name: str) -> bool:
        node = self._state.snapshot.booked(name)
        return node is not None and node.is_idle

    def _news(
        self, packing: Packing, notes: Mapping[PendingGroup, NodeNews]
    ) -> dict[str, NodeNews]:
        news = {key: note for group, note in notes.items() for key in group.pod_keys}
        of_gangs: dict[PendingGroup, list[NodeNews]] = {}
        for node in packing.nodes:
            answer = self._answers.news_of(node.offering.required, node.offering.placeholder)
            news |= {assignment.workload.key: answer for assignment in node.assignments}
            for group in (group for group in node.groups if group.is_gang):
                of_gangs.setdefault(group, []).append(answer)
        for group, each in of_gangs.items():
            worst = min(each, key=lambda answer: _WORST_FIRST.index(answer.reason))
            text = f"its gang needs {len(each)} more {'node' if len(each) == 1 else 'nodes'}"
            news |= dict.fromkeys(group.pod_keys, NodeNews(f"{text}: {worst.text}", worst.reason))
        return news

    def _keepers(
        self,
        packing: Packing,
        nodes: Mapping[str, Node],
        survey: NodeSurvey,
        existing: Sequence[Placeholder],
    ) -> Iterator[Placeholder | NewPlaceholder]:
        """Those that keep the autoscaler from removing a gang's nodes before its last nodes or pods come."""
        keeping = {p.keeps: p for p in existing if p.keeps}
        kept = dict.fromkeys((*packing.kept, *self.nodes_awaiting_members()))
        idle = [nodes[name] for name in kept if name in nodes and self._is_idle(name)]
        for node in idle[: self._settings.max_placeholders]:
            selecting = [s for s in packing.shapes.values() if s.selects(node.metadata.labels)]
            if selecting and node not in survey.starting:
                self._new_nodes.initialize(node)
                survey.add_initialized(node, selecting)
                new = NewPlaceholder(NodeRequirements(selecting[0].name), selecting[0], keeps=node)
                yield keeping.get(node.key, new)

    def _askers(
        self, packing: Packing, survey: NodeSurvey, now: float
    ) -> Iterator[Placeholder | NewPlaceholder]:
        """Those that ask for the planned nodes."""
        new = [node for node in packing.nodes if node.offering.placeholder is None]
        is_due = self._is_batch_due({a.workload.key for node in new for a in node.assignments}, now)
        for node in packing.nodes:
            required, placeholder = node.offering.required, node.offering.placeholder
            shape, initialized = packing.shapes[required.shape], survey.initialized[required.shape]
            if placeholder and self._rules_out(placeholder, initialized):
                yield placeholder
            elif placeholder or is_due:
                yield NewPlaceholder(required, shape, node.assignments, initialized)

    def _rules_out(self, placeholder: Placeholder, initialized: Sequence[Node]) -> bool:
        """A pod's affinity cannot be changed, so one whose list is out of date is replaced."""
        if placeholder.ruled_out is None:
            return self._settings.kind == "karpenter"
        is_current = placeholder.ruled_out.issuperset(map(placeholders.hostname, initialized))
        return is_current and self._settings.kind == "cluster-autoscaler"

    def _is_batch_due(self, keys: set[str], now: float) -> bool:
        if not self._batch:
            self._batch_began_at = now
        if not keys <= self._batch:
            self._batch_grew_at = now
        due_at = min(
            self._batch_grew_at + _QUIET_SECONDS, self._batch_began_at + _LONGEST_BATCH_SECONDS
        )
        self._batch = set() if now >= due_at else keys
        return now >= due_at
