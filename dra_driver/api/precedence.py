"""Which config applies to a request. Every part of the driver asks here.

A class's configs are defaults, a claim's beat them, and a later one beats an earlier. The winner
applies whole. NVIDIA's kinds each apply to one type of device, so GPUs and MIG instances can have
different winners.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from dra_driver.api import names
from dra_driver.api.config import Reference, read_config
from dra_driver.api.objects import DeviceConfig
from dra_driver.api.settings import Settings

LookUp = Callable[[Reference], Settings]
"""Reads a named parameters object. Raises InputError if it is missing or bad."""


@dataclass(frozen=True)
class Config:
    where: str
    """The words that name it in an error."""
    given: DeviceConfig
    settings: Settings


@dataclass(frozen=True)
class Winners:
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


def winners(configs: Iterable[Config], request: str) -> Winners:
    """`configs` has the class's first. `request` is `main` or `main/sub`."""
    found = Winners()
    for config in configs:
        if not config.given.covers(request):
            continue
        settings, is_named = config.settings, bool(config.given.requests)
        if settings.applies_to == "any":
            found = Winners(settings, settings, None, config.where)
        elif settings.applies_to == "gpu":
            found = Winners(settings, found.on_mig, "mig" if is_named else None, config.where)
        else:
            found = Winners(found.on_gpu, settings, "gpu" if is_named else None, config.where)
    return found
