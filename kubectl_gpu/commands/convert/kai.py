"""Turns the KAI scheduler's Queues into drafts of GpuBudgets."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from gpu_core.k8s import duration
from gpu_core.k8s.model import InputError, quoted
from kubectl_gpu.commands.convert import drafts
from kubectl_gpu.commands.convert.budget_files import Objects
from kubectl_gpu.commands.convert.classic import Note, fields_of
from kubectl_gpu.commands.convert.documents import maps_in
from kubectl_gpu.commands.convert.drafts import MEMORY, Draft, Hardware

GROUP = "scheduling.run.ai/"
_LABEL = "kai.scheduler/queue"
_FIELDS = (
    *("displayName", "parentQueue", "resources", "priority"),
    *("preemptMinRuntime", "reclaimMinRuntime"),
)
_TERMS = ("quota", "limit", "overQuotaWeight")
_DEFAULT_PRIORITY = 100


class _Terms(NamedTuple):
    """For one resource. None stands for KAI's -1, which is no bound."""

    quota: Fraction | None
    limit: Fraction | None
    weight: Fraction


def is_queue(item: Any) -> bool:
    return item["kind"] == "Queue" and str(item.get("apiVersion")).startswith(GROUP)


def _terms(given: Any, where: str) -> _Terms:
    """KAI reads each of these as 0 if it is left out, the limit too."""
    found = fields_of(given, _TERMS, where)
    quota, limit = (
        None if found.get(key) in (-1, "-1") else drafts.amount(found.get(key, 0), f"{where}.{key}")
        for key in _TERMS[:2]
    )
    return _Terms(quota, limit, drafts.amount(found.get(_TERMS[2], 0), f"{where}.{_TERMS[2]}"))


def _read(item: Any, where: str, note: Note) -> tuple[Draft, _Terms]:
    spec = fields_of(item.get("spec"), _FIELDS, f"{where}: spec")
    path = f"{where}: spec.resources"
    resources = fields_of(spec.get("resources"), ("gpu", "cpu", "memory"), path)
    terms = {name: _terms(resources.get(name), f"{path}.{name}") for name in ("gpu", *resources)}
    draft, gpus = Draft.of(item, where, spec.get("parentQueue")), terms.pop("gpu")
    draft.weight = gpus.weight
    if dropped := [name for name, found in terms.items() if found.quota or found.limit]:
        note(f"{path}: {', '.join(dropped)} is dropped; a ResourceQuota can limit that")
    if "displayName" in spec:
        note(f"{where}: spec.displayName is dropped; a budget goes by its name")
    if spec.get("priority", _DEFAULT_PRIORITY) != _DEFAULT_PRIORITY:
        note(f"{where}: spec.priority is dropped; only weights say who borrows more")
    if "preemptMinRuntime" in spec:
        note(
            f"{where}: spec.preemptMinRuntime is dropped; a pod of higher priority in the same team "
            "evicts at once"
        )
    if "reclaimMinRuntime" in spec:
        try:
            draft.min_runtime = duration.exact(duration.parse(spec["reclaimMinRuntime"]))
        except ValueError as error:
            raise InputError(f"{where}: spec.reclaimMinRuntime: {error}") from error
        if draft.parent:
            note(
                f"{where}: spec.reclaimMinRuntime now holds against every team, where by default "
                f"KAI applied it only within {draft.parent}"
            )
    if gpus.limit == 0:
        note(
            f"{path}.gpu.limit is 0 or left out, with which KAI gives the queue no GPU, and so does "
            "its budget; write -1 for no limit"
        )
    return draft, gpus


def _count(gpus: Fraction) -> str:
    return f"{float(gpus):g}"


def _wanted(draft: Draft, terms: _Terms, below: Sequence[Fraction], note: Note) -> Fraction:
    """Its guarantee, if its parent has as much. `below` are its children's."""
    path = f"{draft.where}: spec.resources.gpu.quota"
    if terms.quota is not None:
        if terms.limit is not None and terms.quota > terms.limit:
            note(f"{path} is above its limit, so it is guaranteed only {_count(terms.limit)}")
            return terms.limit
        return terms.quota
    if below:
        total = sum(below, Fraction())
        total = total if terms.limit is None else min(total, terms.limit)
        note(f"{path} is -1; it is guaranteed the {_count(total)} that its children can have")
        return total
    if terms.limit is None:
        note(f"{path} is -1, and a guarantee needs a figure; it has none, and only borrows")
        return Fraction()
    note(f"{path} is -1; it is guaranteed its limit of {_count(terms.limit)}")
    return terms.limit


def _guarantees(
    ordered: Sequence[Draft], terms: Mapping[str, _Terms], note: Note
) -> dict[str, Fraction]:
    """In GPUs. KAI lets children have more than their parent, and a budget promises only what it has."""
    children, found = drafts.children_of(ordered), dict[str, Fraction]()
    for draft in reversed(ordered):
        below = [found[child.name] for child in children.get(draft.name, ())]
        found[draft.name] = _wanted(draft, terms[draft.name], below, note)
    for draft in ordered:
        family = [child.name for child in children.get(draft.name, ()) if found[child.name]]
        if (total := sum(found[name] for name in family)) > found[draft.name]:
            found |= {name: found[name] * found[draft.name] / total for name in family}
            cut = ", ".join(f"{name} to {_count(found[name])}" for name in family)
            note(
                f"{draft.where}: it is guaranteed {_count(found[draft.name])} GPUs, and its children "
                f"{_count(Fraction(total))}, so theirs are cut: {cut}; raise its quota to keep them"
            )
    return found


def _namespaces(objects: Objects) -> dict[str, set[str]]:
    """By queue, those in which the input's workloads name it."""
    found: dict[str, set[str]] = {}
    for item, _ in objects:
        if namespace := item.get("metadata", {}).get("namespace"):
            for labels in (part.get("labels") for part in maps_in(item)):
                if isinstance(labels, Mapping) and _LABEL in labels:
                    found.setdefault(str(labels[_LABEL]), set()).add(str(namespace))
    return found


def convert(objects: Objects, hardware: Hardware, note: Note) -> list[Draft]:
    """Parents come first."""
    if not (read := [_read(item, where, note) for item, where in objects if is_queue(item)]):
        return []
    ordered = drafts.parents_first([draft for draft, _ in read])
    terms = {draft.name: found for draft, found in read}
    guarantees, namespaces = _guarantees(ordered, terms, note), _namespaces(objects)
    key, parents = hardware.types.get("", MEMORY), {draft.parent for draft in ordered}
    for draft in ordered:
        limit, guaranteed = terms[draft.name].limit, guarantees[draft.name]
        if limit or guaranteed:
            each = hardware.size(f"{draft.where}: spec.resources.gpu") if key == MEMORY else 1
            draft.guaranteed = {key: guaranteed * each}
            draft.limit = {key: limit * each} if limit else {}
        if limit == 0:
            draft.limit = {MEMORY: Fraction()}
        if draft.name not in parents:  # only these take pods in KAI
            draft.selector = {"matchLabels": {_LABEL: draft.name}}
            draft.namespaces = list(namespaces.get(draft.name, ()))
    drafts.refuse_shared_namespaces(ordered, "give each queue's workloads a namespace of their own")
    if key != MEMORY and any(key in draft.limit for draft in ordered):
        note(f"the limits bind only GPUs of the type {quoted(key)}; --gpu-memory binds every type")
    note(
        "KAI picks a queue by a pod's label, and a budget goes by its namespace. Until a namespace is "
        f"listed or labelled, no limit binds it: {drafts.how_to_join(_LABEL, 'QUEUE')}"
    )
    note("KAI's non-preemptible pods stayed within the quota; here they borrow, and can be evicted")
    return ordered
