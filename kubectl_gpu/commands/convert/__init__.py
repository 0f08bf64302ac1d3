"""`kubectl gpu convert`: classic manifests in, v1 manifests out. It needs no cluster."""

import argparse
import dataclasses
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from controller.admission import review, translation
from gpu_core import names
from gpu_core.api import budget, resource_names
from gpu_core.api.config import PARAMETER_KINDS, Reference
from gpu_core.api.foreign import known_names
from gpu_core.api.policy import Allocator, Policy
from gpu_core.k8s.model import InputError
from gpu_core.scheduler_mode import requests
from kubectl_gpu import text
from kubectl_gpu.commands.convert import asks, classic, documents, nos, queues
from kubectl_gpu.commands.convert.documents import Document, as_tree, maps_in, replace_keys
from kubectl_gpu.commands.convert.drafts import Hardware


def _untranslated(item: Any) -> bool:
    limits = (part["limits"] for part in maps_in(item) if isinstance(part.get("limits"), Mapping))
    by_name = any(resource_names.is_gpu_resource(str(name)) for found in limits for name in found)
    annotations = map(translation.annotations_of, asks.pods_in(item))
    return by_name or any(map(known_names.asking, annotations))


def _for_scheduler(item: Any, context: classic.Context, where: str) -> None:
    def spec_of(reference: Reference) -> Any:
        namespace = str(item.get("metadata", {}).get("namespace", ""))
        found = context.find(namespace, reference.kind, reference.name)
        if found is None:
            raise InputError(
                f"{where}: {reference.kind} {reference.name} is not in the input; add its file with -f"
            )
        return found

    if item["kind"] in ("ResourceClaim", "ResourceClaimTemplate"):
        spec = item["spec"].get("spec", item["spec"])
        before = documents.plain(spec["devices"])
        after = requests.rewritten(before, spec_of, where, requests.ClaimContext(context.classes))
        if after != before:
            replace_keys(spec, ["devices"], {"devices": after})


def _leave_out(tree: Any, unwanted: Collection[int]) -> None:
    if documents.is_list(tree):
        for index in reversed(range(len(tree["items"]))):
            _leave_out(tree["items"][index], unwanted)
            if id(tree["items"][index]) in unwanted:
                del tree["items"][index]


def _convert_object(
    item: Any, where: str, context: classic.Context, translate: bool
) -> list[Any] | None:
    """Converts it in place. Returns the templates that it needs, or None to leave it out."""
    with classic.blaming(where):
        if not classic.convert(item, context, where):
            return None
        if item.get("apiVersion") == classic.V1:
            review.validate(documents.plain(item), where=where)
        elif item["kind"] == budget.KIND and item.get("apiVersion") == names.API_VERSION:
            review.validate(documents.plain(item), context.policy, where)
        if not translate and _untranslated(item):
            context.note(
                f"{where} asks for GPUs in another system's words; --translate turns those into claims"
            )
        templates = list(map(as_tree, asks.to_claims(item, context, where, translate=translate)))
        if context.for_scheduler:
            for target in (item, *templates):
                _for_scheduler(target, context, where)
        return templates


def convert(
    files: Iterable[tuple[str, bytes]],
    note: classic.Note,
    *,
    translate: bool = False,
    allocator: Allocator = "controller",
    default_strategy: str = Policy.default_strategy,
    hardware: Hardware | None = None,
    keep_queues: bool = False,
) -> str:
    """The files' objects in v1. An InputError leaves no output: half a manifest must not be applied."""
    read = [document for name, data in files for document in documents.read(data, name)]
    before = [repr(documents.plain(document.tree)) for document in read]
    objects = [document.objects() for document in read]
    every = [entry for found in objects for entry in found]
    if not every:
        note("the input holds no objects")
    nos.convert(every, note)
    specs = {}
    for item, where in every:
        if item["kind"] in PARAMETER_KINDS and item.get("apiVersion") == names.API_VERSION:
            meta = item.get("metadata", {})
            key = (str(meta.get("namespace", "")), item["kind"], str(meta.get("name")))
            specs[key] = classic.tidy_parameters(item, where)
    policy = Policy(allocator=allocator, default_strategy=default_strategy)
    context, output, made = classic.Context(specs, note, policy, asks.classes_in(every)), [], []
    converted = queues.convert(() if keep_queues else every, hardware or Hardware(), policy, note)
    # They come first, so that no workload starts before its limit holds.
    for item, _ in converted.budgets:
        output.append(Document("", None, as_tree(item), dash_offset=2))
    replaced = set(map(id, converted.replaced))
    for document, found, original in zip(read, objects, before, strict=True):
        if found and all(id(item) in replaced for item, _ in found):
            continue
        outcomes = [
            (
                item,
                None if id(item) in replaced else _convert_object(item, where, context, translate),
            )
            for item, where in found
        ]
        for template in (t for _, templates in outcomes for t in templates or () if t not in made):
            made.append(template)
            output.append(Document("", None, template))
        if unwanted := {id(item) for item, templates in outcomes if templates is None}:
            _leave_out(document.tree, unwanted)
        if id(document.tree) not in unwanted:
            is_same = repr(documents.plain(document.tree)) == original
            output.append(document if is_same else dataclasses.replace(document, text=None))
    return "---\n".join(document.render() for document in output)


def run(flags: argparse.Namespace) -> int:
    given = ("translate", "allocator", "default_strategy", "keep_queues")
    options = {name: getattr(flags, name) for name in given}
    options["hardware"] = Hardware.read(flags.gpu_type, flags.gpu_memory)
    converted = convert(documents.files_named(flags.filename), text.warn, **options)
    sys.stdout.buffer.write(converted.encode())
    return 0
