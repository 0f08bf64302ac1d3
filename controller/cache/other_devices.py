"""Where a pod could have the devices that it asks of other drivers.

Devices that are in use count too, and selectors are not run. So a node that is ruled out here
would be refused, and one that is not may still be.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from controller.cache.limits import Limits
from controller.cache.other_slices import OtherSlice
from controller.cache.watches import Watches
from controller.scheduler.provisioning.requirements import UNKNOWN
from gpu_core import names
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import Claim, DeviceClass, DeviceRequest, ExactRequest, NodeSelector
from gpu_core.runtime.steps import Steps, batches

_MAX_REMEMBERED = 256
# Only as the first term of a plain conjunction is the test sure to bind.
_DRIVER_TEST = re.compile(r"""\s*device\.driver\s*==\s*(["'])([\w.-]+)\1\s*(&&[^|?]*)?""")
_NO_CLASS = (
    "no room is made for it while one of its claims names a DeviceClass that does not exist; "
    "`kubectl get deviceclasses` shows those that do"
)


def driver_of(device_class: DeviceClass) -> str | None:
    """The only driver whose devices the class selects, if it plainly says so."""
    tests = (_DRIVER_TEST.fullmatch(s.cel.expression) for s in device_class.spec.selectors if s.cel)
    return next((test[2] for test in tests if test), None)


def _fewest(option: ExactRequest) -> int:
    return option.count if option.allocation_mode == "ExactCount" else 1


def devices_needed(
    requests: Iterable[DeviceRequest], classes: Mapping[str, DeviceClass]
) -> Steps[Counter[str] | None]:
    """By driver, the fewest devices that could serve the requests. None if a class is missing."""
    taken, watched = Counter[str](), Counter[str]()
    for request in requests:
        options = [option for _, option in request.options()]
        if not all(option.device_class_name in classes for option in options):
            return None
        drivers = {driver_of(classes[option.device_class_name]) for option in options}
        if len(drivers) == 1 and (driver := drivers.pop()):
            if options[0].admin_access:  # it takes no device from another request
                watched |= {driver: _fewest(options[0])}
            else:
                taken[driver] += min(map(_fewest, options))
        yield
    return taken | watched


def nodes_with(count: int, slices: Iterable[OtherSlice]) -> Steps[NodeSelector | None]:
    """The nodes on which one driver's slices list so many devices. None if it may be any."""
    listed = Counter[str]()
    for batch in batches(slices):
        for item in batch:
            listed[item.spec.node_name] += item.spec.devices
        yield
    if "" in listed:
        return None
    # A node that an autoscaler has yet to make may have them too.
    return node_selection.only_nodes([UNKNOWN, *(n for n, has in listed.items() if has >= count)])


class OtherDevices:
    """Looks up what other drivers have. Pods that ask for the same share one count of the slices."""

    def __init__(self, watches: Watches) -> None:
        self._watches = watches
        self._found: dict[tuple[str, int], NodeSelector | None] = {}
        watches.other_slices.subscribe(self._forget)

    def _forget(self, *_: object) -> None:
        # A new dict, so that a count which is under way notes its result in the old one.
        self._found = {}

    def limits_of(self, claims: Iterable[Claim]) -> Steps[Limits]:
        """For a pod with these claims of other drivers."""
        unallocated = (claim for claim in claims if not claim.status.allocation)
        requests = (request for claim in unallocated for request in claim.spec.devices.requests)
        if (needed := (yield from devices_needed(requests, self._watches.classes.items))) is None:
            return Limits(hindrance=_NO_CLASS)
        if len(self._found) > _MAX_REMEMBERED:
            self._forget()
        found = self._found
        for driver, count in needed.items():
            if (driver, count) not in found:
                slices = self._watches.other_slices_by_driver[driver]
                found[driver, count] = yield from nodes_with(count, slices)
        return Limits.of_all(Limits.to(found[asked]) for asked in needed.items())

    def claims_touched_by(self, old: OtherSlice | None, new: OtherSlice | None) -> set[str]:
        """The keys of the claims whose limits this change to a slice may have changed."""
        if (old and old.spec) == (new and new.spec):
            return set()
        watches, drivers = self._watches, {item.spec.driver for item in (old, new) if item}
        drivers.discard(names.DRIVER)
        classes = (c for c in watches.classes.items.values() if driver_of(c) in drivers)
        return {claim.key for c in classes for claim in watches.unallocated_claims_by_class[c.key]}
