"""Warnings for pods that ask for GPUs in ways that this driver does not serve, and start all the same."""

from collections.abc import Iterator, Mapping
from typing import Any

from controller.admission import owners
from controller.admission.translation import annotations_of, trees
from gpu_core import names
from gpu_core.api import translating
from gpu_core.api.foreign import known_names
from gpu_core.k8s.model import printable

_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_NO_GPUS = ("", "none", "void")
_HARM = (
    "outside the GPU driver's books, and may take memory that is booked for other pods; ask with "
    f"the annotation {names.GPU} instead"
)


def _wants_gpus(container: Mapping[str, Any]) -> bool | None:
    """By its variable. None leaves that to its image, and CUDA's images say all."""
    given = [entry for entry in container.get("env") or () if entry.get("name") == _VARIABLE]
    if not given:
        return None
    return "valueFrom" in given[-1] or (given[-1].get("value") or "") not in _NO_GPUS


def _takers(pod: Mapping[str, Any]) -> Iterator[str]:
    """The containers that set the variable, and ask for no GPU."""
    annotations = annotations_of(pod)
    is_yet_to_choose = names.SERVED not in annotations and (
        names.GPU in annotations or known_names.asking(annotations)
    )
    for container, _ in trees.containers_of(pod["spec"]) if not is_yet_to_choose else ():
        asks = trees.aliases_of(container) or owners.asks_in_resources(container)
        if not asks and _wants_gpus(container):
            yield printable(str(container.get("name")))


def unserved_warning(pod: Mapping[str, Any], namespace: str) -> str | None:
    """For a namespace without translation. Another scheduler may serve the annotation there."""
    asked = known_names.asking(annotations_of(pod))
    if not asked or pod["spec"].get("schedulerName") not in (None, "default-scheduler"):
        return None
    hint = translating.hint(printable(asked[0]), namespace, is_translated=False)
    return f"the pod would start with no GPU: {hint}"


def runtime_warning(pod: Mapping[str, Any]) -> str | None:
    """NVIDIA's runtime gives a container GPUs, and books nothing."""
    spec = pod["spec"]
    if name := next(_takers(pod), None):
        return (
            f"container {name} sets {_VARIABLE} and asks for no GPU, so under NVIDIA's runtime it "
            f"takes GPUs {_HARM}"
        )
    runtime = str(spec.get("runtimeClassName") or "")
    is_open = any(_wants_gpus(c) is None for c, _ in trees.containers_of(spec))
    if runtime.startswith("nvidia") and is_open and not owners.may_have_gpus(pod):
        return (
            f"runtimeClassName: {printable(runtime)} with no request for a GPU takes GPUs {_HARM}"
        )
    return None
