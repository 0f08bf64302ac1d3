"""Why a pod fits nowhere. Events, the pod's condition and `kubectl gpu why` all print this."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from controller.placement import node_filters, offers, search
from controller.placement.demand import Demand, Option, Request
from controller.placement.pod_filters import Veto
from controller.placement.state import NodeState
from dra_driver.api import mps_users
from dra_driver.api.booking import Refusal
from dra_driver.api.quantity import format_mib

# The nearest miss first. Those before StrategyUnavailable can pass with nobody's help.
_REASONS = (
    *("Fragmented", "NoRoom", "StrategyConflict", "ScopeConflict", "UserMismatch"),
    *("NodeResources", "PodAffinity", "SchedulerRefused", "QuotaExceeded"),
    *("StrategyUnavailable", "DeviceTaint", "Unhealthy", "Cordoned", "NodeNotReady", "Taint"),
    *("TooLarge", "SearchLimit", "UnknownProfile", "UnknownType", "NoMatch", "NodeAffinity"),
)
SEPARATOR = " | "
_MAX_LINES = 8


@dataclass(frozen=True)
class NoFit:
    reason: str
    lines: tuple[str, ...]

    @property
    def message(self) -> str:
        return SEPARATOR.join(self.lines)


def waiting_can_help(reason: str) -> bool:
    return reason in _REASONS[: _REASONS.index("StrategyUnavailable")]


def _amount(value: int, unit: str) -> str:
    return {"Mi": format_mib(value), "%": f"{value}%", "m": f"{value}m"}.get(unit, str(value))


def describe(refusal: Refusal) -> str:
    return _line([refusal], "GPU")[1].partition(": ")[2]


def _line(group: Sequence[Refusal], noun: str) -> tuple[str, str]:
    first, count = group[0], len(group)
    reason, text = first.reason, f"{count} {noun}{'s' * (count > 1)}: {first.text}"
    if not first.unit:
        return reason, text
    nearest, total = max(group, key=lambda r: r.free - r.needed), sum(r.free for r in group)
    needed, most = (_amount(value, first.unit) for value in (nearest.needed, nearest.free))
    if reason == "TooLarge":
        return reason, f"{text} (needs {needed}; at most {most} on one {noun})"
    if total == nearest.free:
        return reason, f"{text} (needs {needed}; {most} is free)"
    scattered = reason == "NoRoom" and total >= nearest.needed
    free = f"{_amount(total, first.unit)} is free, at most {most} on one {noun}"
    return "Fragmented" if scattered else reason, f"{text} (needs {needed}; {free})"


def _on_each_gpu(option: Option, node: NodeState) -> list[Refusal | int]:
    """For each GPU, why it refuses, or how many of its devices fit."""
    want = option.want
    found = (
        offers.moves(want, search.seen_as(want, c), u)
        for c, u in zip(node.cards, node.usages, strict=True)
    )
    return [moves if isinstance(moves, Refusal) else len(moves) for moves in found]


def _taints_of_offers(option: Option, node: NodeState) -> list[Refusal | None]:
    """For each device that the option could have on the idle node, the taint that bars it."""
    found: list[Refusal | None] = []
    for card in node.cards:
        shares = offers.offers(option.want, search.seen_as(option.want, card), 0)
        if not isinstance(shares, Refusal):
            found += (offers.taint_against(option.want, card, share) for share in shares)
    return found


def _short_request(demand: Demand, node: NodeState) -> tuple[Request, list[Refusal]] | None:
    """The first request that does not fit even by itself, and the GPUs that refuse it."""
    for request in demand.requests:
        refusals = []
        for option in request.options:
            answers = _on_each_gpu(option, node)
            fitting = sum(answer for answer in answers if isinstance(answer, int))
            needed = option.count or len(_taints_of_offers(option, node)) or 1
            if fitting >= needed or (option.want.family and len(demand.requests) > 1):
                break
            refusals += [answer for answer in answers if isinstance(answer, Refusal)]
        else:
            return request, refusals
    return None


def _too_few(option: Option, node: NodeState) -> Refusal:
    taints = _taints_of_offers(option, node)
    needed, untainted = option.count or len(taints) or 1, taints.count(None)
    if len(taints) < needed:
        return Refusal("TooLarge", "too few matching devices", "devices", needed, len(taints))
    if untainted < needed:
        text = f"too few devices besides those {next(filter(None, taints)).text}"
        return Refusal("DeviceTaint", text, "devices", needed, untainted)
    fitting = sum(answer for answer in _on_each_gpu(option, node) if isinstance(answer, int))
    return Refusal("NoRoom", "too few free devices", "devices", needed, fitting)


def _mps_users(demand: Demand, node: NodeState) -> list[str]:
    """The users of the pod's MPS shares on this node, each of which needs a daemon to itself."""
    users: list[str] = []
    for want, card in itertools.product(demand.wants, node.cards):
        shares = offers.offers(want, search.seen_as(want, card), 0)
        for share in () if isinstance(shares, Refusal) else shares:
            if share.user and not any(mps_users.same(share.user, known) for known in users):
                users.append(share.user)
    return users


def _not_together(demand: Demand, node: NodeState) -> Refusal:
    users = _mps_users(demand, node)
    if len(users) < 2:
        return Refusal("NoRoom", "the pod's requests and constraints do not fit together")
    usable = [card for card in node.cards if not (card.gpu.problem or card.site.cordoned)]
    text = (
        "the pod's containers differ in image or runAsUser, and MPS serves one user on each GPU "
        "here; set the same runAsUser on them"
    )
    return Refusal("StrategyUnavailable" if len(users) > len(usable) else "UserMismatch", text)


def explain(
    demand: Demand, nodes: Sequence[NodeState], vetoes: Sequence[Veto], gave_up: Collection[str]
) -> NoFit:
    if not nodes:
        where = (
            f"node {demand.node.pinned_to} offers no" if demand.node.pinned_to else "no node offers"
        )
        return NoFit("NoGpuNodes", (f"{where} GPUs; `kubectl gpu doctor` checks the plugin",))
    groups: dict[tuple[str, str], list[Refusal]] = {}

    def add(noun: str, refusal: Refusal) -> None:
        groups.setdefault((noun, refusal.text), []).append(refusal)

    for node in nodes:
        vetoed = next(filter(None, (veto(node.name) for veto in vetoes)), None)
        if refusal := node_filters.refusal(node, demand.node) or vetoed:
            add("node", refusal)
        elif (short := _short_request(demand, node)) is None:
            limit = Refusal("SearchLimit", "too many combinations to try; split the claim")
            add("node", limit if node.name in gave_up else _not_together(demand, node))
        else:
            for refusal in short[1]:
                add("GPU", refusal)
            if len(short[1]) < len(node.cards) * len(short[0].options):
                add("node", _too_few(short[0].options[-1], node))
    lines = [_line(group, noun) for (noun, _), group in groups.items()]
    lines.sort(key=lambda line: _REASONS.index(line[0]))
    if unknown := _unknown_type(demand, nodes):
        return unknown
    return NoFit(lines[0][0], tuple(text for _, text in lines[:_MAX_LINES]))


def _unknown_type(demand: Demand, nodes: Sequence[NodeState]) -> NoFit | None:
    for request in demand.requests:
        asked = [option.want.on_gpu.gpu_type for option in request.options]
        if all(asked) and not demand.node.pinned_to:
            types = sorted({card.site.gpu_type for node in nodes for card in node.cards})
            if not {name.lower() for name in types} & {str(name).lower() for name in asked}:
                text = f"no GPU has gpuType {asked[0]}; the types here are {', '.join(types[:20])}"
                return NoFit("UnknownType", (text,))
    return None
