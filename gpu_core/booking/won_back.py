"""How much of a GPU suspended pods have given up, and how much of that others have booked."""

from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from gpu_core.api.inventory import Gpu
from gpu_core.api.share import Role, Share
from gpu_core.booking import parts


class GivenUp(NamedTuple):
    """One suspended share, in parts of its GPU."""

    share: Share
    suspended: Fraction
    won_back: Fraction


def on_gpu(gpu: Gpu, shares: Iterable[Share]) -> list[GivenUp]:
    """No more is won back than others have booked there. Suspended shares divide that by size."""
    shares = tuple(shares)
    off = [(share, parts.part_of(gpu, share)) for share in shares if share.role is Role.SUSPENDED]
    if not off:
        return []
    suspended = sum(part for _, part in off)
    booked = sum(parts.part_of(gpu, share) for share in shares if parts.is_charged(share))
    won = min(Fraction(1), suspended, booked)
    return [GivenUp(share, part, part and part * won / suspended) for share, part in off]
