"""Tells a pod that asks for a GPU in another system's words why nothing serves it."""

from controller.reconcilers.allocation.delegated_pods import delegate
from controller.reconcilers.handle import Handle
from gpu_core.api import resource_names
from gpu_core.k8s import scheduler_status
from gpu_core.k8s.pod import Pod


async def hint_at_translation(handle: Handle, pod: Pod, *, scheduler_allocates: bool) -> None:
    failure = scheduler_status.failure(pod)
    if failure is None or failure.reason != "Unschedulable":
        return
    classes = handle.watches.classes.items
    asked = resource_names.asked_by(pod, classes)
    by_class = resource_names.backed_by_classes(asked, classes.values())
    for name in asked:
        unknown = f"Insufficient {name}" in failure.message
        if name in by_class and scheduler_allocates and not unknown:
            await delegate(handle, pod)
            return
        if unknown or name in by_class or "taint" in failure.message:
            hint = resource_names.hint(name, pod.metadata.namespace)
            handle.events.warn(pod, "NotTranslated", hint)
            return
