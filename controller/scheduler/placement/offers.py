"""What one GPU can give one DeviceNeeds: first if it were idle, then as it is booked now."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from controller.scheduler.placement.demand import DeviceNeeds, OwnShare
from controller.scheduler.placement.node_state import GpuInfo, Occupancy
from gpu_core import booking
from gpu_core.api import devices, node_labels
from gpu_core.api.devices import Device
from gpu_core.api.inventory import Gpu
from gpu_core.api.reasons import Reason
from gpu_core.api.settings import Settings
from gpu_core.api.share import MigPlacement, Role, Share, Strategy
from gpu_core.booking import Refusal, Target, mig
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import format_mib

NOT_SELECTED = Refusal(Reason.NO_MATCH, "not matched by the class and selectors")
OTHER_TYPE = Refusal(Reason.UNKNOWN_TYPE, "of another gpuType")
_NOT_ITS_OWN = Refusal(Reason.NO_MATCH, "not the one that the pod is suspended on")
_unavailable = functools.partial(Refusal, Reason.STRATEGY_UNAVAILABLE)
_MIG_OFF = _unavailable(
    "MIG mode is off, and this GPU cannot be switched on demand (before Hopper it needs a reset); "
    "an administrator can run nvidia-smi -mig 1"
)
_MIG_ON = _unavailable("in MIG mode, which an administrator has to switch off")
Move = tuple[Share, Occupancy]
"""A share that fits, and its GPU with that booked. It is a plain tuple, for speed."""


@functools.lru_cache(maxsize=4096)
def _device_of_model(model: GpuInfo, placement: MigPlacement | None) -> Device:
    # The shipped classes shut kube-scheduler out by this attribute, and must let us in.
    return devices.device_for(model.settings.inventory, model.gpu, placement, allocator="scheduler")


def device_of(info: GpuInfo, placement: MigPlacement | None) -> Device:
    """The device as selectors and constraints see it, which is without its name."""
    common = _device_of_model(info.model, placement)
    if info.alike is None:
        return common
    return Device("", common.attributes | devices.identity_of(info.gpu, placement), common.capacity)


def _selected(needs: DeviceNeeds, info: GpuInfo, placement: MigPlacement | None) -> bool:
    device = device_of(info, placement)
    if not all(selector.matches(device) for selector in needs.selectors):
        return False
    if needs.wrong_type == ("mig" if placement else "gpu"):
        given, right = "GpuConfig", "MigDeviceConfig"
        if placement is None:
            given, right = right, given
        raise InputError(f"a {given} names a request for the other type of device; use {right}")
    return True


def _of_profile(
    settings: Settings, info: GpuInfo, placements: Sequence[MigPlacement]
) -> Sequence[MigPlacement] | Refusal:
    gpu, name = info.gpu, settings.mig_profile
    if not settings.wants_mig:
        return placements
    if gpu.mig is None:
        return _unavailable("no MIG support")
    if name is None:
        needed = settings.mig_memory_mib or 0
        plain = [p for p in gpu.mig.profiles if p.name.endswith("gb") and p.memory_mib >= needed]
        if not plain:
            return Refusal(Reason.TOO_LARGE, f"no MIG profile holds {format_mib(needed)}")
        name = min(plain, key=lambda p: (p.size, p.multiprocessors)).name
    if gpu.mig.profile(name) is None:
        there = ", ".join(profile.name for profile in gpu.mig.profiles)
        return Refusal(Reason.UNKNOWN_PROFILE, f"no MIG profile {name}, only {there}")
    if not devices.can_run_mig(gpu):
        return _MIG_OFF
    fitting = [placement for placement in placements if placement.profile == name]
    return fitting or Refusal(
        Reason.NO_MATCH, f"no place for {name} that the selectors and existing instances allow"
    )


def _whole_gpu(needs: DeviceNeeds, info: GpuInfo, settings: Settings) -> Sequence[None] | Refusal:
    if needs.role is Role.MIG_PARENT:
        return [None] if devices.can_run_mig(info.gpu) else _MIG_OFF
    asks_for_mode = settings.selector and "mig_enabled" in settings.selector.properties()
    unshared = settings.strategy is Strategy.EXCLUSIVE
    usable = (
        devices.can_run_whole(info.gpu) or needs.role is Role.ADMIN or (asks_for_mode and unshared)
    )
    return [None] if usable else _MIG_ON


def _candidates(
    needs: DeviceNeeds, info: GpuInfo
) -> Iterator[tuple[Settings, MigPlacement | None] | Refusal]:
    """The devices that the request selects, each with the settings that apply to it."""
    gpu, placements = info.gpu, list(devices.placements(info.gpu))
    if needs.role is Role.ADMIN:
        placements = [placement for placement in placements if placement.uuid]
    found: Sequence[MigPlacement | None] | Refusal
    if _selected(needs, info, None):
        settings = node_labels.settings_on(needs.on_gpu, dict(info.settings.labels))
        if isinstance(settings, Refusal):
            yield settings
            return
        found = (
            _of_profile(settings, info, placements)
            if settings.wants_mig
            else _whole_gpu(needs, info, settings)
        )
        yield from [found] if isinstance(found, Refusal) else ((settings, p) for p in found)
        if settings.wants_mig:
            return
    if needs.role is Role.MIG_PARENT:
        return
    if matching := [placement for placement in placements if _selected(needs, info, placement)]:
        found = _of_profile(needs.on_mig, info, matching)
        yield from [found] if isinstance(found, Refusal) else ((needs.on_mig, p) for p in found)
    elif not devices.can_run_mig(gpu) and any(
        _would_select(needs, info, placement) for placement in judged_placements(gpu)
    ):
        yield _MIG_OFF


def judged_placements(gpu: Gpu) -> list[MigPlacement]:
    """The MIG devices put to selectors: those on offer, or with MIG off for good one per profile."""
    if gpu.mig and not devices.can_run_mig(gpu):
        return [MigPlacement(p.name, p.starts[0], p.size) for p in gpu.mig.profiles]
    return list(devices.placements(gpu))


def _would_select(needs: DeviceNeeds, info: GpuInfo, placement: MigPlacement) -> bool:
    """Whether a device that is not on offer would match. It cannot make a selector fail."""
    try:
        return _selected(needs, info, placement)
    except InputError:
        return False


def _forbidden(info: GpuInfo, share: Share) -> Refusal | None:
    settings, modes = info.settings, {booking.mode_of(share), share.strategy.value}
    if share.role is Role.ADMIN:
        return None
    for mode in sorted(modes - {"Exclusive"} or modes):
        if settings.allowed is not None and mode not in settings.allowed:
            return _unavailable(f"the GpuNode's allowedStrategies leave out {mode}")
        module = settings.inventory.cgpu
        if mode in ("MPS", "MIG") and module and not module.mix_strategies:
            return _unavailable(f"a cGPU node offers {mode} only with cgpu.mixStrategies")
    return None


def is_of_type(info: GpuInfo, gpu_type: str) -> bool:
    """`gpu_type` may be several, joined by commas."""
    return node_labels.type_key(info.settings.gpu_type) in node_labels.type_key(gpu_type).split(",")


def _share(
    needs: DeviceNeeds,
    info: GpuInfo,
    settings: Settings,
    placement: MigPlacement | None,
    position: int,
) -> Share | Refusal:
    gpu, inventory = info.gpu, info.settings.inventory
    if settings.gpu_type and not is_of_type(info, settings.gpu_type):
        return OTHER_TYPE
    in_mig_mode = bool(placement) or needs.role is Role.MIG_PARENT or not devices.can_run_whole(gpu)
    if settings.selector and not settings.selector.matches(
        device_of(info, None), mig_enabled=in_mig_mode
    ):
        return NOT_SELECTED
    if needs.role is not Role.USE:
        return Share(needs.namespace, role=needs.role, mig=placement, family=needs.family)
    by_device = dict(settings.memory_mib_by_device)
    uuid = (placement.uuid or "") if placement else gpu.uuid
    settings = dataclasses.replace(
        settings,
        memory_mib=settings.memory_mib_on(position, uuid),
        whole=settings.whole or (needs.several and settings.strategy is Strategy.MPS),
    )
    if by_device and settings.memory_mib is None and any(isinstance(key, str) for key in by_device):
        return Refusal(
            Reason.NO_MATCH, "not named in defaultPerDevicePinnedMemoryLimit, which has no default"
        )
    scope = needs.policy.scope_for(settings)
    base = Share(
        needs.namespace,
        settings.strategy,
        scope=scope,
        team=needs.policy.team if scope == "Team" else None,
        mig=placement,
        family=needs.family,
        user=needs.user if settings.strategy is Strategy.MPS else None,
    )

    def sized(clients: int) -> Share | Refusal:
        with_clients = dataclasses.replace(base, clients=clients)
        return booking.size(with_clients, settings, Target(gpu, placement), inventory)

    # As many of the claim's clients as the device can ever hold, and at least this pod's own.
    more = range(needs.own_clients + 1, needs.clients + 1)
    fitting = bisect.bisect(more, False, key=lambda clients: isinstance(sized(clients), Refusal))
    return sized(needs.own_clients + fitting)


def is_own(own: OwnShare, info: GpuInfo) -> bool:
    """A model has no name, and stands for the GPU if it is of the same kind."""
    return info.gpu.name in (own.gpu_name, "") and info.kind == own.kind


@functools.lru_cache(maxsize=32768)
def offers(needs: DeviceNeeds, info: GpuInfo, position: int) -> tuple[Share, ...] | Refusal:
    """The shares that the GPU could give if it were idle.

    `position` is the device's index in its group, which per-device limits refer to.
    """
    if info.gpu.problem:
        return Refusal(Reason.UNHEALTHY, f"withdrawn, as {info.gpu.problem}")
    if needs.own:
        return (needs.own.share,) if is_own(needs.own, info) else _NOT_ITS_OWN
    if info.settings.cordoned:
        return Refusal(Reason.CORDONED, "cordoned")
    shares, refusal = [], NOT_SELECTED
    for candidate in _candidates(needs, info):
        found = (
            candidate
            if isinstance(candidate, Refusal)
            else _share(needs, info, *candidate, position)
        )
        if isinstance(found, Share):
            found = _forbidden(info, found) or found
        if isinstance(found, Share):
            shares.append(found)
        elif refusal is NOT_SELECTED:
            refusal = found
    return tuple(shares) or refusal


@functools.lru_cache(maxsize=32768)
def least_mib(needs: DeviceNeeds, info: GpuInfo) -> float:
    """No GPU of this kind with less memory free could serve these needs. It spares a closer look."""
    offered = offers(needs, info, 0)
    if needs.by_device or needs.role is not Role.USE:
        return 0
    if isinstance(offered, Refusal):
        return math.inf
    # MIG instances are booked in slices, and a share may fit inside one that exists.
    return min(0 if share.mig else booking.booked_mib(info.gpu, [share]) for share in offered)


def taint_against(needs: DeviceNeeds, info: GpuInfo, share: Share) -> Refusal | None:
    for found in () if needs.own else info.settings.taints:
        if found.covers(share.mig) and found.taint not in needs.tolerated:
            return Refusal(Reason.DEVICE_TAINT, f"tainted with {found.taint.describe()}")
    return None


@functools.lru_cache(maxsize=8192)
def mig_room(occupancy: Occupancy) -> tuple[int, ...]:
    """How many placements each profile has left, the largest profile first."""
    gpu = occupancy.model.gpu
    taken = mig.instances(occupancy.shares) | set(gpu.mig.instances if gpu.mig else ())
    profiles = sorted(
        gpu.mig.profiles if gpu.mig else (), key=lambda p: (-p.size, -p.multiprocessors)
    )
    return tuple(
        sum(not any(map(MigPlacement(p.name, start, p.size).overlaps, taken)) for start in p.starts)
        for p in profiles
    )


@functools.lru_cache(maxsize=131072)
def moves(
    needs: DeviceNeeds, info: GpuInfo, occupancy: Occupancy, position: int = 0
) -> tuple[Move, ...] | Refusal:
    """The shares that fit now. The first keeps the largest MIG profiles possible."""
    offered = offers(needs, info, position)
    if isinstance(offered, Refusal):
        return offered
    if info.model in needs.barred:
        return Refusal(Reason.BUDGET_LIMIT, "more than the team's budget allows")
    if needs.family and needs.role is Role.USE:
        parents = {share.family for share in occupancy.shares if share.role is Role.MIG_PARENT}
        if needs.family not in parents:
            return Refusal(Reason.NO_MATCH, "not the GPU that gpuClaimName names")
    # A tainted device is still among the offers, so that `All` waits for it, as in kube-scheduler.
    if info.settings.taints:
        barred = [taint_against(needs, info, share) for share in offered]
        offered = tuple(share for share, taint in zip(offered, barred, strict=True) if not taint)
        if not offered:
            return next(filter(None, barred))
    conflicts = [booking.conflict(info.gpu, occupancy.shares, share) for share in offered]
    fitting = [
        (s, occupancy.plus(s))
        for s, conflict in zip(offered, conflicts, strict=True)
        if not conflict
    ]
    if len(fitting) > 1:
        # A GPU comes before an instance, then the most MIG room left, and then the least load.
        fitting.sort(key=lambda m: (m[0].mig is None, mig_room(m[1]), -m[1].load), reverse=True)
    return tuple(fitting) or max(filter(None, conflicts), key=lambda refusal: refusal.free)
