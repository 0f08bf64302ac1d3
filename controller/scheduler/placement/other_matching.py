"""Finds a pod's devices among those that other drivers have on one node.

It tries them in kube-scheduler's order, so that it foresees what a separate claim will be given.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from controller.scheduler.placement import offers
from controller.scheduler.placement.demand import (
    Constraint,
    OtherNeeds,
    OtherOption,
    OtherRequest,
    Wanted,
)
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.other_state import OtherDevice, Others, Stock
from gpu_core.api.parameters import MAX_DEVICES
from gpu_core.api.reasons import Reason
from gpu_core.booking import Refusal
from gpu_core.runtime.steps import Steps, finish

MAX_PICKS = 3000
MAX_OF_A_POD = 128
"""Requests and alternatives, and also devices."""
_NO_WAY = "requests for other drivers' devices"

Values = frozenset[tuple[type, object]]
"""An attribute's value, or each of a list's. Each has its type, as 1 is not true to Kubernetes."""
Ties = Mapping[Constraint, Values]
"""What the devices so far have in common, or have between them if they are to differ."""


class GaveUpError(Exception):
    """The bound on the search was reached."""


class OtherPick(NamedTuple):
    """One device that is chosen for an option."""

    claim: int
    option: OtherOption
    device: int
    """The index into the node's stock."""


class Offer(NamedTuple):
    """What a stock has for one request, free or not. Devices are given by their index."""

    selected: tuple[int, ...] = ()
    usable: tuple[int, ...] = ()
    """Those of the selected that it could be given."""
    failing: tuple[int, ...] = ()
    """A selector fails on these, and kube-scheduler gives up when it comes to one."""
    is_unlimited: bool = False
    """One of them serves any number of requests, so there is nothing to count."""
    refusal: Refusal | None = None
    """Why some of them are of no use to it."""


def verdict(wanted: Wanted, device: OtherDevice) -> bool | str:
    """Whether the request selects the device, or else how a selector fails."""
    for selector in wanted.selectors:
        if (found := selector.verdict_on_other(device.description)) is not True:
            return found
    has = dict(device.description.capacity)
    qualified = ((n if "/" in n else f"{device.id.driver}/{n}", a) for n, a in wanted.capacity)
    return all(name in has and amount <= has[name] for name, amount in qualified)


def _against(wanted: Wanted, device: OtherDevice) -> Refusal | None:
    what = f"a device of DeviceClass {wanted.device_class}"
    if wanted.is_mixed and device.special:
        text = f"{what} has {device.special}, so it cannot be in a claim with a GPU"
        return Refusal(Reason.NO_MATCH, f"{text}; move that request to a claim of its own")
    for taint in device.taints:
        if not any(toleration.tolerates(taint) for toleration in wanted.tolerations):
            return Refusal(Reason.DEVICE_TAINT, f"{what} has the taint {taint.key}:{taint.effect}")
    return None


class _Offers:
    """One stock's answer to one Wanted, which is worked out once."""

    def __init__(self, wanted: Wanted, stock: Stock) -> None:
        self._wanted = wanted
        self._stock = stock
        self._known: Offer | None = None

    def get(self) -> Steps[Offer]:
        if self._known:
            return self._known
        wanted, devices = self._wanted, () if self._wanted.is_hopeless else self._stock.devices
        selected, usable, failing, refusal = [], [], [], None
        for index, device in enumerate(devices):
            if isinstance(found := verdict(wanted, device), str):
                failing.append(index)
                refusal = refusal or Refusal(Reason.NO_MATCH, found)
            elif found:
                selected.append(index)
                if against := _against(wanted, device):
                    refusal = refusal or against
                else:
                    usable.append(index)
            yield
        is_unlimited = any(devices[index].description.is_shared for index in usable)
        self._known = Offer(tuple(selected), tuple(usable), tuple(failing), is_unlimited, refusal)
        return self._known


_offers = functools.lru_cache(maxsize=32768)(_Offers)


def offer_for(wanted: Wanted, stock: Stock) -> Offer:
    """It takes no time after `look_at`."""
    return finish(_offers(wanted, stock).get())


def look_at(needs: OtherNeeds, stock: Stock) -> Steps[None]:
    """Runs the selectors."""
    for wanted in needs.wanted:
        yield from _offers(wanted, stock).get()


def values_of(value: object) -> Values:
    listed = value if isinstance(value, tuple) else (value,)
    return frozenset((type(each), each) for each in listed if each is not None)


@functools.lru_cache(maxsize=32768)
def _column(stock: Stock, attribute: str) -> tuple[Values, ...]:
    """Each device's values of the attribute."""
    return tuple(values_of(dict(d.description.attributes).get(attribute)) for d in stock.devices)


def tie(ties: Ties, rules: Iterable[Constraint], values: Iterable[Values]) -> Ties | None:
    """With one more device, which has these values for these rules. None if it breaks one."""
    after = dict(ties)
    for rule, own in zip(rules, values, strict=True):
        if rule.distinct:
            before = ties.get(rule, frozenset())
            after[rule] = frozenset() if not own or own & before else own | before
        else:
            after[rule] = own & ties.get(rule, own)
        if not after[rule]:
            return None
    return after


def _within_reach(wanted: Wanted, others: Others) -> tuple[int, ...]:
    """The devices that the request could be given now."""
    offer, devices = offer_for(wanted, others.stock), others.stock.devices
    if wanted.is_admin:
        return offer.usable
    stops = [index for index in offer.failing if others.is_free(devices[index].id)]
    if others.held and not wanted.is_mixed:
        # kube-scheduler would give it a device that we only hold for someone else.
        idle = others.held.keys() - others.in_use
        stops += (index for index in offer.usable if devices[index].id in idle)
    end = min(stops, default=len(devices))
    return tuple(i for i in offer.usable if i < end and others.is_free(devices[i].id))


def likeness(needs: OtherNeeds, node: NodeState) -> Hashable:
    """A key that is equal for two nodes with like GPUs only if the same picks serve on both."""
    stock, attributes = node.others.stock, dict.fromkeys(r.attribute for r in needs.constraints)
    offered = [(offer_for(w, stock), _within_reach(w, node.others)) for w in needs.wanted]
    of_gpus = (offers.device_of(info, None).attribute(a) for a in attributes for info in node.gpus)
    return *offered, *(_column(stock, name) for name in attributes), *of_gpus


def _named(option: OtherOption) -> str:
    return f"of DeviceClass {option.wanted.device_class} for request {option.name}"


class Matcher:
    """Searches one node, depth first. Of devices that the needs cannot tell apart it tries one."""

    def __init__(self, needs: OtherNeeds, others: Others) -> None:
        """The selectors must have been run, by `look_at`."""
        self._needs = needs
        self._stock = others.stock
        self._offers = {wanted: offer_for(wanted, others.stock) for wanted in needs.wanted}
        self._free = {wanted: _within_reach(wanted, others) for wanted in needs.wanted}
        self._kinds: dict[int, Hashable] = {}
        self._picks_left = MAX_PICKS

    def _needed(self, option: OtherOption) -> int:
        offer = self._offers[option.wanted]
        if offer.is_unlimited:
            return 0
        return len(offer.selected) or 1 if option.count is None else option.count

    def _too_few(self, option: OtherOption) -> Refusal | None:
        offer, needed = self._offers[option.wanted], self._needed(option)
        if needed <= (free := len(self._free[option.wanted])) and needed <= MAX_DEVICES:
            return None
        if needed <= min(len(offer.usable), MAX_DEVICES) and not offer.failing:
            text = f"too few free devices {_named(option)}"
            return Refusal(Reason.NODE_RESOURCES, text, "devices", needed, free)
        if offer.refusal:
            return offer.refusal
        if not offer.usable:
            return Refusal(Reason.NO_MATCH, f"no device {_named(option)}{option.wanted.note}")
        most = min(len(offer.usable), MAX_DEVICES)
        return Refusal(
            Reason.TOO_LARGE, f"too few devices {_named(option)}", "devices", needed, most
        )

    def shortage(self) -> Refusal | None:
        """Shows by counting that the requests cannot be served. It may miss that, but is never wrong."""
        rivals, first = Counter[frozenset[int]](), dict[frozenset[int], OtherOption]()
        for request in self._needs.requests:
            if all(refusals := [self._too_few(option) for option in request.options]):
                return next((r for r in refusals if r and r.reason.waiting_can_help), refusals[0])
            if not request.options[0].wanted.is_admin:
                free = frozenset().union(*(self._free[o.wanted] for o in request.options))
                rivals[free] += min(map(self._needed, request.options))
                first.setdefault(free, request.options[0])
        for free, option in first.items():
            needed = sum(count for among, count in rivals.items() if among <= free)
            if needed > len(free):
                text = f"too few free devices {_named(option)} and the pod's other requests"
                return Refusal(Reason.NODE_RESOURCES, text, "devices", needed, len(free))
        return None

    def refusal(self) -> Steps[Refusal | None]:
        """Why the requests cannot be served, whichever GPUs the pod gets."""
        if short := self.shortage():
            return short
        try:
            if (yield from self.match({})) is not None:
                return None
        except GaveUpError:
            return Refusal(Reason.SEARCH_LIMIT, f"too many combinations to try for its {_NO_WAY}")
        return Refusal(Reason.NODE_RESOURCES, f"its {_NO_WAY} ({names_in(self._needs)}) do not fit")

    def match(
        self, ties: Ties, gpus: Mapping[int, int] | None = None, *, only_tied: bool = False
    ) -> Steps[tuple[OtherPick, ...] | None]:
        """The first way to serve the requests, beside so many `gpus` in each claim, which have `ties`.

        `only_tied` leaves out the requests that those do not bind. Raises GaveUpError.
        """
        requests, self._picks_left = self._needs.requests, MAX_PICKS
        if only_tied:
            requests = tuple(
                request
                for request in requests
                if any(rule in ties for o in request.options for rule in self._rules(request, o))
            )
        return self._serve(requests, (), ties, gpus or {})

    def _rules(self, request: OtherRequest, option: OtherOption) -> list[Constraint]:
        rules = self._needs.constraints
        return [r for r in rules if r.claim == request.claim and option.name in r.options]

    def _kind(self, device: int) -> Hashable:
        if device not in self._kinds:
            values = (_column(self._stock, r.attribute)[device] for r in self._needs.constraints)
            self._kinds[device] = *(device in free for free in self._free.values()), *values
        return self._kinds[device]

    def _serve(
        self,
        requests: Sequence[OtherRequest],
        picks: tuple[OtherPick, ...],
        ties: Ties,
        gpus: Mapping[int, int],
    ) -> Steps[tuple[OtherPick, ...] | None]:
        if not requests:
            return picks
        claim = requests[0].claim
        left = MAX_DEVICES - gpus.get(claim, 0) - sum(pick.claim == claim for pick in picks)
        for option in requests[0].options:
            if (needed := self._needed(option)) > left:
                continue
            self._spend(len(picks) + needed)
            is_admin = option.wanted.is_admin
            used = {
                pick.device
                for pick in picks
                if pick.claim == claim or not (is_admin or pick.option.wanted.is_admin)
            }
            free = [device for device in self._free[option.wanted] if device not in used]
            found = yield from self._fill(requests, option, needed, free, picks, ties, gpus)
            if found is not None:
                return found
        return None

    def _fill(
        self,
        requests: Sequence[OtherRequest],
        option: OtherOption,
        missing: int,
        free: Sequence[int],
        picks: tuple[OtherPick, ...],
        ties: Ties,
        gpus: Mapping[int, int],
    ) -> Steps[tuple[OtherPick, ...] | None]:
        yield
        if not missing:
            return (yield from self._serve(requests[1:], picks, ties, gpus))
        rules, tried = self._rules(requests[0], option), set()
        for position, device in enumerate(free[: max(0, len(free) - missing + 1)]):
            if (kind := self._kind(device)) in tried:
                continue
            tried.add(kind)
            values = (_column(self._stock, rule.attribute)[device] for rule in rules)
            if (tied := tie(ties, rules, values)) is None:
                yield
                continue
            self._spend(len(picks))
            more, rest = (
                (*picks, OtherPick(requests[0].claim, option, device)),
                free[position + 1 :],
            )
            found = yield from self._fill(requests, option, missing - 1, rest, more, tied, gpus)
            if found is not None:
                return found
        return None

    def _spend(self, depth: int) -> None:
        self._picks_left -= 1
        if self._picks_left < 0 or depth > MAX_OF_A_POD:
            raise GaveUpError


def names_in(needs: OtherNeeds) -> str:
    return ", ".join(dict.fromkeys(f"DeviceClass {w.device_class}" for w in needs.wanted[:3]))
