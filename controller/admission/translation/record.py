"""The note on a served pod of what it asked, by which its claims can be put back or made again.

Another webhook may change the pod after ours has, and a copy of it is admitted anew.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, ValidationError

from controller.admission.translation import templates
from gpu_core import names
from gpu_core.k8s.model import InputError, Record

# Translation reads or writes these, and nothing else of a pod's spec.
_OF_SPEC = ("resourceClaims", "nodeSelector", "affinity", "schedulerName")
_OF_CONTAINER = ("name", "image", "env", "resources", "restartPolicy", "securityContext")
_IN_OUTLINE = (
    *(names.GPU, names.CONTAINER, names.GPU_TYPE, names.PLACEMENT, names.NEIGHBOURS),
    "kubectl.kubernetes.io/default-container",
)
_MAX_OUTLINE = 512


class Served(Record):
    """The value of the annotation `served`. Anyone can write it, and gains nothing by that."""

    version: Literal[1] = 1
    container: str | None = None
    """The one that got what an annotation asked for."""
    resources: dict[str, dict[str, int]] = Field(default_factory=dict)
    """By container, the GPU resources that became claims."""
    digest: str = ""
    """While the pod matches this, nothing has to be looked up to know that it is served."""
    outline: str | None = None
    """While the pod matches this, the API server does not call the hook that would mend it."""


def read(annotations: Mapping[str, Any], where: str) -> Served:
    try:
        return Served.model_validate_json(annotations.get(names.SERVED, "{}"))
    except ValidationError as error:
        raise InputError(f"{where}: the annotation {names.SERVED} is damaged; remove it") from error


def _without_blanks(value: Any) -> Any:
    """The API server drops what is empty."""
    if isinstance(value, Mapping):
        kept = ((key, _without_blanks(part)) for key, part in value.items())
        return {str(key): part for key, part in kept if part}
    return [_without_blanks(part) for part in value] if isinstance(value, list) else value


def digest_of(pod: Mapping[str, Any]) -> str:
    metadata, spec = pod.get("metadata") or {}, pod["spec"]
    parts = {key: spec.get(key) for key in _OF_SPEC}
    for key in ("initContainers", "containers"):
        parts[key] = [{field: c.get(field) for field in _OF_CONTAINER} for c in spec.get(key) or ()]
    parts["labels"] = metadata.get("labels")
    parts["annotations"] = {**(metadata.get("annotations") or {}), names.SERVED: None}
    text = json.dumps(_without_blanks(parts), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def outline_of(pod: Mapping[str, Any]) -> str | None:
    """What other webhooks commonly change in a pod that asks by our annotation.

    `gpu.outline` in the chart builds the same text, as CEL cannot compute a digest. If the two
    differ, that costs a call. If both miss a change that matters, the validating hook refuses the pod.
    """
    metadata, spec = pod["metadata"], pod["spec"]
    annotations = {**metadata["annotations"], names.SERVED: ""}
    parts = [str(annotations.get(key, "")) for key in _IN_OUTLINE]
    parts += [str(len(annotations)), str(len(metadata.get("labels") or ()))]
    parts.append(spec.get("nodeName") or "")
    parts += [f"{e.get('name')}={templates.source_of(e)}" for e in spec["resourceClaims"]]
    for container in (*(spec.get("initContainers") or ()), *spec["containers"]):
        resources = container.get("resources") or {}
        amounts = len(resources.get("limits") or ()) + len(resources.get("requests") or ())
        uses = (str(use.get("name")) for use in resources.get("claims") or ())
        parts.append(":".join((str(container.get("name")), str(amounts), *uses)))
    return text if len(text := ";".join(parts)) <= _MAX_OUTLINE else None
