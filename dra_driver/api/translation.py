"""Rewrites a pod spec's extended GPU resources as claims. The webhook and `convert` both use it."""

import hashlib
import itertools
import json
from collections.abc import Mapping, MutableMapping
from typing import Any

from dra_driver.api import containers, names, resource_names
from dra_driver.api.config import TRANSLATED_KIND
from dra_driver.api.model import InputError, printable
from dra_driver.api.share import Strategy

Amounts = dict[str, int]
Tree = MutableMapping[str, Any]


def template_name(amounts: Mapping[str, int]) -> str:
    digest = hashlib.sha256(json.dumps(dict(amounts), sort_keys=True).encode()).hexdigest()
    return f"gpu-translated-{digest[:12]}"


def template_for(amounts: Mapping[str, int]) -> dict[str, Any]:
    """The original resources travel in the claim, as their meaning depends on the node's labels."""
    settings = resource_names.settings_for(amounts, "translated resources")
    device_class = names.MIG_CLASS if resource_names.MIG_BY_CLASS in amounts else names.GPU_CLASS
    exactly = {"deviceClassName": device_class, "count": settings.count}
    parameters = {
        "apiVersion": names.API_VERSION,
        "kind": TRANSLATED_KIND,
        "resources": dict(amounts),
    }
    devices = {
        "requests": [{"name": "gpu", "exactly": exactly}],
        "config": [{"opaque": {"driver": names.DRIVER, "parameters": parameters}}],
    }
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": template_name(amounts)},
        "spec": {"spec": {"devices": devices}},
    }


def _take(container: Tree, labels: Mapping[str, Any], where: str) -> Amounts:
    resources = container.get("resources") or {}
    given = {**(resources.get("requests") or {}), **(resources.get("limits") or {})}
    if resource_names.ACK_MEMORY in given and resource_names.ACK_COUNT in labels:
        given[resource_names.ACK_COUNT] = labels[resource_names.ACK_COUNT]
    amounts = resource_names.read_amounts(given, where)
    if amounts:
        resource_names.settings_for(amounts, where)
    for section in ("requests", "limits"):
        if found := list(filter(resource_names.is_gpu_resource, resources.get(section) or {})):
            # A copy, since a YAML anchor may share this map with another container.
            kept = {name: value for name, value in resources[section].items() if name not in found}
            resources = container["resources"] = {**resources, section: kept}
            if not kept:
                del resources[section]
    return amounts


def translate(spec: Tree, labels: Mapping[str, Any], where: str) -> dict[str, Amounts]:
    """Changes `spec` in place. Returns what each new entry of resourceClaims stands for."""
    claims: dict[str, Amounts] = {}
    lenders: dict[str, object] = {}
    taken = {entry.get("name") for entry in spec.get("resourceClaims") or ()}
    free_aliases = (name for n in itertools.count() if (name := f"gpu-{n}") not in taken)
    for section in ("containers", "initContainers"):
        for container in spec.get(section) or ():
            amounts = _take(
                container, labels, f"{where}: container {printable(str(container.get('name')))}"
            )
            if not amounts:
                continue
            # As with a device plugin, a container that runs before the others borrows their GPUs.
            runs_alone = section == "initContainers" and container.get("restartPolicy") != "Always"
            # An MPS daemon serves one user, so a share is borrowed only by the same one.
            under_mps = resource_names.settings_for(amounts, where).strategy is Strategy.MPS
            terms = (
                amounts,
                under_mps and (container.get("image"), container.get("securityContext")),
            )
            alias = next((a for a, lent in lenders.items() if runs_alone and lent == terms), None)
            if alias is None:
                if len(claims) == containers.MAX_USERS:
                    raise InputError(
                        f"{where}: more than {containers.MAX_USERS} containers ask for GPUs; "
                        "split the pod"
                    )
                alias = next(free_aliases)
                claims[alias], lenders[alias] = amounts, terms
            resources = container["resources"]
            resources["claims"] = [*(resources.get("claims") or ()), {"name": alias}]
    if claims:
        added = [
            {"name": a, "resourceClaimTemplateName": template_name(c)} for a, c in claims.items()
        ]
        # First, because kubelet 1.34.3 skips the claims that follow one which is already prepared.
        spec["resourceClaims"] = [*added, *(spec.get("resourceClaims") or ())]
    return claims


def read_annotation(annotations: Mapping[str, str], where: str) -> dict[str, Amounts]:
    """Anyone can write the annotation, so it is checked like any other input."""
    try:
        claims = json.loads(annotations.get(names.TRANSLATED, "{}"))
        if len(claims) > containers.MAX_USERS:
            raise ValueError("too many entries")
        return {alias: resource_names.read_amounts(given, where) for alias, given in claims.items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{where}: the annotation {names.TRANSLATED} is damaged; remove it"
        ) from error
