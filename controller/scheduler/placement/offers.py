"""What one GPU can give one Want: first if it were idle, then as it is booked now."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from controller.scheduler.placement.demand import Want
from controller.scheduler.placement.node_state import Card, Usage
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
_MIG_OFF = Refusal(
    Reason.STRATEGY_UNAVAILABLE,
    "MIG mode is off, and this GPU cannot be switched on demand (before Hopper it needs a reset); "
    "an administrator can run nvidia-smi -mig 1",
)
_MIG_ON = Refusal(
    Reason.STRATEGY_UNAVAILABLE, "in MIG mode, which an administrator has to switch off"
)
Move = tuple[Share, Usage]


@functools.lru_cache(maxsize=4096)
def _device_of_model(model: Card, placement: MigPlacement | None) -> Device:
    # The shipped classes shut kube-scheduler out by this attribute, and must let us in.
    return devices.device_for(model.site.inventory, model.gpu, placement, allocator="scheduler")


def device_of(card: Card, placement: MigPlacement | None) -> Device:
    """The device as selectors and constraints see it, which is without its name."""
    common = _device_of_model(card.model, placement)
    if card.alike is None:
        return common
    return Device("", common.attributes | devices.identity_of(card.gpu, placement), common.capacity)


def _selected(want: Want, card: Card, placement: MigPlacement | None) -> bool:
    device = device_of(card, placement)
    if not all(selector.matches(device) for selector in want.selectors):
        return False
    if want.wrong_type == ("mig" if placement else "gpu"):
        given, right = "GpuConfig", "MigDeviceConfig"
        if placement is None:
            given, right = right, given
        raise InputError(f"a {given} names a request for the other type of device; use {right}")
    return True


def _of_profile(
    settings: Settings, card: Card, placements: Sequence[MigPlacement]
) -> Sequence[MigPlacement] | Refusal:
    gpu, name = card.gpu, settings.mig_profile
    if not settings.wants_mig:
        return placements
    if gpu.mig is None:
        return Refusal(Reason.STRATEGY_UNAVAILABLE, "no MIG support")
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


def _whole_gpu(want: Want, card: Card, settings: Settings) -> Sequence[None] | Refusal:
    if want.role is Role.MIG_PARENT:
        return [None] if devices.can_run_mig(card.gpu) else _MIG_OFF
    asks_for_mode = settings.selector and "mig_enabled" in settings.selector.properties()
    unshared = settings.strategy is Strategy.EXCLUSIVE
    usable = (
        devices.can_run_whole(card.gpu) or want.role is Role.ADMIN or (asks_for_mode and unshared)
    )
    return [None] if usable else _MIG_ON


def _candidates(want: Want, card: Card) -> Iterator[tuple[Settings, MigPlacement | None] | Refusal]:
    """The devices that the request selects, each with the settings that apply to it."""
    gpu, placements = card.gpu, list(devices.placements(card.gpu))
    if want.role is Role.ADMIN:
        placements = [placement for placement in placements if placement.uuid]
    found: Sequence[MigPlacement | None] | Refusal
    if _selected(want, card, None):
        settings = node_labels.settings_on(want.on_gpu, dict(card.site.labels))
        if isinstance(settings, Refusal):
            yield settings
            return
        found = (
            _of_profile(settings, card, placements)
            if settings.wants_mig
            else _whole_gpu(want, card, settings)
        )
        yield from [found] if isinstance(found, Refusal) else ((settings, p) for p in found)
        if settings.wants_mig:
            return
    if want.role is Role.MIG_PARENT:
        return
    if matching := [placement for placement in placements if _selected(want, card, placement)]:
        found = _of_profile(want.on_mig, card, matching)
        yield from [found] if isinstance(found, Refusal) else ((want.on_mig, p) for p in found)
    elif not devices.can_run_mig(gpu) and any(
        _would_select(want, card, placement) for placement in judged_placements(gpu)
    ):
        yield _MIG_OFF


def judged_placements(gpu: Gpu) -> list[MigPlacement]:
    """Those on offer. With MIG mode off for good, one of each profile, to say that it is off."""
    if gpu.mig and not devices.can_run_mig(gpu):
        return [MigPlacement(p.name, p.starts[0], p.size) for p in gpu.mig.profiles]
    return list(devices.placements(gpu))


def _would_select(want: Want, card: Card, placement: MigPlacement) -> bool:
    """For a device that is not on offer, and so cannot make a selector fail."""
    try:
        return _selected(want, card, placement)
    except InputError:
        return False


def _forbidden(card: Card, share: Share) -> Refusal | None:
    site, modes = card.site, {booking.mode_of(share), share.strategy.value}
    if share.role is Role.ADMIN:
        return None
    for mode in sorted(modes - {"Exclusive"} or modes):
        if site.allowed is not None and mode not in site.allowed:
            return Refusal(
                Reason.STRATEGY_UNAVAILABLE, f"the GpuNode's allowedStrategies leave out {mode}"
            )
        module = site.inventory.cgpu
        if mode in ("MPS", "MIG") and module and not module.mix_strategies:
            return Refusal(
                Reason.STRATEGY_UNAVAILABLE,
                f"a cGPU node offers {mode} only with cgpu.mixStrategies",
            )
    return None


def is_of_type(card: Card, gpu_type: str) -> bool:
    return node_labels.type_key(gpu_type) == node_labels.type_key(card.site.gpu_type)


def _share(
    want: Want, card: Card, settings: Settings, placement: MigPlacement | None, position: int
) -> Share | Refusal:
    gpu, inventory = card.gpu, card.site.inventory
    if settings.gpu_type and not is_of_type(card, settings.gpu_type):
        return OTHER_TYPE
    in_mig_mode = bool(placement) or want.role is Role.MIG_PARENT or not devices.can_run_whole(gpu)
    if settings.selector and not settings.selector.matches(
        device_of(card, None), mig_enabled=in_mig_mode
    ):
        return NOT_SELECTED
    if want.role is not Role.USE:
        return Share(want.namespace, role=want.role, mig=placement, family=want.family)
    by_device = dict(settings.memory_mib_by_device)
    uuid = (placement.uuid or "") if placement else gpu.uuid
    settings = dataclasses.replace(
        settings,
        memory_mib=settings.memory_mib_on(position, uuid),
        whole=settings.whole or (want.several and settings.strategy is Strategy.MPS),
    )
    if by_device and settings.memory_mib is None and any(isinstance(key, str) for key in by_device):
        return Refusal(
            Reason.NO_MATCH, "not named in defaultPerDevicePinnedMemoryLimit, which has no default"
        )
    base = Share(
        want.namespace,
        settings.strategy,
        scope=want.policy.scope_for(settings),
        mig=placement,
        family=want.family,
        user=want.user if settings.strategy is Strategy.MPS else None,
    )

    def sized(clients: int) -> Share | Refusal:
        with_clients = dataclasses.replace(base, clients=clients)
        return booking.size(with_clients, settings, Target(gpu, placement), inventory)

    # As many of the claim's clients as the device can ever hold, and at least this pod's own.
    more = range(want.own_clients + 1, want.clients + 1)
    fitting = bisect.bisect(more, False, key=lambda clients: isinstance(sized(clients), Refusal))
    return sized(want.own_clients + fitting)


@functools.lru_cache(maxsize=32768)
def offers(want: Want, card: Card, position: int) -> tuple[Share, ...] | Refusal:
    """The shares that the GPU could give if it were idle.

    `position` is the device's place in its group, which per-device limits refer to.
    """
    if card.gpu.problem:
        return Refusal(Reason.UNHEALTHY, f"withdrawn, as {card.gpu.problem}")
    if card.site.cordoned:
        return Refusal(Reason.CORDONED, "cordoned")
    shares, refusal = [], NOT_SELECTED
    for candidate in _candidates(want, card):
        share = (
            candidate
            if isinstance(candidate, Refusal)
            else _share(want, card, *candidate, position)
        )
        if isinstance(share, Share) and not (forbidden := _forbidden(card, share)):
            shares.append(share)
        elif refusal is NOT_SELECTED:
            refusal = share if isinstance(share, Refusal) else forbidden or refusal
    return tuple(shares) or refusal


@functools.lru_cache(maxsize=32768)
def least_mib(want: Want, card: Card) -> float:
    """No GPU of this kind with less memory free could serve the want. It spares a closer look."""
    offered = offers(want, card, 0)
    if want.by_device or want.role is not Role.USE:
        return 0
    if isinstance(offered, Refusal):
        return math.inf
    # MIG instances are booked in slices, and a share may fit inside one that exists.
    return min(0 if share.mig else booking.booked_mib(card.gpu, [share]) for share in offered)


def taint_against(want: Want, card: Card, share: Share) -> Refusal | None:
    for found in card.site.taints:
        if found.covers(share.mig) and found.taint not in want.tolerated:
            return Refusal(Reason.DEVICE_TAINT, f"tainted with {found.taint.describe()}")
    return None


@functools.lru_cache(maxsize=8192)
def mig_room(usage: Usage) -> tuple[int, ...]:
    """How many places each profile has left, the largest profile first."""
    gpu = usage.model.gpu
    taken = mig.instances(usage.held) | set(gpu.mig.instances if gpu.mig else ())
    profiles = sorted(
        gpu.mig.profiles if gpu.mig else (), key=lambda p: (-p.size, -p.multiprocessors)
    )
    return tuple(
        sum(not any(map(MigPlacement(p.name, start, p.size).overlaps, taken)) for start in p.starts)
        for p in profiles
    )


@functools.lru_cache(maxsize=131072)
def moves(want: Want, card: Card, usage: Usage, position: int = 0) -> tuple[Move, ...] | Refusal:
    """The shares that fit now. The first keeps the largest MIG profiles possible."""
    offered = offers(want, card, position)
    if isinstance(offered, Refusal):
        return offered
    if card.model in want.barred:
        return Refusal(Reason.BUDGET_LIMIT, "more than the team's budget allows")
    if want.family and want.role is Role.USE:
        parents = {share.family for share in usage.held if share.role is Role.MIG_PARENT}
        if want.family not in parents:
            return Refusal(Reason.NO_MATCH, "not the GPU that gpuClaimName names")
    # A tainted device is still among the offers, so that `All` waits for it, as in kube-scheduler.
    if card.site.taints:
        barred = [taint_against(want, card, share) for share in offered]
        offered = tuple(share for share, taint in zip(offered, barred, strict=True) if not taint)
        if not offered:
            return next(filter(None, barred))
    conflicts = [booking.conflict(card.gpu, usage.held, share) for share in offered]
    fitting = [
        (s, usage.plus(s)) for s, conflict in zip(offered, conflicts, strict=True) if not conflict
    ]
    if len(fitting) > 1:
        fitting.sort(key=lambda m: (m[0].mig is None, mig_room(m[1]), -m[1].load), reverse=True)
    return tuple(fitting) or max(filter(None, conflicts), key=lambda refusal: refusal.free)
