"""One GPU's row: the notes under its bar, and the words by which a search finds it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gpu_core.k8s.quantity import format_mib
from kubectl_gpu.views import gpus, suspensions
from kubectl_gpu.views.gpus import GpuView

OVER_LIMIT = "is over its memory limit"


class Mark(NamedTuple):
    """A note on a GPU. It reads as `before`, a link to `pod`, and `after`."""

    kind: Literal["fault", "closed", "hold", "suspended", "room"]
    before: str
    pod: str = ""
    after: str = ""


def _marks(view: GpuView) -> Iterator[Mark]:
    for fault in view.describe_faults():
        yield Mark("fault", f"✕ Fault: {fault}")
    if view.cordoned:
        yield Mark(
            "closed", "⊘ Cordoned" + (f": {view.cordon_reason}" if view.cordon_reason else "")
        )
    for taint in view.describe_taints():
        yield Mark("closed", f"⊘ Tainted with {taint}")
    if view.gpu.unowned_mib:
        yield Mark("closed", f"! {format_mib(view.gpu.unowned_mib)} is used with no claim")
    for holder in view.holders:
        if holder.suspension:
            yield Mark(
                "suspended", "‖ ", holder.label, f" {suspensions.summary(holder.suspension)}"
            )
    for found in view.holds:
        if found.pod:
            yield Mark("hold", "◷ Held for ", found.label, found.terms)
        else:
            yield Mark("hold", f"◷ Held for {found.label}{found.terms}")
    if view.room_terms:
        yield Mark("room", f"Free {view.room_terms}")


@dataclass(frozen=True)
class Entry:
    """One GPU, with what filters and sums need of it worked out."""

    view: GpuView
    namespaces: frozenset[str]
    by_team: Mapping[str, float]
    """How much of the GPU each team on it is charged for."""

    @property
    def marks(self) -> list[Mark]:
        return list(_marks(self.view))

    @property
    def still_fits(self) -> str:
        return "nothing" if self.view.largest_fit == "-" else self.view.largest_fit

    @cached_property
    def text(self) -> str:
        """All that its row shows, in lower case."""
        view, gpu = self.view, self.view.gpu
        words = [
            view.name,
            gpu.name,
            gpu.uuid,
            gpu.product_name,
            gpus.short_model(gpu.product_name),
        ]
        words += [view.strategy, view.state, view.barred or "", self.still_fits, *self.by_team]
        words += [view.node_closure or "", view.node.status.problem or ""]
        words += ["faulty" if view.is_faulty else ""]
        words += [mark.before + mark.pod + mark.after for mark in self.marks]
        words += [instance.profile for instance in (gpu.mig.instances if gpu.mig else ())]
        for holder in view.holders:
            words += [holder.claim, holder.describe()]
            words += [f"{holder.share.namespace}/{pod}" for pod in holder.pods]
        return " ".join(words).lower()
