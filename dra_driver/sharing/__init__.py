"""Sets each strategy up on the hardware, and takes it down again."""

from dra_driver.api.share import Strategy
from dra_driver.sharing import cgpu, exclusive, mig, mps, time_slicing
from dra_driver.sharing.setup import Setup, Undoing

SETUPS: dict[Strategy, Setup] = {
    Strategy.EXCLUSIVE: exclusive,
    Strategy.MPS: mps,
    Strategy.TIME_SLICING: time_slicing,
    Strategy.CGPU: cgpu,
}
UNDO_ORDER: tuple[Undoing, ...] = (mps, time_slicing, cgpu, mig)
"""A daemon must stop before the instance under it can go."""
