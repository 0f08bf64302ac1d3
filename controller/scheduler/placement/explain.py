"""Why a pod fits nowhere. Events, the pod's condition and `kubectl gpu why` all print this.

Each node is judged first as it would be with every other pod gone. What refuses the pod then is
reported in place of any shortage, so a reason says that waiting can help only where it can.
In the same way, it blames a fault, a cordon or a taint only where the pod would fit without that.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from controller.scheduler.placement import likeness, node_filters, offers, other_matching, search
from controller.scheduler.placement.counting import Room
from controller.scheduler.placement.demand import Demand, Option
from controller.scheduler.placement.likeness import Views
from controller.scheduler.placement.node_state import GpuInfo, NodeState, occupancy_of
from controller.scheduler.placement.other_state import Others
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.placement.scoring import FirstFit
from gpu_core.api import mps_users
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.api.share import Share
from gpu_core.booking import Refusal
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import format_mib
from gpu_core.runtime.steps import Steps

_MAX_LINES = 8
_ORDER = list(Reason)
_CURABLE = frozenset(
    {Reason.UNHEALTHY, Reason.CORDONED, Reason.NODE_NOT_READY, Reason.TAINT, Reason.DEVICE_TAINT}
)
# A node that is out of service may say too little of its strategies for those to be judged.
_BEYOND_CURE = frozenset(
    {
        Reason.TOO_LARGE,
        Reason.UNKNOWN_PROFILE,
        Reason.UNKNOWN_TYPE,
        Reason.NO_MATCH,
        Reason.NODE_AFFINITY,
    }
)
_GAVE_UP = Refusal(Reason.SEARCH_LIMIT, "too many combinations to try; split the claim")
_NOT_TOGETHER = "the pod's requests and constraints do not fit together"
_SEVERAL_USERS = (
    "the pod's containers differ in image or runAsUser, and MPS serves one user on each GPU here; "
    "set the same runAsUser on them"
)


class _Finding(NamedTuple):
    noun: Literal["node", "GPU"]
    refusal: Refusal


def _amount(value: int, unit: str) -> str:
    return {"Mi": format_mib(value), "%": f"{value}%", "m": f"{value}m"}.get(unit, str(value))


def describe(refusal: Refusal) -> str:
    return _line([refusal], "GPU")[1].partition(": ")[2]


def _line(group: Sequence[Refusal], noun: str) -> tuple[Reason, str]:
    first, count = group[0], len(group)
    reason, text = first.reason, f"{count} {noun if count == 1 else noun + 's'}: {first.text}"
    if not first.unit:
        return reason, text
    nearest, total = max(group, key=lambda r: r.free - r.needed), sum(r.free for r in group)
    needed, most = (_amount(value, first.unit) for value in (nearest.needed, nearest.free))
    if needed == most and first.unit == "Mi":
        needed, most = f"{nearest.needed}Mi", f"{nearest.free}Mi"
    if not reason.waiting_can_help:
        return reason, f"{text} (needs {needed}; at most {most} on one {noun})"
    if total == nearest.free:
        return reason, f"{text} (needs {needed}; {most} is free)"
    scattered = reason is Reason.NO_ROOM and total >= nearest.needed
    free = f"{_amount(total, first.unit)} is free, at most {most} on one {noun}"
    return Reason.FRAGMENTED if scattered else reason, f"{text} (needs {needed}; {free})"


def _for_good(refusal: Refusal) -> Refusal:
    """Rewords a shortage that was found on an idle node, which waiting cannot end."""
    text = refusal.text.replace("free", "matching")
    return dataclasses.replace(refusal, reason=Reason.TOO_LARGE, text=text)


def _emptied(node: NodeState, demand: Demand) -> NodeState:
    """The node with no claims on it but the parents of the demand's MIG instances."""
    families = {needs.family for needs in demand.device_needs} - {None}
    kept = (
        occupancy_of(o.model, (share for share in o.shares if share.family in families))
        for o in node.occupancies
    )
    return dataclasses.replace(node, occupancies=tuple(kept), others=Others(node.others.stock))


def _shares_on_offer(option: Option, node: NodeState, views: Views) -> list[tuple[GpuInfo, Share]]:
    gpus = likeness.gpus_for(option.needs, node, views)
    offered = ((info, offers.offers(option.needs, info, 0)) for info in gpus)
    return [
        (info, s) for info, shares in offered if not isinstance(shares, Refusal) for s in shares
    ]


def _too_few_for_good(short: Refusal, option: Option, node: NodeState, views: Views) -> Refusal:
    shares = _shares_on_offer(option, node, views)
    taint = next(filter(None, (offers.taint_against(option.needs, *s) for s in shares)), None)
    if taint is None or len(shares) < short.needed:
        return _for_good(short)
    text = f"too few devices besides those {taint.text}"
    return dataclasses.replace(short, reason=Reason.DEVICE_TAINT, text=text)


def _has_several_users(demand: Demand, node: NodeState, views: Views) -> bool:
    """Whether the pod's MPS shares need more than one daemon on this node."""
    options = (option for request in demand.requests for option in request.options)
    by_user = {option.needs.user: option for option in options}
    shares = itertools.chain(*(_shares_on_offer(o, node, views) for o in by_user.values()))
    return mps_users.of_all({share.user for _, share in shares if share.user}) == mps_users.MIXED


def _not_together(demand: Demand) -> str:
    if demand.others is None or not demand.others.constraints:
        return _NOT_TOGETHER
    attribute = demand.others.constraints[0].attribute.rpartition("/")[2]
    classes = other_matching.names_in(demand.others)
    return f"{_NOT_TOGETHER} (its GPUs and {classes}, by {attribute})"


def _of_others(demand: Demand, node: NodeState, *, is_idle: bool) -> Steps[list[_Finding]]:
    matcher = demand.others and other_matching.Matcher(demand.others, node.others)
    if not matcher or not (refusal := (yield from matcher.refusal())):
        return []
    is_shortage = is_idle and refusal.reason.waiting_can_help
    return [_Finding("node", _for_good(refusal) if is_shortage else refusal)]


def _by_counting(
    demand: Demand, node: NodeState, views: Views, *, is_idle: bool
) -> Steps[list[_Finding]]:
    room = Room(demand, node, views)
    yield from room.measure()
    if request := room.short_request():
        refusals = [r for option in request.options for r in room.refusals[option.needs]]
        findings = [_Finding("GPU", refusal) for refusal in refusals]
        last = request.options[-1]
        if len(refusals) < len(node.gpus) * len(request.options) and (short := room.too_few(last)):
            short = _too_few_for_good(short, last, node, views) if is_idle else short
            findings.append(_Finding("node", short))
        return findings
    if joint := (yield from room.joint_shortage()):
        return [_Finding("node", _for_good(joint) if is_idle else joint)]
    return []


def _lasting(demand: Demand, idle: NodeState, views: Views) -> Steps[list[_Finding]]:
    """Why the idle node's GPUs could not serve the demand. Empty if they could."""
    if findings := (yield from _of_others(demand, idle, is_idle=True)):
        return findings
    if findings := (yield from _by_counting(demand, idle, views, is_idle=True)):
        # Only processes that no claim owns make an idle GPU short, and they can end.
        return [] if any(f.refusal.reason.waiting_can_help for f in findings) else findings
    try:
        if (yield from search.fit(FirstFit(), idle, demand, views)):
            return []
    except search.GaveUpError:
        return [_Finding("node", _GAVE_UP)]
    if _has_several_users(demand, idle, views):
        return [_Finding("node", Refusal(Reason.STRATEGY_UNAVAILABLE, _SEVERAL_USERS))]
    return [
        _Finding(
            "node", Refusal(Reason.TOO_LARGE, f"{_not_together(demand)}, even on an idle node")
        )
    ]


def _passing(demand: Demand, node: NodeState, views: Views) -> Steps[list[_Finding]]:
    """Why the node's GPUs cannot serve the demand now. Empty if they certainly can."""
    findings = yield from _by_counting(demand, node, views, is_idle=False)
    findings += yield from _of_others(demand, node, is_idle=False)
    if findings or demand.single or not demand.requests:
        return findings
    if _has_several_users(demand, node, views):
        return [_Finding("node", Refusal(Reason.USER_MISMATCH, _SEVERAL_USERS))]
    return [_Finding("node", Refusal(Reason.NO_ROOM, _not_together(demand)))]


class _Explainer:
    """Judges nodes for one demand, and each set of like GPUs only once."""

    def __init__(self, demand: Demand, vetoes: Sequence[Veto]) -> None:
        self._demand = demand
        self._vetoes = vetoes
        self._when_idle: dict[Hashable, list[_Finding]] = {}
        self._lasting: dict[Hashable, list[_Finding]] = {}
        self._passing: dict[Hashable, list[_Finding]] = {}

    def findings(self, node: NodeState) -> Steps[list[_Finding]]:
        vetoes = (veto(node.name) for veto in self._vetoes)
        refusals = list(filter(None, (node_filters.refusal(node, self._demand.node), *vetoes)))
        if lasting := (yield from self._lasting_on(node, refusals)):
            if node.gpus and any(finding.refusal.reason in _CURABLE for finding in lasting):
                return (yield from self._incurable(node)) or lasting
            return lasting
        if refusals:
            return [_Finding("node", refusals[0])]
        views = yield from likeness.views_of(self._demand, node)
        if (gpus := likeness.of_gpus(self._demand, node, views)) not in self._passing:
            self._passing[gpus] = yield from _passing(self._demand, node, views)
        return self._passing[gpus]

    def _incurable(self, node: NodeState) -> Steps[list[_Finding]]:
        """What would still refuse the demand if the node and all its GPUs were in service."""
        cured = node.in_service()
        refusal = node_filters.refusal(cured, self._demand.node)
        try:
            found = yield from self._lasting_on(cured, [refusal] if refusal else [])
        except InputError:  # a selector that fails on a GPU which placement never looks at
            return []
        return found if all(f.refusal.reason in _BEYOND_CURE for f in found) else []

    def _lasting_on(self, node: NodeState, refusals: Sequence[Refusal]) -> Steps[list[_Finding]]:
        demand = self._demand
        if lasting := [r for r in refusals if r.reason.waiting_can_help is False]:
            return [_Finding("node", lasting[0])]
        if too_small := node_filters.too_small(node, demand.node):
            return [_Finding("node", too_small)]
        views = yield from likeness.views_of(demand, node)
        if (gpus := likeness.of_gpus(demand, node, views)) not in self._lasting:
            idle = _emptied(node, demand)
            if (idle_gpus := likeness.of_gpus(demand, idle, views)) not in self._when_idle:
                self._when_idle[idle_gpus] = yield from _lasting(demand, idle, views)
            self._lasting[gpus] = self._when_idle[idle_gpus]
        return self._lasting[gpus]


def _unknown_type(demand: Demand, nodes: Sequence[NodeState]) -> NoFit | None:
    types: dict[str, GpuInfo] = {}
    for request in demand.requests:
        asked = list(filter(None, (option.needs.on_gpu.gpu_type for option in request.options)))
        if len(asked) == len(request.options) and not demand.node.pinned_to:
            types = types or {info.settings.gpu_type: info for node in nodes for info in node.gpus}
            if not any(offers.is_of_type(info, name) for info in types.values() for name in asked):
                there = ", ".join(sorted(types)[:20])
                text = f"no GPU has gpuType {asked[0]}; the types here are {there}"
                return NoFit(Reason.UNKNOWN_TYPE, (text,))
    return None


def explain(
    demand: Demand, nodes: Sequence[NodeState], vetoes: Sequence[Veto]
) -> Steps[NoFit | None]:
    """Why the demand fits on none of the nodes. None if nothing refuses it any longer."""
    if pinned := demand.node.pinned_to:
        nodes = [node for node in nodes if node.name == pinned]
    if not nodes:
        where = f"node {pinned} offers no" if pinned else "no node offers"
        text = f"{where} GPUs; `kubectl gpu doctor` checks the plugin"
        return NoFit(Reason.NO_GPU_NODES, (text,))
    if unknown := _unknown_type(demand, nodes):
        return unknown
    explainer, groups = _Explainer(demand, vetoes), dict[tuple[str, Reason, str], list[Refusal]]()
    for node in nodes:
        for noun, refusal in (yield from explainer.findings(node)):
            groups.setdefault((noun, refusal.reason, refusal.text), []).append(refusal)
        yield
    lines = [_line(group, noun) for (noun, _, _), group in groups.items()]
    lines.sort(key=lambda line: _ORDER.index(line[0]))
    return NoFit(lines[0][0], tuple(text for _, text in lines[:_MAX_LINES])) if lines else None
