"""The annotations that say more of the GPUs which a pod asks for: type, placement and neighbours.

They go into each claim that is made for the pod, as one more config, which refines the others.
"""

from collections.abc import Mapping
from typing import Any, get_args

from controller.admission.translation.context import Ask, Json
from gpu_core import names
from gpu_core.api import precedence
from gpu_core.api.config import REFINEMENT_KIND
from gpu_core.api.parameters import Refinement, check_gpu_types
from gpu_core.api.settings import Placement, Settings
from gpu_core.api.share import Strategy
from gpu_core.k8s.model import InputError, parse, quoted, suggest

_FIELDS = {names.GPU_TYPE: "gpuType", names.PLACEMENT: "placement", names.NEIGHBOURS: "neighbours"}
KEYS = tuple(_FIELDS)
_CHOICES: dict[str, dict[str, str]] = {
    names.PLACEMENT: {name: name for name in get_args(Placement)},
    names.NEIGHBOURS: {"capped": "Capped"},
}


def _value(key: str, given: object) -> str:
    """As the config spells it. Raises ValueError."""
    if not isinstance(given, str):
        raise ValueError(f"{quoted(given)} is not text; put it in quotes")
    if key == names.GPU_TYPE:
        return check_gpu_types(given)
    if (text := given.strip()) not in _CHOICES[key]:
        raise ValueError(f"{quoted(given)} is not valid; {suggest(text, _CHOICES[key])}")
    return _CHOICES[key][text]


def _read(annotations: Mapping[str, Any], where: str) -> Ask:
    found: Ask = {}
    for key in filter(annotations.__contains__, KEYS):
        try:
            found[key] = _value(key, annotations[key])
        except ValueError as error:
            raise InputError(f"{where}: annotation {key}: {error}") from error
    return found


def unserved(annotations: Mapping[str, Any]) -> str | None:
    """What to tell a pod that has one of them, and no claim made for it unless it is translated."""
    keys = [key for key in KEYS if key in annotations]
    if not keys or names.GPU in annotations or names.TRANSLATED in annotations:
        return None
    return (
        f"annotation {keys[0]} needs {names.GPU} beside it, or GPU resources in a namespace with "
        f"the label {names.TRANSLATE_LABEL}=true; for a claim of your own, say it in the claim's "
        "GpuClaimParameters"
    )


def parameters_for(ask: Ask, where: str) -> Json | None:
    """Those of the config that refines the ask. Raises InputError, as anyone can write an ask."""
    fields = {field: ask[key] for key, field in _FIELDS.items() if key in ask}
    parse(Refinement, fields, where)
    return {"apiVersion": names.API_VERSION, "kind": REFINEMENT_KIND, **fields} if fields else None


def _lack_of_a_percentage(settings: Settings) -> str:
    if settings.strategy is Strategy.TIME_SLICING:
        return "a time-sliced share books no threads; remove it, or name a size that uses MPS"
    if settings.strategy is Strategy.EXCLUSIVE:
        return "the pod asks for no share with a percentage; remove it, or ask for 25% or the like"
    return 'the share has no percentage to protect; give it one, as in "25%,8Gi", or remove it'


def of(annotations: Mapping[str, Any], settings: Settings, where: str) -> Ask:
    """What they add to an ask that means these settings. Raises InputError if they cannot apply."""
    added = _read(annotations, where)
    if names.NEIGHBOURS in added and settings.compute_percent is None:
        raise InputError(
            f"{where}: annotation {names.NEIGHBOURS}: {_lack_of_a_percentage(settings)}"
        )
    for key, value in added.items():
        own = Refinement.model_validate({_FIELDS[key]: value}).settings()
        precedence.refined(settings, own, f"{where}: annotation {key}")
    return added
