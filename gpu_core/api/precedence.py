"""Which config applies to a request. Every part of the driver asks here.

A class's configs are defaults, a claim's beat them, and a later one beats an earlier. The winner
applies whole, but keeps an earlier choice of GPU that it says nothing of. NVIDIA's kinds each apply
to one type of device, so GPUs and MIG instances can have different winners. A size is no default:
what comes after it may only lower its limits. A pod's annotations replace no config, and refine the winner.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from gpu_core import names
from gpu_core.api import node_labels
from gpu_core.api.config import Reference, read_config
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass, DeviceConfig

LookUp = Callable[[Reference], Settings]
"""Reads a named parameters object. Raises InputError if it is missing or bad."""

_LOWERABLE = ("memory_mib", "compute_percent")
_KEPT = (
    "count",
    "gpu_type",
    "selector",
    "placement",
    "neighbours",
    "mig_profile",
    "mig_memory_mib",
)
"""A config that leaves one of these out keeps the size's."""


@dataclass(frozen=True)
class Config:
    """One of a class's or a claim's configs, with what it means."""

    where: str
    """The words that name it in an error."""
    given: DeviceConfig
    settings: Settings


@dataclass(frozen=True)
class Winners:
    """The settings that apply to one request, on each type of device."""

    on_gpu: Settings = field(default_factory=Settings)
    on_mig: Settings = field(default_factory=Settings)
    wrong_type: Literal["gpu", "mig"] | None = None
    """A config names the request, and cannot apply to devices of this type."""
    last: str = ""
    """Where the last config that applies is. Requests under one config may form a group."""

    def on(self, *, mig: bool) -> Settings:
        return self.on_mig if mig else self.on_gpu

    def for_named_claim(self) -> "Winners":
        return replace(
            self, on_gpu=self.on_gpu.for_named_claim(), on_mig=self.on_mig.for_named_claim()
        )


def _ours(
    configs: Iterable[DeviceConfig], where: str
) -> Iterator[tuple[str, DeviceConfig, Settings | Reference]]:
    for index, config in enumerate(configs):
        if (parameters := config.parameters_for(names.DRIVER)) is not None:
            place = f"{where}config[{index}].opaque.parameters"
            yield place, config, read_config(parameters, place)


def references(configs: Iterable[DeviceConfig], where: str) -> set[Reference]:
    return {found for _, _, found in _ours(configs, where) if isinstance(found, Reference)}


def read(configs: Iterable[DeviceConfig], where: str, look_up: LookUp) -> Iterator[Config]:
    """This driver's configs, one by one. `where` is what stands before `config[0]` in an error."""
    for place, config, found in _ours(configs, where):
        yield Config(place, config, look_up(found) if isinstance(found, Reference) else found)


def of_class(device_class: DeviceClass, look_up: LookUp = lambda _: Settings()) -> list[Config]:
    configs = list(read(device_class.spec.config, f"DeviceClass {device_class.key}: ", look_up))
    if configs and device_class.metadata.labels.get(names.SIZE_LABEL) == "true":
        last = configs[-1].settings
        size = replace(last, is_size=True, count=last.count or 1)
        configs[-1] = replace(configs[-1], settings=size)
    return configs


def _lowered(size: Settings, config: Config) -> Settings:
    """The size with the config's limits. Raises InputError if it differs in anything else."""
    own = config.settings
    limits = {name: getattr(own, name) for name in _LOWERABLE}
    is_lower = all(
        getattr(size, name) is None or (limit is not None and limit <= getattr(size, name))
        for name, limit in limits.items()
    )
    # Threads alone come with that part of the memory, which an amount could exceed.
    adds_memory = size.memory_mib is None and own.memory_mib and size.compute_percent
    lowered = replace(size, **limits)
    unsaid = {name: getattr(size, name) for name in _KEPT if getattr(own, name) is None}
    if is_lower and not adds_memory and replace(own, is_size=True, **unsaid) == lowered:
        return lowered
    raise InputError(
        f"{config.where}: the request is for a named size, whose memory and thread limits a claim "
        "can lower, and nothing else; remove this config, or ask for another size"
    )


def _after(earlier: Settings, own: Settings) -> Settings:
    return replace(
        own, gpu_type=own.gpu_type or earlier.gpu_type, selector=own.selector or earlier.selector
    )


def refined(settings: Settings, own: Settings, where: str) -> Settings:
    """With what a pod's annotations say. They can narrow its types, and never undo a size."""
    allowed = set(map(node_labels.type_key, settings.gpu_types))
    types = [t for t in own.gpu_types if not allowed or node_labels.type_key(t) in allowed]
    if own.gpu_type and not types:
        raise InputError(
            f"{where}: the request's size or parameters have gpuType: {settings.gpu_type}, and not "
            f"{own.gpu_type}; remove the annotation, or ask for another size"
        )
    if settings.is_size and len({own.placement, settings.placement} - {None}) > 1:
        raise InputError(
            f"{where}: the request's size has placement: {settings.placement}; remove the "
            "annotation, or ask for another size"
        )
    return replace(
        settings,
        gpu_type=",".join(types) or settings.gpu_type,
        placement=own.placement or settings.placement,
        neighbours=own.neighbours or settings.neighbours,
    )


def winners(configs: Iterable[Config], request: str) -> Winners:
    """`configs` has the class's first. `request` is `main` or `main/sub`. Raises InputError."""
    found = Winners()
    for config in configs:
        if not config.given.covers(request) or config.settings.applies_to == "none":
            continue
        settings, is_named = config.settings, bool(config.given.requests)
        if settings.applies_to == "winner":
            on_gpu, on_mig = (
                refined(s, settings, config.where) for s in (found.on_gpu, found.on_mig)
            )
            found = replace(found, on_gpu=on_gpu, on_mig=on_mig)
            continue
        if found.on_gpu.is_size:
            settings = _lowered(found.on_gpu, config)
        on_gpu, on_mig = _after(found.on_gpu, settings), _after(found.on_mig, settings)
        if settings.applies_to == "any":
            found = Winners(on_gpu, on_mig, None, config.where)
        elif settings.applies_to == "gpu":
            found = Winners(on_gpu, found.on_mig, "mig" if is_named else None, config.where)
        else:
            found = Winners(found.on_gpu, on_mig, "gpu" if is_named else None, config.where)
    return found
