"""The claim that a pod's annotation stands for, where the controller makes it with no template.

Its name spells out the ask, so the claim can be made even if another webhook has replaced the pod's
annotations. The name's random end is new in each pod, or a copy would share its original's GPU.
"""

import base64
import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from controller.admission.translation import refinements, templates
from controller.admission.translation.context import Ask, Json
from gpu_core import names
from gpu_core.k8s.pod import Pod

# Stored names are read by this order, so a new field goes last.
_FIELDS = (names.GPU, "strategy", "kind", "count", *refinements.KEYS)
_NAME = re.compile(rf"{templates.PREFIX}([a-z2-7]+)-[0-9a-f]{{12}}")
_MAX_NAME = 253
SUFFIX_BYTES = 6


def _name_for(ask: Ask, suffix: str) -> str:
    text = "|".join(str(ask.get(field, "")) for field in _FIELDS).rstrip("|")
    code = base64.b32encode(text.encode()).decode().rstrip("=").lower()
    return f"{templates.PREFIX}{code}-{suffix}"


def ask_in(claim_name: object) -> Ask | None:
    """What a claim of this name is to be made from, if it is such a name. Anyone can write one."""
    if found := _NAME.fullmatch(str(claim_name)):
        with contextlib.suppress(ValueError):
            code = found[1].upper() + "=" * (-len(found[1]) % 8)
            values = base64.b32decode(code).decode().split("|")
            if values[0] and len(values) <= len(_FIELDS):
                return {field: text for field, text in zip(_FIELDS, values, strict=False) if text}
    return None


def template_of(entry: Mapping[str, Any]) -> str:
    """The name of the template that says the same as an entry of resourceClaims."""
    ask = ask_in(entry.get("resourceClaimName"))
    return templates.template_name(ask) if ask else templates.source_of(entry)


def named(pod: Json, asks: Iterable[Ask], suffix: str) -> Json:
    """The pod with claims of its own in place of those asks' templates, and of another pod's claims.

    An ask that no name can spell keeps its template.
    """
    by_template = {templates.template_name(ask): ask for ask in asks}

    def renamed(entry: Json) -> Json:
        ask = ask_in(entry.get("resourceClaimName")) or by_template.get(template_of(entry))
        if ask and len(name := _name_for(ask, suffix)) <= _MAX_NAME and ask_in(name) == ask:
            return {"name": entry.get("name"), "resourceClaimName": name}
        return entry

    entries = [renamed(entry) for entry in pod["spec"].get("resourceClaims") or ()]
    return pod | {"spec": pod["spec"] | {"resourceClaims": entries}} if entries else pod


def claim_for(pod: Pod, alias: str, name: str, ask: Ask) -> Json:
    """The claim as Kubernetes would make it from the template. Raises InputError."""
    meta, made = pod.metadata, templates.template_for(ask, f"pod {pod.key}")["spec"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": meta.name, "uid": meta.uid}
    metadata = {
        "name": name,
        "namespace": meta.namespace,
        "annotations": made["metadata"]["annotations"] | {names.CLAIM_ALIAS: alias},
        "ownerReferences": [owner | {"controller": True}],
    }
    return {"kind": "ResourceClaim", "metadata": metadata, "spec": made["spec"]}
