"""Turns the annotation in which a pod asks for a GPU into a claim."""

from controller.admission.translation import (
    choice,
    earlier,
    limit_ranges,
    one_line,
    refinements,
    reuse,
    templates,
    trees,
)
from controller.admission.translation.context import Ask, Context, Tree
from controller.admission.translation.reuse import Asker
from gpu_core import names
from gpu_core.api.config import read_config
from gpu_core.api.foreign import known_names
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import InputError, printable


def _settings_of_line(ask: Ask, context: Context, where: str) -> Settings:
    if "kind" in ask:
        return one_line.named_settings(str(ask["kind"]), str(ask[names.GPU]), context)
    devices = templates.template_for(ask, where)["spec"]["spec"]["devices"]
    found = (read_config(c["opaque"]["parameters"], where) for c in devices.get("config", ()))
    whole = Settings(count=devices["requests"][0]["exactly"]["count"])
    return next((settings for settings in found if isinstance(settings, Settings)), whole)


def serve_annotation(pod: Tree, context: Context, where: str) -> dict[str, Ask]:
    annotations, spec = trees.annotations_of(pod), pod["spec"]
    if names.GPU not in annotations:
        return {}
    at = f"{where}: annotation {names.GPU}"
    ask = one_line.ask_of(annotations[names.GPU], context, at)
    if others := known_names.about_gpus(annotations):
        raise InputError(
            f"{at} cannot be combined with {printable(others[0])}; remove that, and use "
            f"{names.GPU_TYPE} for a type, or name GpuClaimParameters for a selector"
        )
    container, runs_alone = choice.chosen(
        pod, annotations.get(names.CONTAINER), names.CONTAINER, where
    )
    settings = _settings_of_line(ask, context, at)
    ask |= refinements.of(annotations, settings, where)
    asker = Asker(container, ask, settings, runs_alone)
    earlier.forget(pod, lambda recorded: names.GPU in recorded, where)
    earlier.forget_unrecorded(pod, [container])
    trees.refuse_resources(pod, container, names.GPU, context, where)
    limit_ranges.check(context.limit_ranges, [asker], where)
    return trees.attach(spec, [reuse.SharedClaim(ask, [asker])])
