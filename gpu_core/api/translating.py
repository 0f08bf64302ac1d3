"""Where other systems' resources become claims, and what to tell a pod whose resources have not."""

import json
from collections.abc import Mapping

from gpu_core import names
from gpu_core.k8s.objects import DeviceClass


def is_on(namespace_labels: Mapping[str, str], classes: Mapping[str, DeviceClass]) -> bool:
    """The chart's hooks select namespaces by the same rule, and it notes its values on its class."""
    annotations = classes.get(names.GPU_CLASS, DeviceClass()).metadata.annotations
    values = json.loads(annotations.get(names.INSTALLED_WITH, "{}"))
    label = namespace_labels.get(names.TRANSLATE_LABEL)
    everywhere = (values.get("translate") or {}).get("everywhere")
    return label != "false" if everywhere else label == "true"


def hint(asked: str, namespace: str, *, is_translated: bool | None) -> str:
    """`is_translated` is None for someone who cannot see the namespace."""
    turn_on = f"run `kubectl label namespace {namespace} {names.TRANSLATE_LABEL}=true --overwrite`"
    again = "create the pod again, and if it is no better run `kubectl gpu doctor`"
    remedy = {
        False: f"{turn_on} and create the pod again",
        True: "translation is on in its namespace, but was not when the pod was created, or the "
        f"webhook was not reached then; {again}",
        None: f"unless translation is on there already, {turn_on}; then {again}",
    }
    return f"it asks for {asked}, which this driver serves only as a claim; {remedy[is_translated]}"
