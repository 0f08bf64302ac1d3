"""Does to the pods in a manifest what the webhook would: their asks become claims."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from controller.admission import manifests, translation
from controller.admission.translation import Ask, Context, one_line, refinements, templates
from gpu_core import names
from gpu_core.api.foreign import known_names
from gpu_core.k8s.model import parse
from gpu_core.k8s.objects import DeviceClass
from kubectl_gpu.commands.convert import classic, documents
from kubectl_gpu.commands.convert.documents import maps_in, replace_keys


def is_pod(part: Mapping[str, Any]) -> bool:
    """Whether it is a pod or a pod template."""
    spec = part.get("spec")
    return isinstance(spec, Mapping) and isinstance(spec.get("containers"), list)


def pods_in(item: Any) -> Iterator[Any]:
    return filter(is_pod, maps_in(item))


def classes_in(objects: Iterable[tuple[Any, str]]) -> dict[str, DeviceClass]:
    found = (
        parse(DeviceClass, documents.plain(item), where)
        for item, where in objects
        if item["kind"] == "DeviceClass"
    )
    return {device_class.key: device_class for device_class in found}


def _serve(pod: Any, known: Context, context: classic.Context, where: str) -> dict[str, Ask]:
    try:
        return translation.serve_annotation(pod, known, where)
    except one_line.UnknownNameError as error:
        name = str(translation.annotations_of(pod)[names.GPU]).strip()
        if context.for_scheduler or names.NEIGHBOURS in translation.annotations_of(pod):
            raise one_line.UnknownNameError(
                f"{where}: {name} is not in the input; add `kubectl get deviceclass {name} -o yaml`"
            ) from error
    context.note(
        f"{where}: {name} is taken for a size of one GPU or share; if it is a "
        f"{one_line.PARAMETERS}, or has a count, add its file with -f"
    )
    size = DeviceClass.model_validate(
        {"spec": {"selectors": [{"cel": {"expression": names.DRIVER}}]}}
    )
    return translation.serve_annotation(pod, Context(known.policy, {}, {name: size}), where)


def to_claims(
    item: Any, context: classic.Context, where: str, *, translate: bool
) -> Iterator[dict[str, Any]]:
    """Changes the object in place, and yields the templates that it then names."""
    namespace = str(item.get("metadata", {}).get("namespace") or "")
    named = {name for _, kind, name in context.specs if kind == one_line.PARAMETERS}
    specs = {name: context.find(namespace, one_line.PARAMETERS, name) for name in named}
    known = Context(
        context.policy, {n: s for n, s in specs.items() if s is not None}, context.classes
    )
    manifests.check_keys(item, None, where)
    for pod in pods_in(item):
        translation.check_size(pod, where)
        claims = _serve(pod, known, context, where)
        claims |= translation.translate(pod, known, where) if translate else {}
        # What has been served goes, or the webhook would serve it again.
        annotations = translation.annotations_of(pod)
        served = [
            names.GPU,
            names.CONTAINER,
            *refinements.KEYS,
            *known_names.about_gpus(annotations),
        ]
        if claims and annotations.keys() & set(served):
            kept = {key: text for key, text in annotations.items() if key not in served}
            replace_keys(pod["metadata"], ["annotations"], {"annotations": kept} if kept else {})
        for ask in claims.values():
            template = templates.template_for(ask)
            template["metadata"] |= {"namespace": namespace} if namespace else {}
            yield template
