"""What a pod asks of other drivers' devices, in separate claims and in those with its GPUs."""

import dataclasses
from collections.abc import Sequence

from controller.cache.limits import Limits
from controller.cache.other_slices import OtherSlice
from controller.cache.watches import NO_NODE, Watches
from controller.scheduler.placement import other_matching, resolve
from controller.scheduler.placement.demand import (
    Constraint,
    OtherNeeds,
    OtherOption,
    OtherRequest,
    Wanted,
    one_copy,
)
from controller.scheduler.workload import PodClaims
from gpu_core import cel, names
from gpu_core.api import mixed_claims
from gpu_core.api.reasons import NoFit, Reason, ReasonError
from gpu_core.cel import CelSelector
from gpu_core.k8s import node_selection
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, DeviceSelector, ExactRequest
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import stored_quantity
from gpu_core.runtime.steps import Steps

_MAX_REMEMBERED = 256
_NO_CLASS = (
    "no room is made for it while one of its claims names a DeviceClass that does not exist; "
    "`kubectl get deviceclasses` shows those that do"
)
_NOT_LOCAL = (
    ", and those that are not of one node (by nodeName) cannot be in a claim with a GPU; "
    + mixed_claims.REMEDY
)


def _runnable(given: Sequence[DeviceSelector]) -> Steps[tuple[CelSelector, ...]]:
    """Those that we can run. kube-scheduler runs them all, so the others must not stop the pod."""
    found, cost = [], 0
    for selector in given:
        try:
            for one in (yield from resolve.compiled([selector])):
                if cost + one.cost <= cel.MAX_COST:
                    found.append(one)
                    cost += one.cost
        except InputError:
            yield
    return tuple(found)


class OtherDevices:
    """Resolves requests for other drivers' devices."""

    def __init__(self, watches: Watches) -> None:
        self._watches = watches
        self._on_the_network: dict[Wanted, bool] = {}
        watches.other_slices.subscribe(self._on_slice)

    def _on_slice(self, *slices: OtherSlice | None) -> None:
        if any(item and not item.spec.node_name for item in slices):
            # A new dict, so that a search which is under way notes its result in the old one.
            self._on_the_network = {}

    def _search_network(self, wanted: Wanted) -> Steps[bool]:
        for item in self._watches.other_slices_by_node[NO_NODE]:
            for device in item.spec.listed:
                if other_matching.verdict(wanted, device) is True:
                    return True
                yield
        return False

    def _is_on_the_network(self, wanted: Wanted) -> Steps[bool]:
        """Whether a device that is not of one node could serve it. We cannot count those."""
        if len(self._on_the_network) > _MAX_REMEMBERED:
            self._on_the_network = {}
        known = self._on_the_network
        if wanted not in known:
            known[wanted] = yield from self._search_network(wanted)
        return known[wanted]

    def _option(self, name: str, exact: ExactRequest, *, is_mixed: bool) -> Steps[OtherOption]:
        class_name = exact.device_class_name
        if (device_class := self._watches.classes.get(class_name)) is None:
            note = ", as that class does not exist"
            return OtherOption(
                name, Wanted(class_name, is_mixed=is_mixed, is_hopeless=True, note=note)
            )
        given = (*device_class.spec.selectors, *exact.selectors)
        amounts = exact.capacity.requests if exact.capacity else {}
        wanted = Wanted(
            class_name,
            (yield from resolve.compiled(given) if is_mixed else _runnable(given)),
            exact.tolerations,
            tuple((key, stored_quantity(str(amount))) for key, amount in amounts.items()),
            exact.admin_access,
            is_mixed,
        )
        count = None if exact.allocation_mode == "All" else exact.count
        if (yield from self._is_on_the_network(wanted)):
            if is_mixed:
                wanted = dataclasses.replace(wanted, note=_NOT_LOCAL)
            else:
                count = 0
        return OtherOption(name, one_copy(wanted), count)

    def _requests(self, claim: Claim, number: int, *, is_mixed: bool) -> Steps[list[OtherRequest]]:
        requests = []
        for request in claim.spec.devices.requests:
            options = []
            for name, exact in request.options():
                try:
                    options.append((yield from self._option(name, exact, is_mixed=is_mixed)))
                except InputError as error:
                    text = f"claim {claim.key}: request {name}: {error}; {mixed_claims.REMEDY}"
                    raise ReasonError(NoFit.of(error).reason, text) from error
                yield
            if options and options[0].count != 0:
                requests.append(OtherRequest(number, tuple(options)))
        return requests

    def _parts(self, pod: Pod, claims: PodClaims) -> list[tuple[int, Claim, Claim]]:
        """Each claim that awaits other drivers' devices: its number, all of it, and that part."""
        parts = []
        for number, claim in enumerate(claims.numbered()):
            if mixed := claims.mixed.get(claim.key):
                whole, others = mixed
                mixed_claims.check(whole.spec.devices, others, f"claim {claim.key}")
                parts.append((number, whole, mixed_claims.with_requests(whole, others)))
            elif number >= len(claims.unallocated) and claim.key not in claims.promised:
                # Nothing ever allocates them for a pod that is bound.
                parts += [] if pod.spec.node_name else [(number, claim, claim)]
        return parts

    def needs_of(self, pod: Pod, claims: PodClaims) -> Steps[OtherNeeds | None]:
        """Raises InputError."""
        parts = self._parts(pod, claims) if claims.mixed or claims.foreign else []
        if (size := sum(len(part.options()) for *_, part in parts)) > other_matching.MAX_OF_A_POD:
            raise ReasonError(
                Reason.TOO_COSTLY,
                f"pod {pod.key} has {size} requests and alternatives for other drivers' devices, "
                f"and the limit is {other_matching.MAX_OF_A_POD}; split it",
            )
        requests, constraints = list[OtherRequest](), list[Constraint]()
        for number, whole, part in parts:
            requests += yield from self._requests(part, number, is_mixed=part is not whole)
            options = part.options()
            # Only kube-scheduler works out derived attributes.
            if not any(exact.derived_attributes for exact in options.values()):
                rules = resolve.constraints_of(whole, number)
                constraints += (rule for rule in rules if not rule.options.isdisjoint(options))
        return OtherNeeds(tuple(requests), tuple(dict.fromkeys(constraints))) if requests else None

    def limits_of(self, claims: PodClaims, needs: OtherNeeds | None) -> Limits:
        """A claim that is promised to another pod draws this one to the same node."""
        nodes = set(claims.promised.values())
        requests = needs.requests if needs else ()
        lacks_class = any(o.wanted.is_hopeless for request in requests for o in request.options)
        selectors = tuple(map(node_selection.only_node, sorted(nodes)))
        return Limits(selectors, _NO_CLASS if lacks_class else "")

    def has_channel(self, claims: PodClaims) -> bool:
        """Whether the pod joins one of NVIDIA's ComputeDomains."""
        given = (*claims.foreign, *(mixed.whole for mixed in claims.mixed.values()))
        named = {exact.device_class_name for claim in given for exact in claim.options().values()}
        classes = filter(None, map(self._watches.classes.get, named))
        return any(found.names_driver(names.COMPUTE_DOMAIN_DRIVER) for found in classes)

    def claims_touched_by(self, old: OtherSlice | None, new: OtherSlice | None) -> set[str]:
        """The keys of the claims that this change to a slice may resolve otherwise."""
        drivers = {item.spec.driver for item in (old, new) if item and not item.spec.node_name}
        if not drivers or (old and old.spec) == (new and new.spec):
            return set()
        watches = self._watches
        classes = (
            found
            for found in watches.classes.items.values()
            if found.only_driver in (None, *drivers) and not found.names_driver(names.DRIVER)
        )
        return {claim.key for c in classes for claim in watches.unallocated_claims_by_class[c.key]}
