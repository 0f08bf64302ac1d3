"""Reads an opaque device config, in any dialect, into Settings."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from gpu_core import names
from gpu_core.api.foreign import options
from gpu_core.api.parameters import (
    GpuClaimParameters,
    MigDeviceClaimParameters,
    NvidiaConfig,
    Refinement,
)
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import Input, InputError, WholeNumber, parse, quoted, suggest

PARAMETER_KINDS: dict[str, type[GpuClaimParameters | MigDeviceClaimParameters]] = {
    "GpuClaimParameters": GpuClaimParameters,
    "MigDeviceClaimParameters": MigDeviceClaimParameters,
}
MAX_VALUES = 4096
TRANSLATED_KIND = "TranslatedResources"
REFINEMENT_KIND = "PodAnnotations"
_API_VERSIONS = {
    **dict.fromkeys(PARAMETER_KINDS, names.API_VERSION),
    "GpuConfig": names.NVIDIA_API_VERSION,
    "MigDeviceConfig": names.NVIDIA_API_VERSION,
    TRANSLATED_KIND: names.API_VERSION,
    REFINEMENT_KIND: names.API_VERSION,
}


@dataclass(frozen=True)
class Reference:
    """Parameters kept in an object of the claim's namespace."""

    kind: str
    name: str


class _Parameters(Input):
    name: str | None = Field(None, pattern=r"^[a-z0-9][-a-z0-9.]{0,252}$")
    spec: dict[str, Any] | None = None


class _Translated(Input):
    resources: dict[str, Annotated[WholeNumber, Field(ge=1, lt=2**31)]]
    options: dict[str, str] = Field(default_factory=dict)


def _values(tree: object) -> Iterator[object]:
    unseen = [tree]
    while unseen:
        yield (value := unseen.pop())
        if isinstance(value, dict | list):
            unseen += value.values() if isinstance(value, dict) else value


def read_spec(kind: str, spec: object, where: str) -> Settings:
    if any(True for _ in itertools.islice(_values(spec), MAX_VALUES, None)):
        raise InputError(f"{where}: spec has more than {MAX_VALUES} values; shorten its selector")
    return parse(PARAMETER_KINDS[kind], {} if spec is None else spec, where, "spec").settings()


def read_config(parameters: Mapping[str, Any], where: str) -> Settings | Reference:
    kind, api_version = parameters.get("kind"), parameters.get("apiVersion")
    if not isinstance(kind, str) or kind not in _API_VERSIONS:
        hint = suggest(str(kind), _API_VERSIONS, "kinds")
        raise InputError(f"{where}: kind: {quoted(kind)} is not supported; {hint}")
    if api_version != _API_VERSIONS[kind]:
        raise InputError(
            f"{where}: apiVersion: {quoted(api_version)} is not supported for {kind}; "
            f"write {_API_VERSIONS[kind]}"
        )
    body = {key: value for key, value in parameters.items() if key not in ("apiVersion", "kind")}
    if kind == TRANSLATED_KIND:
        translated = parse(_Translated, body, where)
        return options.settings_for(translated.resources, translated.options, where)
    if kind == REFINEMENT_KIND:
        return parse(Refinement, body, where).settings()
    if kind not in PARAMETER_KINDS:
        return parse(NvidiaConfig, body, where).settings("gpu" if kind == "GpuConfig" else "mig")
    given = parse(_Parameters, body, where)
    if (given.name is None) == (given.spec is None):
        raise InputError(f"{where}: give exactly one of name (a {kind} object) and spec")
    return Reference(kind, given.name) if given.name else read_spec(kind, given.spec, where)


def translated_amounts(parameters: Mapping[str, Any]) -> dict[str, int] | None:
    """The original resources behind a translated claim; None for any other config."""
    if parameters.get("kind") == TRANSLATED_KIND:
        with contextlib.suppress(InputError):
            return parse(_Translated, {"resources": parameters.get("resources")}, "").resources
    return None
