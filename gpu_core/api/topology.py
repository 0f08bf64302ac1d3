"""How a gang asks to stay within one rack, zone or other domain, in our words and in others'.

A domain is the nodes that have one value of a label.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpu_core import names
from gpu_core.k8s.model import LABEL_VALUE, OBJECT_NAME, InputError, quoted
from gpu_core.k8s.objects import Metadata

LWS_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"
LWS_SUBGROUP_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/subgroup-exclusive-topology"
LWS_SUBGROUP = "leaderworkerset.sigs.k8s.io/subgroup-key"
JOBSET_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
JOBSET_BY_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"
JOBSET_JOB = "jobset.sigs.k8s.io/job-key"
_KUEUE_REQUIRED = "kueue.x-k8s.io/podset-required-topology"
_KUEUE_PREFERRED = "kueue.x-k8s.io/podset-preferred-topology"
_KUEUE_SLICES = (
    "kueue.x-k8s.io/podset-slice-required-topology",
    "kueue.x-k8s.io/podset-slice-required-topology-constraints",
)
# Kueue writes this on the pods whose domains it has chosen, and gives them a nodeSelector.
_PLACED_BY_KUEUE = "kueue.x-k8s.io/workload"
_KAI = {
    "kai.scheduler/topology-required-placement": names.TOPOLOGY,
    "kai.scheduler/topology-preferred-placement": names.PREFERRED_TOPOLOGY,
}
OTHERS_ANNOTATIONS = (
    LWS_EXCLUSIVE,
    LWS_SUBGROUP_EXCLUSIVE,
    JOBSET_EXCLUSIVE,
    JOBSET_BY_NODE_SELECTOR,
    _KUEUE_REQUIRED,
    _KUEUE_PREFERRED,
    *_KUEUE_SLICES,
    _PLACED_BY_KUEUE,
    *_KAI,
)
"""All that is read here of other projects'."""

_LABEL = re.compile(f"({OBJECT_NAME}/)?{LABEL_VALUE}")


class Part(NamedTuple):
    """Those of a gang's pods that need a domain to themselves, as one Job of a JobSet does."""

    node_label: str
    pod_label: str
    name: str
    """The pods have this value of `pod_label`."""


@dataclass(frozen=True)
class Topology:
    """The node labels by which a gang is kept together. It is false if there are none."""

    required: tuple[str, ...] = ()
    """All the gang's nodes have the same value of each."""
    preferred: tuple[str, ...] = ()
    matching: tuple[str, ...] = ()
    """Like `required`, except that the nodes which lack the label are one more domain."""
    part: Part | None = None
    """Of one pod. The other fields hold for its whole gang."""

    def __bool__(self) -> bool:
        return bool(self.required or self.preferred or self.matching or self.part)

    @property
    def binding(self) -> tuple[str, ...]:
        """The labels in which the gang's nodes must not differ."""
        return tuple(dict.fromkeys((*self.required, *self.matching)))

    def is_kept_on(self, nodes: Collection[Mapping[str, str]]) -> bool:
        """Whether nodes with these labels are all in one domain."""
        if not all(label in labels for label in self.required for labels in nodes):
            return False
        return all(len({labels.get(key) for labels in nodes}) <= 1 for key in self.binding)

    @classmethod
    def of_all(cls, each: Iterable["Topology"], part: Part | None = None) -> "Topology":
        """What any member asks holds for the whole gang."""
        given = set(each)
        return cls(
            tuple(sorted({label for one in given for label in one.required})),
            tuple(sorted({label for one in given for label in one.preferred})),
            tuple(sorted({label for one in given for label in one.matching})),
            part,
        )


def _labels(annotations: Mapping[str, str], keys: Iterable[str], where: str) -> tuple[str, ...]:
    labels = set()
    for key in (key for key in keys if key in annotations):
        if not _LABEL.fullmatch(label := annotations[key].strip()):
            raise InputError(
                f"{where}: annotation {key}: {quoted(annotations[key])} is not the key of a node "
                "label; write one key and no value, as topology.kubernetes.io/zone"
            )
        labels.add(label)
    return tuple(sorted(labels))


def is_exclusive_job(annotations: Mapping[str, str]) -> bool:
    """Whether a JobSet's Job follows its first pod to a domain, and is not given one beforehand."""
    return JOBSET_EXCLUSIVE in annotations and JOBSET_BY_NODE_SELECTOR not in annotations


def subgroup_of(index: int, size: int, each: int) -> int:
    """For the pod of this index in a LeaderWorkerSet's group. A leader that is left over joins the first."""
    leader_is_extra = (size - 1) % each == 0 and size % each != 0
    return max(0, index - 1 if leader_is_extra else index) // each


def _part(meta: Metadata, where: str) -> Part | None:
    if JOBSET_BY_NODE_SELECTOR in meta.annotations:
        return None
    for key, pod_label in ((JOBSET_EXCLUSIVE, JOBSET_JOB), (LWS_SUBGROUP_EXCLUSIVE, LWS_SUBGROUP)):
        if (found := _labels(meta.annotations, [key], where)) and pod_label in meta.labels:
            return Part(found[0], pod_label, meta.labels[pod_label])
    return None


def _refuse_without_gang(meta: Metadata, keys: Iterable[str], where: str) -> None:
    if key := next((key for key in keys if key in meta.annotations), None):
        raise InputError(
            f"{where}: annotation {key} keeps a gang together, and this is none; add "
            f"{names.GANG_SIZE} with the number of pods that have GPUs"
        )


def request_of(meta: Metadata, where: str, *, in_pod_group: bool = False) -> Topology:
    """What the annotations of a pod with GPUs, or of its template, ask. Raises InputError."""
    annotations = meta.annotations
    if key := next((key for key in _KAI if key in annotations), None):
        raise InputError(
            f"{where}: annotation {key} needs KAI's scheduler; put {_KAI[key]} with the same "
            f"node label on the pod template, beside {names.GANG_SIZE}"
        )
    required, preferred = [names.TOPOLOGY, LWS_EXCLUSIVE], [names.PREFERRED_TOPOLOGY]
    if _PLACED_BY_KUEUE not in annotations:
        required.append(_KUEUE_REQUIRED)
        preferred.append(_KUEUE_PREFERRED)
    asked = Topology(
        _labels(annotations, required, where),
        _labels(annotations, preferred, where),
        part=_part(meta, where),
    )
    if names.GANG_SIZE not in annotations and not in_pod_group:
        _refuse_without_gang(meta, (names.TOPOLOGY, names.PREFERRED_TOPOLOGY), where)
    return asked


def check_left_to_us(meta: Metadata, where: str, *, is_gang: bool) -> None:
    """Raises InputError for what nobody would honour, of a pod that is ready to be placed.

    A template cannot be judged so, since Kueue may yet place its pods.
    """
    if not is_gang:
        _refuse_without_gang(meta, (names.TOPOLOGY, names.PREFERRED_TOPOLOGY), where)
    if _PLACED_BY_KUEUE in meta.annotations:
        return
    if key := next((key for key in _KUEUE_SLICES if key in meta.annotations), None):
        raise InputError(
            f"{where}: annotation {key}: Kueue has not placed this pod, and this driver has no "
            f"slices; use {names.TOPOLOGY}, or a JobSet with exclusive-topology"
        )
    if not is_gang:
        _refuse_without_gang(meta, (_KUEUE_REQUIRED, _KUEUE_PREFERRED), where)
