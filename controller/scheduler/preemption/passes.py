"""The means that one search for victims may use. `plan.py` tries them, the mildest first."""

from typing import NamedTuple


class Pass(NamedTuple):
    """What one search for victims may do."""

    moves: bool = False
    evicts: bool = False
    only_cheap_gpus: bool = False
    """Take only GPUs that keep the team within its limit, and within its guarantee if any would."""
    only_guaranteed_gpus: bool = False
    """The same, but relatives may have to give back some of a limit that they share."""
    refills: bool = False
    """A team may lose more than it has borrowed, if what is guaranteed to it fits elsewhere."""
    idles: bool = False
    """Pods that give way by an idle rule may be taken, whoever's they are."""
    suspends: bool = False
    """Those of them that can be suspended must be, and so free nothing but their GPUs."""

    @property
    def frees_room(self) -> bool:
        """Whether it does more than rearrange."""
        return self.evicts or self.idles
