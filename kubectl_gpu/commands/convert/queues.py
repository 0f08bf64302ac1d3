"""Puts GpuBudgets in the place of KAI's and Kueue's queues."""

from typing import Any, NamedTuple

from controller.admission import review
from gpu_core.api.policy import Policy
from gpu_core.k8s.model import InputError
from kubectl_gpu.commands.convert import budget_files, drafts, kai, kueue
from kubectl_gpu.commands.convert.budget_files import Objects
from kubectl_gpu.commands.convert.classic import Note
from kubectl_gpu.commands.convert.drafts import Hardware


class Converted(NamedTuple):
    """What comes, and what goes."""

    budgets: Objects = ()
    """In the order in which to apply them."""
    replaced: tuple[Any, ...] = ()


def _convert(objects: Objects, hardware: Hardware, policy: Policy, note: Note) -> Converted:
    made, replaced, notes = [], [], []
    for scheduler in (kai, kueue):
        said: list[str] = []
        if found := scheduler.convert(objects, hardware, said.append):
            made += drafts.budgets_of(found, said.append)
            replaced += [item for item, _ in objects if scheduler.is_queue(item)]
            notes += said
            notes += (
                f"{where} is left as it is; budgets have no counterpart for its kind"
                for item, where in objects
                if str(item.get("apiVersion")).startswith(scheduler.GROUP)
                and not scheduler.is_queue(item)
            )
    if made:
        budget_files.teams_in([*objects, *made], budget_files.namespace_labels(objects))
    for item, where in made:
        review.validate(item, policy, where)
    for text in notes:
        note(text)
    return Converted(made, tuple(replaced))


def convert(objects: Objects, hardware: Hardware, policy: Policy, note: Note) -> Converted:
    """A scheduler's objects stay as they are if none of its queues is about GPUs."""
    try:
        return _convert(objects, hardware, policy, note)
    except InputError as error:
        raise InputError(f"{error} (to make no budgets of queues, add --keep-queues)") from error
