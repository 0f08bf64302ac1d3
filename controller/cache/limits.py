"""What the things that a pod needs besides GPUs mean for the search for its room."""

from collections.abc import Iterable
from typing import NamedTuple

from gpu_core.k8s.objects import NodeSelector


class Limits(NamedTuple):
    """Where the pod could be bound, and whether it could be now."""

    selectors: tuple[NodeSelector, ...] = ()
    hindrance: str = ""
    """Why no room is to be made for it. It names nothing, or each pod would be a class of its own."""

    @classmethod
    def to(cls, selector: NodeSelector | None, hindrance: str = "") -> "Limits":
        return cls((selector,) if selector else (), hindrance)

    @classmethod
    def of_all(cls, parts: Iterable["Limits"]) -> "Limits":
        selectors, hindrance = dict[NodeSelector, None](), ""
        for part in parts:
            selectors |= dict.fromkeys(part.selectors)
            hindrance = hindrance or part.hindrance
        return cls(tuple(selectors), hindrance)
