"""Which container gets the GPU that an annotation asks for."""

import json
from collections.abc import Mapping
from typing import Any

from controller.admission.translation import earlier, trees
from controller.admission.translation.context import Tree
from controller.admission.translation.trees import PodContainer
from gpu_core.api import containers
from gpu_core.k8s.model import InputError, quoted, suggest

DEFAULT = "kubectl.kubernetes.io/default-container"
# `linkerd inject --manual` and `istioctl kube-inject` can put these first in the manifest itself.
_PROXIES = ("linkerd-proxy", "istio-proxy")


class NoSuchContainerError(InputError):
    """The annotation names a container that the pod lacks. A webhook may be still to add it."""


def _as_written(pod: Mapping[str, Any], present: Mapping[str, PodContainer]) -> list[str]:
    """The containers that no webhook has added."""
    written = trees.written_in(pod, "spec", "containers")
    written |= trees.written_in(pod, "spec", "initContainers")
    return [name for name in present if f'k:{{"name":{json.dumps(name)}}}' in written]


def chosen(pod: Tree, name: object, key: str, where: str) -> PodContainer:
    """The container that the annotation `key` names, else the default one, else the first.

    What was first when the pod was first seen stays so, whatever is put before it later.
    """
    spec = pod["spec"]
    by_name = {str(found.tree.get("name")): found for found in trees.containers_of(spec)}
    if name is None:
        mains = [str(container.get("name")) for container in spec.get("containers") or ()]
        written = set(_as_written(pod, by_name) or by_name)
        default = str(trees.annotations_of(pod).get(DEFAULT))
        candidates = [
            default if default in written else None,
            earlier.holder(pod, where),
            default,
            *(main for main in mains if main in written and main not in _PROXIES),
            *mains,
        ]
        name = next((candidate for candidate in candidates if candidate in by_name), None)
    if name not in by_name:
        hint = suggest(str(name), list(by_name)[: containers.MAX_USERS], "names")
        raise NoSuchContainerError(
            f"{where}: annotation {key}: there is no container {quoted(name)}; {hint}"
        )
    return by_name[str(name)]
