"""All that a node's labels mean to this driver: our own, GKE's, NVIDIA's and ACK's.

With the controller allocating, other systems' labels govern only pods translated from those
systems. With kube-scheduler allocating, GKE's and ACK's choose the node's one strategy.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, get_args

from gpu_core import names
from gpu_core.api import devices
from gpu_core.api.inventory import Gpu, Mode
from gpu_core.api.reasons import Reason
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.booking import Refusal


class _AckSchedule(NamedTuple):
    mode: Mode
    splits_compute: bool


DEFAULT_SEATS = 4
"""For a shared GPU of NVIDIA's plugin, on a node whose labels give no number."""
_MODES: dict[str, Mode] = {mode: mode for mode in get_args(Mode)}
_GKE_STRATEGIES = {"time-sharing": Strategy.TIME_SLICING, "mps": Strategy.MPS}
_GFD_STRATEGIES = {"time-slicing": Strategy.TIME_SLICING, "mps": Strategy.MPS}
_ACK_SCHEDULES = {
    "cgpu": _AckSchedule("CGPU", splits_compute=False),
    "core_mem": _AckSchedule("CGPU", splits_compute=True),
    # `share` means no isolation on ACK. Here the quota is enforced, or the node is not chosen.
    "share": _AckSchedule("CGPU", splits_compute=False),
    "mps": _AckSchedule("MPS", splits_compute=True),
    "mig": _AckSchedule("MIG", splits_compute=False),
}
ABOUT_SHARING = (
    names.GFD_PRODUCT,
    names.GFD_STRATEGY,
    names.GFD_REPLICAS,
    names.GKE_STRATEGY,
    names.GKE_MAX_CLIENTS,
    names.GKE_PARTITION,
    names.ACK_SCHEDULE,
)


def gpu_type(gpu: Gpu, labels: Mapping[str, str]) -> str:
    return labels.get(names.GKE_ACCELERATOR) or devices.model_type(gpu.product_name)


def type_key(name: str) -> str:
    """The form in which two types are compared."""
    return name.lower()


def strategy_from(labels: Mapping[str, str]) -> Mode:
    """The node's one strategy, when kube-scheduler allocates."""
    if mode := _MODES.get(labels.get(names.STRATEGY_LABEL, "")):
        return mode
    if schedule := _ACK_SCHEDULES.get(labels.get(names.ACK_SCHEDULE, "")):
        return schedule.mode
    if strategy := _GKE_STRATEGIES.get(labels.get(names.GKE_STRATEGY, "")):
        return strategy.value
    return "MIG" if names.GKE_PARTITION in labels else "Exclusive"


def spreads(settings: Settings, labels: Mapping[str, str]) -> bool:
    """Whether the request takes the emptiest of this node's GPUs."""
    return settings.node_labels == "ACK" and labels.get(names.ACK_PLACEMENT) == "spread"


def about_sharing(labels: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Those that `settings_on` reads."""
    return tuple((key, labels[key]) for key in ABOUT_SHARING if key in labels)


def settings_on(settings: Settings, labels: Mapping[str, str]) -> Settings | Refusal:
    if settings.node_labels == "GKE":
        profile = labels.get(names.GKE_PARTITION, settings.mig_profile)
        settings = dataclasses.replace(settings, mig_profile=profile)
        return _gke(settings, labels) if names.GKE_STRATEGY in labels else _gfd(settings, labels)
    if settings.node_labels == "ACK":
        return _ack(settings, labels.get(names.ACK_SCHEDULE))
    return settings


def _seats(text: str) -> int | None:
    return int(text) if text.isdecimal() and 0 < int(text) <= 100 else None


def _one_of(seats: int, strategy: Strategy, settings: Settings) -> Settings:
    if strategy is Strategy.MPS:
        percent = 100 // seats
        return dataclasses.replace(
            settings, strategy=strategy, compute_percent=percent, max_clients=None
        )
    return dataclasses.replace(settings, strategy=strategy, max_clients=seats)


def _gke(settings: Settings, labels: Mapping[str, str]) -> Settings | Refusal:
    strategy = _GKE_STRATEGIES.get(labels[names.GKE_STRATEGY])
    seats = _seats(labels.get(names.GKE_MAX_CLIENTS, ""))
    if strategy is None or seats is None:
        text = (
            f"the node needs {names.GKE_STRATEGY}=time-sharing or mps, and {names.GKE_MAX_CLIENTS}"
        )
        return Refusal(Reason.STRATEGY_UNAVAILABLE, text)
    if settings.count != 1 or settings.is_part:
        return Refusal(
            Reason.STRATEGY_UNAVAILABLE, "the node shares its GPUs, and gives a container only one"
        )
    return _one_of(seats, strategy, settings)


def _gfd(settings: Settings, labels: Mapping[str, str]) -> Settings:
    """NVIDIA's plugin marks the product as shared only where nvidia.com/gpu itself is a seat."""
    product, strategy = labels.get(names.GFD_PRODUCT), labels.get(names.GFD_STRATEGY)
    is_seat = product.endswith("-SHARED") if product else strategy in _GFD_STRATEGIES
    if not (is_seat or settings.max_clients) or settings.count != 1 or settings.is_part:
        return settings
    replicas = _seats(labels.get(names.GFD_REPLICAS, ""))
    seats = replicas if replicas and replicas > 1 else DEFAULT_SEATS
    return _one_of(seats, _GFD_STRATEGIES.get(strategy or "", Strategy.TIME_SLICING), settings)


def _ack(settings: Settings, label: str | None) -> Settings | Refusal:
    if label is None:
        return settings
    schedule = _ACK_SCHEDULES.get(label)
    serves = schedule is not None and (schedule.splits_compute or settings.compute_percent is None)
    if schedule is None or schedule.mode == "MIG" or not serves:
        return Refusal(Reason.STRATEGY_UNAVAILABLE, f"the node has {names.ACK_SCHEDULE}={label}")
    return dataclasses.replace(settings, strategy=Strategy(schedule.mode))
