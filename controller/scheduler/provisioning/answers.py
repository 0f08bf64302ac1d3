"""What has come of each placeholder: its node is on its way, it is refused, or nothing is known yet."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from controller.scheduler.provisioning.placeholders import Placeholder, Verdict
from controller.scheduler.provisioning.requirements import NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from gpu_core.api.reasons import NodeNews, Reason
from gpu_core.k8s.objects import Node

# After its last placeholder has gone, what was refused comes last for this long.
_REFUSAL_SECONDS = 300


class _Refusal(NamedTuple):
    news: NodeNews
    placeholder: str | None
    """None if it could not even be made."""
    seen_at: float


def matched(
    placeholders: Sequence[Placeholder], nodes: Sequence[Node], shapes: Mapping[str, NodeShape]
) -> list[Placeholder]:
    """One for each node that some placeholder may have brought. Those that were accepted come first."""
    left = sorted(placeholders, key=lambda p: (p.verdict is not Verdict.ACCEPTED, p.created_at))
    found = []
    for node in nodes:
        meeting = (
            p for p in left if p.required.is_met_by(node.metadata.labels, shapes[p.required.shape])
        )
        if placeholder := next(meeting, None):
            left.remove(placeholder)
            found.append(placeholder)
    return found


class Answers:
    """What the autoscaler has made of each placeholder, and what it has lately refused."""

    def __init__(self, start_seconds: float) -> None:
        self._start_seconds = start_seconds
        self._by_name: dict[str, NodeNews] = {}
        self.refusals: dict[NodeRequirements, _Refusal] = {}

    def update(
        self,
        placeholders: Sequence[Placeholder],
        with_nodes: Sequence[Placeholder],
        last_node_at: Mapping[str, float],
        now: float,
    ) -> None:
        """`with_nodes` are those whose nodes are starting. `last_node_at` is by shape."""
        self._by_name = {}
        for placeholder in placeholders:
            name, required = placeholder.name, placeholder.required
            since = max(placeholder.created_at, last_node_at.get(required.shape, 0))
            if placeholder in with_nodes:
                self._by_name[name] = _coming(required)
            elif news := self._without_node(placeholder, now - since):
                self._by_name[name] = news
        coming = {n for n, news in self._by_name.items() if news.reason is Reason.NODE_COMING}
        made = {placeholder.required for placeholder in placeholders}
        self.refusals = {
            required: refusal
            for required, refusal in self.refusals.items()
            if now < refusal.seen_at + _REFUSAL_SECONDS
            and (refusal.placeholder not in coming if refusal.placeholder else required not in made)
        }
        for placeholder in placeholders:
            if (news := self._by_name.get(placeholder.name)) and placeholder.name not in coming:
                self.refusals[placeholder.required] = _Refusal(news, placeholder.name, now)

    def note_unmade(self, required: NodeRequirements, cause: str, now: float) -> None:
        self.refusals[required] = _Refusal(not_asked(cause), None, now)

    def _without_node(self, placeholder: Placeholder, waited_seconds: float) -> NodeNews | None:
        shape = placeholder.required.shape
        if placeholder.verdict is Verdict.REFUSED:
            text = f"the autoscaler adds no node of shape {shape}: {placeholder.message}"
            return NodeNews(text, Reason.NODE_REFUSED)
        if waited_seconds >= self._start_seconds:
            text = f"no node of shape {shape} has come in {self._start_seconds:g} s"
            return NodeNews(
                f"{text}; an administrator can run `kubectl gpu doctor`", Reason.NODE_REFUSED
            )
        return _coming(placeholder.required) if placeholder.verdict else None

    def news_of(self, required: NodeRequirements, placeholder: Placeholder | None) -> NodeNews:
        if placeholder and placeholder.name in self._by_name:
            return self._by_name[placeholder.name]
        if required in self.refusals:
            return self.refusals[required].news
        text = f"a node of shape {required.shape} is asked for, and the autoscaler has not answered yet"
        return NodeNews(text, Reason.NODE_REQUESTED)


def not_asked(cause: str) -> NodeNews:
    return NodeNews(f"no node could be asked for: {cause}", Reason.NODE_REFUSED)


def _coming(required: NodeRequirements) -> NodeNews:
    return NodeNews(f"a node of shape {required.shape} is on its way", Reason.NODE_COMING)
