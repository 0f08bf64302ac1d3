"""From the terms that a pod asked in to the ResourceClaimTemplate that says the same."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from controller.admission.translation import one_line
from controller.admission.translation.context import Terms
from gpu_core import names
from gpu_core.api import containers, resource_names
from gpu_core.api.config import TRANSLATED_KIND
from gpu_core.api.foreign import options
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import InputError

Json = dict[str, Any]


def amounts_in(terms: Terms) -> dict[str, int]:
    return {name: value for name, value in terms.items() if isinstance(value, int)}


def options_in(terms: Terms) -> dict[str, str]:
    return {name: value for name, value in terms.items() if isinstance(value, str)}


def settings_of(terms: Terms, where: str) -> Settings:
    """For terms in another system's words."""
    return options.settings_for(amounts_in(terms), options_in(terms), where)


def template_name(terms: Terms) -> str:
    digest = hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()
    return f"gpu-translated-{digest[:12]}"


def _devices(exactly: Json, parameters: Json | None) -> Json:
    devices: Json = {"requests": [{"name": "gpu", "exactly": exactly}]}
    if parameters:
        devices["config"] = [{"opaque": {"driver": names.DRIVER, "parameters": parameters}}]
    return devices


def _foreign_devices(terms: Terms, where: str) -> Json:
    """The original words travel in the claim, as their meaning depends on the node's labels."""
    amounts, given, count = amounts_in(terms), options_in(terms), settings_of(terms, where).count
    classes = (name for name in amounts if name.startswith(resource_names.CLASS_PREFIX))
    device_class = next(classes, names.GPU_CLASS).removeprefix(resource_names.CLASS_PREFIX)
    exactly: Json = {"deviceClassName": device_class, "count": count}
    if selectors := [{"cel": {"expression": text}} for text in options.selectors(given)]:
        exactly["selectors"] = selectors
    parameters = {"apiVersion": names.API_VERSION, "kind": TRANSLATED_KIND, "resources": amounts}
    devices = _devices(exactly, parameters | ({"options": given} if given else {}))
    if constraints := options.constraints(given, count or 1):
        devices["constraints"] = constraints
    return devices


def template_for(terms: Terms, where: str = "translated resources") -> Json:
    """Raises InputError."""
    try:
        if names.GPU in terms:
            marked = {"annotations": {names.GPU: terms[names.GPU]}}
            spec = {"metadata": marked, "spec": {"devices": _devices(*one_line.request_for(terms))}}
        else:
            spec = {"spec": {"devices": _foreign_devices(terms, where)}}
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": template_name(terms)},
        "spec": spec,
    }


def owned_template(terms: Terms, namespace: str) -> Json:
    """With the label by which the controller knows to remove it once no pod names it."""
    template = template_for(terms)
    template["metadata"] |= {"namespace": namespace, "labels": {names.TRANSLATED: "true"}}
    return template


def read_annotation(annotations: Mapping[str, str], where: str) -> dict[str, Terms]:
    """What each of a pod's claims stands for. Anyone can write this, so it is checked."""
    try:
        claims = json.loads(annotations.get(names.TRANSLATED, "{}"))
        if len(claims) > containers.MAX_USERS:
            raise ValueError("too many entries")
        for terms in claims.values():
            if not all(type(value) in (int, str) for value in terms.values()):
                raise ValueError("neither a number nor text")
            resource_names.read_amounts(amounts_in(terms), where)
        return dict(claims)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{where}: the annotation {names.TRANSLATED} is damaged; remove it"
        ) from error
