"""From what a pod asks to the ResourceClaimTemplate that says the same."""

import hashlib
import json
from collections.abc import Mapping

from controller.admission.translation import one_line, refinements
from controller.admission.translation.context import Ask, Json
from gpu_core import names
from gpu_core.api import containers, resource_names
from gpu_core.api.config import TRANSLATED_KIND
from gpu_core.api.foreign import options
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim

PREFIX = "gpu-translated-"


def amounts_in(ask: Ask) -> dict[str, int]:
    return {name: value for name, value in ask.items() if isinstance(value, int)}


def options_in(ask: Ask) -> dict[str, str]:
    texts = ((name, value) for name, value in ask.items() if isinstance(value, str))
    return {name: text for name, text in texts if name not in refinements.KEYS}


def settings_of(ask: Ask, where: str) -> Settings:
    """What an ask in another system's words means."""
    return options.settings_for(amounts_in(ask), options_in(ask), where)


def template_name(ask: Ask) -> str:
    digest = hashlib.sha256(json.dumps(ask, sort_keys=True).encode()).hexdigest()
    return f"{PREFIX}{digest[:12]}"


def source_of(entry: Mapping[str, object]) -> str:
    """The name of the claim or the template in an entry of a pod's resourceClaims."""
    return str(entry.get("resourceClaimName") or entry.get("resourceClaimTemplateName") or "")


def is_ours(entry: Mapping[str, object]) -> bool:
    """Whether an entry of a pod's resourceClaims names a template or a claim that stands for an ask."""
    return source_of(entry).startswith(PREFIX)


def _devices(exactly: Json, *parameters: Json | None) -> Json:
    devices: Json = {"requests": [{"name": "gpu", "exactly": exactly}]}
    if each := list(filter(None, parameters)):
        devices["config"] = [{"opaque": {"driver": names.DRIVER, "parameters": p}} for p in each]
    return devices


def _foreign_devices(ask: Ask, where: str) -> Json:
    """The `devices` for another system's words, which travel along: the node decides their meaning."""
    amounts, given, count = amounts_in(ask), options_in(ask), settings_of(ask, where).count
    classes = (name for name in amounts if name.startswith(resource_names.CLASS_PREFIX))
    device_class = next(classes, names.GPU_CLASS).removeprefix(resource_names.CLASS_PREFIX)
    exactly: Json = {"deviceClassName": device_class, "count": count}
    if selectors := [{"cel": {"expression": text}} for text in options.selectors(given)]:
        exactly["selectors"] = selectors
    parameters = {"apiVersion": names.API_VERSION, "kind": TRANSLATED_KIND, "resources": amounts}
    parameters |= {"options": given} if given else {}
    devices = _devices(exactly, parameters, refinements.parameters_for(ask, where))
    if constraints := options.constraints(given, count or 1):
        devices["constraints"] = constraints
    return devices


def template_for(ask: Ask, where: str = "translated resources") -> Json:
    """The template for an ask, with no namespace. Raises InputError."""
    try:
        if names.GPU in ask:
            marked = {"annotations": {names.GPU: ask[names.GPU]}}
            devices = _devices(*one_line.request_for(ask), refinements.parameters_for(ask, where))
            spec = {"metadata": marked, "spec": {"devices": devices}}
        else:
            spec = {"spec": {"devices": _foreign_devices(ask, where)}}
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": template_name(ask)},
        "spec": spec,
    }


def claim_for(ask: Ask) -> Claim:
    return Claim.model_validate(template_for(ask)["spec"])


def owned_template(ask: Ask, namespace: str) -> Json:
    """The template, with the label by which the controller removes it once no pod names it."""
    template = template_for(ask)
    template["metadata"] |= {"namespace": namespace, "labels": {names.TRANSLATED: "true"}}
    return template


def read_annotation(annotations: Mapping[str, str], where: str) -> dict[str, Ask]:
    """What each of a pod's claims stands for. Anyone can write this, so it is checked."""
    try:
        claims = json.loads(annotations.get(names.TRANSLATED, "{}"))
        if len(claims) > containers.MAX_USERS:
            raise ValueError("too many entries")
        for ask in claims.values():
            if not all(type(value) in (int, str) for value in ask.values()):
                raise ValueError("neither a number nor text")
            resource_names.read_amounts(amounts_in(ask), where)
        return dict(claims)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{where}: the annotation {names.TRANSLATED} is damaged; remove it"
        ) from error
