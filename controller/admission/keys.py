"""The keys under our prefix that a pod may have. Any other would be a wish that nothing reads."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Set

from controller.admission import owners
from controller.admission.translation import annotations_of, containers_of, refinements
from controller.admission.translation.context import Json
from gpu_core import names
from gpu_core.api import time_limits
from gpu_core.api.foreign import known_names
from gpu_core.k8s.model import InputError, printable, quoted

ANNOTATIONS = (
    names.GPU,
    names.CONTAINER,
    names.GPU_TYPE,
    names.PLACEMENT,
    names.NEIGHBOURS,
    names.GANG_SIZE,
    names.TOPOLOGY,
    names.PREFERRED_TOPOLOGY,
    names.MAX_RUNTIME,
    names.MOVABLE,
    names.SUSPEND,
    names.MPS_TERMINATION,
)
LABELS = (names.GANG,)
# The driver writes these, all but the last. That is a namespace's label, which Kustomize and Helm
# may put on every object beside it.
UNCHECKED = (
    names.TRANSLATED,
    names.SERVED,
    names.TEMPLATES_READY,
    names.REMINDED,
    names.UNTRACKED,
    names.OWNER_ASKS,
    names.KEEPS_NODE,
    names.PLACEHOLDER_LABEL,
    names.OUTDATED_LABEL,
    names.TRANSLATE_LABEL,
)

_PREFIX = f"{names.GROUP}/"
_NEAR_PREFIX = re.compile(r"gpu[^/]{0,16}nvidia[^/]{0,8}", re.IGNORECASE)
_SHORT_PREFIXES = ("nvidia.com", "resource.nvidia.com")
# Of the keys under those, which many projects use, only these can hardly be anyone else's.
_TELLING_NAMES = ("gang-size", "preferred-topology", "neighbours", "mps-termination")
_NAMES = [key.removeprefix(_PREFIX) for key in (*ANNOTATIONS, *LABELS)]
_BY_START = {"gp": "gpu", "gu": "gpu", "pg": "gpu", "con": "container"}
_MAX_PROBLEMS = 16


def _nearest(name: str) -> str | None:
    name = name[:64].lower().replace("_", "-")
    if "topo" in name:  # by spelling alone, required-topology would be nearest to the preferred one
        return "preferred-topology" if "pref" in name else "topology"
    if re.search("time|deadline|duration|wall|ttl", name):
        return "max-runtime"
    close = difflib.get_close_matches(name, _NAMES, n=1, cutoff=0.6)
    by_start = (meant for start, meant in _BY_START.items() if name.startswith(start))
    return next(itertools.chain(close, by_start), None)


def _unknown(key: str, kind: str) -> str | None:
    prefix, _, name = key.partition("/")
    is_near = _NEAR_PREFIX.fullmatch(prefix) or (
        prefix in _SHORT_PREFIXES and name in _TELLING_NAMES
    )
    if key in (*ANNOTATIONS, *LABELS, *UNCHECKED) or not is_near:
        return None
    # Others have keys of their own under prefixes that look like ours.
    is_one_of_ours = kind == "annotation" and name.lower() in (*_NAMES, "gpus")
    if prefix != names.GROUP and not is_one_of_ours:
        return None
    said = f"{kind} {printable(key[:253])}"
    if meant := _nearest(name):
        right_kind = "label" if _PREFIX + meant in LABELS else "annotation"
        article = "" if right_kind == kind else f"the {right_kind} "
        return f"{said}: did you mean {article}{_PREFIX}{meant}?"
    valid = ", ".join(key.removeprefix(_PREFIX) for key in ANNOTATIONS)
    return f"{said}: there is no such key; remove it (valid annotations: {valid})"


def _keys_of(part: Json) -> Iterator[tuple[str, str]]:
    metadata = part.get("metadata") or {}
    for kind in ("annotation", "label"):
        yield from ((str(key), kind) for key in metadata.get(f"{kind}s") or ())


def bad_switches(annotations: Mapping[str, object], keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        if str(value := annotations.get(key, "true")).strip().lower() not in ("true", "false"):
            yield f'annotation {key}: {quoted(value)} is not valid; write "true" or "false"'


def _of_pod(pod: Json) -> Iterator[str]:
    annotations, labels = annotations_of(pod), (pod.get("metadata") or {}).get("labels") or {}
    for key, kind in _keys_of(pod):
        if problem := _unknown(key, kind):
            yield problem
        elif key in ANNOTATIONS and key not in annotations:
            yield f"{key} is among the labels; move it to the annotations"
        elif key in LABELS and key not in labels:
            yield f"{key} is among the annotations; move it to the labels"
    if names.CONTAINER in annotations and names.GPU not in annotations:
        yield f"annotation {names.CONTAINER} needs {names.GPU} beside it"
    yield from bad_switches(annotations, (names.MOVABLE, names.SUSPEND))
    try:
        time_limits.asked(annotations)
    except InputError as error:
        yield str(error)
    if problem := refinements.unserved(annotations):
        containers = (container for container, _ in containers_of(pod["spec"]))
        if not (known_names.asking(annotations) or any(map(owners.asks_in_resources, containers))):
            yield problem


def _of_holder(holder: Json, what: str, of_pods: Set[str]) -> Iterator[str]:
    """Charts put common annotations and labels on both a workload and its pods, which is harmless."""
    for key, kind in _keys_of(holder):
        if key in of_pods:
            continue
        if problem := _unknown(key, kind):
            yield f"{problem} (it is on {what}, and belongs on the pod template)"
        elif key in (*ANNOTATIONS, *LABELS):
            section = "labels" if key in LABELS else "annotations"
            yield (
                f"{kind} {key} does nothing on {what}; move it to the metadata of its pod "
                f"template, among the {section}"
            )


def problems(item: Json) -> list[str]:
    """The first few keys of a pod or a workload that are misspelt or misplaced."""
    pods = owners.pods_in(item)
    found, of_pods = list(map(_of_pod, pods)), {key for pod in pods for key, _ in _keys_of(pod)}
    # An operator may copy keys down from its own object, which is where they can be mended.
    for holder in owners.holders_in(item) if pods and not owners.is_made_by_another(item) else ():
        what = f"a {item.get('kind')} itself" if holder is item else "a Job's template"
        found.append(_of_holder(holder, what, of_pods))
    return list(itertools.islice(itertools.chain.from_iterable(found), _MAX_PROBLEMS))
