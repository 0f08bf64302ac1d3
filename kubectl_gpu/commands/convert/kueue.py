"""Turns Kueue's ClusterQueues and Cohorts into drafts of GpuBudgets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from gpu_core.api.namespace_selector import NamespaceSelector
from gpu_core.k8s import node_selection
from gpu_core.k8s.model import InputError, parse, printable, some
from kubectl_gpu.commands.convert import budget_files, drafts, flavors
from kubectl_gpu.commands.convert.budget_files import NAME_LABEL, Labels, Objects
from kubectl_gpu.commands.convert.classic import Note, blaming, fields_of
from kubectl_gpu.commands.convert.documents import plain, require_map
from kubectl_gpu.commands.convert.drafts import MEMORY, Amounts, Draft, Hardware
from kubectl_gpu.commands.convert.flavors import Flavor

GROUP = "kueue.x-k8s.io/"
_KINDS = ("ClusterQueue", "Cohort", "LocalQueue", "ResourceFlavor")
_LABEL = "kueue.x-k8s.io/cluster-queue-name"
_PARENT_FIELDS = {
    ("ClusterQueue", "v1beta1"): "cohort",
    ("ClusterQueue", "v1beta2"): "cohortName",
    ("Cohort", "v1alpha1"): "parent",
    ("Cohort", "v1beta1"): "parentName",
    ("Cohort", "v1beta2"): "parentName",
}
_SHARED_FIELDS = ("resourceGroups", "fairSharing")
_QUOTA_FIELDS = ("name", "nominalQuota", "borrowingLimit", "lendingLimit")
# By each of a ClusterQueue's fields that has no counterpart: what happens in its place.
_DROPPED = {
    "queueingStrategy": "a pod that fits may pass one that waits",
    "flavorFungibility": "a pod takes any type that it accepts and that the limit allows",
    "preemption": "a guarantee is always reclaimed, and a higher priority evicts within a team",
    "admissionChecks": "nothing checks a pod before it starts",
    "admissionChecksStrategy": "nothing checks a pod before it starts",
    "stopPolicy": "its pods will start, unless you set limit.memory and the guarantee to 0",
    "admissionScope": "a team's users always take turns",
    "concurrentAdmissionPolicy": "a running pod is not moved to a better type",
}
# Kueue fills these in, so they are in all that `kubectl get` prints.
_DEFAULTS = ("BestEffortFIFO", "None", "Never", "MayStopSearch")
_FUNGIBILITY_DEFAULTS = {"whenCanBorrow": "Borrow", "whenCanPreempt": "TryNextFlavor"}
_MAX_NAMES = 5


class _Quota(NamedTuple):
    """For one GPU resource in one flavor."""

    flavor: str
    resource: str
    nominal: Fraction
    borrowing: Fraction | None


@dataclass
class _Queue:
    """A ClusterQueue, or a Cohort."""

    draft: Draft
    is_cohort: bool
    quotas: list[_Quota] = field(default_factory=list)


def is_queue(item: Any) -> bool:
    """Or one of the objects that only serve queues."""
    return item["kind"] in _KINDS and str(item.get("apiVersion")).startswith(GROUP)


def _of_kind(objects: Objects, kind: str) -> Objects:
    return [(item, where) for item, where in objects if is_queue(item) and item["kind"] == kind]


def _is_default(value: Any, key: str = "") -> bool:
    if isinstance(value, Mapping):
        return all(_is_default(inner, name) for name, inner in value.items())
    return not value or value in (*_DEFAULTS, _FUNGIBILITY_DEFAULTS.get(key))


def _listed(spec: Mapping[str, Any], where: str) -> Iterator[tuple[str, Any, str]]:
    """Each quota, between its flavor's name and its path."""
    for g, group in enumerate(spec.get("resourceGroups", ())):
        in_group = f"{where}: spec.resourceGroups[{g}]"
        group = fields_of(group, ("coveredResources", "flavors"), in_group)
        for f, flavor in enumerate(group.get("flavors", ())):
            flavor = fields_of(flavor, ("name", "resources"), path := f"{in_group}.flavors[{f}]")
            for r, quota in enumerate(flavor.get("resources", ())):
                at = f"{path}.resources[{r}]"
                yield str(flavor["name"]), fields_of(quota, _QUOTA_FIELDS, at), at


def _quotas(spec: Mapping[str, Any], where: str, note: Note) -> list[_Quota]:
    found, dropped = dict[tuple[str, str], _Quota](), dict[str, None]()
    for flavor, quota, path in _listed(spec, where):
        if not flavors.is_gpu(resource := str(quota["name"]), f"{path}.name"):
            dropped[printable(resource)] = None
            continue
        if (flavor, resource) in found:
            raise InputError(f"{path}: the flavor has {printable(resource)} twice; keep one")
        nominal, borrowing, lending = (
            drafts.amount(quota[key], f"{path}.{key}") if key in quota else None
            for key in _QUOTA_FIELDS[1:]
        )
        if nominal is None:
            raise InputError(f"{path}.nominalQuota: is required")
        if lending is not None and lending < nominal:
            note(
                f"{path}.lendingLimit is dropped; all of an idle guarantee is lent, and taken back"
            )
        found[flavor, resource] = _Quota(flavor, resource, nominal, borrowing)
    if dropped:
        note(f"{where}: {', '.join(dropped)} is dropped; a ResourceQuota can limit that")
    return list(found.values())


def _read(item: Any, where: str, note: Note) -> _Queue:
    kind, version = item["kind"], str(item["apiVersion"]).removeprefix(GROUP)
    if (parent_field := _PARENT_FIELDS.get((kind, version))) is None:
        raise InputError(f"{where}: apiVersion: this version is not known; write {GROUP}v1beta2")
    is_cohort = kind == "Cohort"
    own = () if is_cohort else ("namespaceSelector", *_DROPPED)
    spec = fields_of(item.get("spec"), (parent_field, *_SHARED_FIELDS, *own), f"{where}: spec")
    draft = Draft.of(item, where, spec.get(parent_field))
    sharing = fields_of(spec.get("fairSharing"), ("weight",), f"{where}: spec.fairSharing")
    draft.weight = drafts.amount(sharing.get("weight", 1), f"{where}: spec.fairSharing.weight")
    if "namespaceSelector" in spec:
        selector = require_map(spec["namespaceSelector"], f"{where}: spec.namespaceSelector")
        draft.selector = {key: plain(value) for key, value in selector.items() if value}
    for key in (key for key in _DROPPED if not _is_default(spec.get(key))):
        note(f"{where}: spec.{key} is dropped; {_DROPPED[key]}")
    with blaming(where):
        return _Queue(draft, is_cohort, _quotas(spec, where, note))


def _with_cohorts(queues: Sequence[_Queue], note: Note) -> list[_Queue]:
    """Adds the cohorts that are only named, and renames those that have a ClusterQueue's name."""
    cohorts = {queue.draft.name: queue for queue in queues if queue.is_cohort}
    implied = {}
    for draft in (queue.draft for queue in queues):
        if draft.parent and draft.parent not in cohorts and draft.parent not in implied:
            where = f"{draft.where}: its cohort {printable(draft.parent)}"
            implied[draft.parent] = _Queue(Draft(draft.parent, where), is_cohort=True)
    everyone, cohorts = [*implied.values(), *queues], cohorts | implied
    for name in [q.draft.name for q in queues if not q.is_cohort and q.draft.name in cohorts]:
        cohorts[name].draft.name = new = f"{name}-cohort"
        note(
            f"{cohorts[name].draft.where} becomes {printable(new)}, as a ClusterQueue has its name"
        )
        for draft in (queue.draft for queue in everyone if queue.draft.parent == name):
            draft.parent = new
    return everyone


def _with_gpus(ordered: Sequence[_Queue], note: Note) -> list[_Queue]:
    needed = set[str]()
    for queue in reversed(ordered):
        if queue.quotas or queue.draft.name in needed:
            needed |= {queue.draft.name, queue.draft.parent}
        else:
            note(
                f"{queue.draft.where} has no GPUs, and is left out; nothing keeps its namespaces "
                "from borrowing GPUs, unless they are in another budget"
            )
    return [queue for queue in ordered if queue.draft.name in needed]


def _flavors(
    queues: Sequence[_Queue], objects: Objects, hardware: Hardware, note: Note
) -> dict[str, Flavor]:
    given = {budget_files.name_of(*entry): entry for entry in _of_kind(objects, "ResourceFlavor")}
    found: dict[str, Flavor] = {}
    for queue in queues:
        for name in (quota.flavor for quota in queue.quotas if quota.flavor not in found):
            missing = (
                f"{queue.draft.where}: its flavor {printable(name)}, which is not in the input"
            )
            found[name] = Flavor.of(name, *given.get(name, ({}, missing)), hardware, note)
    by_type: dict[str, list[str]] = {}
    for name, flavor in found.items():
        by_type.setdefault(flavor.gpu_type, []).append(printable(name))
    if unknown := [printable(name) for name in hardware.types if name and name not in found]:
        raise InputError(
            f"--gpu-type: no queue has GPUs of a flavor {unknown[0]}; "
            f"they have {printable(', '.join(found))}"
        )
    # A limit on memory would also count the GPUs of the other flavors.
    if len(by_type) > 1 and (untyped := [n for n, flavor in found.items() if not flavor.gpu_type]):
        raise InputError(
            f"{found[untyped[0]].where}: no label gives its GPUs' type, as the other flavors' do; "
            f"add --gpu-type {printable(untyped[0])}=TYPE"
        )
    for merged in (names for names in by_type.values() if len(names) > 1):
        note(f"the flavors {', '.join(merged)} are added up; --gpu-type FLAVOR=TYPE parts them")
    return found


def _set_amounts(
    ordered: Sequence[_Queue], by_name: Mapping[str, Flavor], hardware: Hardware
) -> None:
    """A cohort has its own quota on top of its members', and a root can borrow from nobody."""
    keys = {flavor.gpu_type or MEMORY for flavor in by_name.values()}
    below: dict[str, dict[tuple[str, str], Fraction]] = {}
    for queue in reversed(ordered):
        draft = queue.draft
        nominals = below.get(draft.name, {})
        for quota in queue.quotas:
            nominals[quota[:2]] = nominals.get(quota[:2], 0) + quota.nominal
        borrowing = {quota[:2]: quota.borrowing for quota in queue.quotas}
        # A ClusterQueue can borrow only what it lists, and a cohort whatever its members do.
        limit: Amounts = dict.fromkeys(keys, Fraction())
        above = below.setdefault(draft.parent, {})
        for (name, resource), nominal in nominals.items():
            above[name, resource] = above.get((name, resource), 0) + nominal
            key, worth = by_name[name].gpu_type or MEMORY, by_name[name].worth(resource, hardware)
            draft.guaranteed[key] = draft.guaranteed.get(key, 0) + nominal * worth
            more = borrowing.get((name, resource)) if draft.parent else 0
            if more is None:
                limit.pop(key, None)
            elif key in limit:
                limit[key] += (nominal + more) * worth
        draft.limit = limit


def _local_queues(objects: Objects, note: Note) -> dict[str, set[str]]:
    """Their namespaces, by ClusterQueue."""
    found: dict[str, set[str]] = {}
    known = {budget_files.name_of(*entry) for entry in _of_kind(objects, "ClusterQueue")}
    for item, where in _of_kind(objects, "LocalQueue"):
        fields = ("clusterQueue", "stopPolicy", "fairSharing")
        spec = fields_of(item.get("spec"), fields, f"{where}: spec")
        if not (namespace := item.get("metadata", {}).get("namespace")):
            raise InputError(f"{where}: metadata.namespace: is required, as budgets go by that")
        if (name := str(spec.get("clusterQueue"))) not in known:
            note(f"{where} is dropped, as its ClusterQueue {printable(name)} is not in the input")
            continue
        if not _is_default(spec.get("stopPolicy")):
            note(f"{where}: spec.stopPolicy is dropped; its pods will start")
        if spec.get("fairSharing", {}) not in ({}, {"weight": 1}, {"weight": "1"}):
            note(f"{where}: spec.fairSharing is dropped; a team's users take equal turns")
        found.setdefault(name, set()).add(str(namespace))
    return found


def _admitted(draft: Draft, local: set[str], labels: Mapping[str, Labels], note: Note) -> list[str]:
    """Those of the namespaces with a LocalQueue that its selector does not rule out."""
    if not draft.selector:
        return list(local)
    selector = parse(NamespaceSelector, draft.selector, draft.where, "spec.namespaceSelector")
    refused, unknown = [], []
    for name in sorted(local):
        rules = [rule for rule in selector.requirements if name in labels or rule.key == NAME_LABEL]
        if not all(node_selection.matches(r, labels.get(name, {NAME_LABEL: name})) for r in rules):
            refused.append(name)
        elif len(rules) < len(selector.requirements):
            unknown.append(name)
    path = f"{draft.where}: spec.namespaceSelector"
    if refused:
        note(
            f"{path} rules out {printable(some(refused, _MAX_NAMES))}, so that is not in its budget"
        )
    if unknown:
        note(
            f"{path} is taken to admit {printable(some(unknown, _MAX_NAMES))}; add the Namespaces to "
            "the input to have that checked"
        )
    return [name for name in local if name not in refused]


def _set_namespaces(queues: Sequence[Draft], objects: Objects, note: Note) -> None:
    """In Kueue a namespace needs a LocalQueue, and must pass the selector too."""
    local, labels = _local_queues(objects, note), budget_files.namespace_labels(objects)
    selectors: dict[str, Draft] = {}
    for draft in queues:
        if draft.selector is None:
            why = "has no spec.namespaceSelector, and so admits no namespace"
        elif draft.name in local:
            draft.namespaces = _admitted(draft, local[draft.name], labels, note)
            why = "admits none of its LocalQueues"
        elif draft.selector:
            if (other := selectors.setdefault(repr(draft.selector), draft)) is not draft:
                raise InputError(
                    f"{draft.where}: spec.namespaceSelector: {other.name} has the same, and a "
                    "namespace can be in only one budget; add the LocalQueues to the input"
                )
            continue
        else:
            why = "has no LocalQueue in the input"
        draft.selector = None if draft.namespaces else {"matchLabels": {_LABEL: draft.name}}
        if not draft.namespaces:
            note(
                f"{draft.where} {why}; its budget binds no namespace until you label one: "
                f"{drafts.how_to_join(_LABEL, draft.name)}"
            )
    drafts.refuse_shared_namespaces(queues, "take one of its LocalQueues out of the input")


def convert(objects: Objects, hardware: Hardware, note: Note) -> list[Draft]:
    """Parents come first. There are none if no queue has GPUs."""
    given = [*_of_kind(objects, "Cohort"), *_of_kind(objects, "ClusterQueue")]
    queues = _with_cohorts([_read(item, where, note) for item, where in given], note)
    by_name = {queue.draft.name: queue for queue in queues}
    in_order = drafts.parents_first([queue.draft for queue in queues])
    ordered = _with_gpus([by_name[draft.name] for draft in in_order], note)
    if not ordered:
        return []
    found = _flavors(ordered, objects, hardware, note)
    _set_amounts(ordered, found, hardware)
    _set_namespaces([queue.draft for queue in ordered if not queue.is_cohort], objects, note)
    if types := sorted({flavor.gpu_type for flavor in found.values()} - {""}):
        note(
            f"the limits bind only GPUs of the types that flavors have: {printable(', '.join(types))}"
        )
    if len({(q.flavor, q.resource) for queue in ordered for q in queue.quotas}) > len(found):
        note(
            "a flavor's whole GPUs and MIG instances are added up, and a team may use them as either"
        )
    note(
        "budgets count every GPU pod of a namespace, in a queue or not, and always reclaim a "
        "guarantee by evicting, which Kueue does only under spec.preemption"
    )
    return [queue.draft for queue in ordered]
